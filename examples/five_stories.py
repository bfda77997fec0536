"""Five ordinary programs for DistributedDataParallel, none of which mentions Lockstep.

Run it both ways, and compare:

    lockstep run -n 2 --no-swap examples/five_stories.py
    lockstep run -n 2 examples/five_stories.py
"""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint


def wrap(module: nn.Module) -> DistributedDataParallel:
    """On a group of its own, so that a story that goes wrong soon ends, and spoils no other."""
    group = dist.new_group(timeout=timedelta(seconds=5))
    return DistributedDataParallel(module, process_group=group)


def verdict(model: nn.Module) -> str:
    own = [parameter.grad.tolist() for parameter in model.parameters()]
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    same = all(theirs == own for theirs in everyone)
    return "the gradients are averaged" if same else "WRONG: each rank has other gradients"


def two_forward_passes_then_two_backward_passes() -> str:
    model = wrap(nn.Linear(4, 1))
    first, second = model(torch.randn(8, 4)), model(torch.randn(8, 4))
    first.sum().backward()
    second.sum().backward()
    return verdict(model)


def is_anything_being_synchronised() -> str:
    model = wrap(nn.Linear(4, 1))
    model(torch.randn(8, 4)).sum().backward()
    return f"\n{model.stats()}" if hasattr(model, "stats") else "UNKNOWN: the wrapper does not say"


def rank_0_validates_alone_and_shares_the_accuracy() -> str:
    model = wrap(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    model(torch.randn(8, 4)).square().sum().backward()
    accuracy = torch.zeros(1)
    if dist.get_rank() == 0:
        with torch.no_grad():
            model.eval()(torch.randn(8, 4))
        accuracy += 0.75
    dist.all_reduce(accuracy, group=model.process_group)
    return "every rank has the accuracy" if accuracy.item() == 0.75 else "WRONG: another number"


def the_wrappers_forward_is_bypassed_and_a_block_is_checkpointed_twice() -> str:
    model = wrap(nn.Linear(4, 4))
    x = torch.randn(8, 4, requires_grad=True)
    for _ in range(2):
        x = checkpoint(model.module, x, use_reentrant=True)
    x.sum().backward()
    return verdict(model)


def a_rank_wraps_with_a_group_that_it_is_not_in() -> str:
    groups = [dist.new_group([rank]) for rank in range(dist.get_world_size())]
    DistributedDataParallel(nn.Linear(4, 1), process_group=groups[dist.get_rank() - 1])
    return "WRONG: nothing was said"


def main() -> None:
    dist.init_process_group("gloo")
    stories = [
        two_forward_passes_then_two_backward_passes,
        is_anything_being_synchronised,
        rank_0_validates_alone_and_shares_the_accuracy,
        the_wrappers_forward_is_bypassed_and_a_block_is_checkpointed_twice,
        a_rank_wraps_with_a_group_that_it_is_not_in,
    ]
    for number, story in enumerate(stories, 1):
        try:
            result = story()
        except Exception as error:
            result = f"{type(error).__name__}: {str(error)[:240]}"
        if dist.get_rank() == 0:
            title = story.__name__.replace("_", " ").capitalize()
            print(f"{number}. {title}: {result}\n")
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

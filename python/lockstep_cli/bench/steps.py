"""A training step with fused AdamW: without communication, on stock DDP with Gloo, and on Lockstep.

lockstep run --no-swap --no-tag -n 2 benchmarks/steps.py [mlp resnet ...]
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from models import MODELS
from timing import figure, print_row, race
from torch import nn

import lockstep
from lockstep._extension import core


def stepper(model: nn.Module, batch: torch.Tensor) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        (model(batch) - 1).square().mean().backward()
        optimizer.step()

    return step


def cost_of_checks(model: lockstep.DistributedDataParallel, step: Callable[[], None]) -> float:
    """Seconds per step. Too few to show in a difference of steps, so the checks are run alone.

    They are the rescan in forward, the fingerprint, and a round without any gradient.
    """
    groups = [{"params": list(model.parameters()), "lr": 0.0}]
    leaf = torch.ones((), requires_grad=True)
    times = []
    for _ in range(15):
        step()  # leaves the caches as a step does
        model.zero_grad()
        dist.barrier()
        start = time.perf_counter()
        core.after_step(groups)
        model._pre_forward()
        output = model._post_forward(leaf)
        seconds = time.perf_counter() - start - model.stats().reducing_seconds
        output.backward()
        times.append(seconds + model.stats().reducing_seconds)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--seconds", type=float, default=6, help="for each model")
    args = parser.parse_args()
    lockstep.init()
    gloo = dist.new_group(backend="gloo")
    print_row(
        [
            "Model",
            "Parameters",
            "Alone, ms",
            "Stock, ms",
            "Lockstep, ms",
            "Stock / alone",
            "Lockstep / alone",
            "Checks",
        ]
    )
    for name in args.models:
        module, batch = MODELS[name]()
        ours = lockstep.DistributedDataParallel(copy.deepcopy(module))
        stock = nn.parallel.DistributedDataParallel(
            copy.deepcopy(module), process_group=gloo, gradient_as_bucket_view=True
        )
        steps = {
            "alone": stepper(module, batch),
            "stock": stepper(stock, batch),
            "ours": stepper(ours, batch),
        }
        times = race(steps, args.seconds, turns=15)
        ours.broadcast_buffers = False
        checks = cost_of_checks(ours, steps["ours"]) / times["ours"]
        count = sum(parameter.numel() for parameter in module.parameters())
        ratios = [f"{times[rival] / times['alone']:.2f}" for rival in ("stock", "ours")]
        print_row(
            [
                name,
                f"{count:,}",
                *(figure(1e3 * each) for each in times.values()),
                *ratios,
                f"{checks:.2%}",
            ]
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

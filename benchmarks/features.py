"""The features that `lockstep bench` leaves out, each beside stock's way to do the same.

lockstep run --no-swap --no-tag -n 2 benchmarks/features.py
"""

import functools
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils import data

import lockstep
from lockstep_cli.bench.timing import figure, race

#: A name, stock's way, and Lockstep's.
Case = tuple[str, Callable[[], object], Callable[[], object]]


def layers(width: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(5)))


def wrappers(make: Callable[[], nn.Module], gloo: Any, **options: Any) -> list[Any]:
    stock = nn.parallel.DistributedDataParallel(make(), process_group=gloo, **options)
    return [stock, lockstep.DistributedDataParallel(make())]


def calls(gloo: Any) -> Iterator[Case]:
    def case(name: str, call: Callable[..., object], *arguments: object) -> Case:
        return name, *(functools.partial(call, *arguments, group=each) for each in (gloo, None))

    ranks, first = dist.get_world_size(), dist.get_rank() == 0
    yield case("barrier", dist.barrier)
    for count in (300, 1_700_001):
        own, size = torch.zeros(count), f"{count:,} elements"
        parts = [torch.zeros(count) for _ in range(ranks)] if first else None
        yield case(f"gather, {size}", dist.gather, own, parts, 0)
        yield case(f"scatter, {size}", dist.scatter, own, parts, 0)
        yield case(f"all_gather_object, {size}", dist.all_gather_object, [0] * ranks, own)
        yield case(
            f"all_reduce of int64, MAX, {size}", dist.all_reduce, own.long(), dist.ReduceOp.MAX
        )
        rows = (torch.rand(count // 30 * 10, 1) < 0.1).expand(-1, 30).float().to_sparse(1)
        yield case(
            f"sparse all_reduce, {size}",
            lambda x, group: dist.all_reduce(x.clone(), group=group),
            rows,
        )


def one_pass(model: Any, batch: torch.Tensor) -> None:
    model.zero_grad()
    model(batch).sum().backward()


def accumulate(model: Any, batch: torch.Tensor) -> None:
    with model.no_sync():
        for _ in range(3):
            model(batch).sum().backward()
    model(batch).sum().backward()
    model.zero_grad()


def joined(model: Any, batch: torch.Tensor) -> None:
    with model.join():
        for _ in range(3 + dist.get_rank()):
            one_pass(model, batch)


def training(gloo: Any) -> Iterator[Case]:
    def case(name: str, loop: Callable[..., None], models: list[Any], batch: Any) -> Case:
        return name, *(functools.partial(loop, model, batch) for model in models)

    for width in (50, 900):
        make, batch, size = functools.partial(layers, width), torch.ones(8, width), f"width {width}"
        yield case(f"accumulating 4 passes, {size}", accumulate, wrappers(make, gloo), batch)
        yield case(f"join, {size}", joined, wrappers(make, gloo), batch)
        hooked = wrappers(make, gloo)
        for model in hooked:
            model.register_comm_hook(model.process_group, default_hooks.fp16_compress_hook)
        yield case(f"fp16 hook, {size}", one_pass, hooked, batch)
        stock = functools.partial(nn.parallel.DistributedDataParallel, process_group=gloo)
        wraps = [stock, lockstep.DistributedDataParallel]
        yield case(f"wrapping, {size}", lambda wrap, make: wrap(make()), wraps, make)
        table = functools.partial(nn.Embedding, 100 * width, 48, sparse=True)
        words = torch.randint(100 * width, (width,))
        yield case(f"sparse gradients, {size}", one_pass, wrappers(table, gloo), words)
        # Stock has no SyncBatchNorm on the CPU, so this is against one that stays local.
        norms = [nn.BatchNorm2d(24), lockstep.SyncBatchNorm(24)]
        images = torch.randn(8, 24, width // 10, width // 10, requires_grad=True)
        yield case(f"SyncBatchNorm, {size}", one_pass, norms, images)


def checkpoints(gloo: Any, folder: str) -> Iterator[Case]:
    for width in (50, 1100):
        model = layers(width)
        for parameter in model.parameters():
            dist.broadcast(parameter.data, 0)
            parameter.grad = parameter.detach()
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer.step()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        ours = lockstep.Checkpointer(f"{folder}/ours{width}", model=model, optimizer=optimizer)
        where = {"checkpoint_id": f"{folder}/stock{width}", "process_group": gloo}
        save, load = (functools.partial(f, state, **where) for f in (dcp.save, dcp.load))
        yield f"saving, width {width}", save, functools.partial(ours.save, 1)
        yield f"loading, width {width}", load, ours.load


def samplers() -> Iterator[Case]:
    for count in (200, 1_000_000):
        both = [
            kind(range(count)) for kind in (data.DistributedSampler, lockstep.DistributedSampler)
        ]
        yield (
            f"sampler's epoch, {count:,} samples",
            *(functools.partial(list, each) for each in both),
        )


def main() -> None:
    warnings.showwarning = lambda *_: None  # of overwriting a checkpoint
    lockstep.init()
    gloo, first = dist.new_group(backend="gloo"), dist.get_rank() == 0
    dist.broadcast_object_list(folder := [tempfile.mkdtemp() if first else ""])
    if first:
        print("| Feature | Stock, ms | Lockstep, ms | Speed-up |")
    for cases in (calls(gloo), training(gloo), checkpoints(gloo, folder[0]), samplers()):
        for name, *ways in cases:
            times = race(dict(zip(("stock", "ours"), ways, strict=True)), 1, 7)
            stock, ours = (1e3 * each.seconds for each in times.values())
            if first:
                print(
                    "", name, *map(figure, (stock, ours, stock / ours)), "", sep=" | ", flush=True
                )
    if first:
        shutil.rmtree(folder[0])


if __name__ == "__main__":
    main()

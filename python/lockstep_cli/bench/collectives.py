"""torch.distributed's calls, on Gloo and on Lockstep."""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist

from .timing import Timing, race

SIZES = {
    "8 B": 8,
    "1 KiB": 1 << 10,
    "64 KiB": 1 << 16,
    "1 MiB": 1 << 20,
    "25 MiB": 25 << 20,
    "256 MiB": 1 << 28,
}


def ping_pong(own: torch.Tensor, group: dist.ProcessGroup) -> None:
    rank = dist.get_rank()
    for call in (dist.send, dist.recv)[:: 1 if rank == 0 else -1] if rank < 2 else ():
        call(own, 1 - rank, group=group)


def operations(size: int) -> dict[str, Callable[..., object]]:
    ranks = dist.get_world_size()
    own = torch.zeros(-(-size // 4 // ranks) * ranks)
    other, part = torch.zeros_like(own), torch.zeros(len(own) // ranks)
    return {
        "all_reduce": functools.partial(dist.all_reduce, own),
        "all_reduce_async": lambda group: dist.all_reduce(own, group=group, async_op=True).wait(),
        "all_reduce_bfloat16": functools.partial(dist.all_reduce, own.view(torch.bfloat16)),
        "all_reduce_float16": functools.partial(dist.all_reduce, own.view(torch.float16)),
        "broadcast": functools.partial(dist.broadcast, own, 0),
        "reduce": functools.partial(dist.reduce, own, 0),
        "all_gather": functools.partial(dist.all_gather, list(own.chunk(ranks)), part),
        "reduce_scatter": functools.partial(dist.reduce_scatter, part, list(own.chunk(ranks))),
        "all_to_all": functools.partial(dist.all_to_all_single, other, own),
        "ping_pong": functools.partial(ping_pong, own),
    }


def time_call(name: str, size: int, gloo: dist.ProcessGroup, seconds: float) -> dict[str, Timing]:
    call = operations(size)[name]
    groups = {"stock": gloo, "lockstep": dist.group.WORLD}
    return race({key: functools.partial(call, group=each) for key, each in groups.items()}, seconds)

"""Puts Lockstep in the place of PyTorch's own wrapper and backends."""

import functools

import torch

from . import _backend, _summary, _torch
from ._extension import core
from .parallel import DistributedDataParallel


@functools.cache
def install() -> None:
    _backend.register()
    for module in (torch.nn.parallel, torch.nn.parallel.distributed):
        vars(module)["DistributedDataParallel"] = DistributedDataParallel
    _torch.choose_backends(_backend_for)
    _torch.skip_the_stores_roll_call(
        lambda asked: _backend_for(asked) == _backend.NAME, core.raise_rank_0_absent
    )
    _summary.begin(swapped=True)


def _backend_for(asked: str) -> str:
    """`asked` is a name, "undefined" for the default, or pairs such as "cpu:gloo,cuda:nccl"."""
    names = {pair.rpartition(":")[2] for pair in asked.lower().split(",")}
    # The default is left to an accelerator that is not CUDA.
    other = getattr(torch.accelerator.current_accelerator(), "type", "cuda") != "cuda"
    ours = {"gloo", "nccl"} if other else {"gloo", "nccl", "undefined"}
    return _backend.NAME if names <= ours else asked

"""Offers the core PyTorch's NCCL backend. Nothing here touches a GPU before a tensor does."""

import functools
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import _torch

_CUDA = torch.device("cuda")


def device_types() -> list[str]:
    """Without asking the driver, after which a forked rank could no longer use it."""
    return ["cpu", "cuda"] if torch.backends.cuda.is_built() else ["cpu"]


def pick_device(local_rank: int | None) -> None:
    """Leaves alone a device that the script has chosen."""
    if local_rank and torch.cuda.is_available() and torch.cuda.current_device() == 0:
        torch.cuda.set_device(local_rank % torch.cuda.device_count())


def offer_nccl(
    group: Any, store: dist.Store, rank: int, size: int, timeout: timedelta, options: object
) -> None:
    if dist.is_nccl_available():
        store = dist.PrefixStore("nccl", store)
        make = functools.partial(_torch.new_nccl_backend, store, rank, size, timeout, options)
        group.set_engine(_CUDA, make, _identify, True)


def lend_nccl(group: Any, owner: dist.ProcessGroup) -> None:
    """A second communicator beside the owner's could deadlock with it."""
    if "nccl" in dist.get_backend_config(owner):
        backend = _torch.backend_of(owner, _CUDA)
        group.set_engine(_CUDA, lambda: backend, _identify, False)


def _identify(device: torch.device) -> str:
    """NCCL takes ranks with different NCCL_HOSTIDs for different machines."""
    return f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID')}"

"""Turns SIGTERM into a request that the ranks can agree on."""

import functools
import os
import signal
import threading
from types import FrameType

import torch
import torch.distributed as dist

from _lockstep_autoload import SIGNALLED_ALONE

from . import _loader, _torch


@functools.cache
def _request() -> threading.Event:
    request, earlier = threading.Event(), signal.getsignal(signal.SIGTERM)

    def note(number: int, frame: FrameType | None) -> None:
        if not request.is_set():
            request.set()
        if callable(earlier):
            earlier(number, frame)

    signal.signal(signal.SIGTERM, note)
    # A pool ends its workers with this signal.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, earlier))
    return request


def requested_anywhere() -> bool:
    if os.environ.get(SIGNALLED_ALONE) != str(os.getpid()):
        _loader.shelter_workers()
    if not dist.is_initialized():
        return _request().is_set()
    flag = torch.tensor(_request().is_set(), device=_torch.object_device())
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    return bool(flag)

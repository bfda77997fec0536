"""lockstep.init()."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from . import _backend, _cuda
from ._extension import core


def init(timeout: timedelta = dist.default_pg_timeout) -> None:
    """Creates the default process group, unless there is one already.

    Finds this process's rank under `lockstep run`, torchrun, srun, Open MPI or MPICH, and runs as
    the only rank without a launcher. Afterwards RANK, WORLD_SIZE and, if the launcher says,
    LOCAL_RANK are in the environment, and this rank's GPU, if there is any, is the current device.

    Args:
        timeout: the longest that a rank waits for a slow one, at the start and in any call.
    """
    if dist.is_initialized():
        return
    place = core.discover(dict(os.environb))
    _cuda.pick_device(place.local_rank)
    store = core.start(place, timeout)
    dist.init_process_group(
        _backend.NAME, store=store, rank=place.rank, world_size=place.size, timeout=timeout
    )
    _export(place)


def _export(place: Any) -> None:
    variables = {
        "RANK": place.rank,
        "WORLD_SIZE": place.size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_size,
    }
    os.environ.update({name: str(value) for name, value in variables.items() if value is not None})
    if place.port:
        os.environ.update(MASTER_ADDR=place.address, MASTER_PORT=str(place.port))

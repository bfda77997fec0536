"""The "lockstep" backend, and the core's group behind any of torch.distributed's groups."""

import atexit
import functools
import multiprocessing.util
import sys
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from . import _cuda, _summary, _torch
from ._extension import core

NAME = "lockstep"

#: The job of the default group, while that is a Lockstep group. Its sub-groups share the job.
_world: Any = None
#: For groups on other backends: the core's group of the same ranks.
_companions: "weakref.WeakKeyDictionary[dist.ProcessGroup, Any]" = weakref.WeakKeyDictionary()


@functools.cache
def register() -> None:
    dist.Backend.register_backend(
        NAME, _create_backend, extended_api=True, devices=_cuda.device_types()
    )
    _torch.allow_monitored_barrier(NAME)
    _torch.skip_the_stores_roll_call(lambda asked: asked == NAME, core.raise_rank_0_absent)
    atexit.register(_leave_jobs)


def group_behind(group: dist.ProcessGroup) -> Any:
    """The core's group for the ranks of `group`. On another backend, it waits for them."""
    if group in _companions:
        return _companions[group]
    store = _torch.store_of(group)
    if (world := _current_world()) and (own := world.find_group(group.group_name)):
        return own
    ranks = dist.get_process_group_ranks(group)
    store = dist.PrefixStore("companion", store)
    name = f"{group.group_name} on {dist.get_backend(group)}"
    _companions[group] = _open(store, group.rank(), ranks, name, _torch.timeout_of(group))
    _cuda.lend_nccl(_companions[group], group)
    return _companions[group]


def _current_world() -> Any:
    return _world if dist.is_initialized() and NAME in dist.get_backend() else None


def _join(store: dist.Store, rank: int, ranks: list[int], timeout: timedelta) -> Any:
    core.note_use(ranks[rank])
    if multiprocessing.parent_process():  # whose forked children skip atexit
        multiprocessing.util.Finalize(None, _leave_jobs, exitpriority=0)
    return core.Job.join(store, rank, ranks, timeout)


def _open(store: dist.Store, rank: int, ranks: list[int], name: str, timeout: timedelta) -> Any:
    """A group in the world's job if there is one, and otherwise in a job of its own."""
    if world := _current_world():
        return world.new_group(name, ranks, timeout)
    job = _join(store, rank, ranks, timeout)
    whole = len(ranks) == dist.get_world_size()
    return job.new_group(name, [] if whole else list(range(len(ranks))), timeout)


def _create_backend(options: Any, backend_options: object) -> Any:
    global _world  # noqa: PLW0603
    rank, name, timeout = options.group_rank, options.group_id, options.timeout
    if ranks := options.global_ranks_in_group:
        group = _open(options.store, rank, ranks, name, timeout)
    else:
        _world = _join(options.store, rank, list(range(options.group_size)), timeout)
        group = _world.new_group(name, [], timeout)
    _cuda.offer_nccl(group, options.store, rank, options.group_size, timeout, backend_options)
    return group.backend(not ranks)


def _leave_jobs() -> None:
    core.begin_exit()
    # After an uncaught exception, the other ranks should hear at once that this one has gone.
    well = not hasattr(sys, "last_value") and sys.exc_info()[1] is None
    core.Job.leave_all(well)
    if well:
        _summary.sum_up()

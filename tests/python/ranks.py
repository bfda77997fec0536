"""Runs a function on real ranks, forked from this process.

A layout has a letter for each rank, and ranks with the same letter share a host: "aab" is two ranks
on one host and a third on another. After a final "+", the default group's tensors travel as a GPU's
do, on an engine, which is Gloo.
"""

import functools
import inspect
import multiprocessing.connection
import os
import socket
import time
import traceback
from dataclasses import dataclass, replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import lockstep
from lockstep import _backend, _torch
from lockstep_cli import status
from lockstep_cli.store import serve


@dataclass
class Outcome:
    kind: str  # "returned", "raised", "died" or "hung"
    value: object = None
    error: type | None = None
    traceback: str = ""
    time: float = 0
    pid: int = 0


#: For ranks that have to meet without Lockstep. Make these before the ranks.
Event, Barrier = (getattr(multiprocessing.get_context("fork"), n) for n in ("Event", "Barrier"))


def await_waiting(*pids, call=""):
    """Returns when each of these ranks has been seen waiting in a call."""
    left = set(pids)
    while left:
        time.sleep(0.01)
        rows = [row for board in status._read_boards().values() for row in board]
        left -= {row["pid"] for row in rows if row["waiting"] and call in row["doing"]}


def all_pids():
    dist.all_gather_object(pids := [None] * dist.get_world_size(), os.getpid())
    return pids


def usual_silence(_rank):
    del os.environ["LOCKSTEP_SILENCE_SECONDS"]


def offer_gloo(identify=None, exclusive=True, group=None):
    group = group or dist.group.WORLD
    store = dist.PrefixStore("engine", _torch.store_of(group))
    make = functools.partial(dist.ProcessGroupGloo, store, group.rank(), group.size())
    _backend.group_behind(group).set_engine(torch.device("cpu"), make, identify, exclusive)


def _rank_main(body, rank, layout, listener, pipe, backend, timeout, before):
    try:
        os.environ["LOCKSTEP_HOST_ID"] = layout[rank]
        port = listener.getsockname()[1]
        if before:
            before(rank)
        store = serve(listener) if rank == 0 else dist.TCPStore("127.0.0.1", port)
        torch.manual_seed(rank)
        if backend:
            options = {
                "rank": rank,
                "world_size": len(layout.rstrip("+")),
                "timeout": timedelta(seconds=timeout),
            }
            dist.init_process_group(backend, store=store, **options)
            if layout.endswith("+"):
                offer_gloo()
        outcome = Outcome("returned", body(rank) if backend else body(rank, store))
    except BaseException as error:
        kind = AssertionError if isinstance(error, pytest.fail.Exception) else type(error)
        outcome = Outcome("raised", str(error), kind, traceback.format_exc())
    outcome.time = time.monotonic()
    pipe.send(outcome)
    time.sleep(3600)  # so that no rank's outcome rests on this one exiting


def outcomes(
    body, layout="aa", *, backend="lockstep", timeout=600, seconds=60, before=None, gone=()
):
    """What became of each rank. Without a backend, `body` also gets a store."""
    context = multiprocessing.get_context("fork")
    processes, pipes = [], []
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(len(layout.rstrip("+"))):
                receive, send = context.Pipe(duplex=False)
                arguments = (body, rank, layout, listener, send, backend, timeout, before)
                processes.append(context.Process(target=_rank_main, args=arguments))
                processes[-1].start()
                send.close()
                pipes.append(receive)
        deadline = time.monotonic() + seconds
        results = {rank: Outcome("died") for rank in gone}
        while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in results]:
            ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                break
            for pipe in ready:
                try:
                    results[pipes.index(pipe)] = outcome = pipe.recv()
                except EOFError:
                    (process := processes[pipes.index(pipe)]).join()
                    results[pipes.index(pipe)] = Outcome("died", traceback=f"{process.exitcode=}")
                else:
                    if (
                        outcome.error is AssertionError
                    ):  # the others may wait for this rank for ever
                        deadline = min(deadline, time.monotonic() + 1)
        return [
            replace(results.get(rank, Outcome("hung")), pid=process.pid)
            for rank, process in enumerate(processes)
        ]
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def describe(results):
    return "\n".join(
        f"rank {rank} {each.kind}\n{each.traceback}" for rank, each in enumerate(results)
    )


def run(body, layout="aa", **options):
    """Every rank has to return. Gives their values."""
    results = outcomes(body, layout, **options)
    if any(each.kind != "returned" for each in results):
        pytest.fail(describe(results), pytrace=False)
    return [each.value for each in results]


def report_of(error, body, layout="aa", *, gone=(), **options):
    """Every rank that is not `gone` has to raise `error`. Gives the first one's message."""
    results = outcomes(body, layout, gone=gone, **options)
    survivors = [each for rank, each in enumerate(results) if rank not in gone]
    if any(each.error is not error for each in survivors):
        pytest.fail(describe(results), pytrace=False)
    return survivors[0].value


def on(*layouts, **options):
    """Makes a test of `function(rank, ...)`, which runs on every rank of each layout."""

    def decorate(function):
        @functools.wraps(function)
        def test(layout, **arguments):
            run(lambda rank: function(rank, **arguments), layout, **options)

        signature = inspect.signature(function)
        rank, *others = signature.parameters.values()
        test.__signature__ = signature.replace(parameters=[rank.replace(name="layout"), *others])
        return pytest.mark.parametrize("layout", layouts)(test)

    return decorate


wrap = lockstep.DistributedDataParallel

"""A rank that has died, left or never started is named to those that need it."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from oracle import mlp, one_pass
from ranks import (
    Barrier,
    Event,
    all_pids,
    on,
    outcomes,
    report_of,
    usual_silence,
    wrap,
)
from reports import assert_says, pairs

from lockstep import PeerLostError


@pytest.mark.parametrize(
    ("layout", "victim", "how", "leave_child"),
    [
        ("aaa", 0, signal.SIGKILL, False),
        ("aaa", 1, None, True),
        ("aab", 1, signal.SIGKILL, True),
        ("aab", 2, signal.SIGTERM, False),
        ("abb", 0, signal.SIGKILL, True),
    ],
)
def test_a_lost_rank_is_named_with_its_process_and_host(layout, victim, how, leave_child):
    ready, over = Barrier(3), Event()

    def body(rank):
        pids, model = all_pids(), wrap(mlp())
        one_pass(model, rank)
        ready.wait()
        if rank == victim:
            if leave_child and os.fork() == 0:
                over.wait(100)
                os._exit(0)
            os.kill(os.getpid(), how) if how else os._exit(0)
        with pytest.raises(
            PeerLostError, match=rf"^rank {victim} \(process {pids[victim]} on {layout[victim]}\)"
        ):
            one_pass(model, rank)

    results = outcomes(body, layout, gone=[victim], before=usual_silence)
    over.set()
    assert [each.kind for each in results] == [
        "died" if r == victim else "returned" for r in range(3)
    ], results


@pairs
@pytest.mark.parametrize("how", ["wait", "poll", "future", "any"])
def test_a_receive_from_a_lost_rank(layout, how):
    def body(rank):
        dist.barrier()
        if rank == 1:
            time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)
        work = dist.irecv(torch.ones(1), None if how == "any" else 1)
        while how == "poll" and not work.is_completed():
            time.sleep(0.01)
        (work.get_future() if how == "future" else work).wait()

    assert_says(report_of(PeerLostError, body, layout, gone=[1]), "^rank 1 ")


@pairs
def test_a_group_destroyed_on_one_rank(layout):
    def body(rank):
        group = dist.new_group()
        dist.barrier(group)
        if rank == 1:
            dist.destroy_process_group(group)
        dist.barrier(group if rank == 0 else None)

    assert_says(report_of(PeerLostError, body, layout), "rank 1 .* has destroyed group 1")


@on("aaa", "aab", "abc")
def test_a_rank_may_leave_when_nobody_needs_it(rank):
    pair = dist.new_group([1, 2])
    dist.broadcast(tensor := torch.full((3_000_000,), rank + 1), 0)
    if rank == 0:
        dist.destroy_process_group()
        return
    time.sleep(0.9 * (rank == 1))
    dist.all_reduce(tensor, group=pair)
    assert tensor.eq(2).all()


@pytest.mark.parametrize("absent", [1, 2])
def test_a_rank_that_never_starts_is_named(absent):
    ready = Barrier(3)

    def body(rank, store):
        ready.wait()
        if rank != absent:
            dist.init_process_group(
                "lockstep", store=store, rank=rank, world_size=3, timeout=timedelta(seconds=3)
            )

    assert_says(
        report_of(PeerLostError, body, "aaa", backend=None, gone=[absent]),
        f"^rank {absent} did not join",
    )

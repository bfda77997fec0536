"""Calls and models that do not fit together raise on every rank, and say who did what, where."""

import re
import time

import pytest
import torch
import torch.distributed as dist
from oracle import check, mlp, one_pass
from ranks import (
    on,
    report_of,
    run,
    wrap,
)
from reports import SITE, assert_says, layouts, pairs
from torch import nn

from lockstep import DeadlockError, DivergenceError, MismatchError, PeerLostError


def test_errors_are_dist_errors():
    for error in (MismatchError, DeadlockError, PeerLostError, DivergenceError):
        assert issubclass(error, dist.DistError)


MISMATCHES = {
    "operation": (lambda t, odd: dist.barrier() if odd else dist.all_reduce(t), r"barrier\(\)"),
    "size": (lambda t, odd: dist.all_reduce(t[: 5 if odd else None]), r"float32\[5\]"),
    "dtype": (lambda t, odd: dist.broadcast(t.view(torch.int32) if odd else t, 0), "int32"),
    "root": (lambda t, odd: dist.broadcast(t, 2 * odd), "src=2"),
    "reduce op": (
        lambda t, odd: dist.all_reduce(t, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM),
        "MAX",
    ),
    "async": (lambda t, odd: dist.reduce(t, int(odd), async_op=True).get_future().wait(), "dst=1"),
    "splits": (
        lambda t, odd: dist.all_to_all_single(
            t[: 3 + odd], torch.ones(3), [1 + odd, 1, 1], [1, 1, 1]
        ),
        r"Rank 0 sends 1 elements to rank \d, which expects 2",
    ),
}


@layouts
@pytest.mark.parametrize("kind", MISMATCHES)
@pytest.mark.parametrize(("odd_rank", "count"), [(1, 8), (2, 400_000)])
def test_mismatch_raises_before_any_data_arrives(layout, kind, odd_rank, count):
    call, pattern = MISMATCHES[kind]

    def body(rank):
        tensor = torch.full((count,), rank + 1.0)
        try:
            call(tensor, rank == odd_rank)
        finally:
            assert tensor.eq(rank + 1).all()

    for _ in range(5):  # a report does not wait long for a rank that a busy machine holds up
        report = report_of(MismatchError, body, layout)
        if not re.search("running its own code|has not said", report):
            break
    assert_says(report, pattern, *(rf"\n  ranks? [^(]*{rank}.*{SITE}" for rank in range(3)))


@layouts
@pytest.mark.parametrize("count", [4, 100_000])
@pytest.mark.parametrize("waited", [True, False])
def test_a_send_that_its_receive_does_not_expect(layout, count, waited):
    def body(rank):
        tensor = torch.zeros(3)
        if rank == 0:
            dist.send(torch.ones(count), 2)
        elif rank == 2:
            (dist.recv if waited else dist.irecv)(tensor, 0)
        try:
            for _ in range(100):  # the error may come after a call or two, if nobody waits
                time.sleep(0.1)
                dist.barrier()
        finally:
            assert not tensor.any()

    report = report_of(MismatchError, body, layout)
    assert_says(report, rf"Rank 0 sent float32\[{count}\], and rank 2 expected float32\[3\]")


@pairs
def test_afterwards_every_call_fails_at_once_and_a_new_start_works(layout):
    def body(rank, store):
        options = {"store": store, "rank": rank, "world_size": 2}
        dist.init_process_group("lockstep", **options)
        model, other = wrap(mlp()), dist.new_group()
        queued = [dist.all_reduce(torch.ones(rank + 1), async_op=True)]
        with pytest.raises(MismatchError):
            queued += [dist.barrier(async_op=True) for _ in range(3)]
            queued[-1].wait()
        calls = [lambda: dist.barrier(other), lambda: dist.send(torch.ones(1), 1 - rank)]
        for call in (*calls, lambda: one_pass(model, rank), *(work.wait for work in queued)):
            with pytest.raises(MismatchError, match=r"float32\[2\]"):
                call()
        dist.destroy_process_group()
        dist.init_process_group("lockstep", **options)
        check(wrap(model.module))

    run(body, layout, backend=None)


@pytest.mark.parametrize("waited", [False, True])
@pytest.mark.parametrize("late", [False, True])
def test_a_mismatch_that_nobody_waits_for_is_told_at_the_end(waited, late, capfd):
    def body(rank):
        work = dist.all_reduce(torch.ones(1 + rank), async_op=True)
        while late and not work.is_completed():
            time.sleep(0.01)
        if waited:
            with pytest.raises(MismatchError):
                work.wait()
        dist.destroy_process_group()

    run(body)
    told = capfd.readouterr().err.count("never waited for has failed: ranks 0 and 1 made calls")
    assert told == (0 if waited else 2)


@on("aaa", "aab")
def test_models_that_differ_are_named_and_the_group_stays_usable(rank):
    with pytest.raises(MismatchError, match=r"rank 2 +1.bias is float32\[7\].*" + SITE):
        wrap(nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7) if rank == 2 else nn.Tanh()))
    with pytest.raises(MismatchError, match=r"rank 1 +0.bias is float64\[7\]"):
        wrap(mlp().double() if rank == 1 else mlp())
    model = wrap(mlp())
    if rank == 0:
        model.module.extra = nn.Parameter(torch.ones(2))
    with pytest.raises(MismatchError, match=r"rank 1 +extra is missing"):
        one_pass(model, rank)
    dist.barrier()


@pairs
def test_ranks_that_reach_different_models(layout):
    def body(rank):
        one_pass([wrap(mlp()), wrap(mlp())][rank], rank)

    assert_says(
        report_of(MismatchError, body, layout),
        r"rank 1 +gradient round 1 of Sequential \(model 2\)",
    )

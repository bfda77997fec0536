"""Ranks that wait for each other are told so, and ranks that only seem to are left alone."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from oracle import mlp, one_pass
from ranks import (
    Event,
    all_pids,
    await_waiting,
    report_of,
    run,
    wrap,
)
from reports import SITE, assert_says, layouts, pairs
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from lockstep import DeadlockError, MismatchError, PeerLostError, verify


@pytest.mark.parametrize("layout", ["aaaa", "abcb"])
def test_a_cycle_through_a_round_a_receive_and_a_group(layout):
    def body(rank):
        groups = [dist.new_group(ranks) for ranks in ([0, 1], [0, 2])]
        model = wrap(mlp(), process_group=groups[0]) if rank < 2 else None
        pids = all_pids()
        if rank == 0:
            await_waiting(*pids[1:])
            one_pass(model, rank)
        elif rank == 1:
            dist.irecv(torch.ones(1), 2, tag=4).wait()
        elif rank == 2:
            dist.all_reduce(torch.ones(1), group=groups[1], async_op=True).wait()
        dist.barrier()

    assert_says(
        report_of(DeadlockError, body, layout),
        r"^ranks 0, 1 and 2 are waiting for each other",
        r"rank 0 +gradient round 1 of Sequential on group 1 \(ranks 0 and 1\) +oracle\.py:\d+",
        r"rank 1 +recv\(float32\[1\], src=2, tag=4\).*" + SITE + "body",
        r"rank 2 +all_reduce.*" + SITE + "body",
        r"rank 3 +barrier",
    )


@pairs
@pytest.mark.parametrize("count", [1, 100_000])
def test_tags_that_never_meet(layout, count):
    def body(rank):
        (dist.recv if rank else dist.send)(torch.ones(count), 1 - rank, tag=rank)
        dist.barrier()

    assert_says(report_of(DeadlockError, body, layout), "same tag")


@pairs
def test_a_deadlock_inside_a_communication_hook(layout):
    def body(rank):
        groups = [dist.new_group(), dist.new_group()]
        model = wrap(mlp())
        model.register_comm_hook(groups[rank], default_hooks.allreduce_hook)
        one_pass(model, rank)

    assert_says(report_of(DeadlockError, body, layout), "rank 0 +all_reduce.*group 1")


def future_of_a_sum(group):
    return dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()


def in_a_thread(group):
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: dist.barrier(group)).result()


def beside_a_timer(group):
    threading.Timer(1000, print).start()  # as a progress bar has
    future_of_a_sum(group).wait()


def inside_a_callback(group):
    met = dist.barrier(async_op=True).get_future()
    met.then(lambda _: future_of_a_sum(group).wait()).wait()


SLEEPS = {
    "future": beside_a_timer,
    "chain": lambda group: torch.futures.wait_all(
        [future_of_a_sum(group).then(torch.Future.value)]
    ),
    "callback": inside_a_callback,
    "receive": lambda group: dist.irecv(torch.ones(1), group=group).get_future().wait(),
    "thread": in_a_thread,
}


@pairs
@pytest.mark.parametrize("how", SLEEPS)
def test_a_deadlock_whose_ranks_sleep_outside_their_calls(layout, how):
    def body(rank):
        groups = [dist.new_group(), dist.new_group()]
        with pytest.raises(RuntimeError, match="are waiting for each other") as caught:
            SLEEPS[how](groups[rank])  # a callback's error comes wrapped
        assert_says(str(caught.value), r"rank 0 .*group 1 .*" + SITE, r"rank 1 .*group 2 .*" + SITE)

    run(body, layout)


def test_a_deadlock_of_the_stock_wrapper():
    def body(rank):
        group, model = dist.new_group(), torch.nn.parallel.DistributedDataParallel(mlp())
        one_pass(model, rank) if rank else dist.barrier(group)

    assert_says(report_of(DeadlockError, body), "rank 0 +barrier", "rank 1 +all_reduce")


@pytest.mark.parametrize("waker", ["timer", "busy thread", "process", "signal"])
def test_a_rank_that_something_else_will_wake_is_only_slow(waker):
    woken = Event() if waker == "process" else threading.Event()

    def keep_busy():
        end = time.monotonic() + 1.6
        while time.monotonic() < end:
            pass
        woken.set()

    def body(rank):
        group = dist.new_group()
        if rank == 2:
            time.sleep(1.6)
            woken.set()
        elif rank == 0:
            future = future_of_a_sum(None)
            if waker == "timer":
                threading.Timer(1.6, woken.set).start()
            elif waker == "busy thread":
                threading.Thread(target=keep_busy).start()
            elif waker == "signal":
                signal.signal(signal.SIGALRM, lambda *_: woken.set())
                signal.alarm(2)
            woken.wait()
        dist.barrier(group)
        return (future_of_a_sum(None) if rank else future).wait()[0].item()

    assert run(body, "aaa") == [3, 3, 3]


def test_a_thread_that_is_late_for_its_first_call_while_another_rank_joins_its_own():
    def body(rank):
        group = dist.new_group()
        with ThreadPoolExecutor() as pool:  # as an asynchronous save does
            saved = pool.submit(lambda: (time.sleep(1.8 * (rank == 0)), dist.barrier(group)))
            if rank == 1:
                saved.result()
            dist.barrier()
        saved.result()

    run(body)


@layouts
@pytest.mark.parametrize(
    ("ending", "error"),
    [(dist.barrier, DeadlockError), (dist.destroy_process_group, PeerLostError)],
)
def test_a_rank_that_runs_out_of_batches_is_told_about_join(layout, ending, error):
    def body(rank):
        model = wrap(mlp())
        for _ in range(3 if rank == 2 else 4):
            one_pass(model, rank)
        ending()

    gone = [2] if error is PeerLostError else []
    assert_says(
        report_of(error, body, layout, gone=gone),
        "rank 2",
        "run out of batches",
        r"model\.join\(\)",
    )


def test_a_call_of_the_loop_inside_join_is_explained():
    def body(rank):
        model = wrap(mlp())
        with model.join():
            for _ in range(2 + rank):
                one_pass(model, rank)
                dist.all_reduce(torch.ones(1))

    assert_says(report_of(DeadlockError, body), r"\nRank 0 has run out of batches inside join\(\)")


@pytest.mark.parametrize("other", ["round", "barrier"])
def test_advice_on_backward_is_kept_for_rounds(other):
    def body(rank):
        model = wrap(mlp())
        verify(model) if rank == 0 else one_pass(
            model, rank
        ) if other == "round" else dist.barrier()

    report = report_of(MismatchError if other == "round" else DeadlockError, body)
    assert_says(report, "branch that only some ranks take|inside an `if rank == 0`")
    assert "backward" not in report

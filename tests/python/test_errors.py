"""Each fault raises on every rank, and says who was doing what, where.

The limits on time are generous, because they only tell an error from a hang.
"""

import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from commands import state_of
from oracle import check, mlp, one_pass
from ranks import (
    Barrier,
    Event,
    all_pids,
    await_waiting,
    on,
    outcomes,
    report_of,
    run,
    usual_silence,
    wrap,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from lockstep import DeadlockError, DivergenceError, MismatchError, PeerLostError, verify
from lockstep_cli import status

layouts = pytest.mark.parametrize("layout", ["aaa", "aab"])
pairs = pytest.mark.parametrize("layout", ["aa", "ab"])
SITE = r"test_errors\.py:\d+ in "


def assert_says(report, *patterns):
    for pattern in patterns:
        assert re.search(pattern, report), f"{pattern!r} is not in:\n{report}"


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


@pytest.mark.parametrize("late", [0, 1])
def test_a_slow_start_is_mentioned_once(late, capfd):
    def body(rank, store):
        os.environ["LOCKSTEP_SLOW_SECONDS"] = "0.1"
        ready.wait()
        time.sleep(1.5 * (rank == late))
        dist.init_process_group("lockstep", store=store, rank=rank, world_size=2)

    ready = Barrier(2)
    run(body, backend=None)
    said = re.findall(r"rank (\d) has waited \d+ s for rank (\d) to join", capfd.readouterr().err)
    assert said.count((str(1 - late), str(late))) == 1


@layouts
@pytest.mark.parametrize("monitored", [False, True])
def test_a_timeout_names_who_was_late(layout, monitored):
    raised = Event()

    def body(rank):
        group = dist.new_group([0, 2], timeout=timedelta(seconds=600 if monitored else 0.2))
        dist.barrier()
        if rank != 0:
            raised.wait()
            while True:  # until the report has come
                dist.barrier()
        try:
            limit = timedelta(seconds=0.2)
            dist.monitored_barrier(group, limit) if monitored else dist.barrier(group)
        finally:
            raised.set()

    assert_says(
        report_of(dist.DistBackendError, body, layout), "timeout after .* waiting for rank 2"
    )


@pytest.mark.parametrize("layout", ["aa", "abb"])
def test_a_stopped_rank_is_called_stopped_once_and_is_no_error(layout, capfd):
    ready = Barrier(len(layout))

    def body(rank):
        pids = all_pids()
        ready.wait()
        if rank == 0:
            await_waiting(*pids[2:])
            while state_of(pids[1]) != "T":
                time.sleep(0.01)
            threading.Timer(5, os.kill, (pids[1], signal.SIGCONT)).start()
        elif rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        dist.barrier()

    def before(rank):
        usual_silence(rank)
        os.environ["LOCKSTEP_SLOW_SECONDS"] = "1.5"

    run(body, layout, before=before)
    (line,) = [
        line for line in capfd.readouterr().err.splitlines() if line.startswith("lockstep: rank 0")
    ]
    assert_says(line, r"has waited \d s for rank 1 in barrier\(\).*" + SITE, "rank 1 .* is stopped")


def test_a_long_wait_on_a_future_is_mentioned(capfd):
    def body(rank):
        first, _ = all_pids()
        if rank == 1:
            await_waiting(first, call="all_reduce")
            time.sleep(1.5)
        future_of_a_sum(None).wait()
        rows = [row for board in status._read_boards().values() for row in board]
        assert next(row for row in rows if row["pid"] == first)["waiting_seconds"] > 0.5

    run(body, before=lambda _: os.environ.update(LOCKSTEP_SLOW_SECONDS="0.5"))
    assert_says(capfd.readouterr().err, r"rank 0 has waited \d s for rank 1 in all_reduce.*" + SITE)


@pairs
@pytest.mark.parametrize("where", ["collective", "async", "receive", "round", "start"])
def test_ctrl_c_ends_any_wait(layout, where):
    def body(rank, store):
        def start():
            dist.init_process_group("lockstep", store=store, rank=rank, world_size=2)

        def interrupt():
            time.sleep(0.3) if where == "start" else await_waiting(os.getpid())
            os.kill(os.getpid(), signal.SIGINT)

        if where != "start":
            start()
            model = wrap(mlp())
        if rank == 0:
            threading.Thread(target=interrupt).start()
            {
                "collective": dist.barrier,
                "async": lambda: (
                    work := dist.barrier(async_op=True),
                    time.sleep(0.05),
                    work.wait(),
                ),
                "receive": lambda: dist.recv(torch.ones(1), 1),
                "round": lambda: one_pass(model, 0),
                "start": start,
            }[where]()

    report_of(KeyboardInterrupt, body, layout, backend=None, gone=[1])


@on("aa")
def test_a_handler_of_ctrl_c_that_returns_lets_the_call_go_on(rank):
    heard = []
    signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    first, _ = all_pids()
    if rank == 1:
        await_waiting(first, call="barrier")
        os.kill(first, signal.SIGINT)
        time.sleep(0.1)
    dist.barrier()
    assert heard == [True] * (rank == 0)


@on("aa")
def test_a_handler_of_ctrl_c_that_communicates_is_an_error_and_no_hang(rank):
    signal.signal(signal.SIGINT, lambda *_: dist.all_reduce(torch.ones(1)))
    first, _ = all_pids()
    if rank == 1:
        await_waiting(first, call="barrier")
        os.kill(first, signal.SIGINT)
        return
    with pytest.raises(DeadlockError, match=r"interrupted barrier\(\), and its own all_reduce"):
        dist.barrier()


@on("aa")
def test_a_handler_of_ctrl_c_may_communicate_while_a_helper_makes_the_call(rank):
    signal.signal(signal.SIGINT, lambda *_: dist.all_reduce(total))
    total, (first, _) = torch.ones(1), all_pids()
    if rank == 1:
        await_waiting(first, call="barrier")
        time.sleep(0.3)
        os.kill(first, signal.SIGINT)
        time.sleep(0.3)
    work = dist.barrier(async_op=True)
    if rank == 0:
        await_waiting(first, call="barrier")
    work.wait()
    if rank == 1:
        dist.all_reduce(total)
    assert total == 2

"""Long waits: they are mentioned, and end at the timeout or at Ctrl-C."""

import os
import re
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from commands import state_of
from oracle import mlp, one_pass
from ranks import (
    Barrier,
    Event,
    all_pids,
    await_waiting,
    on,
    report_of,
    run,
    usual_silence,
    wrap,
)
from reports import SITE, assert_says, layouts, pairs

from lockstep import DeadlockError
from lockstep_cli import status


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
        dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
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

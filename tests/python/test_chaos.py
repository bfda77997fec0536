"""Random faults end in an error or in the right result, and random right programs raise nothing.

CHAOS=FIRST:LAST and CALM=OPERATIONS make longer runs.
"""

import os
import random
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from namespaces import Network, needs_namespaces
from operations import SMALL, random_groups, run_operations
from oracle import check, mlp
from ranks import describe, outcomes, run, usual_silence, wrap
from torch import nn

import lockstep

FIRST, LAST = map(int, os.environ.get("CHAOS", "0:36").split(":"))
STEPS = 12
ERRORS = (
    lockstep.MismatchError,
    lockstep.DeadlockError,
    lockstep.PeerLostError,
    lockstep.DivergenceError,
)


def workload(rank, seed, at_step=lambda *_: None):
    """Training and random collectives, with every result checked."""
    groups = random_groups(seed, 2)
    model = wrap(mlp(nn.Linear(7, 7)), bucket_cap_mb=1e-4)
    for step in range(STEPS):
        if at_step(step, model) != "skip":
            check(model, steps=1)
        run_operations([100 * seed + step + 1], groups)
    lockstep.verify(model)
    dist.barrier()


def stop_for(seconds):
    pid = os.getpid()
    if os.fork() == 0:
        os.kill(pid, signal.SIGSTOP)
        time.sleep(seconds)
        os.kill(pid, signal.SIGCONT)
        os._exit(0)


def later(delay, action, *arguments):
    threading.Timer(delay, action, arguments).start()


@pytest.mark.parametrize("seed", range(FIRST, LAST))
def test_a_random_fault(seed):
    chooser = random.Random(seed)
    layout = chooser.choice(["aa", "aaa", "aaaa", "ab", "aab", "abab", "abc"])
    victim, moment = chooser.randrange(len(layout)), chooser.randrange(STEPS)
    delay = chooser.uniform(0, 0.02)  # so that signals strike inside calls too
    faults = {
        "kill": lambda _: later(delay, os.kill, os.getpid(), signal.SIGKILL),
        "stop": lambda _: later(delay, stop_for, chooser.choice([0.05, 0.05, 1.3])),
        "exit": lambda _: os._exit(0),
        "leave": lambda _: (dist.destroy_process_group(), time.sleep(100)),
        "skip": lambda _: "skip",
        "extra call": lambda _: dist.all_reduce(torch.ones(77)),
        "extra step": lambda model: check(model, steps=1),
        "drift": lambda model: next(model.parameters()).data.view(-1)[0].add_(1e-6),
    }
    fault = chooser.choice([*faults, "kill", "kill", "stop"])

    def body(rank):
        workload(
            rank,
            seed,
            lambda step, model: (rank, step) == (victim, moment) and faults[fault](model),
        )

    gone = [victim] if fault in ("kill", "exit", "leave") else []
    results = outcomes(body, layout, gone=gone)
    survivors = [each for rank, each in enumerate(results) if rank not in gone]
    story = f"{fault} on rank {victim} of {layout} at step {moment}\n{describe(results)}"
    for each in survivors:
        if fault == "stop" or (fault == "kill" and each.kind == "returned"):  # it came too late
            assert each.kind == "returned", story
        elif gone:
            assert each.error is lockstep.PeerLostError, story
            assert f"rank {victim} (" in each.value, story
        else:
            assert each.error in ERRORS, story


@needs_namespaces
@pytest.mark.parametrize("seed", range(FIRST // 36, LAST // 36))
def test_a_link_cut_at_a_random_moment(seed):
    chooser = random.Random(seed)
    layout, moment = chooser.choice(["ab", "aab", "aabb"]), chooser.randrange(STEPS // 2)
    with Network() as network:

        def body(rank, store):
            network.enter(layout[rank] == "b")
            dist.init_process_group("lockstep", store=store, rank=rank, world_size=len(layout))
            workload(rank, seed, lambda step, _: (rank, step) == (0, moment) and network.cut())

        results = outcomes(body, layout, backend=None, before=usual_silence)
    for each in results:
        assert each.error is lockstep.PeerLostError, describe(results)
        assert "does not answer" in each.value


@pytest.mark.parametrize("layout", ["aaaaaaaa", "aaabbbcc"])
def test_right_programs_raise_no_alarm(layout):
    count = int(os.environ.get("CALM", "240")) // 2

    def body(rank):
        def work(thread, groups):
            dawdler = random.Random(10 * rank + thread)

            def dawdle(_seed):  # now and then for long enough to be looked into
                if (luck := dawdler.random()) < 0.01:
                    time.sleep(1.3 if luck < 0.0002 else dawdler.uniform(0, 0.04))

            run_operations(
                range(1 + thread * count, 1 + (thread + 1) * count), groups, SMALL, dawdle
            )
            finished.append(thread)

        finished, groups = [], [random_groups(seed, 4) for seed in range(2)]
        second = threading.Thread(target=work, args=(1, groups[1][1:]))
        second.start()
        work(0, groups[0])
        second.join()
        assert sorted(finished) == [0, 1]

    run(body, layout, seconds=120 + count / 10)

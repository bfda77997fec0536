"""Jobs that are killed, restarted and told to stop. KILLS sets the number of kills."""

import gzip
import os
import random
import re
import signal
import sys
import time
from pathlib import Path

import pytest
from commands import LOCKSTEP, TRAINING, finish, free_port, launch, leftovers, script, start

JOB = str(Path(__file__).with_name("scripts") / "resumable.py")
KILLS = int(os.environ.get("KILLS", "8"))
KILLS_PER_JOB = 4


def steps_of(folder, rank=0):
    """The time, the restarts, the step and the process of each step so far."""
    log = folder / f"rank{rank}"
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [(float(when), *map(int, rest)) for when, *rest in map(str.split, lines)]


def await_step(folder, wanted, rank=0):
    deadline = time.monotonic() + 90
    while not (found := [step for step in steps_of(folder, rank) if wanted(*step)]):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return found[0]


def kill_after_restart(folder, restarts, draw):
    """Returns when that was."""
    rank = draw.randrange(2)
    *_, pid = await_step(folder, lambda _, count, *rest: count == restarts, rank)
    time.sleep(draw.uniform(0, 0.08))
    os.kill(pid, signal.SIGKILL)
    return time.monotonic()


def ends(result):
    return re.findall(r"ended at .*", result.stdout)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    result = launch("run", "-n", "2", JOB, tmp_path_factory.mktemp("job"))
    assert len(ends(result)) == 2, result.stderr
    return ends(result)


@pytest.mark.parametrize("seed", range(KILLS // KILLS_PER_JOB))
def test_a_job_that_is_killed_ends_with_the_same_bits(tmp_path, undisturbed, seed):
    command = [*LOCKSTEP, "run", "-n", "2", f"--max-restarts={KILLS_PER_JOB}", JOB, tmp_path]
    job = start(command, FAULTS=str(KILLS_PER_JOB))
    draw = random.Random(seed)
    for restarts in range(KILLS_PER_JOB):
        kill_after_restart(tmp_path, restarts, draw)
    result = finish(job)
    assert (result.returncode, ends(result)) == (0, undisturbed), result.stderr
    assert len(re.findall(r"rank \d ended by signal 9", result.stderr)) == KILLS_PER_JOB
    assert f"restart {KILLS_PER_JOB} of {KILLS_PER_JOB}" in result.stderr
    assert len(os.listdir(tmp_path / "saved")) == 2
    assert not leftovers({step[-1] for rank in (0, 1) for step in steps_of(tmp_path, rank)})


@pytest.mark.parametrize("target", ["launcher", "one rank", "agent", "shell"])
def test_sigterm_stops_all_ranks_at_one_step_and_the_job_resumes(tmp_path, undisturbed, target):
    command = [*LOCKSTEP, "run", "-n", "2", "--max-restarts=3", JOB, tmp_path]
    agent = ["--local-ranks-filter=0,1"] if target == "agent" else []
    shell = ["sh", "-c", '"$@"; true', "-", sys.executable] if target == "shell" else []
    job = start([*command[:-2], *agent, *shell, *command[-2:]], FAULTS="1")
    *_, pid = await_step(tmp_path, lambda *_: True, rank=1)
    os.kill(pid if target == "one rank" else job.pid, signal.SIGTERM)
    result = finish(job)
    first, second = re.findall(r"stopped at \d+", result.stdout)
    assert first == second
    assert agent or shell or result.returncode == 0
    assert max(os.listdir(tmp_path / "saved")).endswith("-step-" + first.split()[-1])
    if target != "launcher":
        return
    assert ends(finish(start(command))) == undisturbed
    assert [step for _, _, step, _ in steps_of(tmp_path)] == list(range(1, 61))


@pytest.mark.parametrize(
    ("fault", "attempts", "words"),
    [
        ("assert rank == 0, 'flaky'; step()", 3, "AssertionError: flaky"),
        ("dist.all_reduce(torch.zeros(1 + rank))", 1, "MismatchError"),
        (
            "dist.all_reduce(torch.zeros(1 + rank), async_op=True).get_future()"
            ".then(lambda done: done.wait()).wait() if rank else dist.barrier()",
            1,
            "RuntimeError: Got the following",
        ),
        ("step() if rank else dist.barrier()", 1, "DeadlockError"),
        ("model.module.bias.data += rank; lockstep.verify(model)", 1, "DivergenceError"),
        ("os.kill(os.getppid(), signal.SIGTERM); time.sleep(60)", 1, "signal 15"),
    ],
)
def test_only_what_may_not_recur_is_retried(tmp_path, fault, attempts, words):
    begin = "rank or print('attempt', os.environ['TORCHELASTIC_RESTART_COUNT']); dist.barrier()\n"
    result = launch("run", "-n", "2", "--max-restarts=2", script(tmp_path, TRAINING, begin, fault))
    assert result.returncode != 0
    assert re.findall(r"attempt (\d)", result.stdout) == list(map(str, range(attempts)))
    assert result.stderr.count(words) == attempts


def test_the_elastic_agent_restarts_and_takes_on_another_host(tmp_path):
    agent = [*LOCKSTEP, "run", "--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d"]
    agent += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1", "--rdzv-id=job"]
    agent += ["--rdzv-conf=last_call_timeout=1", JOB, tmp_path]
    hosts = [start(agent, LOCKSTEP_HOST_ID="a", EPOCHS="1000000", WORKERS="0")]
    try:
        await_step(tmp_path, lambda _, restarts, step, pid: step > 10)
        hosts.append(start(agent, LOCKSTEP_HOST_ID="b", EPOCHS="1000000", WORKERS="0"))
        *_, joined_at, pid = await_step(tmp_path, lambda *_: True, rank=1)
        assert joined_at > 10
        await_step(tmp_path, lambda _, restarts, step, pid: step > joined_at + 6, rank=1)
        os.kill(pid, signal.SIGKILL)
        *_, resumed_at, _ = await_step(tmp_path, lambda *step: step[-1] != pid, rank=1)
        assert resumed_at > joined_at
    finally:
        for host in hosts:
            host.terminate()
        for host in hosts:
            finish(host)


def test_a_failed_rank_still_runs_its_exit_handlers_and_writes_its_files(tmp_path):
    body = f"""
        import atexit, gzip
        os.chdir({str(tmp_path)!r})
        atexit.register(print, "handler", end="")
        packed = gzip.open("packed", "wt")
        torch.kept = open("kept", "w")
        for file in (packed, torch.kept):
            file.write("all of it")
        raise ValueError
    """
    assert launch("run", "--max-restarts=1", script(tmp_path, body)).stdout == "handler" * 2
    assert gzip.decompress((tmp_path / "packed").read_bytes()) == b"all of it"
    assert (tmp_path / "kept").read_text() == "all of it"


def test_under_nohup_a_hangup_is_no_request_to_stop(tmp_path):
    body = "os.kill(os.getppid(), signal.SIGHUP); time.sleep(0.3); sys.exit(3)"
    result = finish(start(["nohup", *LOCKSTEP, "run", "--max-restarts=1", script(tmp_path, body)]))
    assert "restart 1 of 1" in result.stderr


@pytest.mark.parametrize(
    ("stubborn", "status"),
    [
        ("trap '' TERM; kill $PPID; sleep 999", 137),
        ("(trap '' TERM; kill $PPID; sleep 999); true", 143),
    ],
)
def test_what_does_not_stop_is_killed_at_the_shutdown_timeout(stubborn, status):
    command = [*LOCKSTEP, "run", "--shutdown-timeout=1", "sh", "-c", stubborn]
    assert finish(start(command), 25).returncode == status

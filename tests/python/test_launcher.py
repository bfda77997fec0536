"""The `lockstep` command, and the example."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest
import torch
from commands import (
    LOCKSTEP,
    REPORTING,
    TRAINING,
    assert_trained,
    finish,
    launch,
    leftovers,
    script,
    start,
)

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "train_lm.py")
FOREVER = """
step()
os.write(1, f"{rank} {os.getpid()} {os.environ['MASTER_PORT']}\\n".encode())
while True:
    time.sleep(0.05 * (rank == 1))
    step()
"""


@pytest.fixture
def job(tmp_path):
    """Three ranks that train for ever, with rank 1 the slowest."""
    (tmp_path / "scratch").mkdir()
    path = script(tmp_path, TRAINING, FOREVER)
    process = start([*LOCKSTEP, "run", "-n", "3", path], TMPDIR=str(tmp_path / "scratch"))
    lines = sorted(process.stdout.readline().split() for _ in range(3))
    process.pids, process.port = [int(line[1]) for line in lines], int(lines[0][2])
    yield process
    process.kill()
    process.communicate()
    assert not leftovers(process.pids)
    assert not [path for path in (tmp_path / "scratch").rglob("*") if path.is_file()]


def test_runs_a_script_with_its_arguments_and_sums_up(tmp_path):
    (tmp_path / "neighbour.py").write_text("")
    checks = """
    import neighbour
    assert sys.argv[1:] == ["-n", "a b", "--help"] and __name__ == "__main__"
    assert torch.get_num_threads() == max(1, len(os.sched_getaffinity(0)) // 3)
    dist.all_gather_object(draws := [None] * 3, torch.rand(1).item())
    assert len(set(draws)) == 3
    step()
    """
    result = launch(
        "run", "-n", "3", script(tmp_path, TRAINING, checks, REPORTING), "-n", "a b", "--help"
    )
    assert_trained([result], 3)
    assert re.fullmatch(
        r"lockstep: 2 rounds, 24 B averaged, [\d.]+% of .* synchronising.*\n", result.stderr
    )


@pytest.mark.parametrize(
    ("fault", "status", "last_words"),
    [
        ("sys.exit(7)", 7, "lockstep: rank 1 exited with status 7"),
        (
            "os.kill(os.getpid(), signal.SIGKILL)",
            137,
            "lockstep: rank 1 ended by signal 9 (Killed)",
        ),
        ("raise ValueError('no {such} luck')", 1, "ValueError: no {such} luck"),
        ("dist.barrier()", 1, "inside an `if rank == 1` block?"),
    ],
)
def test_the_root_cause_comes_once_and_last(tmp_path, fault, status, last_words):
    result = launch("run", "-n", "3", script(tmp_path, TRAINING, f"if rank == 1: {fault}\nstep()"))
    assert result.returncode == status
    assert result.stderr.rstrip().endswith(last_words)
    assert result.stderr.count("Traceback") == 1
    assert "runpy" not in result.stderr


def test_a_daemon_thread_in_a_call_does_not_spoil_the_exit(tmp_path):
    daemon = """
    import threading
    receive = lambda: dist.recv(torch.ones(1), 1 - rank)
    threading.Thread(target=receive, daemon=True).start()
    time.sleep(0.1)
    """
    assert_trained([launch("run", "-n", "2", script(tmp_path, TRAINING, daemon, REPORTING))], 2)


def test_ranks_that_do_not_notice_a_failure_are_ended(tmp_path):
    result = launch(
        "run",
        "-n",
        "2",
        script(tmp_path, "sys.exit(3) if os.environ['RANK'] == '1' else time.sleep(999)"),
    )
    assert (result.returncode, result.stderr) == (3, "lockstep: rank 1 exited with status 3\n")


@pytest.mark.parametrize("victim", [0, 2, "launcher"])
def test_nothing_is_left_after_kill_9(job, victim):
    os.kill(job.pid if victim == "launcher" else job.pids[victim], signal.SIGKILL)
    assert finish(job).returncode in (137, -9)


def test_signals_are_passed_on(job):
    job.send_signal(signal.SIGINT)
    result = finish(job)
    assert result.returncode == 130
    assert result.stderr.rstrip().endswith("stopped at Ctrl-C")


def test_listens_on_loopback_only_and_status_finds_the_straggler(job):
    tables = (Path(f"/proc/net/{name}") for name in ("tcp", "tcp6"))
    rows = [
        line.split()
        for table in tables
        if table.exists()
        for line in table.read_text().splitlines()
    ]
    listening = [row[1] for row in rows if row[3] == "0A" and row[1].endswith(f":{job.port:04X}")]
    assert listening == [f"0100007F:{job.port:04X}"]

    jobs = json.loads(launch("status", "--json").stdout)["jobs"]
    (ours,) = [each for each in jobs if [rank["pid"] for rank in each["ranks"]] == job.pids]
    assert ours["straggler"] == 1
    for rank in ours["ranks"]:
        assert rank["rounds"] > 0 < rank["rounds_per_second"]
        assert re.fullmatch(r"my script\.py:\d+ in step", rank["site"])
    os.kill(job.pids[1], signal.SIGSTOP)
    table = launch("status").stdout
    assert re.search(rf"0 +{job.pids[0]} .*gradient round \d+ of Linear +my script", table)
    assert re.search(rf"1 +{job.pids[1]} .*stopped", table)
    assert "straggler: rank 1" in table


def test_trace(tmp_path):
    odd = """
    model = lockstep.DistributedDataParallel(type('"</script>\\\\', (torch.nn.Linear,), {})(2, 1))
    step()
    dist.barrier()
    """
    trace = tmp_path / "trace.json"
    trace.write_text("an earlier and much longer trace" * 1000)
    assert (
        launch("run", "-n", "2", "--trace", str(trace), script(tmp_path, TRAINING, odd)).returncode
        == 0
    )
    spans = {
        (e["pid"], e["name"]) for e in json.loads(trace.read_text())["traceEvents"] if e.get("dur")
    }
    for rank in range(2):
        assert {(rank, "barrier()"), (rank, 'gradient round 1 of "</script>\\ (model 2)')} <= spans


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "-n", "0", EXAMPLE], "needs a number from 1 to 256"),
        (["run", "-n", "2", "missing.py"], "there is no file 'missing.py'"),
        (["run", "--trace", "/no/such/folder/trace.json", EXAMPLE], "cannot write the trace"),
    ],
)
def test_mistakes_get_one_clear_line(arguments, message):
    result = launch(*arguments)
    assert result.returncode != 0
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_another_pytorch_is_refused_in_one_sentence():
    result = finish(
        start([sys.executable, "-c", "import torch; torch.__version__ = '9.9.9'; import lockstep"])
    )
    built = re.escape(torch.__version__)
    assert re.fullmatch(
        rf"ImportError: Lockstep was built for PyTorch {built}, .*9\.9\.9.*",
        result.stderr.splitlines()[-1],
    )


def test_the_example_learns():
    result = launch("run", "-n", "2", EXAMPLE, "--steps", "40")
    losses = [float(loss) for loss in re.findall(r"validation loss ([\d.]+)", result.stdout)]
    assert losses[-1] < losses[0] - 1
    assert "replicas are identical" in result.stdout
    assert "40 rounds" in result.stderr


@pytest.mark.parametrize(("content", "message"), [(None, "No such file"), ("", "is empty")])
def test_the_example_refuses_a_bad_file_in_one_line(tmp_path, content, message):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_text(content)
    result = launch("run", "-n", "2", EXAMPLE, "--text", str(path))
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert message in line

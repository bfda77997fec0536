"""The `lockstep` command."""

import contextlib
import fcntl
import json
import os
import re
import select
import signal
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest
import torch
from commands import (
    LOCKSTEP,
    REPORTING,
    TRAINING,
    assert_trained,
    finish,
    free_port,
    launch,
    leftovers,
    script,
    start,
)
from ranks import await_waiting

from lockstep_cli import cores, main

FOREVER = """
step()
os.write(1, f"{rank} {os.getpid()} {os.environ['MASTER_PORT']}\\n".encode())
while True:
    time.sleep(0.05 * (rank == 1))
    dist.barrier()
    step()
"""


@pytest.fixture
def job(tmp_path):
    """Three ranks that train for ever, with rank 1 the slowest."""
    (tmp_path / "scratch").mkdir()
    path = script(tmp_path, TRAINING, FOREVER)
    process = start(
        [*LOCKSTEP, "run", "-n", "3", "--no-tag", path], TMPDIR=str(tmp_path / "scratch")
    )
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
    assert torch.get_num_threads() == int(os.environ["OMP_NUM_THREADS"])
    assert torch.get_num_threads() <= max(1, os.cpu_count() // 3)
    dist.all_gather_object(draws := [None] * 3, torch.rand(1).item())
    assert len(set(draws)) == 3
    step()
    """
    result = launch(
        "run", "-n", "3", script(tmp_path, TRAINING, checks, REPORTING), "-n", "a b", "--help"
    )
    assert_trained([result], 3)
    assert sorted(result.stdout.splitlines()) == [f"[{rank}] {rank} of 3: 1.0" for rank in range(3)]
    _, summary = result.stderr.splitlines()
    assert re.fullmatch(
        r"\[0\] lockstep: 2 rounds, 24 B averaged, [\d.]+% of .* synchronising.*", summary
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
    assert result.stderr.count("Traceback") <= 1  # ranks that notice too late are only ended
    assert "runpy" not in result.stderr


def test_the_error_of_a_rank_that_cleans_up_for_long_is_the_cause(tmp_path):
    faults = """
    try:
        assert rank == 0, "my own"
        step()
    except dist.DistError:
        sys.exit(3)
    finally:
        dist.destroy_process_group()
        time.sleep(4 * rank)
    """
    result = launch("run", "-n", "2", script(tmp_path, TRAINING, faults))
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, "AssertionError: my own")


def test_errors_in_chains(tmp_path):
    faults = """
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        try:
            assert rank != 2, "my own"
            step()
        finally:
            dist.barrier()
    try:
        open("no checkpoint yet")
    except OSError:
        try:
            dist.all_reduce(torch.ones(1 + rank))
        except dist.DistError as error:
            raise RuntimeError(f"wrapped on {rank}") from error
    """
    result = launch("run", "-n", "3", "--max-restarts=2", script(tmp_path, TRAINING, faults))
    first, second = re.split(r"lockstep: restart \d of 2", result.stderr)
    assert re.findall(r"rank \d failed|AssertionError: my own", first) == [
        "rank 2 failed",
        "AssertionError: my own",
    ]
    assert second.count("RuntimeError: wrapped on") == 1


@pytest.mark.parametrize(
    ("shell", "tracebacks"), [([], 1), (["sh", "-c", '"$@"; exit $?', "-"], 2)]
)
def test_the_root_cause_of_a_command_that_starts_python(tmp_path, shell, tracebacks):
    path = script(tmp_path, TRAINING, "dist.all_reduce(torch.ones(1 + rank))")
    result = launch("run", "-n", "2", "--max-restarts=1", *shell, sys.executable, path)
    assert (result.returncode, result.stderr.count("Traceback")) == (1, tracebacks)
    assert "restart" not in result.stderr
    _, last = result.stderr.split(" failed:\n")
    assert re.search(r"(?s)MismatchError: .*float32\[2\].* have to be equal too.\n$", last)


def test_a_daemon_thread_in_a_call_does_not_spoil_the_exit(tmp_path):
    daemon = """
    import threading
    receive = lambda: dist.recv(torch.ones(1), 1 - rank)
    threading.Thread(target=receive, daemon=True).start()
    time.sleep(0.1)
    """
    assert_trained([launch("run", "-n", "2", script(tmp_path, TRAINING, daemon, REPORTING))], 2)


def test_a_script_ends_as_it_does_under_python(tmp_path):
    ending = """
    import atexit, pickle, threading
    class Net: pass
    left_open = open(sys.argv[1], "w")
    left_open.write("never closed")
    atexit.register(lambda: print(len(pickle.dumps(Net())) > 0))
    threading.Timer(3.5, print, ["saved"]).start()
    raise ValueError("late")
    """
    result = launch("run", "--log-dir", tmp_path, script(tmp_path, ending), tmp_path / "data")
    assert (result.stdout, (tmp_path / "data").read_text()) == ("saved\nTrue\n", "never closed")
    assert (tmp_path / "rank0.log").read_text().endswith("ValueError: late\n")


def test_many_ranks_under_a_low_limit_of_open_files():
    command = ["prlimit", "--nofile=64:", *LOCKSTEP, "run", "-n", "40", "echo", "here"]
    result = finish(start(command))
    assert (result.returncode, result.stdout.count("here")) == (0, 40), result.stderr


def test_the_first_executable_to_fail_gives_the_status():
    ranks = "[ $RANK = 1 ] && exit 7; trap 'exit 1' TERM; sleep 99 & wait"
    assert launch("run", "-n", "2", "sh", "-c", ranks).returncode == 7


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_what_a_rank_has_started_dies_with_the_launcher(number):
    process = start(
        [*LOCKSTEP, "run", "-n", "2", "--no-tag", "sh", "-c", "sleep 999 >&- 2>&- & echo $!; wait"]
    )
    pids = [int(process.stdout.readline()) for _ in range(2)]
    process.send_signal(number)
    finish(process)
    assert not leftovers(pids)


def test_ranks_that_do_not_notice_a_failure_are_ended(tmp_path):
    result = launch(
        "run",
        "-n",
        "2",
        script(tmp_path, "sys.exit(3) if os.environ['RANK'] == '1' else time.sleep(999)"),
    )
    assert result.returncode == 3
    assert result.stderr.splitlines()[1:] == ["lockstep: rank 1 exited with status 3"]


@pytest.mark.parametrize("victim", [0, "launcher"])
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

    for _ in range(5):  # on a busy machine, any rank may be the slowest for a second
        jobs = json.loads(launch("status", "--json").stdout)["jobs"]
        (ours,) = [each for each in jobs if [rank["pid"] for rank in each["ranks"]] == job.pids]
        if ours["straggler"] == 1 and all(rank["rounds_per_second"] for rank in ours["ranks"]):
            break
    assert ours["straggler"] == 1
    for rank in ours["ranks"]:
        assert rank["rounds"] > 0 < rank["rounds_per_second"]
        assert re.fullmatch(r"my script\.py:\d+ in \S+", rank["site"])
    os.kill(job.pids[1], signal.SIGSTOP)
    await_waiting(job.pids[0], job.pids[2])
    (table,) = [
        each for each in launch("status").stdout.split("\n\n") if f" {job.pids[0]} " in each
    ]
    assert re.search(rf"0 +{job.pids[0]} .*(round \d+ of Linear|barrier.*group) +my script", table)
    assert re.search(rf"1 +{job.pids[1]} .*stopped", table)
    assert re.fullmatch(r"(?s)[^\n]*lockstep run -n 3 .*straggler: rank 1\s*", table)


def test_trace(tmp_path):
    odd = """
    model = lockstep.DistributedDataParallel(type('"</script>\\\\', (torch.nn.Linear,), {})(2, 1))
    step()
    def finish():
        threading.main_thread().join()
        dist.barrier()
        time.sleep(1)
        os._exit(0)
    import threading
    threading.Thread(target=finish).start()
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
        (["run", "-n", "0", __file__], "needs a number from 1 to 256"),
        (["run", "-n", "2", "missing.py"], "'missing.py' is neither a file nor a command"),
        (["run", "--nnodes", "two", __file__], "needs a number of hosts"),
        (["run", "/usr"], "'/usr' is neither"),
        (["run", "-n", "2"], "name a script"),
        (["run", "--node-rank", "1", __file__], "--node-rank 1 needs --nnodes"),
        (["run", "--log-dir", "/dev/null/logs", __file__], "cannot keep logs"),
        (["run", "--trace", "/no/such/folder/trace.json", __file__], "cannot write the trace"),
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


def test_the_variables_are_torchruns(tmp_path):
    def variables(*launcher):
        flags = [
            "--nproc_per_node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
            "--no-python",
        ]
        result = finish(start([*launcher, *flags, "sh", "-c", f"env > '{tmp_path}'/$RANK"]))
        assert result.returncode == 0, result.stderr
        return dict(line.partition("=")[::2] for line in (tmp_path / "1").read_text().splitlines())

    ours = variables(*LOCKSTEP, "run")
    theirs = variables(sys.executable, "-m", "torch.distributed.run")
    documented = re.compile(r"RANK|WORLD_SIZE|ROLE_NAME|MASTER_ADDR|RESTART")
    assert {
        name: ours.get(name) for name in theirs if documented.search(name)
    }.items() <= theirs.items()
    assert {"MASTER_PORT", "TORCHELASTIC_RUN_ID", "OMP_NUM_THREADS"} <= ours.keys()


def test_a_module_an_executable_and_a_script_that_must_import_pytorch_itself_all_at_once(tmp_path):
    path = script(tmp_path, TRAINING, REPORTING)
    (tmp_path / "trainer.py").write_text(Path(path).read_text())
    first = tmp_path / "first.py"
    lines = [
        "import os, sys",
        "assert 'torch' not in sys.modules",
        "os.environ.update(OMP_NUM_THREADS='1')",
    ]
    first.write_text("\n".join([*lines, Path(path).read_text()]))
    run = ["env", "-C", tmp_path, *LOCKSTEP, "run", "-n", "2"]
    jobs = [
        start([*run, *program])
        for program in (["-m", "trainer"], ["env", sys.executable, path], ["--trace=trace", first])
    ]
    for result in map(finish, jobs):
        assert_trained([result], 2)
        assert "1 rounds" in result.stderr
    assert "gradient round 1" in (tmp_path / "trace").read_text()


def test_logs_and_a_terminal(tmp_path):
    talk = """
    lockstep.init()
    rank = dist.get_rank()
    print("width", os.get_terminal_size().columns)
    def say(speaker, number, text, file):
        while rank == speaker and not os.path.exists(f"{sys.argv[1]}/{number}"):
            time.sleep(0.01)
        print(text * (rank == speaker), end="", file=file, flush=True)
    say(0, 0, "\\r50%", sys.stderr)
    say(1, 1, "news 50\\n", sys.stdout)
    say(0, 2, "\\r100%", sys.stderr)
    say(1, 3, "news 100\\n", sys.stdout)
    say(0, 4, "\\n", sys.stderr)
    """
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 200, 0, 0))
    command = [*LOCKSTEP, "run", "-n", "2", "--log-dir", tmp_path, script(tmp_path, talk), tmp_path]
    process = subprocess.Popen(command, stdout=theirs, stderr=theirs)
    os.close(theirs)
    cues = [rb"width.*width", b"50%", b"news 50", b"100%", b"news 100"]
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while select.select([terminal], [], [], 100)[0] and (data := terminal.read(4096)):
            shown += data
            for number, cue in enumerate(cues):
                if re.search(cue, shown, re.DOTALL):
                    (tmp_path / str(number)).touch()
    assert finish(process, 10).returncode == 0
    # What a person sees: a carriage return starts the line anew.
    screen = [
        line.rpartition("\r")[2].replace("\x1b[K", "") for line in shown.decode().split("\r\n")
    ]
    assert sorted(screen[1:3]) == ["[0] width 196", "[1] width 196"]
    assert screen[3:6] == ["[1] news 50", "[1] news 100", "[0] 100%"]
    assert (tmp_path / "rank1.log").read_text() == "width 196\nnews 50\nnews 100\n"


@pytest.mark.parametrize(
    ("files", "usable", "bound"),
    [
        ({}, 8, [{0, 1, 2, 3}] * 2 + [{4, 5, 6, 7}] * 2),
        ({"sys/fs/cgroup/job/cpu.max": "350000 100000"}, 3, None),
        (
            {
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            1,
            None,
        ),
        ({"dev/nvidiactl": ""}, 8, None),
        ({"sys/devices/system/node/node1/cpulist": "4-6"}, 8, None),
    ],
)
def test_cores_quotas_and_numa_nodes(files, usable, bound, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    machine = {
        "proc/self/cgroup": "3:memory:/\n2:cpu:/\n0::/job/step\n",
        "sys/fs/cgroup/job/step/cpu.max": "max 100000",
        "sys/devices/system/node/node0/cpulist": "0-2,3",
        "sys/devices/system/node/node1/cpulist": "4-7",
    }
    for name, text in (machine | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (cores.usable(tmp_path), cores.bindings(4, tmp_path)) == (usable, bound)
    assert cores.bindings(3, tmp_path) is None


def test_ranks_are_told_of_a_quota_of_fewer_cores(tmp_path):
    launcher = "from lockstep_cli import cores, main; cores.quota = lambda *_: 1.5; main.main()"
    checks = "assert (torch.get_num_threads(), os.environ['LOCKSTEP_CROWDED']) == (1, '1')"
    path = script(tmp_path, TRAINING, checks, REPORTING)
    assert_trained([finish(start([sys.executable, "-c", launcher, "run", "-n", "2", path]))], 2)


def test_auto_is_a_rank_for_each_gpu_or_else_for_each_core(monkeypatch):
    monkeypatch.setattr(cores, "_has_gpu_driver", lambda _: True)
    assert cores.gpus() == torch.cuda.device_count()
    monkeypatch.setattr(cores, "usable", lambda: 64)
    for gpus, expected in ((8, [8, 64]), (0, [64, 64])):
        monkeypatch.setattr(cores, "gpus", lambda gpus=gpus: gpus)
        assert [main._rank_count(word) for word in ("auto", "cpu")] == expected


def test_status_into_a_pipe_that_has_closed():
    process = start([*LOCKSTEP, "status", "--json"])
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", -signal.SIGPIPE)

"""Running the `lockstep` command and other launchers, as a user would."""

import contextlib
import os
import random
import re
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

LOCKSTEP = [str(Path(sys.executable).with_name("lockstep"))]
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}
PRELUDE = """
import os, signal, sys, time
import torch, torch.distributed as dist, lockstep
"""
TRAINING = """
lockstep.init()
rank = dist.get_rank()
model = lockstep.DistributedDataParallel(torch.nn.Linear(2, 1))
def step():
    model.zero_grad()
    model(torch.full((1, 2), float(rank))).sum().backward()
"""
#: Prints "RANK of SIZE: MEAN OF THE RANKS" in one write.
REPORTING = """
step()
os.write(1, f"{rank} of {dist.get_world_size()}: {model.module.weight.grad[0, 0]}\\n".encode())
"""


def script(folder, *parts):
    path = folder / "my script.py"
    path.write_text(PRELUDE + "".join(textwrap.dedent(part) for part in parts))
    return str(path)


def start(command, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    return subprocess.Popen(command, env=environment | variables, text=True, **pipes)


def finish(process, seconds=120):
    try:
        out, err = process.communicate(timeout=seconds)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def launch(*arguments, **variables):
    return finish(start([*LOCKSTEP, *arguments], **variables))


def assert_trained(results, size):
    assert [result.returncode for result in results] == [0] * len(results), results
    lines = sorted(re.findall(r"\d+ of \d+: \S+", "".join(result.stdout for result in results)))
    assert lines == [f"{rank} of {size}: {(size - 1) / 2}" for rank in range(size)]


def free_port():
    """Below the ports that the kernel hands out, so that nobody takes it before it is used."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    for port in random.SystemRandom().sample(range(500), 500):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", 10_000 + 500 * worker + port))
            return str(probe.getsockname()[1])
    raise OSError("no free port")


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def is_running(pid):
    try:
        return state_of(pid) != "Z"
    except OSError:
        return False


def leftovers(pids, seconds=10):
    """Those processes that go on running, and any socket or file of Lockstep's."""
    deadline = time.monotonic() + seconds
    while (running := list(filter(is_running, pids))) and time.monotonic() < deadline:
        time.sleep(0.02)
    files = [name for name in os.listdir("/dev/shm") if "lockstep" in name]
    return running + files

"""Sharing this machine's cores and GPUs among the ranks."""

import contextlib
import math
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path("/")


def usable(root: Path = ROOT) -> int:
    """The physical cores that this process may run on, and no more than its container's quota."""
    cpus = root / "sys/devices/system/cpu"
    cores = {_read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in _allowed()}
    return max(1, math.floor(min(len(cores), quota(root))))


def bindings(ranks: int, root: Path = ROOT) -> list[set[int]] | None:
    """The CPUs for each rank, or None if binding them could do harm.

    A rank is bound to a NUMA node and never to single cores, which its DataLoader workers or a
    second job would have to share while others stood idle. Even that is done only if the ranks
    divide evenly among equal nodes, and no quota or GPU says that the choice is not ours.
    """
    lists = sorted((root / "sys/devices/system/node").glob("node[0-9]*/cpulist"))
    nodes = [cpus for each in lists if (cpus := _parse_list(_read(each)) & _allowed())]
    even = len(nodes) > 1 and ranks % len(nodes) == 0 and len(set(map(len, nodes))) == 1
    if not even or _has_gpu_driver(root) or quota(root) < len(_allowed()):
        return None
    return [nodes[rank * len(nodes) // ranks] for rank in range(ranks)]


def gpus() -> int:
    """Asks in another process: one that has used the driver cannot fork ranks that use it."""
    if not _has_gpu_driver(ROOT):
        return 0
    question = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.check_output(question, env=os.environ | {"LOCKSTEP": "0"}).split()[-1])


def _has_gpu_driver(root: Path) -> bool:
    return any((root / "dev" / name).exists() for name in ("nvidiactl", "kfd", "dxg"))


def _allowed() -> set[int]:
    return os.sched_getaffinity(0)


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""


def _parse_list(text: str) -> set[int]:
    """Such as "0-3,8"."""
    spans = [part.split("-") for part in text.split(",") if part]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def quota(root: Path = ROOT) -> float:
    """In cores: the tightest limit of this process's control group and those above it."""
    limits = [math.inf]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        for each in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controllers / str(each).lstrip("/")
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            numbers = " ".join(_read(folder / name) for name in files).split()
            if len(numbers) == 2 and numbers[0].isdecimal():
                limits.append(int(numbers[0]) / int(numbers[1]))
    return min(limits)

"""lockstep status: what every rank of this user's jobs on this host is doing.

A job publishes nothing for this. Its shared memory is opened through /proc, which the kernel allows
to the same user only.
"""

import argparse
import contextlib
import json
import os
import shlex
import signal
import sys
import time
from pathlib import Path
from typing import Any

from lockstep._extension import core

from .text import table

_INTERVAL = 1.0
_CLEAR = "\x1b[H\x1b[2J"

Ranks = list[dict[str, Any]]


def main(options: argparse.Namespace) -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    live = sys.stdout.isatty() and not (options.json or options.once)
    before, then = _read_boards(), time.monotonic()
    while True:
        time.sleep(_INTERVAL if before else 0)
        boards, now = _read_boards(), time.monotonic()
        jobs = [
            _describe(ranks, before.get(key, ranks), now - then) for key, ranks in boards.items()
        ]
        if options.json:
            print(json.dumps({"jobs": jobs}, indent=2))
        elif jobs:
            print(_CLEAR * live + "\n\n".join(map(_format, jobs)), flush=True)
        else:
            print("No Lockstep job of yours is running on this host.")
        if not (live and jobs):
            return 0
        before, then = boards, now


def _read_boards() -> dict[int, Ranks]:
    """By the inode of each job's shared memory."""
    boards: dict[int, Ranks] = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # processes and descriptors come and go
            if process.stat().st_uid != os.geteuid():
                continue
            for link in (process / "fd").iterdir():
                # A RuntimeError is a job that is still starting, or that runs another version.
                with contextlib.suppress(OSError, RuntimeError):
                    if (
                        os.readlink(link) == "/memfd:lockstep (deleted)"
                        and link.stat().st_ino not in boards
                    ):
                        boards[link.stat().st_ino] = core.read_board(str(link))
    return {key: ranks for key, ranks in boards.items() if any(rank["alive"] for rank in ranks)}


def _describe(ranks: Ranks, earlier: Ranks, seconds: float) -> dict[str, Any]:
    rows = [
        {
            **rank,
            "rounds_per_second": (rank["rounds"] - old["rounds"]) / seconds,
            "waiting_share": min(1, (rank["waiting_seconds"] - old["waiting_seconds"]) / seconds),
        }
        for rank, old in zip(ranks, earlier, strict=True)
    ]
    # The straggler is the rank that the others wait for, and so the one that waits least.
    least, most = (pick(rows, key=lambda row: row["waiting_share"]) for pick in (min, max))
    lagging = most["waiting_share"] - least["waiting_share"] > 0.1
    straggler = least["rank"] if lagging else None
    return {"command": _command(rows), "ranks": rows, "straggler": straggler}


def _command(ranks: Ranks) -> str:
    for rank in ranks:
        with contextlib.suppress(OSError):
            if words := Path(f"/proc/{rank['pid']}/cmdline").read_bytes().split(b"\0")[:-1]:
                if words[2:3] == [b"lockstep_cli.rank"]:  # the launcher's way to start a script
                    del words[1:5]
                return shlex.join(map(os.fsdecode, words))
    return ""


def _format(job: dict[str, Any]) -> str:
    rows: list[tuple[object, ...]] = [
        ("rank", "process", "round", "rounds/s", "waiting", "doing", "line")
    ]
    for rank in job["ranks"]:
        rate, share = f"{rank['rounds_per_second']:.1f}", f"{rank['waiting_share']:.0%}"
        rows.append(
            (rank["rank"], rank["pid"], rank["rounds"], rate, share, rank["doing"], rank["site"])
        )
    straggler = "none on this host" if job["straggler"] is None else f"rank {job['straggler']}"
    return f"{core.printable(job['command'])}\n{table(rows)}\nstraggler: {straggler}"

"""The lines that say that Lockstep is on, and what it has done.

The outermost process that is launched, or swapped, keeps a roll on which its descendants note that
they have used Lockstep. The roll is an anonymous file, which they reach through /proc.
"""

import atexit
import contextlib
import os
import secrets
import sys
import tempfile
import time

from ._environment import RANK_VARIABLES
from ._extension import core
from ._text import size

_ROLL = "LOCKSTEP_ROLL"
_start: tuple[int, float] | None = None  # the process that is rank 0, and since when


def begin(*, swapped: bool) -> None:
    """Does nothing in a process whose ancestor has called it."""
    if _ROLL in os.environ:
        return
    roll, file = tempfile.mkstemp(prefix=f"lockstep-{secrets.token_hex(8)}-")
    os.unlink(file)
    pid = os.getpid()
    os.environ[_ROLL] = f"{os.path.basename(file)} /proc/{pid}/fd/{roll}"
    # Under srun or mpirun every rank is outermost, and rank 0 speaks for all.
    if swapped and next(filter(None, map(os.environ.get, RANK_VARIABLES)), "0") == "0":
        _say("on, in place of PyTorch's DistributedDataParallel and its process groups")
        atexit.register(_warn_if_unused, roll, pid)


def note_use(rank: int) -> None:
    """Called when this process joins a job."""
    global _start  # noqa: PLW0603
    if _ROLL not in os.environ:
        return
    name, _, path = os.environ[_ROLL].partition(" ")
    with contextlib.suppress(OSError):  # the keeper may be gone, or on another host
        if os.readlink(path).endswith(f"/{name} (deleted)"):
            os.truncate(path, 1)
    if rank == 0 and not (_start and _start[0] == os.getpid()):
        _start = os.getpid(), time.monotonic()


def sum_up() -> None:
    """Called when a process that has joined a job ends well."""
    global _start
    if not _start or _start[0] != os.getpid():
        return
    seconds, _start = time.monotonic() - _start[1], None
    totals = core.process_totals()
    reducing, waiting = totals["reducing_seconds"], totals["waiting_seconds"]
    _say(
        f"{totals['rounds']} rounds, {size(totals['bytes'])} averaged, "
        f"{(reducing + waiting) / seconds:.1%} of {seconds:.1f} s spent synchronising "
        f"({reducing:.2f} s reducing, {waiting:.2f} s waiting for other ranks)"
    )


def _warn_if_unused(roll: int, keeper: int) -> None:
    if os.getpid() == keeper and not os.fstat(roll).st_size and not hasattr(sys, "last_value"):
        _say(
            "warning: 0 rounds, because no rank used Lockstep: none created a process group. "
            "On the CPU, Accelerate needs cpu=True for that, and the Trainer use_cpu=True."
        )


def _say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # either stream may have been closed
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        print(f"lockstep: {text}", file=sys.stderr, flush=True)

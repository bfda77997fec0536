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

from _lockstep_autoload import ROLL

from ._extension import core


def shared_file() -> tuple[int, str]:
    """An anonymous file, and what a variable has to hold for descendants to find it."""
    descriptor, file = tempfile.mkstemp(prefix=f"lockstep-{secrets.token_hex(8)}-")
    os.unlink(file)
    return descriptor, f"{os.path.basename(file)} /proc/{os.getpid()}/fd/{descriptor}"


def begin(*, swapped: bool) -> None:
    """Does nothing in a process whose ancestor has called it."""
    if ROLL in os.environ:
        return
    roll, os.environ[ROLL] = shared_file()
    # Under srun or mpirun every rank is outermost, and rank 0 speaks for all.
    if swapped and next(filter(None, map(os.environ.get, core.rank_variables())), "0") == "0":
        _say("on, in place of PyTorch's DistributedDataParallel and its process groups")
        atexit.register(_warn_if_unused, roll, os.getpid())


def sum_up() -> None:
    """Called when a process that has joined a job ends well."""
    if summary := core.take_summary():
        _say(summary)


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

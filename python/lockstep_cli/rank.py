"""One rank of `lockstep run`: the user's script, and what is said when it ends."""

import os
import runpy
import signal
import sys
import time
import traceback
from typing import IO, NoReturn

import torch

import lockstep
from lockstep._extension import core
from lockstep._text import size

from . import trace
from .outcome import Report

_SHARED = (
    lockstep.MismatchError,
    lockstep.DeadlockError,
    lockstep.PeerLostError,
    lockstep.DivergenceError,
)


def reseed() -> None:
    """Gives a forked rank the random state that a process of its own would have had."""
    torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def run_script(
    script: str, args: list[str], report: IO[str] | None = None, events: IO[str] | None = None
) -> NoReturn:
    """Runs the script as `python script args` would. A traceback goes to `report` if there is one."""
    sys.argv = [script, *args]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    pid, start = os.getpid(), time.monotonic()
    if events:
        core.start_trace()
    try:
        runpy.run_path(os.path.abspath(script), run_name="__main__")
    except SystemExit as request:
        if request.code:
            if report and os.getpid() == pid:
                Report(
                    time.monotonic(), request.code if isinstance(request.code, int) else 1
                ).write(report)
            sys.last_value = request
            raise
    except BaseException as error:
        if report is None or os.getpid() != pid:
            raise
        sys.last_value = error
        sys.exit(_report(error, report))
    finally:
        if events and os.getpid() == pid:
            trace.dump(core.take_trace(), events)
    if os.environ["RANK"] == "0" and os.getpid() == pid:
        sys.stdout.flush()
        print(_summary(time.monotonic() - start), file=sys.stderr)
    sys.exit(0)


def _report(error: BaseException, file: IO[str]) -> int:
    """Returns the exit status."""
    if isinstance(error, KeyboardInterrupt):
        Report(time.monotonic(), -signal.SIGINT).write(file)
        return 128 + signal.SIGINT
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    # torch.distributed installs a hook that only prefixes the rank. Any other is the user's.
    if getattr(sys.excepthook, "__module__", None) not in (
        "sys",
        "torch.distributed.distributed_c10d",
    ):
        sys.excepthook(type(error), error, frames)
        text = "".join(traceback.format_exception_only(error))
    Report(time.monotonic(), 1, text, isinstance(error, _SHARED)).write(file)
    return 1


def _summary(seconds: float) -> str:
    totals = core.process_totals()
    reducing, waiting = totals["reducing_seconds"], totals["waiting_seconds"]
    return (
        f"lockstep: {totals['rounds']} rounds, {size(totals['bytes'])} averaged, "
        f"{(reducing + waiting) / seconds:.1%} of {seconds:.1f} s spent synchronising "
        f"({reducing:.2f} s reducing, {waiting:.2f} s waiting for other ranks)"
    )


if __name__ == "__main__":  # under the elastic agent
    run_script(sys.argv[1], sys.argv[2:])

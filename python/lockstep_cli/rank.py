"""One rank of `lockstep run`: the user's script, and what is said when it ends."""

import contextlib
import io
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
    """Runs the script as `python script args` would. A traceback goes to `report`, if given."""
    sys.argv = [script, *args]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    pid, start = os.getpid(), time.monotonic()
    if events:
        core.start_trace()
    try:
        runpy.run_path(os.path.abspath(script), run_name="__main__")
    except SystemExit as request:
        if request.code not in (None, 0):
            _fail(request, report if os.getpid() == pid else None)
    except BaseException as error:
        _fail(error, report if os.getpid() == pid else None)
    finally:
        if events and os.getpid() == pid:
            trace.dump(core.take_trace(), events)
    if os.environ["RANK"] == "0" and os.getpid() == pid:
        sys.stdout.flush()
        print(_summary(time.monotonic() - start), file=sys.stderr)
    sys.exit(0)


def _fail(error: BaseException, file: IO[str] | None) -> NoReturn:
    """Leaves the telling to the launcher, which tells each distinct error once."""
    sys.last_value = error
    if file is None:
        raise error
    now = time.monotonic()
    if isinstance(error, KeyboardInterrupt):
        report = Report(now, 128 + signal.SIGINT, "{ranks} stopped at Ctrl-C")
    elif not isinstance(error, SystemExit):
        report = Report(now, 1, "{ranks} failed:", _traceback(error), isinstance(error, _SHARED))
    elif isinstance(error.code, int):
        report = Report(now, error.code % 256 or 1, f"{{ranks}} exited with status {error.code}")
    else:
        report = Report(now, 1, "", str(error.code))
    report.write(file)
    sys.exit(report.status)


def _traceback(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    if sys.excepthook is not sys.__excepthook__:
        # A hook may log the error, so it runs. What it prints would only repeat the traceback.
        with contextlib.redirect_stderr(io.StringIO()):
            sys.excepthook(type(error), error, frames)
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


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

"""One Python rank of `lockstep run`. Does not import PyTorch: the script may want to be first."""

import contextlib
import io
import os
import runpy
import signal
import sys
import time
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import IO, Any, NoReturn, cast

from _lockstep_autoload import SIGNALLED_ALONE

from . import warm
from .outcome import LASTING, Report
from .program import Kind, Program

_OWN_FILES = (__file__, runpy.run_path.__code__.co_filename)


def reseed() -> None:
    """Gives a forked rank the random state that a process of its own would have had."""
    sys.modules["torch"].default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def command_for(program: Program, reports: IO[str]) -> list[str]:
    """Calls `run` in a new interpreter."""
    os.set_inheritable(file := reports.fileno(), True)
    return [sys.executable, "-m", __name__, str(file), program.kind, program.name, *program.args]


def run(program: Program, reports: IO[str]) -> NoReturn:
    """Runs the program as `python` would."""
    sys.argv = [program.name, *program.args]
    if isinstance(sys.stdout, io.TextIOWrapper):  # whole lines, and none lost to a signal
        sys.stdout.reconfigure(line_buffering=True)
    pid = os.getpid()
    os.environ[SIGNALLED_ALONE] = str(pid)
    try:
        _run_as_main(program)
    except BaseException as error:
        if os.getpid() != pid or (isinstance(error, SystemExit) and error.code in (None, 0)):
            raise
        fail(error, reports)
    sys.exit(0)


def _run_as_main(program: Program) -> None:
    # Not runpy.run_path, whose __main__ ends with the last line: exit handlers could then pickle
    # none of the script's classes, and files that it left open would never be flushed.
    main = sys.modules["__main__"] = ModuleType("__main__")
    if program.kind == "module":
        sys.path[0] = os.getcwd()
        cast("Any", runpy)._run_module_as_main(program.name)
        return
    sys.path[0] = os.path.dirname(os.path.realpath(program.name))
    main.__file__ = path = os.path.abspath(program.name)
    main.__loader__ = SourceFileLoader("__main__", path)
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def fail(error: BaseException, reports: IO[str]) -> NoReturn:
    """Leaves the telling to the launcher, which tells each distinct error once."""
    sys.last_value = error
    now = time.monotonic()
    if isinstance(error, KeyboardInterrupt):
        report = Report(now, 128 + signal.SIGINT, "{ranks} stopped at Ctrl-C", lasting=True)
    elif not isinstance(error, SystemExit):
        ours = next(filter(_is_ours, _chain(error, "__cause__")), None)
        lasting = type(ours).__name__ in LASTING
        handling = ours is not None and not _is_ours(_chain(ours, "__context__")[-1])
        text = _traceback(error)
        report = Report(now, 1, "{ranks} failed:", text, ours is not None, lasting, handling)
    elif isinstance(error.code, int):
        report = Report(now, error.code % 256 or 1, f"{{ranks}} exited with status {error.code}")
    else:
        report = Report(now, 1, "", str(error.code))
    report.write(reports)
    warm.note_failure(report.status)
    sys.exit(report.status)


def _is_ours(error: BaseException) -> bool:
    return type(error).__module__ == "lockstep"


def _chain(error: BaseException, link: str) -> list[BaseException]:
    chain = [error]
    while (earlier := getattr(chain[-1], link)) is not None and id(earlier) not in map(id, chain):
        chain.append(earlier)
    return chain


def _traceback(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename in _OWN_FILES:
        frames = frames.tb_next
    if sys.excepthook is not sys.__excepthook__:
        # A hook may log the error, so it runs. What it prints would only repeat the traceback.
        with contextlib.redirect_stderr(io.StringIO()):
            sys.excepthook(type(error), error, frames)
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


if __name__ == "__main__":
    _file, _kind, _name, *_args = sys.argv[1:]
    run(Program(cast("Kind", _kind), _name, _args), os.fdopen(int(_file), "w"))

"""Makes a restart quick: what the launcher has imported, ranks neither import nor tear down."""

import contextlib
import ctypes
import gc
import io
import os
import sys
from importlib import import_module

_failures: dict[int, int] = {}  # the exit status, by process


def prepare() -> None:
    import_module("torch._dynamo")  # every optimizer does, which takes seconds
    gc.freeze()  # or each rank copies every page of the imports, to look for garbage there


def note_failure(status: int) -> None:
    _failures[os.getpid()] = status


def at_exit() -> None:
    """After all other exit handlers. A failed rank finalises only what the script has made."""
    if os.getpid() not in _failures:
        gc.unfreeze()
        return
    del sys.last_value
    vars(sys.modules["__main__"]).clear()
    gc.collect()
    files = [each for each in gc.get_objects() if issubclass(type(each), io.IOBase)]
    for file in (*files, sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            file.flush()
    ctypes.CDLL(None).fflush(None)
    os._exit(_failures[os.getpid()])

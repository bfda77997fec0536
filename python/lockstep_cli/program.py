"""What the ranks are to run, and whether they can be forked from a parent that has PyTorch."""

import contextlib
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Kind = Literal["script", "module", "executable"]

#: A script that sets one of these means it to be read when PyTorch is imported.
_SETS_IMPORT_VARIABLE = re.compile(
    rb"""(environ|putenv)[^\n]{0,20}\n?\s*["'(\s](?!TORCHELASTIC)"""
    rb"(OMP|MKL|OPENBLAS|KMP|GOMP|ATEN|DNNL|ONEDNN|(PY)?TORCH\w*)_"
)


@dataclass(frozen=True)
class Program:
    kind: Kind
    name: str
    args: list[str]
    fresh: bool = False  # it was named with the interpreter

    @property
    def forkable(self) -> bool:
        """False also for a script that expects to be the first to import PyTorch."""
        if self.kind == "executable" or self.fresh:
            return False
        stem = self.name.replace(".", "/")
        for path in [self.name] if self.kind == "script" else [f"{stem}.py", f"{stem}/__main__.py"]:
            with contextlib.suppress(OSError):
                return not _SETS_IMPORT_VARIABLE.search(Path(path).read_bytes())
        return True


def find(command: list[str], *, module: bool, no_python: bool) -> Program:
    command = command[command[:1] == ["--"] :]
    if not command:
        sys.exit("lockstep run: name a script or a program to run")
    name, *args = command
    if module:
        return Program("module", name, args)
    if os.path.isfile(os.path.join(name, "__main__.py")):  # as `python FOLDER` does
        name = os.path.join(name, "__main__.py")
    runnable = os.path.isfile(name) and os.access(name, os.X_OK)
    readable = os.path.exists(name) and not os.path.isdir(name)
    if readable and not no_python and (name.endswith(".py") or not runnable):
        return Program("script", name, args)
    if found := os.path.abspath(name) if runnable else shutil.which(name):
        return _run_by_this_python(found, args) or Program("executable", found, args)
    missing = "is not executable" if readable else "is neither a file nor a command"
    sys.exit(f"lockstep run: {name!r} {missing}")


def _run_by_this_python(executable: str, args: list[str]) -> Program | None:
    """Such a command is taken apart, so that its errors reach the launcher."""
    folder = os.path.dirname(executable)  # which tells virtual environments apart
    if folder != os.path.dirname(sys.executable) or not os.path.samefile(
        executable, sys.executable
    ):
        return None
    match args[args[:1] == ["-u"] :]:  # ranks are unbuffered anyway
        case ["-m", module, *rest]:
            return Program("module", module, rest, fresh=True)
        case [script, *rest] if script.endswith(".py") and os.path.isfile(script):
            return Program("script", script, rest, fresh=True)
    return None

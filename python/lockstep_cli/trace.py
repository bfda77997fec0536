"""lockstep run --trace: one timeline of all ranks, in Perfetto's Trace Event format."""

import json
import sys
from importlib import import_module
from typing import IO, Any

from _lockstep_autoload import after_torch


def open_output(path: str) -> IO[str]:
    """Opened before the job starts, so that a bad path does not cost the run."""
    try:
        return open(path, "a", encoding="utf-8")
    except OSError as error:
        sys.exit(f"lockstep run: cannot write the trace to {path!r}: {error.strerror}")


def start() -> None:
    """In a rank, before its script."""
    if "torch" in sys.modules:
        import_module("lockstep._extension").core.start_trace()
    else:
        after_torch.append(start)


def dump(file: IO[str]) -> None:
    """In a rank, when its script has ended."""
    events = import_module("lockstep._extension").core.take_trace()
    file.writelines(json.dumps(event) + "\n" for event in events)
    file.flush()


def merge(files: dict[int, IO[str]], output: IO[str]) -> None:
    events: list[dict[str, Any]] = []
    for rank, file in files.items():
        events.append(
            {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
        )
        file.seek(0)
        for line in file:
            if line.endswith("\n"):  # unless the rank was killed while writing it
                name, group, thread, start, seconds = json.loads(line)
                span = {"ts": start * 1e6, "dur": seconds * 1e6, "args": {"group": group}}
                events.append({"ph": "X", "name": name, "pid": rank, "tid": thread, **span})
    with output:
        if output.seekable():
            output.truncate(0)
        json.dump({"traceEvents": events}, output)

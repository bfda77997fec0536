"""lockstep run --trace: one timeline of all ranks, in Perfetto's Trace Event format."""

import contextlib
import json
import sys
from typing import IO, Any


def open_output(path: str) -> IO[str]:
    """Opened before the job starts, so that a bad path does not cost the run."""
    try:
        return open(path, "a", encoding="utf-8")
    except OSError as error:
        sys.exit(f"lockstep run: cannot write the trace to {path!r}: {error.strerror}")


def convert(lines: IO[bytes], output: IO[str]) -> None:
    """From what src/watch/trace.cpp writes."""
    events: list[dict[str, Any]] = []
    for line in lines:
        with contextlib.suppress(ValueError):  # the rank was killed while writing it
            *numbers, name, group = line.decode(errors="backslashreplace").rstrip("\n").split("\t")
            rank, thread, start, length = map(int, numbers)
            span = {"ts": start / 1e3, "dur": length / 1e3, "args": {"group": group}}
            events.append({"ph": "X", "name": name, "pid": rank, "tid": thread, **span})
    events += [
        {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
        for rank in sorted({event["pid"] for event in events})
    ]
    with output:
        if output.seekable():
            output.truncate(0)
        json.dump({"traceEvents": events}, output)

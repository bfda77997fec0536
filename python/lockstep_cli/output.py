"""Passes the ranks' output on, with each line tagged by its rank, and into their log files."""

import codecs
import contextlib
import fcntl
import os
import re
import select
import selectors
import struct
import termios
import threading
import tty
from dataclasses import dataclass, field
from typing import IO

#: Line ends, terminal controls (which need no tag), and runs of text.
_PIECES = re.compile(r"\r\n|[\r\n]|\x1b\[[0-9;?]*[A-Za-z]|\x1b|[^\r\n\x1b]+")
_ERASE = "\r\x1b[K"
_QUIET = 0.1  # seconds after which an unfinished line is shown anyway
_DRAINED = 0.02  # after which a rank that has ended has no more to say


@dataclass(eq=False)
class _Source:
    """One stream of one rank."""

    tag: str
    stream: int  # 1 or 2
    log: IO[bytes] | None
    decoder: codecs.IncrementalDecoder = field(
        default_factory=lambda: codecs.getincrementaldecoder("utf-8")("surrogateescape")
    )
    held: str = ""  # the beginning of a line whose end may be about to come
    line: str = ""  # what has been shown of the current line
    redraws: bool = False  # that line began with a carriage return, as a progress bar's does


class Screen:
    """A terminal, pipe or file that several sources write to."""

    def __init__(self, *, terminal: bool) -> None:
        self._terminal = terminal
        self._owner: _Source | None = None  # of the unfinished line

    def render(self, source: _Source, text: str) -> str:
        out = ""
        if (owner := self._owner) is not source:
            if owner and owner.line:
                out = _ERASE if self._terminal and owner.redraws else "\n"
            if source.redraws and source.line and not text.startswith("\r"):
                out += source.tag + source.line  # the bar's last state, which was erased
            elif source.line:
                text, source.line = text.removeprefix("\n"), ""
        for piece in _PIECES.findall(text):
            if piece[0] in "\r\n":
                source.line, source.redraws = "", piece == "\r"
            elif piece[0] != "\x1b":
                out += "" if source.line else source.tag
                source.line += piece if source.redraws or not source.line else ""
            out += piece
        self._owner = source
        return out


class Relay:
    def __init__(self, *, tagged: bool, ranks: int) -> None:
        self._tagged, self._width = tagged, len(str(ranks - 1))
        self._sources: dict[int, _Source] = {}
        self._screens = {stream: Screen(terminal=os.isatty(stream)) for stream in (1, 2)}
        if os.path.sameopenfile(1, 2):
            self._screens[2] = self._screens[1]
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def connect(self, rank: int, log: IO[bytes] | None) -> dict[int, int]:
        """What the rank is to have as its stdout and stderr."""
        tag = f"[{rank:{self._width}}] " if self._tagged else ""
        ends = {}
        for stream in (1, 2):
            ours, ends[stream] = (
                _terminal_like(stream, len(tag)) if os.isatty(stream) else os.pipe()
            )
            self._sources[ours] = _Source(tag, stream, log)
        return ends

    def forget(self) -> None:
        """In a forked rank."""
        for descriptor in self._sources:
            os.close(descriptor)

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> None:
        """Passes on what is left. Does not wait for children of the ranks to close the pipes."""
        self._ending.set()
        self._thread.join()

    def _run(self) -> None:
        with selectors.DefaultSelector() as selector:
            for descriptor in self._sources:
                selector.register(descriptor, selectors.EVENT_READ)
            last_reads = 64  # more than a pipe holds
            while selector.get_map() and last_reads:
                ending = self._ending.is_set()
                ready = selector.select(_DRAINED if ending else _QUIET)
                for key, _ in ready:
                    if not self._pass_on(key.fd):
                        selector.unregister(key.fd)
                        os.close(key.fd)
                if not ready:
                    self._show_held()
                last_reads = last_reads - ending if ready or not ending else 0
            for key in selector.get_map().values():
                os.close(key.fd)
        self._show_held()
        for source in self._sources.values():
            self._show(source, "\n" if source.line else "")

    def _pass_on(self, descriptor: int) -> bool:
        """False once the rank has closed the stream, or the reader of ours has."""
        source, data = self._sources[descriptor], b""
        with contextlib.suppress(OSError):  # how a terminal says that it has ended
            data = os.read(descriptor, 1 << 16)
        if source.log:
            with contextlib.suppress(OSError):  # a full disk must not stop the job
                source.log.write(data)
        text = source.held + source.decoder.decode(data, final=not data)
        whole, end, rest = text.rpartition("\n")
        hold = data and "\r" not in rest and not source.redraws and len(rest) < 1 << 20
        text, source.held = (whole + end, rest) if hold else (text, "")
        return self._show(source, text) and bool(data)

    def _show_held(self) -> None:
        for source in self._sources.values():
            text, source.held = source.held, ""
            self._show(source, text)

    def _show(self, source: _Source, text: str) -> bool:
        rendered = self._screens[source.stream].render(source, text) if text else ""
        data = memoryview(rendered.encode("utf-8", "surrogateescape"))
        try:
            while data:
                select.select([], [source.stream], [])  # it may be non-blocking
                with contextlib.suppress(BlockingIOError):
                    data = data[os.write(source.stream, data) :]
        except OSError:
            return False
        return True


def _terminal_like(stream: int, margin: int) -> tuple[int, int]:
    """A pseudo-terminal, so that a rank draws its progress bars, and narrower by its tag."""
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    columns, rows = os.get_terminal_size(stream)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", rows, max(0, columns - margin), 0, 0))
    return ours, theirs

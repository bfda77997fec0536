"""Sees the ranks to their end: passes signals on, and ends the job when one rank has failed.

Each rank leads a session of its own, so that a signal reaches it once, through the launcher, and so
that whatever it has started can be ended with it.
"""

import contextlib
import os
import signal
import time
from pathlib import Path

from .outcome import Outcome, cause_is_to_come


def _heeded(*signals: signal.Signals) -> set[signal.Signals]:
    """Under nohup, for one. A signal that is blocked would arrive although it is ignored."""
    return {each for each in signals if signal.getsignal(each) != signal.SIG_IGN}


_ENDING = _heeded(signal.SIGTERM, signal.SIGHUP)
STOPPING = _ENDING | _heeded(signal.SIGINT, signal.SIGQUIT)
_FORWARDED = STOPPING | {signal.SIGUSR1, signal.SIGUSR2}
#: These have to be blocked in every thread of the launcher.
SIGNALS = _FORWARDED | {signal.SIGCHLD, signal.SIGTSTP}
_SI_KERNEL = 0x80
_TERMINATE_AFTER = 3.0


class Guard:
    """A process that kills what is left of the ranks when the launcher ends, however it does."""

    def __init__(self) -> None:
        waiting, self._pipe = os.pipe()
        if (child := os.fork()) == 0:
            os.setsid()
            if os.fork() == 0:
                os.dup2(waiting, 0)
                os.closerange(1, os.sysconf("SC_OPEN_MAX"))
                with open(0, "rb") as pipe:
                    groups = pipe.read().split()
                for group in [] if b"dismissed" in groups else groups:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(int(group), signal.SIGKILL)
            os._exit(0)
        os.waitpid(child, 0)
        os.close(waiting)

    def enlist(self) -> None:
        """In a rank that leads its session, before it starts anything."""
        self._say(os.getpid())

    def dismiss(self) -> None:
        self._say("dismissed")

    def _say(self, word: object) -> None:
        os.write(self._pipe, f"{word}\n".encode())
        os.close(self._pipe)


def clear_away(ranks: list[Outcome], guard: Guard) -> None:
    """Ends all that is left of a failed attempt, ahead of the next."""
    _send(ranks, signal.SIGKILL, whole_group=True)
    guard.dismiss()
    for rank in ranks:
        os.waitpid(rank.pid, 0)


def supervise(ranks: list[Outcome], kill_after: float, *, wrapped: bool) -> bool:
    """Returns whether the launcher has been told to stop.

    `wrapped` says that a rank may be a shell around the process that matters.
    """
    deadline: float | None = None
    told = False  # to end
    stopped = False
    unexplained = 0.0  # when a rank was first missed
    lingering = False  # a shell ends at SIGTERM, while the script that it has started still saves
    while running := [r for r in ranks if not r.ended or (lingering and _has_remains(r))]:
        received = signal.sigtimedwait(SIGNALS, 0.1)
        if received and received.si_signo == signal.SIGTSTP:
            _send(running, signal.SIGSTOP, whole_group=True)
            os.kill(os.getpid(), signal.SIGSTOP)
            _send(running, signal.SIGCONT, whole_group=True)
        elif received and received.si_signo in _FORWARDED:
            # A terminal's keys are for everyone. Other signals would only kill DataLoader workers.
            everyone = wrapped or received.si_code == _SI_KERNEL
            _send(running, received.si_signo, whole_group=everyone)
            stopped |= received.si_signo in STOPPING
            told |= stopped
            if received.si_signo in _ENDING:
                deadline, lingering = time.monotonic() + kill_after, wrapped
        for rank in running:
            rank.update(_status(rank.pid))
        failed = any(rank.report for rank in ranks)
        if failed and deadline is None and not told and cause_is_to_come(ranks):
            unexplained = unexplained or time.monotonic()
            if time.monotonic() < unexplained + kill_after:
                continue
        if failed and deadline is None:
            deadline = time.monotonic() + (kill_after if told else _TERMINATE_AFTER)
        if deadline and time.monotonic() > deadline:
            # A rank that has failed is on its way out, and may be finishing a save.
            late = [rank for rank in running if told or not (rank.ended or rank.report)]
            for rank in late:
                rank.terminated |= failed and not rank.ended
            _send(late, signal.SIGKILL if told else signal.SIGTERM, whole_group=told or wrapped)
            deadline, told = time.monotonic() + kill_after, True
    return stopped


def _has_remains(rank: Outcome) -> bool:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            state, _, group, *_ = stat.read_bytes().rpartition(b")")[2].split()
            if int(group) == rank.pid and state != b"Z":
                return True
    return False


def _status(pid: int) -> int | None:
    """Leaves the process unreaped, so that its number cannot pass to a stranger whom we signal."""
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _send(ranks: list[Outcome], number: int, *, whole_group: bool) -> None:
    for rank in ranks:
        with contextlib.suppress(ProcessLookupError):
            (os.killpg if whole_group else os.kill)(rank.pid, number)

"""Sees the ranks to their end: passes signals on, and ends the job when one rank has failed.

Each rank leads a session of its own, so that a signal reaches it once, through the launcher, and so
that whatever it has started can be ended with it.
"""

import contextlib
import os
import signal
import time

from .outcome import Outcome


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
_KILL_AFTER = 30.0


def start_guard(ranks: list[Outcome]) -> int:
    """Starts a process that kills all that is left of the ranks when the launcher ends, however it
    does, unless something has been written to the descriptor that this returns."""
    waiting, release = os.pipe()
    if (child := os.fork()) == 0:
        os.setsid()
        if os.fork() == 0:
            os.dup2(waiting, 0)
            os.closerange(1, os.sysconf("SC_OPEN_MAX"))
            if not os.read(0, 1):
                _send(ranks, signal.SIGKILL, whole_session=True)
        os._exit(0)
    os.waitpid(child, 0)
    os.close(waiting)
    return release


def clear_away(ranks: list[Outcome], guard: int) -> None:
    """Ends all that is left of a failed attempt, ahead of the next."""
    _send(ranks, signal.SIGKILL, whole_session=True)
    os.write(guard, b"done")
    os.close(guard)
    for rank in ranks:
        os.waitpid(rank.pid, 0)


def supervise(ranks: list[Outcome], *, wrapped: bool) -> bool:
    """Returns whether the launcher has been told to stop.

    `wrapped` says that a rank may be a shell around the process that matters.
    """
    deadline: float | None = None
    told = False  # to end
    stopped = False
    while running := [rank for rank in ranks if not rank.ended]:
        received = signal.sigtimedwait(SIGNALS, 0.1)
        if received and received.si_signo == signal.SIGTSTP:
            _send(running, signal.SIGSTOP, whole_session=True)
            os.kill(os.getpid(), signal.SIGSTOP)
            _send(running, signal.SIGCONT, whole_session=True)
        elif received and received.si_signo in _FORWARDED:
            # A terminal's keys are for everyone. Other signals would only kill DataLoader workers.
            everyone = wrapped or received.si_code == _SI_KERNEL
            _send(running, received.si_signo, whole_session=everyone)
            stopped |= received.si_signo in STOPPING
            told |= stopped
            if received.si_signo in _ENDING:
                deadline = time.monotonic() + _KILL_AFTER
        for rank in running:
            rank.update(_status(rank.pid))
        failed = any(rank.report for rank in ranks)
        if failed and deadline is None:
            deadline = time.monotonic() + (_KILL_AFTER if told else _TERMINATE_AFTER)
        if deadline and time.monotonic() > deadline:
            # A rank that has failed is on its way out, and may be finishing a save.
            late = [rank for rank in running if not rank.ended and (told or not rank.report)]
            for rank in late:
                rank.terminated = failed
            _send(late, signal.SIGKILL if told else signal.SIGTERM, whole_session=told or wrapped)
            deadline, told = time.monotonic() + _KILL_AFTER, True
    return stopped


def _status(pid: int) -> int | None:
    """Leaves the process unreaped, so that its number cannot pass to a stranger whom we signal."""
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _send(ranks: list[Outcome], number: int, *, whole_session: bool) -> None:
    for rank in ranks:
        with contextlib.suppress(ProcessLookupError):
            (os.killpg if whole_session else os.kill)(rank.pid, number)

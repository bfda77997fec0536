"""Sees the ranks to their end: passes signals on, and ends the job when one rank has failed."""

import contextlib
import os
import signal
import time

from .outcome import Outcome

_FORWARDED = {
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
#: These have to be blocked in every thread of the launcher.
SIGNALS = _FORWARDED | {signal.SIGCHLD}
_SI_KERNEL = 0x80
#: After a failure, the other ranks get this long to end by themselves, and then to obey SIGTERM.
_ESCALATION = ((3.0, signal.SIGTERM), (33.0, signal.SIGKILL))


def supervise(ranks: list[Outcome]) -> None:
    failed_at: float | None = None
    escalation = list(_ESCALATION)
    while running := [rank for rank in ranks if not rank.ended]:
        received = signal.sigtimedwait(SIGNALS, 0.1)
        if received and received.si_signo in _FORWARDED:
            # Keys pressed in a terminal have reached the ranks: they are in our process group.
            if received.si_code != _SI_KERNEL or received.si_signo == signal.SIGHUP:
                _send(running, received.si_signo)
            if received.si_signo in (signal.SIGINT, signal.SIGTERM):
                escalation = escalation[-1:]  # they have been told, and one may be saving
        for rank in running:
            pid, status = os.waitpid(rank.pid, os.WNOHANG)
            rank.update(os.waitstatus_to_exitcode(status) if pid else None)
        if failed_at is None and any(rank.report for rank in ranks):
            failed_at = time.monotonic()
        if failed_at and escalation and time.monotonic() - failed_at > escalation[0][0]:
            stragglers = [rank for rank in running if not rank.ended]
            for rank in stragglers:
                rank.terminated = True
            _send(stragglers, escalation.pop(0)[1])


def _send(ranks: list[Outcome], number: int) -> None:
    for rank in ranks:
        with contextlib.suppress(ProcessLookupError):
            os.kill(rank.pid, number)

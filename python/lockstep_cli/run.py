"""lockstep run: starts the ranks, and sees the job to its end."""

import argparse
import contextlib
import ctypes
import io
import os
import signal
import sys
import tempfile
import time
from dataclasses import dataclass, field
from typing import IO, NoReturn

from . import trace
from .main import AGENT_FLAGS
from .outcome import Outcome, explain

_FORWARDED = {
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
_AWAITED = _FORWARDED | {signal.SIGCHLD}
_PR_SET_PDEATHSIG = 1
_SI_KERNEL = 0x80
#: After a failure, the other ranks get this long to end by themselves, and then to obey SIGTERM.
_ESCALATION = ((3.0, signal.SIGTERM), (33.0, signal.SIGKILL))


@dataclass
class _Rank:
    """The files have no name, so nothing is left of them whoever is killed."""

    outcome: Outcome
    report: IO[str] = field(default_factory=lambda: tempfile.TemporaryFile("w+"))  # noqa: SIM115
    events: IO[str] | None = None


def main(options: argparse.Namespace) -> int:
    cores = len(os.sched_getaffinity(0))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // options.ranks)))
    agent_flags = [f"{flag}={value}" for flag in AGENT_FLAGS if (value := getattr(options, flag))]
    if agent_flags or options.nnodes not in (None, "1"):
        _hand_over(options, agent_flags)
    timeline = trace.open_output(options.trace) if options.trace else None

    # Blocked before PyTorch starts any thread, so that all signals come to the loop below.
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    from lockstep import _start  # noqa: PLC0415

    listener = _start.listen_on_loopback()
    address, port = listener.getsockname()
    os.environ.update(
        MASTER_ADDR=address,
        MASTER_PORT=str(port),
        WORLD_SIZE=str(options.ranks),
        LOCAL_WORLD_SIZE=str(options.ranks),
        TORCHELASTIC_USE_AGENT_STORE="True",  # rank 0 need not serve the store
    )
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if signal.sigtimedwait({signal.SIGINT, signal.SIGTERM}, 0):
        return 130
    ranks: list[_Rank] = []
    launcher = os.getpid()
    for number in range(options.ranks):
        rank = _Rank(Outcome(number), events=tempfile.TemporaryFile("w+") if timeline else None)  # noqa: SIM115
        if (pid := os.fork()) == 0:
            listener.close()
            _become_rank(rank, launcher, options)
        rank.outcome.pid = pid
        ranks.append(rank)
    store = _start.serve_store(listener)  # only now: its threads must not be forked
    _supervise(ranks)
    del store

    if timeline:
        trace.merge({rank.outcome.rank: rank.events for rank in ranks if rank.events}, timeline)
    text, status = explain([rank.outcome for rank in ranks])
    sys.stderr.write(text)
    return status


def _hand_over(options: argparse.Namespace, agent_flags: list[str]) -> NoReturn:
    if options.trace:
        sys.exit("lockstep run: --trace works on one host only, and not with --nnodes")
    command = [
        *(sys.executable, "-m", "torch.distributed.run", *agent_flags),
        *(f"--nnodes={options.nnodes or 1}", f"--nproc-per-node={options.ranks}"),
        *("--module", "lockstep_cli.rank", os.path.abspath(options.script), *options.args),
    ]
    os.execv(sys.executable, command)


def _become_rank(rank: _Rank, launcher: int, options: argparse.Namespace) -> NoReturn:
    from .rank import reseed, run_script  # noqa: PLC0415

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != launcher:
        os._exit(1)
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank.outcome.rank)
    reseed()
    if isinstance(sys.stdout, io.TextIOWrapper):  # whole lines, and none lost to a signal
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED)
    run_script(options.script, options.args, rank.report, rank.events)


def _supervise(ranks: list[_Rank]) -> None:
    failed_at: float | None = None
    escalation = list(_ESCALATION)
    while running := [rank for rank in ranks if not rank.outcome.ended]:
        received = signal.sigtimedwait(_AWAITED, 0.1)
        if received and received.si_signo in _FORWARDED:
            # Keys pressed in a terminal have reached the ranks: they are in our process group.
            if received.si_code != _SI_KERNEL or received.si_signo == signal.SIGHUP:
                _send(running, received.si_signo)
            if received.si_signo in (signal.SIGINT, signal.SIGTERM):
                escalation = escalation[-1:]  # they have been told, and one may be saving
        for rank in running:
            pid, status = os.waitpid(rank.outcome.pid, os.WNOHANG)
            rank.outcome.update(rank.report, os.waitstatus_to_exitcode(status) if pid else None)
        if failed_at is None and any(rank.outcome.report for rank in ranks):
            failed_at = time.monotonic()
        if failed_at and escalation and time.monotonic() - failed_at > escalation[0][0]:
            stragglers = [rank for rank in running if not rank.outcome.ended]
            for rank in stragglers:
                rank.outcome.terminated = True
            _send(stragglers, escalation.pop(0)[1])


def _send(ranks: list[_Rank], number: int) -> None:
    for rank in ranks:
        with contextlib.suppress(ProcessLookupError):
            os.kill(rank.outcome.pid, number)

"""lockstep run: starts the ranks."""

import argparse
import atexit
import contextlib
import ctypes
import itertools
import os
import resource
import signal
import socket
import sys
import tempfile
import uuid
from importlib import import_module
from pathlib import Path
from typing import IO, NoReturn

from _lockstep_autoload import LAST_ERROR, ROLL, STORE_PORT, TRACE, on_torch_import

from . import cores, program, rank, trace, warm
from .main import AGENT_FLAGS, SHUTDOWN_TIMEOUT
from .outcome import Outcome, explain, would_recur
from .output import Relay
from .program import Program
from .supervise import SIGNALS, STOPPING, Guard, clear_away, supervise

_PR_SET_PDEATHSIG = 1
#: The launcher holds its streams, log, report, last error and connection to the store.
_FILES_PER_RANK = 6


def main(options: argparse.Namespace) -> int:
    chosen = program.find(options.command, module=options.module, no_python=options.no_python)
    os.environ["LOCKSTEP"] = "0" if options.no_swap else "1"
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores.usable() // options.ranks)))
    if cores.quota() < options.ranks:
        os.environ.setdefault("LOCKSTEP_CROWDED", "1")
    one_host = options.nnodes in ("1", "1:1")
    if one_host and options.node_rank not in (None, "0"):
        sys.exit(
            f"lockstep run: --node-rank {options.node_rank} needs --nnodes, the number of hosts"
        )
    if not one_host or options.redirects or options.local_ranks_filter:
        # Without an address of its own, the agent would take the same port for every job.
        options.standalone |= one_host and not (options.master_port or options.rdzv_endpoint)
        _hand_over(chosen, options)
    _make_room_for_files(options.ranks)
    timeline = trace.open_output(options.trace) if options.trace else None
    logs = _open_logs(options.log_dir, options.ranks)
    _export(options)
    listener = _listen(options.master_port or 0)

    # Blocked before PyTorch starts any thread, so that they all come to `supervise`.
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    # Exit handlers run in reverse, so these come after any other.
    ending: dict[int, int] = {}
    atexit.register(_skip_teardown, ending)
    if restartable := options.max_restarts and chosen.forkable:
        atexit.register(warm.at_exit)
    from lockstep import _summary  # noqa: PLC0415

    on_torch_import()  # again, in case PyTorch's autoloading is disabled
    _summary.begin(swapped=False)
    events = _shared_file(TRACE) if timeline else None
    if restartable:
        warm.prepare()

    for restarts in itertools.count():
        if early := signal.sigtimedwait(STOPPING, 0):
            sys.last_value = KeyboardInterrupt()
            return 128 + early.si_signo
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(restarts)
        guard = Guard()
        outcomes, stopped = _attempt(chosen, options, listener, logs, guard)
        text, status = explain(outcomes)
        if not status or stopped or would_recur(outcomes) or restarts == options.max_restarts:
            break
        clear_away(outcomes, guard)
        _say(f"{text}lockstep: restart {restarts + 1} of {options.max_restarts}\n")
        listener = _listen(options.master_port or 0)

    if timeline and events:
        trace.convert(events, timeline)
    _say(text)
    if status:
        sys.last_value = SystemExit(status)  # nothing is to be said after the root cause
    else:
        guard.dismiss()
    ending[os.getpid()] = status
    return status


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # nobody reads any more
        print(text, end="", file=sys.stderr, flush=True)


def _skip_teardown(statuses: dict[int, int]) -> None:
    """The launcher has run no code of the user's, and unloading PyTorch takes a second."""
    if os.getpid() in statuses:
        os._exit(statuses[os.getpid()])


def _attempt(
    chosen: Program,
    options: argparse.Namespace,
    listener: socket.socket,
    logs: list[IO[bytes] | None],
    guard: Guard,
) -> tuple[list[Outcome], bool]:
    """Runs the ranks on a store of their own. Also gives what `supervise` says."""
    tagged = options.ranks > 1 and not options.no_tag
    relay = Relay(tagged=tagged, ranks=options.ranks) if tagged or options.log_dir else None
    bindings = cores.bindings(options.ranks)
    launcher, outcomes = os.getpid(), []
    for number in range(options.ranks):
        outcome = Outcome(number, _nameless_file(), _shared_file(LAST_ERROR))
        streams = relay.connect(number, logs[number]) if relay else {}
        if (pid := os.fork()) == 0:
            listener.close()
            if relay:
                relay.forget()
            if bindings:
                os.sched_setaffinity(0, bindings[number])
            _become_rank(chosen, outcome, streams, launcher, guard)
        for descriptor in streams.values():
            os.close(descriptor)
        outcome.pid = pid
        outcomes.append(outcome)

    # Threads start only after the last fork, and end before the next attempt's first.
    store = import_module("lockstep_cli.store").serve(listener)
    if relay:
        relay.start()
    stopped = supervise(outcomes, options.shutdown_timeout, wrapped=chosen.kind == "executable")
    if relay:
        relay.finish()
    del store
    for each, log in zip(outcomes, logs, strict=True):
        if log and each.report and each.report.text:
            log.write(each.report.text.encode(errors="backslashreplace") + b"\n")
    return outcomes, stopped


def _make_room_for_files(ranks: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, soft + _FILES_PER_RANK * ranks), hard))


def _nameless_file() -> IO[str]:
    """Nothing is left of it, whoever is killed."""
    return tempfile.TemporaryFile("w+")


def _shared_file(variable: str) -> IO[bytes]:
    """A nameless file, which the ranks that start from now on find by that variable."""
    descriptor, os.environ[variable] = import_module("lockstep._summary").shared_file()
    return os.fdopen(descriptor, "rb")


def _open_logs(folder: str | None, ranks: int) -> list[IO[bytes] | None]:
    if folder is None:
        return [None] * ranks
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        return [Path(folder, f"rank{rank}.log").open("ab", buffering=0) for rank in range(ranks)]
    except OSError as error:
        sys.exit(f"lockstep run: cannot keep logs in {folder!r}: {error.strerror}")


def _listen(port: int) -> socket.socket:
    """Also tells the ranks where."""
    try:
        listener = socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)
    except (OSError, OverflowError):
        sys.exit(
            f"lockstep run: cannot listen on port {port}. Leave --master-port out for a free one."
        )
    address, port = listener.getsockname()
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
    os.environ[STORE_PORT] = str(port)
    return listener


def _export(options: argparse.Namespace) -> None:
    """torchrun's variables, except those that differ by rank or by attempt."""
    os.environ.update(
        dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(options.ranks)),
        GROUP_RANK="0",
        GROUP_WORLD_SIZE="1",
        ROLE_NAME=options.role,
        TORCHELASTIC_RUN_ID=options.rdzv_id or str(uuid.uuid4()),
        TORCHELASTIC_MAX_RESTARTS=str(options.max_restarts),
        TORCHELASTIC_USE_AGENT_STORE="True",  # rank 0 need not serve the store
    )
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    for name in ("RANK", "LOCAL_RANK", ROLL, TRACE):  # of a job that encloses this one
        os.environ.pop(name, None)


def _hand_over(chosen: Program, options: argparse.Namespace) -> NoReturn:
    if options.trace:
        sys.exit("lockstep run: --trace does not work with the elastic agent")
    # A store that the agent shares keeps stale keys, and a host that joins later never hears of it.
    os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    os.environ[SHUTDOWN_TIMEOUT] = str(options.shutdown_timeout)
    flags = [f"--nproc-per-node={options.ranks}"]
    for name in (*AGENT_FLAGS, "nnodes", "max-restarts", "master-port", "role", "log-dir"):
        if (value := getattr(options, name.replace("-", "_"))) is not None:
            flags.append(f"--{name}={value}")
    flags += ["--standalone"] * options.standalone
    flags += ["--tee=3"] * (not (options.tee or options.redirects or options.no_tag))
    flags += {"script": [], "module": ["--module"], "executable": ["--no-python"]}[chosen.kind]
    agent = [sys.executable, "-m", "torch.distributed.run"]
    os.execv(sys.executable, [*agent, *flags, chosen.name, *chosen.args])


def _become_rank(
    chosen: Program, outcome: Outcome, streams: dict[int, int], launcher: int, guard: Guard
) -> NoReturn:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != launcher:
        os._exit(1)
    os.setsid()
    guard.enlist()
    for stream, descriptor in streams.items():
        os.dup2(descriptor, stream)
        os.close(descriptor)
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(outcome.rank)))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    if chosen.forkable:
        rank.reseed()
        rank.run(chosen, outcome.reports)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    command = [chosen.name, *chosen.args]
    if chosen.kind != "executable":
        command = rank.command_for(chosen, outcome.reports)
    try:
        os.execv(command[0], command)
    except OSError as error:
        rank.fail(
            SystemExit(f"lockstep run: cannot run {chosen.name!r}: {error.strerror}"),
            outcome.reports,
        )

"""The command line."""

import argparse
import os
import re
import sys
from importlib import import_module
from importlib.metadata import distribution, version
from importlib.util import find_spec
from typing import Any

from . import cores

#: Flags that go to PyTorch's elastic agent as they are, if the job is handed over to it.
AGENT_FLAGS = {
    "node-rank": "this host's number, from 0",
    "master-addr": "the address of host 0",
    "rdzv-backend": "such as c10d, which needs no --node-rank",
    "rdzv-endpoint": "HOST:PORT of the rendezvous",
    "rdzv-id": "a name for the job",
    "rdzv-conf": "further KEY=VALUE settings of the rendezvous",
    "local-addr": "the address at which the other hosts reach this one",
    "monitor-interval": "seconds between the agent's looks at the ranks",
    "start-method": "spawn, fork or forkserver",
    "tee": "which streams to log and show, as in torchrun",
    "redirects": "which streams only to log, as in torchrun",
    "local-ranks-filter": "the ranks whose output to show, as in torchrun",
}
MAX_RANKS = 256
SHUTDOWN_TIMEOUT = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"


def _rank_count(text: str) -> int:
    if text in ("auto", "gpu") and (gpus := cores.gpus()):
        return gpus
    if text == "gpu":
        raise argparse.ArgumentTypeError("is gpu, but PyTorch sees no GPU")
    if text in ("auto", "cpu"):
        return min(cores.usable(), MAX_RANKS)
    if not text.strip().isdecimal() or not 1 <= int(text) <= MAX_RANKS:
        raise argparse.ArgumentTypeError(
            f"needs a number from 1 to {MAX_RANKS}, or auto, not {text!r}"
        )
    return int(text)


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"needs a whole number that is not negative, not {text!r}")
    return int(text)


def _host_count(text: str) -> str:
    if not re.fullmatch(r"[1-9]\d*(:[1-9]\d*)?", text.strip()):
        raise argparse.ArgumentTypeError(f"needs a number of hosts, or MIN:MAX, not {text!r}")
    return text.strip()


def _flag(parser: Any, name: str, *short: str, **options: Any) -> None:
    """With torchrun's other spelling too, which the help leaves out."""
    action = parser.add_argument(*short, f"--{name}", **options)
    if "-" in name:
        options.update(dest=action.dest, help=argparse.SUPPRESS, default=argparse.SUPPRESS)
        parser.add_argument("--" + name.replace("-", "_"), **options)


def _add_run(run: argparse.ArgumentParser) -> None:
    switch = {"action": "store_true"}
    ranks = "ranks on this host; or gpu, cpu or auto, for one per GPU or core (default: 1)"
    _flag(
        run,
        "nproc-per-node",
        "-n",
        dest="ranks",
        type=_rank_count,
        default=1,
        metavar="N",
        help=ranks,
    )
    _flag(run, "module", "-m", **switch, help="PROGRAM is a module, as for `python -m`")
    _flag(run, "no-python", **switch, help="PROGRAM is an executable, even if it ends in .py")
    _flag(run, "no-swap", **switch, help="leave PyTorch's own wrapper and backends in place")
    _flag(run, "no-tag", **switch, help="do not put the rank before each line of output")
    _flag(run, "log-dir", metavar="DIR", help="also append each rank's output to DIR/rankN.log")
    _flag(run, "trace", metavar="FILE", help="write a timeline of all ranks, for Perfetto")
    _flag(
        run, "master-port", type=int, metavar="PORT", help="the store's port (default: a free one)"
    )
    restarts = "start all ranks again after a failure, up to N times (default: 0)"
    _flag(run, "max-restarts", type=_count, default=0, metavar="N", help=restarts)
    _flag(
        run,
        "shutdown-timeout",
        type=_count,
        default=os.environ.get(SHUTDOWN_TIMEOUT, "30"),
        metavar="S",
        help="seconds from SIGTERM until ranks are killed (default: 30)",
    )
    _flag(run, "role", default="default", metavar="NAME", help="becomes ROLE_NAME")
    _flag(run, "standalone", **switch, help="accepted as in torchrun: one host is the default")
    agent = run.add_argument_group(
        "elastic agent",
        "Several hosts, --redirects and --local-ranks-filter hand the job over to "
        "PyTorch's elastic agent. Otherwise these flags are not needed, and are ignored.",
    )
    _flag(
        agent,
        "nnodes",
        type=_host_count,
        default="1",
        metavar="N",
        help="the number of hosts, or MIN:MAX",
    )
    for name, meaning in AGENT_FLAGS.items():
        _flag(
            agent,
            name,
            *{"tee": ["-t"], "redirects": ["-r"]}.get(name, []),
            metavar="X",
            help=meaning,
        )
    run.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="PROGRAM [ARGS]",
        help="a Python script or any executable, and its own arguments",
    )


class _CmakePrefix(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        library = distribution("torch-lockstep").locate_file("lockstep")
        torch = find_spec("torch")
        if not (torch and torch.origin):
            parser.exit(1, "lockstep: PyTorch is not installed\n")
        print(library, os.path.dirname(torch.origin), sep=";")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lockstep", description="Data-parallel training for PyTorch."
    )
    parser.add_argument("--version", action="version", version=version("torch-lockstep"))
    parser.add_argument(
        "--cmake-prefix",
        action=_CmakePrefix,
        nargs=0,
        help="print the CMAKE_PREFIX_PATH that finds Lockstep and its PyTorch",
    )
    commands = parser.add_subparsers(dest="action", metavar="COMMAND", required=True)

    summary = "start a program on several ranks"
    usage = "%(prog)s [options] PROGRAM [ARGS]"
    _add_run(
        commands.add_parser(
            "run", help=summary, description=summary, usage=usage, prog="lockstep run"
        )
    )

    summary = "show what every rank of your jobs on this host is doing"
    status = commands.add_parser("status", help=summary, description=summary)
    status.add_argument("--json", action="store_true", help="print one snapshot as JSON")
    status.add_argument(
        "--once", action="store_true", help="print one snapshot, also on a terminal"
    )

    summary = "time Lockstep beside stock PyTorch on this machine"
    bench = commands.add_parser("bench", help=summary, description=summary)
    bench.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="calls such as broadcast, or models such as mlp (default: all_reduce, five models)",
    )
    bench.add_argument(
        "-n", dest="ranks", type=_rank_count, default=2, metavar="N", help="ranks (default: 2)"
    )
    bench.add_argument(
        "--seconds",
        type=_count,
        default=6,
        metavar="S",
        help="the time for each model (default: 6)",
    )
    bench.add_argument("--json", action="store_true", help="print the results as JSON")
    return parser


def main() -> int:
    options = _parser().parse_args()
    os.environ.pop("LOCKSTEP", None)  # the flags decide
    try:
        status: int = import_module(f"lockstep_cli.{options.action}").main(options)
    except ImportError as error:
        sys.exit(f"lockstep: {error}")
    except KeyboardInterrupt:
        return 130
    return status


if __name__ == "__main__":
    sys.exit(main())

"""The command line."""

import argparse
import os
import sys
from importlib import import_module
from importlib.metadata import version

#: Flags of `lockstep run --nnodes` that go to PyTorch's elastic agent as they are.
AGENT_FLAGS = {
    "--node-rank": "this host's number, from 0",
    "--master-addr": "the address of host 0",
    "--master-port": "a free port on host 0",
    "--rdzv-backend": "such as c10d, which needs no --node-rank",
    "--rdzv-endpoint": "HOST:PORT of the rendezvous",
    "--rdzv-id": "a name for the job",
    "--rdzv-conf": "further KEY=VALUE settings",
    "--local-addr": "the address at which the other hosts reach this one",
}
MAX_RANKS = 256


def _rank_count(text: str) -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) <= MAX_RANKS:
        raise argparse.ArgumentTypeError(f"needs a number from 1 to {MAX_RANKS}, not {text!r}")
    return int(text)


def _script(path: str) -> str:
    if not os.path.exists(path):
        raise argparse.ArgumentTypeError(f"there is no file {path!r}")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lockstep", description="Data-parallel training for PyTorch."
    )
    parser.add_argument("--version", action="version", version=version("torch-lockstep"))
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "start a Python script on several ranks"
    run = commands.add_parser("run", help=summary, description=summary, allow_abbrev=False)
    run.add_argument(
        "-n",
        "--nproc-per-node",
        dest="ranks",
        type=_rank_count,
        default=1,
        metavar="N",
        help="the number of ranks on this host (default: 1)",
    )
    run.add_argument("--trace", metavar="FILE", help="write a timeline of all ranks, for Perfetto")
    hosts = run.add_argument_group(
        "several hosts", "These go to PyTorch's elastic agent, as in torchrun."
    )
    hosts.add_argument("--nnodes", metavar="N", help="the number of hosts, or MIN:MAX")
    for flag, meaning in AGENT_FLAGS.items():
        hosts.add_argument(
            flag, flag[:2] + flag[2:].replace("-", "_"), dest=flag, metavar="X", help=meaning
        )
    run.add_argument("script", type=_script, help="the script")
    run.add_argument("args", nargs=argparse.REMAINDER, help="its own arguments").required = False

    summary = "show what every rank of your jobs on this host is doing"
    status = commands.add_parser("status", help=summary, description=summary)
    status.add_argument("--json", action="store_true", help="print one snapshot as JSON")
    status.add_argument(
        "--once", action="store_true", help="print one snapshot, also on a terminal"
    )
    return parser


def main() -> int:
    options = _parser().parse_args()
    try:
        status: int = import_module(f"lockstep_cli.{options.command}").main(options)
    except ImportError as error:
        sys.exit(f"lockstep: {error}")
    except KeyboardInterrupt:
        return 130
    return status

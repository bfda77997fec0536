"""lockstep bench: times Lockstep beside stock PyTorch, in the same processes."""

import argparse
import json
import os
import sys
from typing import NoReturn


def main(options: argparse.Namespace) -> NoReturn:
    run = ["-m", "lockstep_cli.main", "run", "--no-swap", "--no-tag", "-n", str(options.ranks)]
    rank = ["-m", f"{__name__}.rank", json.dumps(vars(options))]
    os.execv(sys.executable, [sys.executable, *run, *rank])

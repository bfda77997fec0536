"""What runs on every `import torch`, through the torch.backends entry point.

It stands apart from `lockstep` so that, unless it is asked for, nothing else is loaded.
"""

import os
import sys
from importlib import import_module

#: Set by `lockstep run` to the port of the store that it serves.
STORE_PORT = "LOCKSTEP_STORE_PORT"
#: Set by `lockstep run` to the process of a rank that it signals without the rank's children.
SIGNALLED_ALONE = "LOCKSTEP_SIGNALLED_ALONE"
#: Where processes note that they have used Lockstep: see lockstep._summary.
ROLL = "LOCKSTEP_ROLL"
#: Where a rank leaves the last error that Lockstep has raised in it.
LAST_ERROR = "LOCKSTEP_LAST_ERROR"
#: Where all ranks write their events under `lockstep run --trace`.
TRACE = "LOCKSTEP_TRACE"


def swap_wanted() -> bool:
    value = os.environ.get("LOCKSTEP", "").strip().lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        print(f"lockstep: off, because LOCKSTEP is {value!r} and not 1 or 0", file=sys.stderr)
    return value in ("1", "true", "yes", "on")


def on_torch_import() -> None:
    if STORE_PORT in os.environ:
        import_module("lockstep._torch").share_only_the_launchers_store(STORE_PORT)
    if swap_wanted():
        import_module("lockstep._swap").install()

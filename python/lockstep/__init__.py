"""Data-parallel training for PyTorch: the right gradients, loud errors, and shared-memory speed.

Importing this package registers the "lockstep" backend of torch.distributed.
"""

from importlib.metadata import version

# First, because under LOCKSTEP=1 it imports parts of this package in turn.
import torch  # noqa: F401

from . import _backend, _lightning
from ._start import init
from .batch_norm import SyncBatchNorm
from .errors import DeadlockError, DivergenceError, MismatchError, PeerLostError
from .parallel import DistributedDataParallel, verify
from .sharded import ShardedOptimizer
from .stats import Stats

__all__ = [
    "DeadlockError",
    "DistributedDataParallel",
    "DivergenceError",
    "MismatchError",
    "PeerLostError",
    "ShardedOptimizer",
    "Stats",
    "SyncBatchNorm",
    "init",
    "verify",
]
__version__ = version("torch-lockstep")

_backend.register()
_lightning.register()

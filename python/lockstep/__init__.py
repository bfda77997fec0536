"""Data-parallel training for PyTorch: the right gradients, loud errors, and shared-memory speed.

Importing this package registers the "lockstep" backend of torch.distributed.
"""

from importlib.metadata import version

# First, because under LOCKSTEP=1 it imports parts of this package in turn.
import torch  # noqa: F401

from . import _backend, _lightning
from ._start import init
from .batch_norm import SyncBatchNorm
from .checkpoint import Checkpointer
from .errors import CheckpointError, DeadlockError, DivergenceError, MismatchError, PeerLostError
from .parallel import DistributedDataParallel, verify
from .sampler import DistributedSampler
from .sharded import ShardedOptimizer
from .stats import Stats

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "DeadlockError",
    "DistributedDataParallel",
    "DistributedSampler",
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

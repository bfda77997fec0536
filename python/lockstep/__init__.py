"""Data-parallel training for PyTorch: the right gradients, loud errors, and shared-memory speed.

Importing this package registers the "lockstep" backend of torch.distributed.
"""

from importlib.metadata import version

from . import _backend
from ._start import init
from .batch_norm import SyncBatchNorm
from .errors import DeadlockError, DivergenceError, MismatchError, PeerLostError
from .parallel import DistributedDataParallel, verify
from .stats import Stats

__all__ = [
    "DeadlockError",
    "DistributedDataParallel",
    "DivergenceError",
    "MismatchError",
    "PeerLostError",
    "Stats",
    "SyncBatchNorm",
    "init",
    "verify",
]
__version__ = version("torch-lockstep")

_backend.register()

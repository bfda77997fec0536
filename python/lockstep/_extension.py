"""Loads the C++ core, which works only with the PyTorch that it was built against."""

from importlib import import_module
from typing import Any

import torch

from . import errors
from ._sites import call_site

_built_with = import_module("lockstep._built_with").TORCH_VERSION
if _built_with.partition("+")[0] != torch.__version__.partition("+")[0]:
    raise ImportError(
        f"Lockstep was built for PyTorch {_built_with}, but this is PyTorch {torch.__version__}: "
        "rebuild it with `pip install --no-build-isolation --no-cache-dir --force-reinstall "
        "--no-deps .` in its source folder."
    )

core: Any = import_module("lockstep._core")
core.set_language(
    call_site,
    {
        "mismatch": errors.MismatchError,
        "deadlock": errors.DeadlockError,
        "peer_lost": errors.PeerLostError,
        "divergence": errors.DivergenceError,
        "other": torch.distributed.DistBackendError,
    },
)

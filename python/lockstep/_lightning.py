"""Registers strategy="lockstep" with Lightning and Fabric, whenever they come to be imported."""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import _backend
from .parallel import DistributedDataParallel

#: For each package of strategies: its registry, and the method of DDPStrategy that wraps a module.
_PACKAGES = {
    "lightning.pytorch.strategies": ("StrategyRegistry", "_setup_model"),
    "pytorch_lightning.strategies": ("StrategyRegistry", "_setup_model"),
    "lightning.fabric.strategies": ("STRATEGY_REGISTRY", "setup_module"),
    "lightning_fabric.strategies": ("STRATEGY_REGISTRY", "setup_module"),
}


def register() -> None:
    for name in _PACKAGES.keys() & sys.modules.keys():
        _register_in(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport())


def _register_in(package: ModuleType) -> None:
    registry, method = _PACKAGES[package.__name__]

    def wrap(strategy: Any, module: Any) -> DistributedDataParallel:
        return DistributedDataParallel(module, **strategy._ddp_kwargs)

    getattr(package, registry).register(
        _backend.NAME,
        type("LockstepStrategy", (package.DDPStrategy,), {method: wrap}),
        description="Data-parallel training on Lockstep",
        override=True,
        process_group_backend=_backend.NAME,
    )


class _AfterImport(MetaPathFinder):
    """Lightning has no entry point for strategies, and importing it here would take seconds."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, _path: Sequence[str] | None, _target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _PACKAGES or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register_in(module)

            vars(spec.loader)["exec_module"] = execute_and_register
        return spec

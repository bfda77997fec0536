"""Tells the core of optimizer steps, and of parameters that modules are about to take."""

import functools
import weakref
from typing import Any

from torch import nn
from torch.nn.modules import module as modules
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import _torch
from ._extension import core

#: The replicas that each optimizer has stepped, in the order of the optimizers' first steps.
_stepped: "weakref.WeakKeyDictionary[Optimizer, list[weakref.ref[Any]]]" = (
    weakref.WeakKeyDictionary()
)


@functools.cache
def install() -> None:
    """Called when the first model is wrapped: until then PyTorch pays for none of these."""
    modules.register_module_parameter_registration_hook(_before_parameter)
    modules.register_module_module_registration_hook(_before_module)
    register_optimizer_step_post_hook(_after_step)


def optimizers_of(replica: Any) -> list[Optimizer]:
    return [
        each for each, replicas in _stepped.items() if any(ref() is replica for ref in replicas)
    ]


@_torch.not_compiled
def _before_parameter(parent: nn.Module, _name: str, parameter: nn.Parameter) -> None:
    core.before_registration(parent, lambda: [parameter])


@_torch.not_compiled
def _before_module(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    if child is not None:
        core.before_registration(parent, lambda: [*child.modules(), *child.parameters()])


@_torch.not_compiled
def _after_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    if replicas := core.after_step(optimizer.param_groups):
        _stepped[optimizer] = [weakref.ref(replica) for replica in replicas]

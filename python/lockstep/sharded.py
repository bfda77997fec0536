"""An optimizer whose work and state are divided among the ranks."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Literal, NoReturn

import torch
import torch.distributed as dist
from torch import nn, optim

from . import _torch
from ._extension import core
from .parallel import wrapper_of

Split = Literal["elements", "tensors"]

#: What PyTorch's own optimizers update independently. A subclass may differ.
_SPLITS: dict[type, Split] = {
    **dict.fromkeys((optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam), "elements"),
    **dict.fromkeys((optim.RAdam, optim.Adagrad, optim.Adadelta, optim.RMSprop), "elements"),
    **dict.fromkeys((optim.Rprop, optim.ASGD), "elements"),
    **dict.fromkeys((optim.Adafactor, optim.Muon, optim.SparseAdam), "tensors"),
}


class ShardedOptimizer(optim.Optimizer):
    """Takes the place of `optimizer_class(model.parameters(), **options)`, with the same results.

    Each rank updates a share of the parameters, and keeps the state for that share alone. Gradients
    stay whole, so clipping, schedulers and GradScaler work as ever. Every rank has to call `step()`
    and `state_dict()`.

    Args:
        model: a DistributedDataParallel, or torch.compile of one.
        params: parameters or groups of them, by default all of the model's. Those that the model
            does not keep in step are updated by each rank for itself.
        split: for an optimizer that is not PyTorch's own, what it updates independently of all
            others: "elements" (as Lion does) or "tensors" (as LARS does).
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer_class: Callable[..., optim.Optimizer],
        params: Iterable[Any] | None = None,
        *,
        split: Split | None = None,
        **options: Any,
    ) -> None:
        self._wrapper = wrapper_of(model, "ShardedOptimizer")
        split = split or _SPLITS.get(optimizer_class)  # type: ignore[call-overload]
        if split not in ("elements", "tensors"):
            raise ValueError(
                f"ShardedOptimizer does not know how to split {optimizer_class}. If it updates "
                "each element, or each tensor, without looking at the others, pass "
                'split="elements" or split="tensors". LBFGS and Prodigy, for example, do neither.'
            )
        self._shards = core.Shards(self._wrapper._replica, split == "elements")
        self._pieces: list[Any] = []  # None where this rank has none
        super().__init__(model.parameters() if params is None else params, {})
        self._inner = optimizer_class([self._deal(each) for each in self.param_groups], **options)
        self.defaults, self.state = self._inner.defaults, self._inner.state
        if self.defaults.get("differentiable"):
            raise ValueError("A sharded step is not differentiable.")
        self._take_settings_back()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if hasattr(self, "_inner"):
            self._inner.add_param_group(self._deal(param_group))

    def _deal(self, group: dict[str, Any]) -> dict[str, Any]:
        pieces = self._shards.add(group["params"])
        self._pieces += pieces
        return _settings(group) | {"params": [each for each in pieces if each is not None]}

    @_torch.not_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        self._pass_settings_on()
        self._shards.step(self.param_groups, self._inner.step)
        self._take_settings_back()
        return loss

    def _take_settings_back(self) -> None:
        """Some optimizers count their steps there."""
        for whole, own in zip(self.param_groups, self._inner.param_groups, strict=True):
            whole.update(_settings(own))

    def _pass_settings_on(self) -> None:
        if sum(len(group["params"]) for group in self.param_groups) != len(self._pieces):
            raise RuntimeError("ShardedOptimizer takes parameters only through add_param_group().")
        for whole, own in zip(self.param_groups, self._inner.param_groups, strict=True):
            own.update(_settings(whole))

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """The whole state, as the plain optimizer would give it, on every rank."""
        own = [self._inner.state.get(piece, {}) for piece in self._pieces]
        outlines: list[Any] = [None] * self._wrapper.process_group.size()
        outline = [
            {key: torch.Tensor if torch.is_tensor(value) else value for key, value in state.items()}
            for state in own
        ]
        dist.all_gather_object(outlines, outline, group=self._wrapper.process_group)
        whole: defaultdict[torch.Tensor, Any] = defaultdict(dict)
        for index, parameter in enumerate(self._parameters()):
            states = (
                [outline[index]]
                if self._shards.is_local(index)
                else [each[index] for each in outlines]
            )
            for key, value in next(filter(None, states), {}).items():
                assembled = value is torch.Tensor
                whole[parameter][key] = (
                    self._shards.assemble(index, own[index].get(key)) if assembled else value
                )
        self.state = whole
        try:
            return super().state_dict()
        finally:
            self.state = self._inner.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state of this class on any number of ranks, or of the plain optimizer."""
        super().load_state_dict(state_dict)
        whole, self.state = self.state, self._inner.state
        own: defaultdict[torch.Tensor, Any] = defaultdict(dict)
        for index, parameter in enumerate(self._parameters()):
            if (piece := self._pieces[index]) is not None and parameter in whole:
                own[piece] = {
                    key: self._shards.cut(index, value) if torch.is_tensor(value) else value
                    for key, value in whole[parameter].items()
                }
        self._pass_settings_on()
        self._inner.__setstate__({"state": own})
        self.state = own

    def __getstate__(self) -> NoReturn:
        raise TypeError("A ShardedOptimizer cannot be copied or pickled. Use its state_dict().")


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}

"""What a rank that has run out of data does inside `Join`."""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from . import _global_hooks, _torch

if TYPE_CHECKING:
    from .parallel import DistributedDataParallel


class TidyJoin(Join):
    """PyTorch's own stays switched on after its end, so that the model goes on notifying it."""

    def __enter__(self) -> None:
        self._set_joinable_configs()

    def __exit__(self, *failure: Any) -> None:
        try:
            super().__exit__(*failure)
        finally:
            for joinable in self._joinables:
                Joinable.__init__(joinable)


class Shadow(JoinHook):
    """Takes part in the other ranks' rounds, and ends with the model of the last to finish."""

    def __init__(self, wrapper: "DistributedDataParallel") -> None:
        self._wrapper = wrapper

    def main_hook(self) -> None:
        self._wrapper._replica.shadow_round()

    def post_hook(self, is_last_joiner: bool) -> None:
        if (root := self._wrapper._replica.end_join(is_last_joiner)) is not None:
            self._align_optimizers(root, is_last_joiner)

    def _align_optimizers(self, root: int, is_last_joiner: bool) -> None:
        """A rank that missed steps has other momentum, and would diverge in the next epoch."""
        group = self._wrapper.process_group
        names = {parameter: name for name, parameter in self._wrapper.module.named_parameters()}
        optimizers = _global_hooks.optimizers_of(self._wrapper._replica)
        if any(isinstance(optimizer, Joinable) for optimizer in optimizers):
            optimizers = []  # it has stepped on the joined ranks too
        by_parameters = {
            tuple(
                names.get(each) for part in optimizer.param_groups for each in part["params"]
            ): optimizer
            for optimizer in optimizers
        }
        ranks: list[Any] = [None] * group.size()
        dist.all_gather_object(ranks, list(by_parameters), group=group)
        for key in ranks[root]:
            # One that only some ranks have, or that holds other models too, is the user's business.
            if None not in key and all(key in keys for keys in ranks):
                state = [
                    _torch.map_leaves(
                        torch.Tensor, torch.Tensor.cpu, by_parameters[key].state_dict()
                    )
                ]
                dist.broadcast_object_list(state, group=group, group_src=root)
                if not is_last_joiner:
                    by_parameters[key].load_state_dict(state[0])

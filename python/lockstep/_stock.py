"""The parts of stock DistributedDataParallel's interface that rest on its reducer and its logger.

Frameworks call these although they are private. Each is served, does nothing because Lockstep needs
no preparation, or is refused by name.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as Stock

from . import _torch


def _refuse(name: str, reason: str) -> NoReturn:
    raise NotImplementedError(f"Lockstep's DistributedDataParallel has no {name}: {reason}.")


def _refusal(name: str, reason: str) -> Callable[..., NoReturn]:
    return lambda *_args, **_kwargs: _refuse(name, reason)


def _nothing(*_args: object, **_kwargs: object) -> None:
    """Rounds are driven by autograd alone, so there is nothing to prepare, rebuild or reset."""


class _Absent(NotImplementedError, AttributeError):
    """Also an AttributeError, so that hasattr() works."""


class Reducer:
    """Stands in for stock's `reducer` and `logger`."""

    _UNNEEDED = frozenset(
        {
            "prepare_for_forward",
            "prepare_for_backward",
            "_rebuild_buckets",
            "_delay_all_reduce",
            "_push_all_rebuilt_params",
            "_check_reducer_finalized",
            "_reset_state",
            "_set_static_graph",
            "_set_ddp_runtime_logging_sample_rate",
            "set_runtime_stats_and_log",
            "set_error_and_log",
            "_set_comm_hook_name",
            "_set_uneven_input_join",
        }
    )

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name in self._UNNEEDED:
            return _nothing
        raise _Absent(
            f"Lockstep has no reducer.{name}: it keeps no buckets between backward passes."
        )


_BY_AUTOGRAD = "gradients are averaged when backward ends; use no_sync() to put that off"
_BY_ROUNDS = "buffers are synchronised as part of each round, and never in forward"
_BY_SHADOWING = "a rank that has joined shadows whole rounds"
_NO_MIXED_PRECISION = "use torch.autocast for mixed precision"


class StockInterface(Stock):
    """Expects the attributes that DistributedDataParallel sets."""

    _replica: Any

    reducer: Any = Reducer()
    logger: Any = Reducer()
    mixed_precision = None
    is_multi_device_module = False
    use_side_stream_for_tensor_copies = False
    broadcast_bucket_size = 250 << 20
    _has_rebuilt_buckets = True
    _use_python_reducer = False
    _delay_all_reduce_all_params = False
    _require_manual_backward_finalization = False
    _static_graph_delay_allreduce_enqueued = True

    _lazy_init = _setup_in_backward_optimizers = _clear_grad_buffer = _register_accum_grad_hook = (
        _nothing
    )
    _assign_modules_buffers = _check_and_sync_module_buffers = _set_sparse_metadata = _nothing

    _ddp_init_helper = _refusal("_ddp_init_helper", "wrap the module again instead")
    _register_buffer_comm_hook = _refusal("_register_buffer_comm_hook", _BY_ROUNDS)
    _register_delay_all_reduce_hook = _refusal("_register_delay_all_reduce_hook", _BY_AUTOGRAD)
    _delayed_all_reduce_hook = _refusal("_delayed_all_reduce_hook", _BY_AUTOGRAD)
    _fire_reducer_autograd_hook = _refusal("_fire_reducer_autograd_hook", _BY_AUTOGRAD)
    _match_all_reduce_for_bwd_pass = _refusal("_match_all_reduce_for_bwd_pass", _BY_SHADOWING)
    _match_unused_params_allreduce = _refusal("_match_unused_params_allreduce", _BY_SHADOWING)
    _root_copy_hook = _refusal("_root_copy_hook", _NO_MIXED_PRECISION)
    _module_wait_for_copy_hook = _refusal("_module_wait_for_copy_hook", _NO_MIXED_PRECISION)
    finalize_backward = _refusal("finalize_backward", _BY_AUTOGRAD)

    @property
    def require_manual_backward_finalization(self) -> bool:
        return False

    @require_manual_backward_finalization.setter
    def require_manual_backward_finalization(self, required: bool) -> None:
        if required:
            _refuse("require_manual_backward_finalization", _BY_AUTOGRAD)

    @property
    def _module_parameters(self) -> list[torch.nn.Parameter]:  # type: ignore[override]
        named = self.module.named_parameters()
        return [parameter for name, parameter in named if name not in self.parameters_to_ignore]

    @property
    def named_module_buffers(self) -> dict[str, torch.Tensor]:  # type: ignore[override]
        named = self.module.named_buffers()
        return {name: buffer for name, buffer in named if name not in self.parameters_to_ignore}

    @property
    def modules_buffers(self) -> list[torch.Tensor]:  # type: ignore[override]
        return list(self.named_module_buffers.values())

    # Subclasses that have their own forward call these two around the module.

    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> tuple[Any, Any]:
        self._replica.refresh()
        return (
            _torch.move_inputs(inputs, kwargs, self.device) if self.device_ids else (inputs, kwargs)
        )

    def _post_forward(self, output: Any) -> Any:
        return self._replica.watch_output(output)

    def _update_process_group(self, new_process_group: Any) -> None:
        if new_process_group != dist.GroupMember.NON_GROUP_MEMBER:
            self.process_group = new_process_group

    def _remove_autograd_hooks(self) -> None:
        self._replica.detach()

    def _set_static_graph(self) -> None:
        self.static_graph = True

    def _sync_final_model(self, is_last_joiner: bool) -> None:
        self._replica.end_join(is_last_joiner)

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        compress = comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS
        hook = default_hooks.fp16_compress_hook if compress else default_hooks.allreduce_hook
        self.register_comm_hook(self.process_group, hook)

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        parameters = self._module_parameters
        hooks = [getattr(hook, "__qualname__", repr(hook)) for hook, _ in self._comm_hooks]
        return {
            "backend_name": str(dist.get_backend(self.process_group)),
            "module_name": type(self.module).__name__,
            "rank": self.process_group.rank(),
            "world_size": self.process_group.size(),
            "iteration": self._replica.stats()["rounds"],
            "num_parameter_tensors": len(parameters),
            "total_parameter_size_bytes": sum(parameter.nbytes for parameter in parameters),
            "bucket_cap_bytes": self.bucket_bytes_cap,
            "broadcast_buffers": int(self.broadcast_buffers),
            "find_unused_parameters": int(self.find_unused_parameters),
            "gradient_as_bucket_view": int(self.gradient_as_bucket_view),
            "static_graph": int(self.static_graph),
            **({"comm_hook": hooks[0]} if hooks else {}),
        }


def from_stock(state: dict[str, Any]) -> dict[str, Any]:
    """The state of stock's pickled wrapper, as ours."""
    buffers = state.get("forward_sync_buffers", state.get("broadcast_buffers", True))
    own = {"_identity": (0, 0), "_sync_buffers_in_rounds": buffers, "bucket_bytes_cap_list": []}
    return {name: value for name, value in state.items() if not hasattr(StockInterface, name)} | own

"""The wrapper that takes the place of torch.nn.parallel.DistributedDataParallel."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from . import _backend, _global_hooks, _torch
from ._arguments import Device, check_module, choose_devices, choose_group
from ._extension import core
from ._join import Shadow, TidyJoin
from ._stock import StockInterface, from_stock
from .errors import MismatchError
from .stats import Stats

_MEBIBYTE = 1 << 20


class DistributedDataParallel(StockInterface):
    """Keeps the copies of `module` on all ranks in step.

    After every training backward pass that reaches the module outside `no_sync()`, each `.grad` is
    the mean over ranks, in the same bits everywhere. Forward passes, copying and saving never
    communicate, so one rank may do them alone.

    The arguments are those of PyTorch's class. The ones that work around its limits, such as
    `find_unused_parameters` and `static_graph`, are accepted and have no effect.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[Device] | None = None,
        output_device: Device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: dist.ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,  # noqa: ARG002
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: object = None,  # noqa: ARG002
        param_to_hook_all_reduce: object = None,  # noqa: ARG002
        mixed_precision: object = None,
        device_mesh: Any = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: Sequence[float] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
        lazy_bucket_allocation: bool = False,
    ) -> None:
        nn.Module.__init__(self)
        check_module(module)
        if mixed_precision is not None:
            raise NotImplementedError(
                "Lockstep does not take mixed_precision, which swaps the parameters' memory in "
                "every forward pass. Use torch.autocast, and fp16_compress_hook for fewer bytes."
            )
        caps = list(bucket_cap_mb_list or ([] if bucket_cap_mb is None else [bucket_cap_mb]))
        if any(cap < 0 for cap in caps):
            raise ValueError(f"A bucket's size cannot be negative, and got {min(caps)}.")

        self.module = module
        self.process_group = choose_group(process_group, device_mesh)
        if device_mesh is not None:
            self.device_mesh = device_mesh
        devices = list(dict.fromkeys(parameter.device for parameter in module.parameters()))
        self.device = devices[0] if devices else torch.device("cpu")
        self.device_type = self.device.type
        self.is_multi_device_module = len(devices) > 1
        self.device_ids, self.output_device = choose_devices(devices, device_ids, output_device)
        self.dim = dim
        self.parameters_to_ignore = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        self.find_unused_parameters = find_unused_parameters
        self.gradient_as_bucket_view = gradient_as_bucket_view
        self.static_graph = static_graph
        self.skip_all_reduce_unused_params = skip_all_reduce_unused_params
        self.batched_grad_copy = batched_grad_copy
        self.lazy_bucket_allocation = lazy_bucket_allocation
        self.require_forward_param_sync = True
        self.bucket_bytes_cap_list = [int(cap * _MEBIBYTE) for cap in caps]
        # Only torch.compile reads this, and it takes no less than a mebibyte.
        self.bucket_bytes_cap = int(max(1, max(caps, default=25)) * _MEBIBYTE)
        sync_at_start = broadcast_buffers in (None, True) or forward_sync_buffers is not None
        self._sync_buffers_in_rounds = sync_at_start and forward_sync_buffers in (None, True)

        self._attach((self._group().next_model(), 0))
        if init_sync:
            self._replica.align(sync_at_start)

    def _attach(self, identity: tuple[int, int]) -> None:
        """Creates all that a copy does not inherit. Does not communicate."""
        _global_hooks.install()
        self._identity = identity
        self._replica = core.Replica(
            self,
            self.module,
            type(_torch.uncompiled(self.module)).__name__,
            self._sync_buffers_in_rounds,
            self.bucket_bytes_cap_list,
            identity,
        )
        self._comm_hooks = []
        self._in_backward_optimizers: dict[nn.Parameter, list[Any]] = {}
        self._first_forward = True
        self._join_notified = False
        Joinable.__init__(self)

    @functools.partial(_torch.not_compiled, recursive=False)
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self._first_forward or self._join_config.throw_on_early_termination:
            self._before_forward()
        # Stock's way has torch.compile cut the graph into buckets, which pays if they leave early.
        early = self._spans_hosts or self.device_type != "cpu"
        run = self._run_ddp_forward if early else self.module
        if self.device_ids:
            inputs, kwargs = _torch.move_inputs(inputs, kwargs, self.device)
        replica = self._replica
        replica.begin_forward()
        try:
            return replica.watch_output(run(*inputs, **kwargs))
        finally:
            replica.end_forward()

    def stats(self) -> Stats:
        """What synchronising has cost this rank so far. Does not communicate."""
        return Stats(**self._replica.stats())

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """Has `hook(state, bucket)` average the gradients, bucket by bucket, as backward ends."""
        if not callable(hook):
            raise TypeError("Communication hook must be callable.")
        self._replica.set_comm_hook(state, hook)
        self._comm_hooks.append((hook, state))

    # Flags that users and frameworks assign to.

    @property
    def require_backward_grad_sync(self) -> bool:
        return bool(self._replica.syncing)

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, value: bool) -> None:
        self._replica.syncing = bool(value)

    @property
    def broadcast_buffers(self) -> bool:
        return self._sync_buffers_in_rounds

    @broadcast_buffers.setter
    def broadcast_buffers(self, value: bool) -> None:
        self._sync_buffers_in_rounds = bool(value)
        self._replica.set_sync_buffers(bool(value))

    forward_sync_buffers = broadcast_buffers

    # The group.

    _spans_hosts = False
    _process_group: dist.ProcessGroup | None = None
    _group_ranks: list[int] | None = None  # None for the default group

    @property
    def process_group(self) -> dist.ProcessGroup:
        """An unpickled wrapper finds its group by its ranks, when it first needs it."""
        if self._process_group is None:
            groups = [_torch.default_group()]
            if self._group_ranks is not None:
                groups = _torch.known_groups()
                groups = [g for g in groups if dist.get_process_group_ranks(g) == self._group_ranks]
            if not groups:
                raise MismatchError(
                    f"This model was saved from a group of the ranks {self._group_ranks}, and "
                    "there is none now. Create it, or wrap the model's .module again."
                )
            self._process_group = groups[0]
        return self._process_group

    @process_group.setter
    def process_group(self, group: dist.ProcessGroup) -> None:
        self._process_group = group
        default = group is _torch.default_group()
        self._group_ranks = None if default else dist.get_process_group_ranks(group)
        if "_replica" in vars(self):
            self._replica.forget_group()

    def _group(self) -> Any:
        group = _backend.group_behind(self.process_group)
        self._spans_hosts = group.spans_hosts
        return group

    # Around rounds, for the few models that need Python there.

    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> Join:
        """A context in which ranks may run different numbers of backward passes."""
        by_all = {"divide_by_initial_world_size": divide_by_initial_world_size}
        return TidyJoin([self], enable, throw_on_early_termination, **by_all)

    @property
    def join_device(self) -> torch.device:
        """A count on the device would have to be read there, and would hold the buckets up."""
        on_cpu = "cpu:" in dist.get_backend_config(self.process_group)
        return torch.device("cpu") if on_cpu else self.device

    def join_hook(self, **kwargs: Any) -> JoinHook:
        self._replica.begin_join(kwargs.get("divide_by_initial_world_size", True))
        self._replica.set_notifying(True)
        return Shadow(self)

    @_torch.not_compiled
    def _before_forward(self) -> None:
        if self._first_forward:
            self._first_forward = False
            self._in_backward_optimizers = _torch.take_in_backward_optimizers(self.module)
            if self._in_backward_optimizers:
                self._replica.set_notifying(True)
        # This option is for models with collectives in their forward pass, so it has to come first.
        if self._join_config.throw_on_early_termination and torch.is_grad_enabled():
            self._notify_join()
            self._join_notified = True

    def _notify_join(self) -> None:
        if work := Join.notify_join_context(self):
            work.wait()

    def _before_round(self) -> None:
        if not self._join_notified:
            self._notify_join()
        self._join_notified = False

    def _after_round(self) -> None:
        for parameter, optimizers in self._in_backward_optimizers.items():
            for optimizer in optimizers:
                optimizer.step()
            parameter.grad = None

    # Copies.

    def __getstate__(self) -> dict[str, Any]:
        own = (
            *("_replica", "_process_group", "device_mesh", "_spans_hosts", "_compiled_call_impl"),
            *("_comm_hooks", "_in_backward_optimizers", "_join_config"),
        )
        return {name: value for name, value in vars(self).items() if name not in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The pickle of stock's wrapper finds this class under the swap.
        if "_identity" not in state:
            state = from_stock(state)
        nn.Module.__setstate__(self, state)
        number, copies = self._identity
        self._attach((number, copies + 1))

    def __deepcopy__(self, memo: dict[int, Any]) -> "DistributedDataParallel":
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin._process_group, twin._spans_hosts = self._process_group, self._spans_hosts
        return twin

    def __copy__(self) -> "DistributedDataParallel":
        """A shallow copy shares the module, so it also shares the module's replica."""
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self), _original=self)
        return twin


def verify(model: nn.Module, *, buffers: bool = False) -> None:
    """Compares every parameter of a wrapped model across its ranks, all of which have to call this.

    Args:
        model: a DistributedDataParallel, or torch.compile of one.
        buffers: compare buffers too. They differ rightly between a forward pass and its backward.

    Raises:
        DivergenceError: on every rank, if any bit differs.
    """
    wrapper_of(model, "verify()")._replica.verify(buffers)


def wrapper_of(model: nn.Module, caller: str) -> DistributedDataParallel:
    wrapper = _torch.uncompiled(model)
    if not isinstance(wrapper, DistributedDataParallel):
        raise TypeError(
            f"{caller} takes a lockstep.DistributedDataParallel, not a "
            f"{type(model).__module__}.{type(model).__qualname__}."
        )
    return wrapper

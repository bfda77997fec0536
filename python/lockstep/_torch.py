"""Everything that uses PyTorch's private interfaces, or that differs between its versions."""

import functools
import operator
import os
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d as c10d
from torch.distributed.utils import _to_kwargs
from torch.utils import _pytree

Function = TypeVar("Function", bound=Callable[..., Any])


def default_group() -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise ValueError(
            "There is no process group yet. Call lockstep.init() or "
            "torch.distributed.init_process_group() first."
        )
    return c10d._get_default_group()


def known_groups() -> list[dist.ProcessGroup]:
    return list(c10d._world.pg_map)


def store_of(group: dist.ProcessGroup) -> dist.Store:
    if group not in c10d._world.pg_map:
        raise dist.DistBackendError("the process group has been destroyed")
    return c10d._world.pg_map[group][1]


def object_device() -> str:
    """One on which the default group takes tensors, and the CPU if it can."""
    return c10d._get_object_coll_device()


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    return group._get_backend(device)


def new_nccl_backend(
    store: dist.Store, rank: int, size: int, timeout: timedelta, options: Any
) -> Any:
    if not isinstance(options, dist.ProcessGroupNCCL.Options):
        options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


def move_inputs(inputs: Any, kwargs: Any, device: torch.device) -> tuple[Any, Any]:
    """As PyTorch's own wrapper does."""
    if not (inputs or kwargs):
        return inputs, kwargs
    (inputs,), (kwargs,) = _to_kwargs(inputs, kwargs, device, device.type != "cpu")
    return inputs, kwargs


def map_leaves(kind: Any, change: Callable[[Any], Any], state: Any) -> Any:
    """Gives the very same state if nothing changes."""
    leaves, structure = _pytree.tree_flatten(state)
    changed = [change(leaf) if isinstance(leaf, kind) else leaf for leaf in leaves]
    if all(map(operator.is_, leaves, changed)):
        return state
    result = _pytree.tree_unflatten(changed, structure)
    if hasattr(state, "_metadata"):  # the versions of a module's layers
        result._metadata = state._metadata
    return result


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """Of a group on another backend, not all of which say."""
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)


def allow_monitored_barrier(backend: str) -> None:
    """Before 2.14, monitored_barrier refuses any backend that is not called "gloo"."""
    if tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 14):
        return
    stock = c10d.monitored_barrier

    @functools.wraps(stock)
    def monitored_barrier(
        group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> None:
        if group == dist.GroupMember.NON_GROUP_MEMBER or backend not in dist.get_backend(group):
            stock(group, timeout, wait_all_ranks)
            return
        if isinstance(timeout, int | float):
            timeout = timedelta(seconds=timeout)
        limit = dist.default_pg_timeout if timeout is None else timeout
        cast("Any", group or default_group()).monitored_barrier(limit, wait_all_ranks)

    for module in (dist, c10d):
        vars(module)["monitored_barrier"] = monitored_barrier


def skip_the_stores_roll_call(
    is_ours: Callable[[str], bool], raise_rank_0_absent: Callable[..., None]
) -> None:
    """The store of init_process_group counts the ranks before any backend hears of them, and at its
    timeout says only how many came. For our backend it does not wait, so that we can say who."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    stock = rendezvous._create_c10d_store
    latest: list[Any] = []  # outlives its group: a rank that starts again may reach it at any time

    @functools.wraps(stock)
    def create_store(
        host: str, port: int, rank: int, size: int, timeout: timedelta, *args: Any, **kwargs: Any
    ) -> Any:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next((f for f in frames if f.f_code.co_name == "init_process_group"), None)
        if caller is None or not is_ours(str(caller.f_locals.get("backend"))):
            return stock(host, port, rank, size, timeout, *args, **kwargs)
        try:
            latest[:] = [stock(host, port, rank, None, timeout, *args, **kwargs)]
        except dist.DistError:
            if rank != 0:
                raise_rank_0_absent(host, port, timeout)
            raise
        return latest[0]

    rendezvous._create_c10d_store = create_store


def choose_backends(choose: Callable[[str], str]) -> None:
    """Has every new group use the backend that `choose` gives for the one that was asked for."""
    stock = c10d._new_process_group_helper

    @functools.wraps(stock)
    def new_group(
        size: int, rank: int, ranks: list[int], backend: str, *args: Any, **kwargs: Any
    ) -> Any:
        return stock(size, rank, ranks, dist.Backend(choose(backend)), *args, **kwargs)

    vars(c10d)["_new_process_group_helper"] = new_group


@functools.cache
def share_only_the_launchers_store(port_variable: str) -> None:
    """Under a launcher with a store, rank 0 starts none, even on a port of the script's own."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    stock = rendezvous._create_c10d_store

    @functools.wraps(stock)
    def create_store(host: str, port: int, *args: Any, **kwargs: Any) -> Any:
        if port_variable in os.environ:
            os.environ["TORCHELASTIC_USE_AGENT_STORE"] = str(str(port) == os.environ[port_variable])
        return stock(host, port, *args, **kwargs)

    rendezvous._create_c10d_store = create_store


def not_compiled(function: Function, *, recursive: bool = True) -> Function:
    """Keeps torch.compile out of a function, and with `recursive` out of all that it calls.

    torch.compiler.disable would import the compiler, which takes seconds, and slow down each call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if recursive else default)
    frames.set_code_exec_strategy(function.__code__, strategy)
    vars(function)["_torchdynamo_disable"] = True  # or a compiled caller would inline it
    return function


def uncompiled(module: Any) -> Any:
    """What torch.compile was given."""
    return uncompiled(module._orig_mod) if hasattr(module, "_orig_mod") else module


def take_in_backward_optimizers(module: nn.Module) -> dict[nn.Parameter, list[Any]]:
    """Unhooks what _apply_optimizer_in_backward has set up, which would step before averaging."""
    optimizers = {
        parameter: found
        for parameter in module.parameters()
        if (found := getattr(parameter, "_in_backward_optimizers", None))
    }
    if optimizers:
        from torch.distributed.optim import apply_optimizer_in_backward  # noqa: PLC0415 (slow)

        for parameter in optimizers:
            for handle in apply_optimizer_in_backward.param_to_optim_hook_handle_map.get(
                parameter, []
            ):
                handle.remove()
    return optimizers


def moments(batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each channel's mean and biased variance, several times faster than var_mean."""
    return torch.batch_norm_update_stats(batch, None, None, 0.0)

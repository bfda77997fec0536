"""Checks of the wrapper's arguments."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from . import _torch
from ._sites import call_site
from .batch_norm import SyncBatchNorm
from .errors import MismatchError

Device = int | str | torch.device


def check_module(module: nn.Module) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"DistributedDataParallel wraps a torch.nn.Module, not {type(module)}.")
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise RuntimeError(
                f"The parameter '{name}' is uninitialized. Run a forward pass through the module "
                "before wrapping it, so that its lazy layers get their shapes."
            )
    on_cpu = all(parameter.is_cpu for parameter in module.parameters())
    for name, layer in module.named_modules():
        if on_cpu and isinstance(layer, nn.SyncBatchNorm) and not isinstance(layer, SyncBatchNorm):
            raise ValueError(
                f"'{name}' is a torch.nn.SyncBatchNorm, which needs a GPU. "
                "Use lockstep.SyncBatchNorm.convert_sync_batchnorm(module)."
            )


def choose_devices(
    devices: list[torch.device], device_ids: Sequence[Device] | None, output_device: Device | None
) -> tuple[Any, Any]:
    """The indices for `device_ids` and `output_device`."""
    if not device_ids and not output_device:
        return None, None
    if len(devices) != 1 or devices[0].type == "cpu":
        raise ValueError(
            "device_ids and output_device are for a module on one GPU, and this one is on "
            f"{', '.join(map(str, devices)) or 'none'}. "
            f"Leave them out; got {device_ids} and {output_device}."
        )
    own = devices[0].index

    def index_of(device: Device) -> int:
        index = device if isinstance(device, int) else torch.device(device).index
        return torch.accelerator.current_device_index() if index is None else index

    if not device_ids:
        return None, None
    if list(map(index_of, device_ids)) != [own]:
        raise ValueError(
            f"device_ids is {device_ids}, but the module is on {devices[0]}. "
            f"Pass device_ids=[{own}], or move the module first."
        )
    return [own], own if output_device is None else index_of(output_device)


def choose_group(group: Any, mesh: Any) -> Any:
    if mesh is not None:
        if group is not None:
            raise ValueError("Pass either process_group or device_mesh, not both.")
        if mesh.ndim != 1:
            raise ValueError(f"device_mesh has to have one dimension, and has {mesh.ndim}.")
        group = mesh.get_group()
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise MismatchError(
            f"rank {dist.get_rank()} is not a member of the process group that it wraps a model "
            f"with, at {call_site()}.\nnew_group() gives a rank outside the group only a "
            "placeholder. Wrap the model only on the group's own ranks."
        )
    return _torch.default_group() if group is None else group

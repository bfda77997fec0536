"""Batch normalisation over the batches of all ranks, on the CPU too."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from . import _torch


class SyncBatchNorm(nn.SyncBatchNorm):
    """Normalises as BatchNorm would on the ranks' batches joined together, gradients included.

    Batches may differ in size, and may be empty. In training mode the layer communicates in forward
    and in backward, so all ranks of the group have to run it. The arguments and the state are those
    of torch.nn.SyncBatchNorm.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:  # noqa: A002
        if input.is_cuda:  # PyTorch has fused kernels there
            return super().forward(input)
        if not (
            self.training and dist.is_initialized() and dist.get_world_size(self.process_group) > 1
        ):
            return nn.modules.batchnorm._BatchNorm.forward(self, input)
        self._check_input_dim(input)
        if input.shape[1] != self.num_features:
            raise ValueError(
                f"expected {self.num_features} channels, and got shape {list(input.shape)}"
            )
        return self._normalize(input)

    @_torch.not_compiled
    def _normalize(self, batch: torch.Tensor) -> torch.Tensor:
        precise = torch.promote_types(batch.dtype, torch.float32)
        count, mean, variance = _pooled_moments(batch.to(precise), self.process_group)
        if count == 1:
            raise ValueError("Expected more than 1 value per channel over all ranks when training.")
        if self.track_running_stats and count:
            self._track(mean.detach(), variance.detach() * count / (count - 1))

        # The fused kernel has no gradient for the statistics, so theirs flows through its weight
        # and bias. The kernel divides by sqrt(0.5 + 0.5).
        scale = torch.rsqrt(variance + self.eps)
        if self.weight is not None:
            scale = scale * self.weight
        centre = mean.detach().to(precise)
        shift = (centre - mean) * scale
        if self.bias is not None:
            shift = shift + self.bias
        scale, shift = scale.to(precise), shift.to(precise)
        if batch.numel() == 0:  # the kernel would leave `shift`, and so the other ranks, out
            return (batch + (scale + shift).sum()).to(batch.dtype)
        return functional.batch_norm(
            batch, centre, torch.full_like(centre, 0.5), scale, shift, eps=0.5
        )

    def _track(self, mean: torch.Tensor, variance: torch.Tensor) -> None:
        if (
            self.running_mean is None
            or self.running_var is None
            or self.num_batches_tracked is None
        ):
            return
        self.num_batches_tracked.add_(1)
        weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), weight)
        self.running_var.lerp_(variance.to(self.running_var.dtype), weight)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replaces every BatchNorm layer in `module` by one of these, with the same tensors."""
        converted: nn.Module = nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
        for layer in converted.modules():
            if isinstance(layer, nn.SyncBatchNorm):
                layer.__class__ = cls
        return converted


def _pooled_moments(batch: torch.Tensor, group: Any) -> tuple[int, torch.Tensor, torch.Tensor]:
    """The number of values per channel on all ranks, and their mean and variance in float64."""
    channels = batch.shape[1]
    mean, variance = _Moments.apply(batch)
    own = torch.cat([mean.double(), variance.double()])
    own = functional.pad(own, (0, 1), value=batch.numel() // channels)
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    rows = _Sum.apply(functional.pad(own[None], (0, 0, rank, size - 1 - rank)), group)
    means, variances, counts = rows.split([channels, channels, 1], dim=1)
    count = int(counts.detach().sum())
    shares = counts.detach() / max(count, 1)
    mean = (shares * means).sum(0)
    return count, mean, (shares * (variances + (means - mean).square())).sum(0)


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if batch.numel() == 0:
            mean, variance = batch.new_zeros(batch.shape[1]), batch.new_zeros(batch.shape[1])
        else:
            mean, variance = _torch.moments(batch)
        ctx.save_for_backward(batch, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, of_mean: torch.Tensor, of_variance: torch.Tensor) -> torch.Tensor:
        batch, mean = ctx.saved_tensors
        count = max(1, batch.numel() // batch.shape[1])
        shape = [-1] + [1] * (batch.dim() - 2)
        slope = 2 * of_variance / count
        return torch.addcmul((of_mean / count - slope * mean).view(shape), batch, slope.view(shape))


class _Sum(torch.autograd.Function):
    """A sum over ranks that can be differentiated any number of times."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Sum.apply(gradient, ctx.group), None

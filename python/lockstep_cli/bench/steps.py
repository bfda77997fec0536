"""A training step with fused AdamW, in each of the ways to make one."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import lockstep

from .models import MODELS
from .timing import Timing, race

_ADAMW: dict[str, Any] = {"lr": 1e-5, "fused": True}
#: Stock's best bucket size depends on the model and the machine, so both are timed.
_BUCKETS = {"stock": 25, "stock_small_buckets": 4}
WAYS = ("alone", *_BUCKETS, "stock_zero", "lockstep", "sharded")


def stepper(way: str, module: nn.Module, batch: torch.Tensor, gloo: Any) -> Callable[[], None]:
    """`way` is one of WAYS, or "stock_default"."""
    model = module
    if way in ("lockstep", "sharded"):
        model = lockstep.DistributedDataParallel(module)
    elif way != "alone":
        model = nn.parallel.DistributedDataParallel(
            module,
            process_group=gloo,
            gradient_as_bucket_view=way != "stock_default",
            bucket_cap_mb=_BUCKETS.get(way),
        )
    optimizer: torch.optim.Optimizer
    if way == "sharded":
        optimizer = lockstep.ShardedOptimizer(model, torch.optim.AdamW, **_ADAMW)
    elif way == "stock_zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, gloo, **_ADAMW)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), **_ADAMW)

    def step() -> None:
        optimizer.zero_grad()
        (model(batch) - 1).square().mean().backward()
        optimizer.step()

    return step


def time_step(name: str, gloo: dist.ProcessGroup, seconds: float) -> dict[str, Timing]:
    module, batch = MODELS[name]()
    times = race({way: stepper(way, copy.deepcopy(module), batch, gloo) for way in WAYS}, seconds)
    times["stock"] = min(times["stock"], times.pop("stock_small_buckets"), key=lambda t: t.seconds)
    return times

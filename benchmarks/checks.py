"""The share of a step that goes into Lockstep's checks.

lockstep run --no-tag -n 2 benchmarks/checks.py

They are the rescan in forward, the fingerprint, and a round without any gradient. They take too
little to show in a difference of steps, so they are run alone.
"""

import statistics
import time

import torch
import torch.distributed as dist

import lockstep
from lockstep._extension import core
from lockstep_cli.bench.models import USUAL, many_parameters


def share_of_checks(module: torch.nn.Module, batch: torch.Tensor) -> float:
    model = lockstep.DistributedDataParallel(module, broadcast_buffers=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    leaf = torch.ones((), requires_grad=True)
    shares = []
    for _ in range(25):
        start = time.perf_counter()
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        step = time.perf_counter() - start
        dist.barrier()
        start = time.perf_counter()
        core.after_step(optimizer.param_groups)
        model._pre_forward()
        output = model._post_forward(leaf)
        seconds = time.perf_counter() - start - model.stats().reducing_seconds
        output.backward()
        shares.append((seconds + model.stats().reducing_seconds) / step)
    return statistics.median(shares)


lockstep.init()
for workload in (*USUAL, many_parameters):
    share = share_of_checks(*workload())
    if dist.get_rank() == 0:
        print(f"| {workload.__name__} | {share:.2%} |")

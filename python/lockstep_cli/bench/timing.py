"""Times rivals in turn, so that a noisy machine treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Timing:
    seconds: float  # for each call: the median over turns of the slowest rank's mean
    spread: float  # half the distance between the quartiles, as a share of the median


def race(
    rivals: Mapping[str, Callable[[], object]], seconds: float, turns: int = 11
) -> dict[str, Timing]:
    def turn(call: Callable[[], object], repeats: int) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        mean = torch.tensor((time.perf_counter() - start) / repeats)
        dist.all_reduce(mean, dist.ReduceOp.MAX)
        return mean.item()

    repeats = {}
    for name, call in rivals.items():
        turn(call, 3)
        repeats[name] = max(1, int(seconds / turns / len(rivals) / turn(call, 2)))
    times = [
        {name: turn(call, repeats[name]) for name, call in rivals.items()} for _ in range(turns)
    ]
    quartiles = {name: statistics.quantiles([each[name] for each in times]) for name in rivals}
    return {
        name: Timing(mid, (high - low) / 2 / mid) for name, (low, mid, high) in quartiles.items()
    }


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

"""Times rivals in turn, so that a noisy machine treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist


def race(
    rivals: Mapping[str, Callable[[], object]], seconds: float, turns: int = 9
) -> dict[str, float]:
    """Seconds per call: the median over turns of the slowest rank's mean."""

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
    return {name: statistics.median(each[name] for each in times) for name in rivals}


def print_row(cells: Sequence[object]) -> None:
    """A row of a Markdown table."""
    if dist.get_rank() == 0:
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

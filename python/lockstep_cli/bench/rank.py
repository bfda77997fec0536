"""What each rank of `lockstep bench` runs, and the tables that rank 0 prints."""

import argparse
import json
import os
import statistics
import sys
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

import lockstep
from _lockstep_autoload import ROLL

from ..text import table
from .collectives import SIZES, operations, time_call
from .models import MODELS, USUAL
from .steps import time_step
from .timing import Timing, figure

#: By a call and the name of a size, or by a model and None.
Results = dict[tuple[str, str | None], dict[str, Timing]]


def main(options: argparse.Namespace) -> None:
    del os.environ[ROLL]  # a summary of the rounds would mean nothing here
    lockstep.init()
    calls = list(operations(8))
    if unknown := set(options.names) - {*calls, *MODELS}:
        sys.exit(
            f"lockstep bench: cannot time {min(unknown)!r}.\n"
            f"Calls: {', '.join(calls)}\nModels: {', '.join(MODELS)}"
        )
    if "ping_pong" in options.names and dist.get_world_size() < 2:
        sys.exit("lockstep bench: ping_pong needs two ranks")
    names = options.names or ["all_reduce", *(model.__name__ for model in USUAL)]
    cases = [(name, size) for name in names for size in (SIZES if name in calls else [None])]
    gloo: Any = dist.new_group(backend="gloo")
    first = dist.get_rank() == 0
    results: Results = {}
    for name, size in (bar := tqdm(cases, leave=False, disable=None if first else True)):
        bar.set_description(f"{name} {size or ''}")
        results[name, size] = (
            time_call(name, SIZES[size], gloo, options.seconds / 8)
            if size
            else time_step(name, gloo, options.seconds)
        )
    if first:
        print(_as_json(results) if options.json else _as_tables(results))
    dist.destroy_process_group()


def _as_json(results: Results) -> str:
    cases = [
        {"name": name, "bytes": SIZES.get(size or "")} | {k: asdict(t) for k, t in times.items()}
        for (name, size), times in results.items()
    ]
    setting = {"ranks": dist.get_world_size(), "threads": torch.get_num_threads()}
    return json.dumps(setting | {"torch": torch.__version__, "cases": cases}, indent=1)


def _as_tables(results: Results) -> str:
    def cells(times: dict[str, Timing], unit: float) -> list[str]:
        return [f"{figure(each.seconds * unit)} ±{each.spread:.0%}" for each in times.values()]

    def ratio(times: dict[str, Timing], slow: str, fast: str) -> float:
        return times[slow].seconds / times[fast].seconds

    calls = [
        [name, size, *cells(times, 1e6), figure(ratio(times, "stock", "lockstep"))]
        for (name, size), times in results.items()
        if size
    ]
    pairs = [
        ("lockstep", "alone"),
        ("sharded", "alone"),
        ("stock", "lockstep"),
        ("stock", "sharded"),
    ]
    models = {name: times for (name, size), times in results.items() if not size}
    steps = [
        [name, *cells(times, 1e3), *(f"{ratio(times, *pair):.2f}" for pair in pairs)]
        for name, times in models.items()
    ]
    parts = [f"{dist.get_world_size()} ranks, {torch.get_num_threads()} thread(s) each"]
    if calls:
        parts.append(table([["Call", "Size", "Gloo, µs", "Lockstep, µs", "Speed-up"], *calls]))
    if steps:
        ways = ["Step, ms", "Alone", "Stock", "Stock ZeRO", "Lockstep", "Sharded"]
        means = [
            f"{statistics.geometric_mean(ratio(times, *pair) for times in models.values()):.2f}"
            for pair in pairs
        ]
        heads = [*ways, *map("/".join, pairs)]
        parts.append(table([heads, *steps, ["geometric mean", *[""] * (len(ways) - 1), *means]]))
        parts.append("Alone is the same step with no communication. Stock is at its best settings.")
    return "\n\n".join(parts)


if __name__ == "__main__":
    main(argparse.Namespace(**json.loads(sys.argv[1])))

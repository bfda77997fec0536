"""The manual's plots.

lockstep bench --json | python benchmarks/plots.py
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib import pyplot

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "figures"
pyplot.rcParams.update(
    {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
)


def _save(name: str) -> None:
    pyplot.legend(frameon=False)
    metadata = dict.fromkeys(("Date", "Creator"))
    pyplot.savefig(FOLDER / f"{name}.svg", bbox_inches="tight", metadata=metadata)


def all_reduce_plot(peers: dict[str, list[dict[str, float]]]) -> None:
    _, axes = pyplot.subplots(figsize=(7, 3))
    for name, results in peers.items():
        speed_ups = [each["mpi"] / each["lockstep"] for each in results]
        axes.semilogx([each["bytes"] for each in results], speed_ups, "o-", label=f"over {name}")
    axes.axhline(1, color="grey", linewidth=1)
    axes.set(title="All-reduce from C++, two ranks", xlabel="bytes", ylabel="speed-up", ylim=0)
    _save("all_reduce")


def step_plot(cases: list[dict[str, Any]]) -> None:
    models = [case for case in cases if "alone" in case and case["name"] != "small"]
    ways = {"stock": "stock DDP", "lockstep": "Lockstep", "sharded": "with ShardedOptimizer"}
    _, axes = pyplot.subplots(figsize=(7, 3))
    bars = {
        label: [case[way]["seconds"] / case["alone"]["seconds"] for case in models]
        for way, label in ways.items()
    }
    drawn = axes.grouped_bar(bars, tick_labels=[case["name"] for case in models])
    for container in drawn.bar_containers:
        axes.bar_label(container, fmt="%.2f", fontsize=8)
    axes.axhline(1, color="grey", linewidth=1, zorder=0)
    axes.set(title="A training step, two ranks", ylabel="time / time with no communication")
    axes.margins(y=0.3)
    _save("steps")


if __name__ == "__main__":
    step_plot(json.load(sys.stdin)["cases"])

"""What needs a job to itself: peak memory, and the speed of two jobs on the same cores.

python benchmarks/jobs.py
"""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

MEBIBYTE = 1024


def proportional_set_size() -> float:
    found = re.search(r"^Pss: +(\d+)", Path("/proc/self/smaps_rollup").read_text(), re.MULTILINE)
    return int(found[1]) / MEBIBYTE


def rank(way: str, name: str, begin: float) -> None:
    """Prints its peak, which comes at the end of a step, and its steps per second from `begin`."""
    import torch  # noqa: PLC0415
    import torch.distributed as dist  # noqa: PLC0415

    from lockstep_cli.bench.models import MODELS  # noqa: PLC0415
    from lockstep_cli.bench.steps import stepper  # noqa: PLC0415

    dist.init_process_group("gloo" if way.startswith("stock") else "lockstep")
    before = proportional_set_size()
    step, sizes = stepper(way, *MODELS[name](), None), []
    for _ in range(6):
        step()
        sizes.append(proportional_set_size())
    steps, done = 0, torch.zeros(())
    while not done:
        step()
        steps += time.time() > begin
        dist.all_reduce(done.fill_(time.time() > begin + 4))
    if dist.get_rank() == 0:
        print(json.dumps({"peak": max(sizes), "before": before, "speed": steps / 4}))


def jobs(count: int, way: str, name: str, begin: float = 0) -> list[dict[str, float]]:
    command = [
        "lockstep",
        "run",
        "--no-swap",
        "--no-tag",
        "-n",
        "2",
        __file__,
        way,
        name,
        str(begin),
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    started = [subprocess.Popen(command, **pipes) for _ in range(count)]
    return [json.loads(job.communicate()[0]) for job in started]


def main() -> None:
    ways = ("alone", "stock_default", "stock", "lockstep", "sharded")
    print("| Peak PSS, MiB | Before the model |", " | ".join(ways), "|")
    for name in ("mlp", "resnet", "transformer", "embedding", "large_mlp"):
        results = [jobs(1, way, name)[0] for way in ways]
        sizes = [results[0]["before"], *(each["peak"] for each in results)]
        print(f"| {name} |", " | ".join(f"{size:.0f}" for size in sizes), "|", flush=True)
    print("| Model | The slower of two jobs / one job alone |")
    for name in ("small", "mlp", "resnet"):
        alone, pair = (jobs(count, "lockstep", name, time.time() + 8) for count in (1, 2))
        print(f"| {name} | {min(job['speed'] for job in pair) / alone[0]['speed']:.0%} |")


if __name__ == "__main__":
    rank(sys.argv[1], sys.argv[2], float(sys.argv[3])) if sys.argv[1:] else main()

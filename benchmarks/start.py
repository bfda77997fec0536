"""The time from launch to the first collective on 4 ranks, and the cost of the entry point.

python benchmarks/start.py
"""

import re
import statistics
import subprocess
import sys
import tempfile
import time

SCRIPT = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
print("at", time.monotonic())
"""
ENTRY_POINT = """
import time
start = time.perf_counter()
import _lockstep_autoload
_lockstep_autoload.on_torch_import()
print("at", time.perf_counter() - start)
"""
LAUNCHERS = {
    "torchrun": [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"],
    "lockstep run": [sys.executable, "-m", "lockstep_cli.main", "run"],
}


def printed_time(command: list[str]) -> float:
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return max(map(float, re.findall(r"at (\d[\d.e-]*)", output)))


def main() -> None:
    times: dict[str, list[float]] = {name: [] for name in LAUNCHERS}
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        print(SCRIPT, file=script, flush=True)
        for _ in range(5):
            for name, launcher in LAUNCHERS.items():
                start = time.monotonic()
                times[name].append(
                    printed_time([*launcher, "--nproc-per-node=4", script.name]) - start
                )
    for name, each in times.items():
        print(f"{name}: {statistics.median(each):.2f} s to the first collective")
    off = statistics.median(printed_time([sys.executable, "-c", ENTRY_POINT]) for _ in range(5))
    print(f"switched off, the entry point takes {1e3 * off:.2f} ms")


if __name__ == "__main__":
    main()

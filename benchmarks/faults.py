"""How long each fault takes to raise on the slowest surviving rank.

python benchmarks/faults.py
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "python"))

import torch
import torch.distributed as dist
from ranks import outcomes

VICTIM = 2
RUNS = 5
struck = multiprocessing.RawValue("d")


def killed_with_child() -> None:
    if os.fork() == 0:
        time.sleep(6)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


def interrupted() -> None:
    struck.value += 0.1
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    dist.recv(torch.ones(1), 0)


#: What the victim does while the others are in an all-reduce, and whose errors count.
FAULTS: dict[str, tuple[Callable[[], object], list[int]]] = {
    "Mismatch": (dist.barrier, [0, 1, 2]),
    "Deadlock": (lambda: dist.recv(torch.ones(1), 0), [0, 1, 2]),
    "Killed": (lambda: os.kill(os.getpid(), signal.SIGKILL), [0, 1]),
    "Killed, its forked child lives on": (killed_with_child, [0, 1]),
    "Shut down early": (dist.destroy_process_group, [0, 1]),
    "Ctrl-C": (interrupted, [VICTIM]),
}


def worst(fault: Callable[[], object], witnesses: list[int], layout: str) -> float:
    def body(rank: int) -> None:
        dist.barrier()
        if rank == VICTIM:
            time.sleep(0.003 if os.getpid() % 2 else 0.3)  # the others have hardly, or long, waited
            struck.value = time.monotonic()
            fault()
        else:
            dist.all_reduce(torch.ones(1))

    delays = []
    for _ in range(RUNS):
        results = outcomes(body, layout, gone=[r for r in range(3) if r not in witnesses])
        assert all(results[rank].kind == "raised" for rank in witnesses), results
        delays.append(max(results[rank].time for rank in witnesses) - struck.value)
    return max(delays)


def main() -> None:
    warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    print(f"| Fault | One host, ms | Across hosts, ms | (the worst of {RUNS} runs)")
    for name, (fault, witnesses) in FAULTS.items():
        cells = [f"{1e3 * worst(fault, witnesses, layout):,.0f}" for layout in ("aaa", "aab")]
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()

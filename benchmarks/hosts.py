"""Lockstep beside stock across two network namespaces joined by a veth pair. Needs root.

python benchmarks/hosts.py [--rate 10gbit]
"""

import argparse
import functools
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "python"))

import torch
import torch.distributed as dist
from namespaces import Network
from ranks import run

from lockstep_cli.bench.collectives import SIZES
from lockstep_cli.bench.models import USUAL
from lockstep_cli.bench.steps import stepper
from lockstep_cli.bench.timing import figure, race


def compare(network: Network, per_host: int, rank: int, store: dist.Store) -> None:
    network.enter(rank // per_host)
    dist.init_process_group("lockstep", store=store, rank=rank, world_size=2 * per_host)
    gloo = dist.new_group(backend="gloo")
    work = {}
    for label, size in list(SIZES.items())[:-1]:
        tensor = torch.zeros(size // 4)
        work[f"all_reduce, {label}"] = [
            functools.partial(dist.all_reduce, tensor, group=g) for g in (gloo, None)
        ]
    for model in USUAL:
        work[f"step, {model.__name__}"] = [
            stepper(way, *model(), gloo) for way in ("stock", "lockstep")
        ]
    for label, (theirs, ours) in work.items():
        times = race({"stock": theirs, "ours": ours}, 3 if label.startswith("step") else 0.6)
        sent = []
        for call in (theirs, ours):
            dist.barrier()
            before = network.bytes_sent()
            for _ in range(3):
                call()
            dist.barrier()
            sent.append(network.bytes_sent() - before)
        stock, lockstep = (each.seconds for each in times.values())
        cells = [figure(1e3 * stock), figure(1e3 * lockstep), f"{lockstep / stock:.2f}"]
        if rank == 0:
            print(
                "", per_host, label, *cells, f"{sent[1] / sent[0]:.2f}", "", sep=" | ", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", help="limit the link, in tc's notation")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(
        "| Ranks per host | Work | Stock, ms | Lockstep, ms | Time / stock's | Bytes / stock's |",
        flush=True,
    )
    with Network() as network:
        if args.rate:
            network.limit(args.rate)
        for per_host in (1, 2):
            run(
                functools.partial(compare, network, per_host),
                "aa" * per_host,
                backend=None,
                seconds=900,
            )


if __name__ == "__main__":
    main()

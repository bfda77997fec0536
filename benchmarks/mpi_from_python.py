"""dist.all_reduce beside mpi4py's faster form. Prints lines as benchmarks/cpp/collectives does.

mpirun -n 2 python benchmarks/mpi_from_python.py BYTES...
"""

import functools
import json
import sys

import torch
import torch.distributed as dist
from mpi4py import MPI

import lockstep
from lockstep_cli.bench.timing import race

lockstep.init()
for size in map(int, sys.argv[1:]):
    own, other = torch.zeros(2, size // 4)
    rivals = {
        "lockstep": functools.partial(dist.all_reduce, own),
        "in place": functools.partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, own.numpy()),
        "apart": functools.partial(MPI.COMM_WORLD.Allreduce, own.numpy(), other.numpy()),
    }
    ours, *theirs = (each.seconds for each in race(rivals, 1.5).values())
    if dist.get_rank() == 0:
        print(json.dumps({"bytes": size, "lockstep": ours, "mpi": min(theirs)}), flush=True)

"""Ways to start ranks that people write by hand: python stock_styles.py STYLE PORT FOLDER"""

import os
import subprocess
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

style, port, folder = sys.argv[1:4]


def train(rank):
    if style in ("spawn", "fork"):
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=port)
    method = {"tcp": f"tcp://127.0.0.1:{port}", "file": f"file://{folder}/store"}.get(style)
    backend = {"spawn": "gloo", "fork": "nccl", "tcp": "cpu:gloo,cuda:nccl"}.get(style)
    dist.init_process_group(backend, init_method=method, rank=rank, world_size=2)
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    # Two passes, the second of which stock would not average.
    for output in [model(torch.full((1, 2), rank / 2)) for _ in range(2)]:
        output.sum().backward()
    os.write(1, f"{rank} of 2: {model.module.weight.grad[0, 0]}\n".encode())
    dist.barrier(dist.new_group(backend="gloo"))
    dist.destroy_process_group()


if __name__ == "__main__":
    if style in ("spawn", "fork"):
        torch.multiprocessing.start_processes(train, nprocs=2, start_method=style)
    elif len(sys.argv) > 4:
        train(int(sys.argv[4]))
    else:
        children = [subprocess.Popen([sys.executable, *sys.argv, str(rank)]) for rank in range(2)]
        sys.exit(max(child.wait() for child in children))

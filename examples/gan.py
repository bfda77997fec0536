"""A GAN whose generator and critic train on two halves of the ranks, and exchange samples.

lockstep run -n 4 examples/gan.py
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import lockstep

STEPS = 600
BATCH = 128
CENTRE = torch.tensor([3.0, -2.0])  # of the real points


def train_generator(group: dist.ProcessGroup, partner: int) -> None:
    generator = lockstep.DistributedDataParallel(nn.Linear(4, 2), process_group=group)
    optimizer = torch.optim.Adam(generator.parameters(), lr=0.01, betas=(0.5, 0.99))
    for _ in range(STEPS):
        fake = generator(torch.randn(BATCH, 4))
        dist.send(fake.detach(), partner)
        dist.recv(advice := torch.empty_like(fake), partner)
        optimizer.zero_grad()
        fake.backward(advice)
        optimizer.step()
    if dist.get_rank() == 0:
        x, y = generator(torch.randn(10_000, 4)).mean(0).tolist()
        print(f"generated points centre on ({x:.1f}, {y:.1f}), and real ones on (3.0, -2.0)")


def train_critic(group: dist.ProcessGroup, partner: int) -> None:
    layers = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
    critic = lockstep.DistributedDataParallel(layers, process_group=group)
    optimizer = torch.optim.Adam(critic.parameters(), lr=0.01, betas=(0.5, 0.99))
    for _ in range(STEPS):
        dist.recv(fake := torch.empty(BATCH, 2), partner)
        scores = critic(fake.requires_grad_())
        # Gradients for the input alone stay on this rank.
        (advice,) = torch.autograd.grad(
            functional.softplus(-scores).mean(), fake, retain_graph=True
        )
        dist.send(advice, partner)
        optimizer.zero_grad()
        functional.softplus(scores).mean().backward()
        functional.softplus(-critic(CENTRE + torch.randn(BATCH, 2))).mean().backward()
        optimizer.step()


def main() -> None:
    lockstep.init()
    rank, (half, odd) = dist.get_rank(), divmod(dist.get_world_size(), 2)
    if odd:
        sys.exit("this example needs an even number of ranks")
    torch.manual_seed(rank)
    # Every rank creates both groups, and wraps a model only on its own.
    generators, critics = (dist.new_group(list(range(first, first + half))) for first in (0, half))
    if rank < half:
        train_generator(generators, rank + half)
    else:
        train_critic(critics, rank - half)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

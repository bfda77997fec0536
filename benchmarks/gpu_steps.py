"""A step of ResNet-50 and of GPT-2 on GPUs, beside stock. Needs torchvision and Transformers.

lockstep run --no-swap --no-tag -n N benchmarks/gpu_steps.py
"""

import copy
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torchvision.models import resnet50
from transformers import GPT2Config, GPT2LMHeadModel

import lockstep
from lockstep_cli.bench.timing import figure, race

Loss = Callable[[nn.Module], torch.Tensor]


def stepper(model: nn.Module, loss: Loss) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def five_steps() -> None:
        for _ in range(5):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                value = loss(model)
            value.backward()
            optimizer.step()
        torch.cuda.synchronize()

    return five_steps


def compare(name: str, module: nn.Module, loss: Loss, nccl: dist.ProcessGroup) -> None:
    stock = nn.parallel.DistributedDataParallel(
        copy.deepcopy(module), process_group=nccl, gradient_as_bucket_view=True
    )
    ours = lockstep.DistributedDataParallel(module)
    times = race({"stock": stepper(stock, loss), "lockstep": stepper(ours, loss)}, 15)
    theirs, own = (each.seconds / 5 for each in times.values())
    if dist.get_rank() == 0:
        print(f"| {name} | {figure(1e3 * theirs)} | {figure(1e3 * own)} | {own / theirs:.2f} |")


def main() -> None:
    lockstep.init()
    nccl = dist.new_group(backend="nccl")
    images = torch.randn(128, 3, 224, 224, device="cuda")
    tokens = torch.randint(50_000, (8, 1024), device="cuda")
    if dist.get_rank() == 0:
        print("| Model | Stock, ms | Lockstep, ms | Lockstep / stock |")
    compare("ResNet-50", resnet50().cuda(), lambda model: model(images).square().mean(), nccl)
    gpt2 = GPT2LMHeadModel(GPT2Config()).cuda()
    compare("GPT-2", gpt2, lambda model: model(tokens, labels=tokens).loss, nccl)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

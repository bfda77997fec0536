"""Trains a small character-level transformer on a text file.

lockstep run -n 2 examples/train_lm.py [--text FILE] [--steps N] [--save FOLDER]

With --save, it resumes where it was stopped or killed, also under `lockstep run --max-restarts N`.
"""

import argparse
import itertools
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader
from tqdm import tqdm

import lockstep

CONTEXT = 64
WIDTH = 96
BATCH = 16  # on each rank


class Block(nn.Module):
    def __init__(self, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.to_qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.to_qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, letters: int, layers: int = 2) -> None:
        super().__init__()
        self.letter = nn.Embedding(letters, WIDTH)
        self.position = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, letters))

    def forward(self, codes: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.letter(codes) + self.position.weight[: codes.shape[1]]))


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(topics.values())
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8 text: save it as that")
    if not text.strip():
        sys.exit(f"{path} is empty")
    if len(text) < (least := 3 * (CONTEXT + 1)):
        sys.exit(f"{path} is too short: it has {len(text)} characters, and training needs {least}")
    return text


def loss_on(model: nn.Module, passages: torch.Tensor) -> torch.Tensor:
    scores = model(passages[:, :-1])
    return functional.cross_entropy(scores.flatten(0, 1), passages[:, 1:].flatten())


@torch.no_grad()
def validate(model: nn.Module, passages: torch.Tensor) -> float:
    """Each passage counts once. Forward passes never communicate, so the shares may be unequal."""
    model.eval()
    total = torch.zeros(())
    share = lockstep.DistributedSampler(passages, shuffle=False, exact=True)
    for batch in DataLoader(passages, 128, sampler=share, generator=torch.Generator()):
        total += loss_on(model, batch) * len(batch)
    model.train()
    dist.all_reduce(total)
    return total.item() / len(passages)


@torch.no_grad()
def sample(model: nn.Module, prompt: torch.Tensor, length: int) -> list[int]:
    codes = prompt.tolist()
    for _ in range(length):
        scores = model.eval()(torch.tensor([codes[-CONTEXT:]]))[0, -1]
        codes.append(int(torch.multinomial((scores / 0.7).softmax(0), 1)))
    return codes


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small transformer on a text file.")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's own help texts)")
    parser.add_argument("--steps", type=int, default=1100, help="(default: %(default)s)")
    parser.add_argument("--save", type=Path, help="a folder for checkpoints (default: save none)")
    args = parser.parse_args()
    if args.steps < 1:
        sys.exit(f"--steps has to be at least 1, not {args.steps}")

    text = read_text(args.text)
    letters = sorted(set(text))
    code_of = {letter: code for code, letter in enumerate(letters)}
    codes = torch.tensor([code_of[letter] for letter in text])
    held_out = max(len(codes) // 10, CONTEXT + 1)
    training = codes[:-held_out].unfold(0, CONTEXT + 1, 1 + len(codes) // 1_000_000)
    validation = codes[-held_out:].unfold(0, CONTEXT + 1, max(CONTEXT, held_out // 256))

    lockstep.init()
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = lockstep.DistributedDataParallel(Transformer(len(letters)))
    optimizer = lockstep.ShardedOptimizer(model, torch.optim.AdamW, lr=5e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    sampler = lockstep.DistributedSampler(training)
    loader = DataLoader(training, BATCH, sampler=sampler)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))  # each pass is reshuffled
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "sampler": sampler}
    checkpointer = args.save and lockstep.Checkpointer(args.save, **state)
    done = checkpointer.load() if checkpointer else 0

    def report(step: int) -> None:
        loss = validate(model, validation)
        if rank == 0:
            tqdm.write(f"step {step:5}  validation loss {loss:.3f}")

    report(done)
    steps = range(done + 1, args.steps + 1)
    progress = tqdm(steps, unit="step", mininterval=0.5, disable=rank != 0)
    for step, batch in zip(progress, batches, strict=False):
        loss = loss_on(model, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        if step % max(1, args.steps // 5) == 0 or step == args.steps:
            report(step)
        if checkpointer:
            stop = checkpointer.should_stop()  # after SIGTERM
            if stop or step % 100 == 0 or step == args.steps:
                checkpointer.save(step)
            if stop:
                return

    lockstep.verify(model)
    if rank == 0:
        print("\n" + "".join(letters[code] for code in sample(model, codes[:16], 300)))
        print(f"\nThe replicas are identical on all {dist.get_world_size()} ranks.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

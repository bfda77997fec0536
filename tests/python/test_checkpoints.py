"""Checkpointer: what it restores, and what becomes of damage and of other people's files."""

import collections
import errno
import json
import os
import random
import resource
import shutil
import signal
import sys
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from commands import finish, script, start
from oracle import mlp, one_pass
from ranks import on, report_of, run, wrap
from torch.utils.data import DataLoader

from lockstep import Checkpointer, CheckpointError, DistributedSampler, ShardedOptimizer

STORED = Path(__file__).with_name("stored") / "checkpoints"


class Box:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def draws():
    return random.random(), numpy.random.rand(), torch.rand(()).item()


def names(folder):
    return sorted(os.listdir(folder))


@on("aa", "aab")
def test_each_rank_gets_its_own_back_and_plain_pytorch_reads_the_weights(rank, tmp_path):
    model, own, generator = wrap(mlp()), Box(rank), torch.Generator().manual_seed(rank)
    extra = {"last": Box("only here")} if rank == 1 else {}
    entries = {"model": torch.compile(model), "own": own, "generator": generator, **extra}
    checkpointer = Checkpointer(tmp_path / "new folder" / "é", **entries)
    assert checkpointer.load() == 0
    random.seed(rank), numpy.random.seed(rank)
    folder = checkpointer.save(7)
    expected = draws(), torch.rand((), generator=generator)
    own.value = None
    assert checkpointer.load() == 7
    assert (draws(), torch.rand((), generator=generator)) == expected
    assert own.value == rank
    assert [name for name in names(folder) if name.startswith("model")] == ["model.pt"]
    plain = mlp()
    plain.load_state_dict(torch.load(folder / "model.pt"))
    torch.testing.assert_close(plain.state_dict(), model.module.state_dict(), rtol=0, atol=0)


def job(folder):
    model = wrap(mlp())
    optimizer = ShardedOptimizer(model, torch.optim.AdamW)
    sampler = DistributedSampler(range(103), seed=5)
    return (
        model,
        optimizer,
        sampler,
        Checkpointer(folder, model=model, optimizer=optimizer, sampler=sampler),
    )


def train(folder, steps):
    """Returns the samples that this rank has seen."""
    model, optimizer, sampler, checkpointer = job(folder)
    step, seen = checkpointer.load(), []
    for batch in DataLoader(range(103), 3, sampler=sampler, num_workers=1):
        optimizer.zero_grad()
        one_pass(model, dist.get_rank(), step)
        optimizer.step()
        seen += batch.tolist()
        if (step := step + 1) == steps:
            checkpointer.save(step)
            break
    assert {float(each["step"]) for each in optimizer.state_dict()["state"].values()} == {step}
    return seen


def assert_resumes_on_three_ranks(folder, before):
    after = [each for seen in run(lambda rank: train(folder, None), "aab") for each in seen]
    assert sorted(set(after) - set(before)) == sorted(set(range(103)) - set(before))
    assert all(after.count(each) == 1 for each in after)
    assert len(after) == 69  # the 67 that were left, and two of padding


def test_saved_on_four_ranks_and_resumed_on_three(tmp_path):
    before = [each for seen in run(lambda rank: train(tmp_path, 3), "aaaa") for each in seen]
    assert_resumes_on_three_ranks(tmp_path, before)


def test_the_stored_checkpoint_of_format_1_opens(tmp_path):
    order = torch.randperm(103, generator=torch.Generator().manual_seed(5))
    assert_resumes_on_three_ranks(shutil.copytree(STORED, tmp_path / "copy"), order[:36].tolist())


def test_keeps_the_last_and_deletes_only_its_own(tmp_path):
    checkpointer = Checkpointer(tmp_path, keep=2, box=Box())
    (checkpointer.save(1) / "notes.txt").write_text("mine")
    (tmp_path / "000000-step-0").mkdir()
    (tmp_path / "000000-step-0" / "box.pt").write_text("mine")
    (tmp_path / ".lockstep-partial-of-a-crash").mkdir()
    for step in (2, 30, 30, 4):
        checkpointer.save(step)
    assert names(tmp_path) == ["000000-step-0", "000001-step-1", "000004-step-30", "000005-step-4"]
    assert names(tmp_path / "000001-step-1") == ["notes.txt"]
    assert checkpointer.load() == 4


def flip_a_bit(folder):
    content = bytearray((folder / "own.rank1.pt").read_bytes())
    content[len(content) // 2] ^= 1
    (folder / "own.rank1.pt").write_bytes(content)


def change_manifest(**fields):
    def change(folder):
        path = folder / "checkpoint.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    return change


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (flip_a_bit, "own.rank1.pt is damaged"),
        (lambda folder: os.truncate(folder / "own.pt", 10), "own.pt is damaged"),
        (lambda folder: (folder / "own.pt").unlink(), "No such file"),
        (lambda folder: (folder / "checkpoint.json").unlink(), "No such file"),
        (lambda folder: os.truncate(folder / "checkpoint.json", 30), "checkpoint.json is damaged"),
        (change_manifest(ranks=[{"own": "../x.pt"}], sha256={"../x.pt": ""}), "is damaged"),
        (change_manifest(format=2), "needs a newer Lockstep"),
    ],
)
@on("aa")
def test_damage_is_named_on_all_ranks_and_the_older_one_loads(rank, tmp_path, damage, words):
    own = Box(rank)
    checkpointer = Checkpointer(tmp_path, own=own)
    checkpointer.save(1)
    folder = checkpointer.save(2)
    if rank == 0:
        damage(folder)
    own.value = "untouched"
    with pytest.raises(CheckpointError, match=rf"(?s){words}.*one of the steps \[1\]"):
        checkpointer.load()
    assert own.value == "untouched"
    assert (checkpointer.load(1), own.value) == (1, rank)


@pytest.mark.parametrize("full", [0, 1])
@on("aa")
def test_a_disk_that_takes_no_more_costs_no_checkpoint(rank, tmp_path, full):
    own = Box(rank)
    checkpointer = Checkpointer(tmp_path, keep=1, own=own)
    checkpointer.save(1)
    own.value = torch.full([100_000], rank)
    if rank == full:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, -1))
    with pytest.raises(CheckpointError, match=f"rank {full} .*{os.strerror(errno.EFBIG)}"):
        checkpointer.save(2)
    assert (checkpointer.load(), own.value) == (1, rank)
    assert names(tmp_path) == ["000001-step-1"]


def test_what_would_run_code_is_neither_saved_nor_loaded(tmp_path):
    with pytest.raises(CheckpointError, match=r"box.pt would hold .*Box"):
        Checkpointer(tmp_path, box=Box(Box())).save(1)
    with torch.serialization.safe_globals([Box]):
        Checkpointer(tmp_path, box=Box(Box())).save(1)
    with pytest.raises(CheckpointError, match="Weights only"):
        Checkpointer(tmp_path, box=Box()).load()


def test_an_entry_that_was_not_saved_is_an_error(tmp_path):
    Checkpointer(tmp_path, box=Box()).save(1)
    with pytest.raises(CheckpointError, match="no entry 'other'"):
        Checkpointer(tmp_path, other=Box()).load()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda rank, path: Checkpointer(path).save(rank), "at the steps [0, 1]"),
        (lambda rank, path: Checkpointer(path / str(rank)).save(1), "does not see the folder"),
    ],
)
def test_ranks_that_disagree_save_nothing(tmp_path, body, words):
    assert words in report_of(CheckpointError, lambda rank: body(rank, tmp_path))
    assert not list(tmp_path.rglob("*.json"))


def test_numpy_scalars_are_saved_as_numbers_and_nothing_unreadable_is_saved(tmp_path):
    box = Box({"lr": [numpy.cos(1.0)]})
    checkpointer = Checkpointer(tmp_path, box=box)
    checkpointer.save(1)
    box.value = collections.deque([1])
    with torch.serialization.safe_globals([collections.deque]), pytest.raises(CheckpointError):
        checkpointer.save(2)
    assert (checkpointer.load(), box.value) == (1, {"lr": [numpy.cos(1.0)]})


@on("aa")
def test_an_entry_that_refuses_its_state_on_one_rank_raises_on_all(rank, tmp_path):
    Checkpointer(tmp_path, layer=torch.nn.Linear(2, 2)).save(1)
    with pytest.raises(CheckpointError, match=r"(?s)rank 1 .*only some.*'layer'.*size mismatch"):
        Checkpointer(tmp_path, layer=torch.nn.Linear(2, 2 + rank)).load()


@on("a")
def test_zero_is_refused_before_it_can_save_a_stale_state(rank, tmp_path):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with pytest.raises(TypeError, match="ShardedOptimizer in place of"):
        Checkpointer(tmp_path, zero=ZeroRedundancyOptimizer(mlp().parameters(), torch.optim.Adam))


def test_saving_and_loading_in_exit_handlers(tmp_path):
    body = """
    import atexit
    checkpointer = lockstep.Checkpointer(sys.argv[1], model=torch.nn.Linear(600, 600))
    atexit.register(lambda: print(checkpointer.load()))
    atexit.register(checkpointer.save, 5)
    """
    assert finish(start([sys.executable, script(tmp_path, body), tmp_path])).stdout == "5\n"

"""DistributedSampler: as stock's, and resuming where the loop was."""

import copy
import itertools
import random

import pytest
import torch
from torch.utils import data

from lockstep import DistributedSampler

LOADERS = {
    "plain": {},
    "workers": {"num_workers": 2, "prefetch_factor": 3},
    "lasting workers": {"num_workers": 1, "persistent_workers": True},
}


def test_equals_stock():
    draw = random.Random(0)
    for _ in range(300):
        ranks = draw.randint(1, 9)
        arguments = (range(draw.randint(1, 40)), ranks, draw.randrange(ranks))
        options = {name: draw.random() < 0.5 for name in ("shuffle", "drop_last", "seed")}
        ours = DistributedSampler(*arguments, **options)
        stock = data.DistributedSampler(*arguments, **options)
        for epoch in (0, 3, 3, 1):
            for each in (ours, stock):
                each.set_epoch(epoch)
            assert (list(ours), len(ours)) == (list(stock), len(stock))


@pytest.mark.parametrize("options", LOADERS.values(), ids=LOADERS)
def test_reshuffles_without_set_epoch_but_not_for_a_look_at_one_batch(options):
    sampler, stock = DistributedSampler(range(41), 2, 1), data.DistributedSampler(range(41), 2, 1)
    loader = data.DataLoader(range(41), 4, sampler=sampler, **options)
    for epoch in range(3):
        next(iter(loader))
        stock.set_epoch(epoch)
        assert sampler.epoch == epoch
        assert torch.cat(list(loader)).tolist() == list(stock)


@pytest.mark.parametrize(("size", "ranks"), [(10, 4), (2, 3), (0, 2), (12, 3)])
def test_exact_gives_each_sample_once(size, ranks):
    samplers = [DistributedSampler(range(size), ranks, rank, exact=True) for rank in range(ranks)]
    assert [len(each) for each in samplers] == [len(list(each)) for each in samplers]
    for each in samplers:
        each.set_epoch(0)
    assert sorted(itertools.chain(*samplers)) == list(range(size))


@pytest.mark.parametrize("options", LOADERS.values(), ids=LOADERS)
@pytest.mark.parametrize("drop_last", [False, True])
def test_resumes_at_every_point_with_the_same_samples_and_random_numbers(options, drop_last):
    def run(saved=None):
        sampler = DistributedSampler(range(21), 2, 1)
        loader = data.DataLoader(range(21), 4, sampler=sampler, drop_last=drop_last, **options)
        torch.manual_seed(0)
        if saved:
            torch.set_rng_state(saved[1])
            sampler.load_state_dict(saved[0])
        for epoch in range(sampler.epoch, 2):
            sampler.set_epoch(epoch)
            for batch in itertools.chain(loader, [torch.tensor(-1)]):  # -1 is the epoch's end
                event = (batch.tolist(), torch.rand(()).item())
                yield event, (sampler.state_dict(), torch.get_rng_state())

    events, states = zip(*run(), strict=True)
    for done, state in enumerate(states, 1):
        assert tuple(event for event, _ in run(state)) == events[done:]


def test_the_place_is_kept_after_the_loop_has_broken_off():
    sampler = DistributedSampler(range(100), 2, 0)
    others = set(torch.multiprocessing.active_children())
    for number, _ in enumerate(data.DataLoader(range(100), 5, sampler=sampler, num_workers=2)):
        if number == 2:
            break
    assert set(torch.multiprocessing.active_children()) <= others
    assert sampler.state_dict()["position"] == 30


def test_what_cannot_resume_is_refused():
    sampler = DistributedSampler(range(20), 2, 0)
    own = type("Own", (data.BatchSampler,), {})(sampler, 2, False)
    next(iter(data.DataLoader(range(20), batch_sampler=own)))
    with pytest.raises(NotImplementedError, match="batch sampler of its own"):
        sampler.state_dict()
    with pytest.raises(ValueError, match="now has 20"):
        sampler.load_state_dict({"epoch": 0, "position": 4, "size": 21, "seed": 0})


def test_loading_after_the_workers_have_started_is_an_error():
    sampler = DistributedSampler(range(100), 2, 0)
    batches = iter(data.DataLoader(range(100), 2, sampler=sampler, num_workers=1))
    sampler.load_state_dict({"epoch": 0, "position": 4, "size": 100, "seed": 0})
    with pytest.raises(RuntimeError, match="before iter"):
        next(batches)


def test_a_copy_made_after_a_resumed_pass_gives_the_whole_next_epoch():
    sampler = DistributedSampler(range(10), 1, 0)
    sampler.load_state_dict({"epoch": 0, "position": 6, "size": 10, "seed": 0})
    assert len(list(sampler)) == 4
    assert list(copy.deepcopy(sampler)) == list(sampler)

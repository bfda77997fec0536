"""What a GPU's tensors go through, with Gloo in NCCL's place: order, announcing, void buckets."""

import contextlib
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from oracle import assert_same_everywhere, check, data, mlp, one_pass
from ranks import offer_gloo, on, report_of, run
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import lockstep


def wrap(module):
    return lockstep.DistributedDataParallel(module, bucket_cap_mb=1e-5)


def sum_of_ranks(group=None):
    dist.all_reduce(total := torch.tensor([float(dist.get_rank())]), group=group)
    return total.item()


def fail(_):
    raise torch.OutOfMemoryError


def loss_with_a_call(model, rank):
    loss = model(data(rank, 4, 5)).square().mean()
    loss.register_hook(lambda _: sum_of_ranks() and None)
    loss.backward()


@pytest.mark.parametrize("another_inside", [False, True])
@on("aaa+")
def test_a_call_after_passes_that_failed_at_different_buckets(rank, another_inside):
    model = wrap(mlp(nn.Linear(7, 7)))
    check(model)
    layer = model.module[(0, 1, 3)[rank]]
    with layer.bias.register_hook(fail), contextlib.suppress(torch.OutOfMemoryError):
        one_pass(model, rank, salt=9)
    assert sum_of_ranks() == 3
    if another_inside:  # before the next round opens
        check(model, loss_with_a_call)
        return
    check(model)
    early = model.stats().early_bytes
    check(model, steps=60)
    assert model.stats().early_bytes > early


@pytest.mark.parametrize("then", ["call", "slow call", "new model"])
@on("aaa+", "aab+")
def test_what_follows_a_pass_that_failed_on_one_rank_and_never_began_on_the_others(rank, then):
    model = wrap(mlp(nn.Linear(7, 7)))
    check(model)
    if rank == 0:
        with model.module[0].bias.register_hook(fail), contextlib.suppress(torch.OutOfMemoryError):
            one_pass(model, rank, salt=9)
    if then == "new model":
        del model
        model = wrap(mlp(nn.Linear(7, 7), nn.Linear(7, 7)))
    else:
        time.sleep(0.7 * (then == "slow call" and rank == 2))  # so that the watch looks
        assert sum_of_ranks() == 3
    check(model)


@pytest.mark.parametrize("other_group", [False, True])
@on("aa+")
def test_calls_inside_backward_at_different_buckets_end_early_sending(rank, other_group):
    if group := dist.new_group() if other_group else None:
        offer_gloo(group=group)
    model = wrap(mlp(nn.Linear(7, 7)))
    check(model)
    early, totals = model.stats().early_bytes, []
    assert early > 0
    model.module[rank].bias.register_hook(lambda _: totals.append(sum_of_ranks(group)))
    check(model)
    early = model.stats().early_bytes
    check(model)
    assert totals == [1] * 6
    assert model.stats().early_bytes == early


class Detour(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.extra, self.last = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, x, detour=True):
        x = self.first(x)
        return self.last(self.extra(x) if detour else x)


@pytest.mark.parametrize("sender_closes_first", [True, False])
@on("aa+")
def test_two_models_and_a_gradient_that_stays_away_on_one_rank(rank, sender_closes_first):
    plain = nn.ModuleList([Detour(), Detour()])
    plain[0].requires_grad_(sender_closes_first)
    models = [wrap(each) for each in plain]
    plain.requires_grad_(True)

    def step(both, rank, detour):
        x = data(rank, 4, 5)
        for each in both[:: 1 if rank else -1]:
            x = each(x, detour or rank == 0)
        x.square().mean().backward()

    for detour in (True, False, True):
        check(plain, lambda both, rank, detour=detour: step(both, rank, detour))
    assert [each.stats().rounds for each in models] == [9, 9]


@on("aa+")
def test_hooks_join_and_sync_batch_norm(rank):
    hooked = wrap(mlp())
    hooked.register_comm_hook(None, default_hooks.allreduce_hook)
    check(hooked)
    del hooked
    for norm, steps in ((nn.BatchNorm1d, 3 + 2 * rank), (lockstep.SyncBatchNorm, 3)):
        model = wrap(mlp(norm(7)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        with model.join(enable=norm is nn.BatchNorm1d):
            for salt in range(steps):
                optimizer.zero_grad()
                one_pass(model, rank, salt)
                optimizer.step()
        assert_same_everywhere(*model.parameters(), *model.buffers())


def test_a_mismatch_never_reaches_the_engine():
    report = report_of(
        lockstep.MismatchError, lambda rank: dist.all_reduce(torch.ones(1 + rank)), "aa+"
    )
    assert "float32[2]" in report


def test_a_call_against_a_round_is_named():
    def body(rank):
        model = wrap(mlp(nn.Linear(7, 7)))
        check(model)
        one_pass(model, rank) if rank else sum_of_ranks()

    report = report_of(lockstep.DeadlockError, body, "aa+")
    assert "all_reduce(float32[1], SUM)" in report
    assert "gradient round 4" in report


def test_a_lost_rank():
    def body(rank):
        model = wrap(mlp(nn.Linear(7, 7)))
        check(model)
        if rank:
            model.module[0].bias.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
        one_pass(model, rank)

    assert "rank 1 (process" in report_of(lockstep.PeerLostError, body, "aa+", gone=[1])


def test_ranks_that_share_a_device_do_without_the_engine():
    def body(rank):
        offer_gloo(lambda _: "the only one")
        model = wrap(mlp(nn.Linear(7, 7)))
        check(model)
        assert (model.stats().early_bytes, sum_of_ranks()) == (0, 1)

    run(body)


def test_sharing_a_device_without_need_is_an_error_unless_it_is_asked_for():
    def body(rank):
        offer_gloo(lambda _: "the same")
        return sum_of_ranks()

    assert "should use cpu:0" in report_of(lockstep.MismatchError, body, "ab")
    assert run(body, "ab", before=lambda _: os.environ.update(LOCKSTEP_GPU_ROUTE="host")) == [1, 1]


@on("aa")
def test_a_backend_that_others_use_too_gets_no_early_buckets(rank):
    offer_gloo(exclusive=False)
    model = wrap(mlp(nn.Linear(7, 7)))
    check(model)
    assert model.stats().early_bytes == 0


@on("aa+")
def test_layouts_that_an_engine_would_misread(rank):
    square = torch.arange(4.0).view(2, 2)
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_gather_into_tensor(torch.empty(4), square[:, 0])
    dist.all_reduce(square.t())
    assert square.tolist() == [[0, 2], [4, 6]]
    with pytest.raises(lockstep.MismatchError):
        dist.all_reduce(square.t() if rank else square)

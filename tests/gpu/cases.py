"""One rank of the GPU tests: cases.py DEVICE ROUTE [CASE...]"""

import copy
import gc
import os
import signal
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils.checkpoint import checkpoint

import lockstep

device, route, *chosen = sys.argv[1:]
on_gpu = device == "cuda"
if "nccl" in route:  # NCCL refuses two ranks on one GPU of what it takes for one host
    os.environ.update(NCCL_HOSTID=f"host{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
if route == "stock nccl":
    dist.init_process_group("nccl" if on_gpu else "gloo")
lockstep.init()
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)


def batch(rank, salt=0):
    return torch.arange(512, device=device).view(8, 64).mul(1 + rank + 0.3 * salt).sin()


def wrap(*middle, **options):
    layers = (nn.Linear(64, 64), *middle, nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 64))
    module = nn.Sequential(*layers).to(device)
    return lockstep.DistributedDataParallel(module, bucket_cap_mb=0.01, **options)


def one_pass(model, rank):
    model(batch(rank)).square().mean().backward()


def check(model, passes=one_pass, slack=1e-5):
    """Several steps, so that buckets come to leave early."""
    for _ in range(4):
        model.zero_grad()
        plain = copy.deepcopy(model.module)
        for other in range(size):
            passes(plain, other)
        passes(model, rank)
        for ours, summed in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, summed.grad / size, atol=slack, rtol=100 * slack)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    lockstep.verify(model)


def plain_call():
    dist.all_reduce(total := torch.ones(1, device=device))
    assert total.item() == size


def two_forwards_then_two_backwards():
    def passes(model, rank):
        for loss in [model(batch(rank, salt)).square().mean() for salt in range(2)]:
            loss.backward()

    check(wrap(), passes)


def the_wrapper_says_what_it_has_done():
    check(model := wrap())
    assert model.stats().rounds == 4
    assert (model.stats().early_bytes > 0) == (on_gpu and route == "nccl")


def rank_0_validates_alone():
    model = wrap(nn.BatchNorm1d(64))
    check(model)
    if rank == 0:
        with torch.no_grad():
            model.eval()(batch(0))
    plain_call()
    lockstep.verify(model, buffers=True)


def bypassed_and_checkpointed_twice():
    def passes(model, rank):
        x = batch(rank).requires_grad_()
        for _ in range(2):
            x = checkpoint(getattr(model, "module", model), x, use_reentrant=True)
        x.square().mean().backward()

    check(wrap(), passes)


def sub_groups():
    groups = [dist.new_group([each]) for each in range(size)]
    one_pass(wrap(process_group=groups[rank]), rank)
    if size > 1:
        with pytest.raises(lockstep.MismatchError, match="not a member"):
            wrap(process_group=groups[rank - 1])


def on_a_busy_side_stream():
    if not on_gpu:
        return

    def passes(model, rank):
        output = model(batch(rank))
        output.register_hook(lambda _: torch.cuda._sleep(20_000_000))
        output.square().mean().backward()

    with torch.cuda.stream(torch.cuda.Stream()):
        check(wrap(), passes)
    torch.cuda.synchronize()


def a_steady_step_never_waits_for_the_device():
    model = wrap(nn.BatchNorm1d(64))
    optimizer = lockstep.ShardedOptimizer(model, torch.optim.AdamW, fused=True)
    for step in range(20):
        if on_gpu and route != "shared":
            torch.cuda.set_sync_debug_mode("error" if 3 <= step < 19 else "default")
        optimizer.zero_grad()
        one_pass(model, rank)
        optimizer.step()
    lockstep.verify(model, buffers=True)
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        checkpointer = lockstep.Checkpointer(folder[0], model=model, optimizer=optimizer)
        assert not list(checkpointer.save(20).glob("model.rank*"))
        assert checkpointer.load() == 20


def hooks_and_devices():
    model = wrap(device_ids=[0] if on_gpu else None)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    check(model, slack=1e-3)
    assert model(torch.ones(1, 64)).device.type == device
    with pytest.raises(ValueError, match="device_ids"):
        wrap(device_ids=[1])
    model = wrap(lockstep.SyncBatchNorm(64))
    for _ in range(4):
        one_pass(model, rank)
    lockstep.verify(model, buffers=True)


def collectives():
    own = torch.full([size], float(rank), device=device)
    everyone = torch.arange(float(size), device=device)
    dist.all_gather_into_tensor(gathered := torch.empty_like(own), own[:1])
    dist.all_to_all_single(exchanged := torch.empty_like(own), own)
    assert gathered.equal(everyone)
    assert exchanged.equal(everyone)
    dist.all_reduce(own, dist.ReduceOp.MAX, async_op=True).wait()
    assert own.eq(size - 1).all()
    if size > 1:
        dist.recv(own, 0) if rank else dist.send(everyone, 1)
        assert rank == 0 or own.equal(everyone)


def mismatch():
    plain_call()
    dist.all_reduce(torch.ones(1 + rank, device=device))


def killed():
    model = wrap()
    check(model)
    if rank:
        model.module[0].bias.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    one_pass(model, rank)


def drift():
    model = wrap()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01 * (1 + rank))
    for _ in range(100):
        one_pass(model, rank)
        optimizer.step()


USUAL = (
    *(two_forwards_then_two_backwards, the_wrapper_says_what_it_has_done, rank_0_validates_alone),
    *(bypassed_and_checkpointed_twice, sub_groups, on_a_busy_side_stream, hooks_and_devices),
    *(a_steady_step_never_waits_for_the_device, collectives),
)
for case in [globals()[name] for name in chosen] or USUAL:
    print(case.__name__)
    case()
    gc.collect()  # only one model at a time sends buckets early
dist.destroy_process_group()

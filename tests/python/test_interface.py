"""What stock DistributedDataParallel offers: arguments, methods, hooks, Join, and SyncBatchNorm."""

import contextlib
import copy
import inspect

import pytest
import torch
import torch.distributed as dist
from oracle import assert_same_everywhere, check, data, mlp, one_pass
from ranks import on, run, wrap
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
)
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as Stock

import lockstep

pytestmark = pytest.mark.filterwarnings("ignore")
in_pairs = on("aa", "ab")


def values(model):
    return [parameter.tolist() for parameter in model.parameters()]


def train(model, rank, optimizer=None, steps=6):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        one_pass(model, rank, step)
        optimizer.step()


def test_the_signature_begins_with_stocks():
    stock = list(inspect.signature(Stock.__init__).parameters)
    assert list(inspect.signature(wrap.__init__).parameters)[: len(stock)] == stock


@on("aa")
def test_no_inherited_method_dies_on_a_missing_attribute(rank):
    arguments = {
        "inputs": ((), ), "kwargs": {}, "module": mlp(), "m": mlp(), "parameters": [],
        "device_ids": [], "sample_rate": 1, "err_type": ValueError, "tensors": [torch.ones(1)],
        "new_process_group": dist.group.WORLD, "params_and_buffers_to_ignore": [],
        "hook": default_hooks.allreduce_hook, "optim": torch.optim.SGD, "bufs": None,
        "output": torch.ones(1), "outputs": [torch.ones(1)], "output_device": "cpu",
    }  # fmt: skip
    called = 0
    for name in vars(Stock):
        model = wrap(mlp(nn.BatchNorm1d(7)))
        if name.startswith("__") or not callable(method := getattr(model, name)):
            continue
        needed = [
            arguments.get(each.name, 1)
            for each in inspect.signature(method).parameters.values()
            if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
        ]
        try:
            method(*needed)
        except NotImplementedError as error:
            assert "Lockstep" in str(error)
        except AttributeError as error:
            pytest.fail(f"{name}: {error}")
        except (TypeError, ValueError, RuntimeError, AssertionError, IndexError):
            pass  # about the made-up arguments
        called += 1
    assert called > 50


@on("aa")
def test_what_frameworks_call(rank):
    model = wrap(mlp())
    assert isinstance(model, Stock)
    model.reducer._rebuild_buckets()
    model.reducer.prepare_for_backward([])
    model.require_backward_grad_sync = model.require_forward_param_sync = False
    one_pass(model, rank)
    assert model.stats().rounds == 0
    model.require_backward_grad_sync = True
    check(model)
    assert model._get_ddp_logging_data()["iteration"] == 3


@on("aa")
def test_arguments_that_are_not_needed_change_nothing(rank):
    module = mlp()
    named = list(module.named_parameters())
    flags = ["find_unused_parameters", "check_reduction", "gradient_as_bucket_view", "static_graph"]
    flags += ["skip_all_reduce_unused_params", "batched_grad_copy", "lazy_bucket_allocation"]
    delayed = {"delay_all_reduce_named_params": named[:1], "param_to_hook_all_reduce": named[1][1]}
    mesh = dist.init_device_mesh("cpu", (2,))
    check(wrap(module, device_mesh=mesh, **delayed, **dict.fromkeys(flags, True)))
    for options, error in [
        ({"mixed_precision": object()}, NotImplementedError),
        ({"device_ids": [0]}, ValueError),
        ({"bucket_cap_mb": -1}, ValueError),
        ({"device_mesh": mesh, "process_group": dist.group.WORLD}, ValueError),
    ]:
        with pytest.raises(error):
            wrap(mlp(), **options)


@on("aa")
@pytest.mark.parametrize(
    ("options", "at_start", "in_rounds"),
    [
        ({}, True, True),
        ({"broadcast_buffers": False}, False, False),
        ({"forward_sync_buffers": False}, True, False),
        ({"broadcast_buffers": False, "forward_sync_buffers": True}, True, True),
        ({"init_sync": False}, False, True),
    ],
)
def test_when_buffers_are_synchronised(rank, options, at_start, in_rounds):
    module = mlp()
    module.register_buffer("mark", torch.tensor(rank))
    model = wrap(module, **options)
    assert module.mark == (0 if at_start else rank)
    module.mark.fill_(rank)
    one_pass(model, rank)
    assert module.mark == (0 if in_rounds else rank)


@on("aa")
def test_ignored_parameters_stay_local(rank):
    module = mlp()
    module._ddp_params_and_buffers_to_ignore = ["0.bias"]
    own = module[0].bias.tolist()
    model = wrap(module)
    assert module[0].bias.tolist() == own
    train(model, rank, steps=30)
    lockstep.verify(model)


@on("aa", backend="gloo")
def test_checkpoints_are_interchangeable_with_stocks(rank):
    ours, stock = wrap(mlp(nn.BatchNorm1d(7))), Stock(mlp(nn.BatchNorm1d(7)))
    stock.load_state_dict(ours.state_dict())
    assert values(stock) == values(ours)
    train(stock, rank)
    ours.load_state_dict(stock.state_dict())
    assert values(stock) == values(ours)


@pytest.mark.parametrize("layout", ["aa", "ab"])
@pytest.mark.parametrize(
    "hook",
    [
        default_hooks.allreduce_hook,
        default_hooks.fp16_compress_hook,
        default_hooks.bf16_compress_hook,
    ],
)
def test_pytorchs_hooks_give_what_they_give_on_stock(layout, hook):
    def body(wrapper):
        def unchecked(state, bucket):  # stock takes bf16_compress_hook only on a GPU
            return hook(state, bucket)

        def rank_body(rank):
            model = wrapper(mlp(), bucket_cap_mb=1e-4)
            model.register_comm_hook(None, unchecked if wrapper is Stock else hook)
            train(model, rank)
            return values(model)

        return rank_body

    assert run(body(wrap), layout) == run(body(Stock), backend="gloo")


@pytest.mark.parametrize("backend", ["lockstep", "gloo"])
@pytest.mark.parametrize("layout", ["aa", "aab"])
def test_power_sgd_with_several_buckets(layout, backend):
    def body(rank):
        model = wrap(mlp(nn.Linear(7, 40), nn.Linear(40, 40), nn.Linear(40, 7)), bucket_cap_mb=1e-3)
        state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2, min_compression_rate=1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        before = model(data(0, 4, 5)).square().mean()
        train(model, rank, steps=40)
        assert model(data(0, 4, 5)).square().mean() < before / 4
        assert len(state.error_dict) > 2
        assert state.iter == 40
        lockstep.verify(model)

    run(body, layout, backend=backend)


@in_pairs
def test_post_local_sgd_may_let_the_replicas_differ(rank):
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    model = wrap(mlp())
    alone, _ = dist.new_subgroups(1)
    state = post_localSGD_hook.PostLocalSGDState(None, alone, start_localSGD_iter=2)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    local = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer = PostLocalSGDOptimizer(local, PeriodicModelAverager(4, warmup_steps=2))
    train(model, rank, optimizer, steps=42)
    with pytest.raises(lockstep.DivergenceError):
        lockstep.verify(model)
    train(model, rank, optimizer, steps=1)
    lockstep.verify(model)


@in_pairs
def test_a_users_hook_sees_the_same_buckets_whatever_is_used(rank):
    seen = []

    def hook(state, bucket):
        seen.append((bucket.index(), bucket.is_last(), [g.shape for g in bucket.gradients()]))
        assert [g.shape for g in bucket.gradients()] == [p.shape for p in bucket.parameters()]
        return default_hooks.allreduce_hook(state, bucket)

    model = wrap(nn.ModuleList([mlp(), mlp(), mlp()]), bucket_cap_mb_list=[1e-5, 2e-4])
    model.register_comm_hook(None, hook)
    check(model, lambda model, rank: one_pass(getattr(model, "module", model)[rank], rank), steps=1)
    first = seen.copy()
    check(model, lambda model, rank: one_pass(getattr(model, "module", model)[2], rank), steps=1)
    assert seen == 2 * first
    assert [last for _, last, _ in first] == [False] * (len(first) - 1) + [True]


@on("aa")
def test_an_optimizer_applied_in_backward_steps_on_the_mean(rank):
    from torch.distributed.optim import _apply_optimizer_in_backward

    expected = wrap(mlp())
    module = copy.deepcopy(expected.module)
    _apply_optimizer_in_backward(torch.optim.SGD, module.parameters(), {"lr": 0.1})
    model = wrap(module)
    for step in range(6):
        one_pass(model, rank, step)
    train(expected, rank)
    assert values(model) == values(expected)


def uneven_reference(module, counts, optimizer_class, by_all=True):
    optimizer = optimizer_class(module.parameters(), lr=0.05)
    for step in range(max(counts)):
        optimizer.zero_grad()
        active = [rank for rank, count in enumerate(counts) if step < count]
        for rank in active:
            one_pass(module, rank, step)
        for parameter in module.parameters():
            parameter.grad /= len(counts) if by_all else len(active)
        optimizer.step()
    return module


@on("aaa", "aab")
@pytest.mark.parametrize("by_all", [True, False])
@pytest.mark.parametrize("counts", [(2, 6, 4), (0, 3, 3), (5, 5, 5)])
def test_join(rank, counts, by_all):
    model = wrap(mlp(nn.BatchNorm1d(7)), bucket_cap_mb=1e-5)
    expected = uneven_reference(copy.deepcopy(model.module), counts, torch.optim.SGD, by_all)
    with model.join(divide_by_initial_world_size=by_all):
        train(model, rank, torch.optim.SGD(model.parameters(), lr=0.05), counts[rank])
    torch.testing.assert_close(list(model.parameters()), list(expected.parameters()))
    lockstep.verify(model, buffers=True)


@on("aaa", "aab")
def test_join_with_zero_equals_plain_adam(rank):
    counts = (2, 6, 4)
    model = wrap(mlp())
    expected = uneven_reference(copy.deepcopy(model.module), counts, torch.optim.Adam)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.05)
    with Join([model, optimizer]):
        train(model, rank, optimizer, counts[rank])
    torch.testing.assert_close(list(model.parameters()), list(expected.parameters()))


@in_pairs
@pytest.mark.parametrize("hooked", [False, True])
def test_epochs_of_join_with_momentum_and_accumulation_keep_the_replicas_equal(rank, hooked):
    model = wrap(mlp())
    if hooked:
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(3):
        with model.join():
            for step in range(2 + 2 * ((rank + epoch) % 2)):
                optimizer.zero_grad()
                for _ in range(rank):
                    with model.no_sync():
                        one_pass(model, rank, 50)
                one_pass(model, rank, step)
                optimizer.step()
    train(model, rank, optimizer)
    lockstep.verify(model)


@in_pairs
def test_join_can_throw_on_every_rank_instead(rank):
    model = wrap(mlp(lockstep.SyncBatchNorm(7)))
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        model.join(throw_on_early_termination=True),
    ):
        train(model, rank, steps=2 + rank)
    assert model.stats().rounds == 2
    if rank == 0:  # afterwards, forward is local again
        model.eval()(data(0, 4, 5))
    dist.barrier()


@in_pairs
@pytest.mark.parametrize("to_none", [True, False])
def test_gradients_cleared_after_the_step_are_cleared_on_joined_ranks_too(rank, to_none):
    model = wrap(mlp())
    with model.join():
        for _ in range(1 + rank):
            one_pass(model, rank)
            model.zero_grad(to_none)
    assert all(
        parameter.grad is None or not parameter.grad.any() for parameter in model.parameters()
    )


@in_pairs
def test_join_of_two_models_in_the_other_order(rank):
    encoder, head = wrap(mlp()), wrap(nn.Linear(2, 2))
    with Join([head, encoder]):
        for _ in range(1 + 2 * rank):
            head(encoder(data(rank, 4, 5))).sum().backward()
    assert (encoder.stats().rounds, head.stats().rounds) == (3, 3)


@on("aaa", "aab")
@pytest.mark.parametrize("rows", [(3, 3, 3), (1, 5, 2), (0, 4, 0)])
@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        (nn.BatchNorm1d, (), {}),
        (nn.BatchNorm1d, (2,), {"momentum": None, "affine": False}),
        (nn.BatchNorm2d, (2, 3), {"track_running_stats": False}),
    ],
)
def test_sync_batch_norm_matches_batch_norm_on_the_joined_batch(rank, rows, kind, shape, options):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.PReLU(), kind(4, **options), nn.Tanh()).double()
    model = wrap(lockstep.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)))

    def step(model, x, weights):
        output = model(x.requires_grad_())
        (slope,) = torch.autograd.grad((output * weights).sum(), x, create_graph=True)
        model.zero_grad()
        (output.square().sum() + slope.square().sum()).backward()
        return output, x.grad

    for salt in range(2):
        x, weights = (data(0, sum(rows), 4, *shape, salt=salt + k).double() + 3 for k in (0, 9))
        expected = step(plain, x.clone(), weights)
        actual = step(model, x.split(rows)[rank].clone(), weights.split(rows)[rank])
        torch.testing.assert_close(actual, [whole.split(rows)[rank] for whole in expected])
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(ours.grad * 3, theirs.grad)
    torch.testing.assert_close(model.module.state_dict(), plain.state_dict())
    if rank == 0:
        torch.testing.assert_close(model.eval()(x), plain.eval()(x))


@on("aa")
@pytest.mark.parametrize("autocast", [False, True])
def test_sync_batch_norm_in_half_precision(rank, autocast):
    plain, layer = nn.BatchNorm2d(3), lockstep.SyncBatchNorm(3)
    if not autocast:
        layer.bfloat16()
    x = data(0, 8, 3, 4, 4).bfloat16().to(memory_format=torch.channels_last)
    own = x.chunk(2)[rank].clone().requires_grad_()
    with torch.autocast("cpu") if autocast else contextlib.nullcontext():
        output = layer(own)
    output.float().square().sum().backward()
    assert (output.dtype, output.stride()) == (x.dtype, own.stride())
    torch.testing.assert_close(output, plain(x).chunk(2)[rank])
    assert_same_everywhere(layer.running_var)

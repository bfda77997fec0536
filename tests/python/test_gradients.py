"""The mean gradient, for whatever autograd is asked to do."""

import contextlib
import copy
import gc
import io
import os
import threading
import time
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from oracle import assert_same_everywhere, bare, check, data, mlp, no_sync, one_pass
from programs import Program
from ranks import on, run
from torch import nn
from torch.utils.checkpoint import checkpoint

import lockstep

everywhere = on("aaa", "aab", "aab+")
in_pairs = on("aa", "ab")


def wrap(module, **options):
    """Buckets are tiny, so that between hosts they leave early."""
    return lockstep.DistributedDataParallel(module, **{"bucket_cap_mb": 1e-5, **options})


@pytest.mark.parametrize("layout", ["aa", "ab", "aaa", "aab", "aab+"])
def test_random_programs(layout):
    first, last = map(int, os.environ.get("PROGRAMS", "0:25").split(":"))

    def body(rank):
        for seed in range(first, last):
            Program(seed).run(50)

    run(body, layout, seconds=60 + last - first)


@pytest.mark.parametrize("backend", ["lockstep", "gloo"])
@pytest.mark.parametrize("layout", ["aa", "ab"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_two_ranks_end_with_stocks_parameters_bit_for_bit(backend, layout, dtype):
    def train(wrapper):
        def body(rank):
            model = wrapper(mlp(nn.BatchNorm1d(7)).to(dtype), bucket_cap_mb=1e-4)
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
            for step in range(12):
                optimizer.zero_grad()
                with model.no_sync():
                    one_pass(model, rank, salt=100 + step)
                one_pass(model, rank, salt=step)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
            state = model.state_dict() if rank == 0 else dict(model.named_parameters())
            return {name: tensor.tolist() for name, tensor in state.items()}

        return body

    stock = run(train(nn.parallel.DistributedDataParallel), backend="gloo")
    assert run(train(lockstep.DistributedDataParallel), layout, backend=backend) == stock


def two_forwards_two_backwards(model, rank):
    losses = [model(data(rank, 4, 5, salt=salt)).square().mean() for salt in range(2)]
    for loss in losses:
        loss.backward()


def gradient_penalty(model, rank):
    x = data(rank, 4, 5).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    slope.square().sum().backward()


def inner_loop_of_meta_learning(model, rank):
    module = bare(model)
    weights = dict(module.named_parameters())
    for salt in range(rank + 1):
        loss = torch.func.functional_call(module, weights, data(rank, 4, 5, salt=salt)).sum()
        slopes = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
        weights = {name: w - 0.1 * s for (name, w), s in zip(weights.items(), slopes, strict=True)}
    torch.func.functional_call(module, weights, data(rank, 4, 5)).square().sum().backward()


def create_graph_twice(model, rank):
    with no_sync(model):
        model(data(rank, 4, 5)).square().sum().backward(create_graph=True)
    model(data(rank, 4, 5, salt=1)).square().sum().backward(create_graph=True)
    assert next(model.parameters()).grad.requires_grad


def inputs_that_differ_by_rank(model, rank):
    chosen = list(model.parameters())[rank]
    model(data(rank, 4, 5)).sum().backward(inputs=[chosen])


def nested_checkpoints(model, rank):
    def inside(x):
        return checkpoint(bare(model), x, use_reentrant=True)

    x = data(rank, 4, 5).requires_grad_()
    sum(checkpoint(inside, x * k, use_reentrant=True) for k in range(1, rank + 2)).sum().backward()


def wrapper_inside_a_checkpoint(model, rank):
    x = data(rank, 4, 5).requires_grad_()
    for reentrant in (True, False):
        checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()


def under_autocast(model, rank):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        model(data(rank, 4, 5)).float().square().mean().backward()


def users_hooks_of_every_kind(model, rank):
    def clamp(parameter):
        parameter.grad.clamp_(max=0.01)

    last = list(model.parameters())[-2]
    with (
        last.register_hook(lambda g: g * (rank + 1)),
        last.register_post_accumulate_grad_hook(clamp),
    ):
        one_pass(model, rank)


def gradients_preset_in_odd_layouts(model, rank):
    for parameter in model.parameters():
        if parameter.dim() == 2 and rank == 1:
            parameter.grad = data(rank, *parameter.shape[::-1]).t()
        elif rank == 2:
            parameter.grad = data(rank, *parameter.shape, 2)[..., 0]
    one_pass(model, rank)


def evaluation_through_the_wrapper(model, rank):
    one_pass(model.eval(), rank)
    model(data(rank, 4, 5, salt=1)).sum().backward(inputs=list(model.parameters()))
    with bare(model).register_forward_hook(lambda _, __, output: output.square().sum().backward()):
        model(data(rank, 4, 5, salt=2))
    model.train()


@everywhere
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "step",
    [
        *(two_forwards_two_backwards, gradient_penalty, inner_loop_of_meta_learning),
        *(create_graph_twice, inputs_that_differ_by_rank, nested_checkpoints),
        *(wrapper_inside_a_checkpoint, under_autocast, users_hooks_of_every_kind),
        *(gradients_preset_in_odd_layouts, evaluation_through_the_wrapper),
    ],
)
def test_ways_to_call_backward(rank, step):
    model = wrap(mlp())
    check(model, step)
    check(model)
    check(model, step)


@everywhere
def test_one_round_per_outermost_backward(rank):
    model = wrap(mlp())
    nested_checkpoints(model, rank)
    assert model.stats().rounds == 1


@in_pairs
def test_forward_copying_saving_and_analysis_need_no_other_rank(rank):
    model = wrap(mlp(nn.BatchNorm1d(7)))
    check(model)
    if rank == 1:
        x = data(0, 4, 5).requires_grad_()
        torch.autograd.grad(model(x).sum(), list(model.parameters()))
        model(x).sum().backward(inputs=[x])
        one_pass(model.module.eval(), rank)
        torch.save([copy.deepcopy(model), copy.copy(model), model.state_dict()], io.BytesIO())
    check(model.train())
    assert model.stats().rounds == 6


@in_pairs
def test_a_gradient_that_is_the_callers_own_tensor_is_not_overwritten(rank):
    class Identity(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(2, 2))

        def forward(self):
            return self.weight.view(4)

    model, given = wrap(Identity()), torch.full((4,), float(rank))
    model().backward(given)
    assert given.eq(rank).all()
    assert model.module.weight.grad.eq(0.5).all()


class Skippable(nn.Linear):
    def forward(self, x, skip, pack):
        return pack(x if skip else super().forward(x))


@in_pairs
@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda y: y, lambda out: out),
        (lambda y: {"a": [None, (y * 2,)]}, lambda out: out["a"][1][0]),
        (lambda y: SimpleNamespace(y=y * 2), lambda out: out.y),
        (
            lambda y: torch.distributions.Normal(y * 2, 1),
            lambda out: out.rsample().mul(0) + out.loc,
        ),
        (lambda y: (y * 2).view(-1), lambda out: out.mul_(3)),
    ],
)
def test_a_rank_that_passes_through_without_using_a_parameter(rank, pack, unpack):
    def step(model, rank):
        unpack(model(data(rank, 4, 5).requires_grad_(), rank == 1, pack)).square().sum().backward()

    check(wrap(Skippable(5, 5)), step)


@everywhere
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.complex64, torch.complex128]
)
def test_dtypes_with_a_parameter_unused_on_one_rank(rank, dtype):
    def step(model, rank):
        weights = list(model.parameters())[rank % 2 :]
        sum((weight.conj() * data(rank, 3, 2)).abs().sum() for weight in weights).backward()

    check(wrap(nn.ParameterList(torch.randn(3, 2, dtype=dtype) for _ in range(3))), step)


@everywhere
def test_sparse_gradients_stay_sparse(rank):
    def step(model, rank):
        with no_sync(model):
            model(torch.tensor([[rank, 5]])).sum().backward()
        model(torch.tensor([[1, 1, rank]])).square().sum().backward()

    model = wrap(nn.EmbeddingBag(8, 3, sparse=True))
    check(model, step)
    assert model.module.weight.grad.is_sparse


def cast(module):
    module.double()


def cast_by_swapping(module):
    torch.__future__.set_swap_module_params_on_conversion(True)
    module.double()


def assign(module):
    module.load_state_dict(copy.deepcopy(module.state_dict()), assign=True)


def parametrize(module):
    nn.utils.parametrizations.weight_norm(module[0])


def insert(module):
    torch.manual_seed(0)
    module.insert(1, nn.Linear(7, 7))


def resize(module):
    module[2].weight.data = torch.ones(3, 7)
    module[2].bias.data = torch.ones(3)


def lay_out_differently_on_one_rank(module):
    if dist.get_rank() == 1:
        module[0].weight.data = module[0].weight.data.t().contiguous().t()


@in_pairs
@pytest.mark.parametrize(
    "change",
    [cast, cast_by_swapping, resize, assign, parametrize, insert, lay_out_differently_on_one_rank],
)
def test_changes_after_wrapping(rank, change):
    model = wrap(mlp())
    check(model)
    change(model.module)
    check(model)


@in_pairs
@pytest.mark.parametrize(
    "change", [cast, assign, parametrize, insert, lay_out_differently_on_one_rank]
)
def test_changes_when_the_wrappers_forward_is_never_called(rank, change):
    model = wrap(mlp())
    change(model.module)
    check(model, lambda model, rank: one_pass(bare(model), rank))


@in_pairs
def test_new_parameters_take_rank_zeros_values(rank):
    model = wrap(mlp())
    model.module[2] = head = nn.Linear(7, 3)
    own = head.weight.tolist()
    one_pass(model, rank)
    lockstep.verify(model)
    assert (head.weight.tolist() == own) == (rank == 0)


@everywhere
def test_wrappers_reached_in_different_orders_by_one_backward(rank):
    pair = nn.ModuleList([mlp(), mlp()])
    wrappers = [wrap(module) for module in pair]

    def step(model, rank):
        parts = wrappers if model is pair else list(model)
        sum(part(data(rank, 4, 5)).sum() for part in parts[:: 1 if rank else -1]).backward()

    check(pair, step)


@on("aa")
def test_two_models_train_on_two_threads(rank):
    def train(model, pause):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            one_pass(model, rank)
            time.sleep(pause)  # so that the other thread is in its next round
            optimizer.step()
            [each.stats() for each in models]

    models = [wrap(mlp(), process_group=dist.new_group()) for _ in range(2)]
    thread = threading.Thread(target=train, args=(models[0], 0.05 * rank))
    thread.start()
    train(models[1], 0.05 * (1 - rank))
    thread.join()
    assert [model.stats().rounds for model in models] == [5, 5]


@in_pairs
def test_a_shared_parameter_waits_for_either_wrappers_no_sync(rank):
    trunk = nn.Linear(5, 7)
    first, second = (wrap(nn.Sequential(trunk, nn.Linear(7, 2))) for _ in range(2))
    plain = copy.deepcopy(second.module)
    one_pass(plain, rank)
    with first.no_sync():
        one_pass(second, rank)
    assert torch.equal(trunk.weight.grad, plain[0].weight.grad)
    assert_same_everywhere(second.module[1].weight.grad)
    one_pass(first, rank)
    assert_same_everywhere(trunk.weight.grad)


@in_pairs
def test_a_deleted_wrapper_is_freed_and_lets_go_even_if_its_module_refers_to_it(rank):
    module = mlp()
    module.owners = [wrap(module)]
    check(module.owners[0])
    gone = weakref.ref(module.owners[0])
    del module
    gc.collect()
    assert gone() is None


@in_pairs
@pytest.mark.parametrize("bypassed", [False, True])
def test_an_earlier_wrapper_takes_over_again_when_its_successor_is_gone(rank, bypassed):
    module = mlp()
    old, new = wrap(module), wrap(module)
    check(old)
    assert (old.stats().rounds, new.stats().rounds) == (0, 3)
    del new
    check(module if bypassed else old)


@on("aaa", "abc", "aaa+")
@pytest.mark.parametrize("failing", [[0], [1, 2], [0, 1, 2]])
def test_backward_fails_after_buckets_have_left(rank, failing):
    def fail(_):
        raise torch.OutOfMemoryError

    model = wrap(mlp(nn.Linear(7, 7)))
    for layer in (0, 1, 3):
        check(model)
        if rank in failing:
            with (
                model.module[layer].bias.register_hook(fail),
                contextlib.suppress(torch.OutOfMemoryError),
            ):
                one_pass(model, rank, salt=9)
        lockstep.verify(model)
    check(model)


@on("ab", "aabb", "aa+")
def test_buckets_leave_while_backward_runs(rank):
    model = wrap(mlp(nn.Linear(7, 7)))
    check(model, steps=5)
    stats = model.stats()
    assert stats.bytes / 2 < stats.early_bytes < stats.bytes


@in_pairs
def test_copies_and_pickles_train(rank):
    group = dist.new_group()
    for model in (wrap(mlp(nn.BatchNorm1d(7))), wrap(mlp(), process_group=group)):
        check(model)
        torch.save(model, saved := io.BytesIO())
        for twin in (
            copy.deepcopy(model),
            torch.load(io.BytesIO(saved.getvalue()), weights_only=False),
        ):
            check(twin)
        check(copy.copy(model))
        assert model.stats().rounds == 6


@in_pairs
@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no torch.jit.script")
def test_torchscript(rank):
    model = wrap(torch.jit.script(mlp(nn.BatchNorm1d(7))))
    one_pass(model, rank)
    assert_same_everywhere(*(parameter.grad for parameter in model.parameters()), *model.buffers())

"""ShardedOptimizer against the plain optimizer, bit for bit."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from oracle import assert_same_everywhere, data
from ranks import on, report_of, run, wrap
from torch import nn, optim

import lockstep
from lockstep import ShardedOptimizer


class Net(nn.Module):
    """Has parameters that are cut, that stay whole, and that are not always used."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1500, 37)
        self.convolution = nn.Conv2d(37, 90, 3)
        self.head = nn.Linear(90, 3)
        self.rare = nn.Linear(90, 3)
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.empty = nn.Parameter(torch.zeros(0, 4))

    def forward(self, step):
        words = (data(dist.get_rank(), 2, 3, 3, salt=step).abs() * 1e4).long() % 1500
        hidden = self.convolution(self.table(words).permute(0, 3, 1, 2)).flatten(1).tanh()
        head = self.rare if step % 3 == 2 else self.head
        return (head(hidden) * self.scale).square().mean() + self.empty.sum()


def twins(module=None):
    module = module or Net()
    return wrap(module), wrap(copy.deepcopy(module))


def train(model, optimizer, steps=range(4), between=lambda: None):
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        between()
        optimizer.step()


def assert_equal(ours, plain):
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
        (optim.AdamW, {"fused": True}),
        (optim.Adam, {"foreach": True, "amsgrad": True}),
        *((kind, {}) for kind in (optim.Adamax, optim.NAdam, optim.RAdam, optim.Adagrad)),
        *((kind, {}) for kind in (optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD)),
    ],
)
@on("aaa")
def test_equals_the_plain_optimizer(rank, kind, options):
    ours, plain = twins()
    sharded, whole = ShardedOptimizer(ours, kind, **options), kind(plain.parameters(), **options)
    train(ours, sharded)
    train(plain, whole)
    assert_equal(ours, plain)
    assert_equal(sharded, whole)
    lockstep.verify(ours)


@pytest.mark.parametrize("kind", [optim.Adafactor, optim.Muon])
@on("aaa")
def test_optimizers_of_whole_tensors(rank, kind):
    ours, plain = twins()
    matrices = [[m.module.table.weight, m.module.head.weight] for m in (ours, plain)]
    sharded, whole = ShardedOptimizer(ours, kind, matrices[0]), kind(matrices[1])
    train(ours, sharded)
    train(plain, whole)
    assert_equal(ours, plain)
    torch.testing.assert_close(
        sharded.state_dict()["state"], whole.state_dict()["state"], rtol=0, atol=0
    )


@on("a", "aa", "aab", "abab", "aa+")
def test_groups_schedulers_and_clipping(rank):
    def fit(model, make):
        net = model.module
        net.convolution.requires_grad_(False)
        groups = [
            {"params": net.table.parameters(), "lr": 0.1},
            {"params": net.convolution.parameters(), "weight_decay": 0.5},
        ]
        optimizer = make(groups, lr=0.01, fused=True)
        optimizer.add_param_group({"params": [*net.head.parameters(), net.scale], "eps": 1e-3})
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        for step in range(6):
            net.convolution.requires_grad_(step > 1)
            train(model, optimizer, [step], lambda: nn.utils.clip_grad_norm_(net.parameters(), 0.1))
            scheduler.step()
        return optimizer

    ours, plain = twins(Net().to(memory_format=torch.channels_last))
    sharded = fit(ours, lambda *a, **k: ShardedOptimizer(ours, optim.AdamW, *a, **k))
    assert_equal(sharded, fit(plain, optim.AdamW))
    assert_equal(ours, plain)


@on("aa")
def test_each_rank_keeps_its_share_of_the_state(rank):
    model = wrap(Net())
    optimizer = ShardedOptimizer(model, optim.Adam)
    train(model, optimizer)
    own = sum(state["exp_avg"].untyped_storage().nbytes() for state in optimizer.state.values())
    assert own == pytest.approx(sum(each.nbytes for each in model.parameters()) / 2, rel=0.1)


@on("aa")
def test_grad_scaler_skips_a_step_that_overflows_on_one_rank(rank):
    def fit(model, optimizer):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(model(step) * (torch.inf if (rank, step) == (1, 1) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15

    ours, plain = twins()
    fit(ours, ShardedOptimizer(ours, optim.AdamW))
    fit(plain, optim.AdamW(plain.parameters()))
    assert_equal(ours, plain)


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad, optim.SparseAdam])
@on("aa")
def test_sparse_gradients(rank, kind):
    net = Net()
    net.table.sparse = True
    ours, plain = twins(net)
    train(ours, ShardedOptimizer(ours, kind, ours.module.table.parameters(), lr=0.1))
    train(plain, kind(plain.module.table.parameters(), lr=0.1))
    assert_equal(ours, plain)


@on("aa")
def test_ignored_parameters_stay_each_ranks_own_and_the_model_may_be_cast(rank):
    net = Net()
    net._ddp_params_and_buffers_to_ignore = ["head.weight"]
    ours, plain = twins(net)
    sharded = ShardedOptimizer(ours, optim.Adam)
    whole = optim.Adam(plain.parameters())
    train(ours.double(), sharded)
    train(plain.double(), whole)
    assert_equal(ours, plain)
    assert_equal(sharded, whole)


@on("aa")
def test_a_graph_that_saved_the_old_values_fails_on_every_rank(rank):
    model = wrap(Net())
    optimizer = ShardedOptimizer(model, optim.SGD, lr=0.1)
    stale = model.module.head.weight.square().sum()
    assert optimizer.step(lambda: model(0).backward() or "loss") == "loss"
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_state_loads_on_another_number_of_ranks_and_into_the_plain_optimizer():
    def make():
        return twins(Net().to(memory_format=torch.channels_last))

    def save(rank):
        model, _ = make()
        optimizer = ShardedOptimizer(model, optim.AdamW, lr=0.01, fused=True)
        train(model, optimizer)
        file = io.BytesIO()
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        return file.getvalue()

    saved = run(save, "aaa")[2]

    def resume(rank):
        ours, plain = make()
        optimizers = [ShardedOptimizer(ours, optim.AdamW), optim.AdamW(plain.parameters())]
        for model, optimizer in zip((ours, plain), optimizers, strict=True):
            weights, state = torch.load(io.BytesIO(saved))
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
            assert optimizer.param_groups[0]["lr"] == 0.01
            train(model, optimizer)
        assert_equal(ours, plain)
        assert_equal(*optimizers)
        assert_same_everywhere(ours.module.head.weight)

    run(resume, "ab")


def unequal_rates(rank, model):
    train(model, ShardedOptimizer(model, optim.SGD, lr=0.1 + rank))


def unaveraged(rank, model):
    with model.no_sync():
        train(model, ShardedOptimizer(model, optim.SGD))


def one_gradient_cleared(rank, model):
    clear = model.module.head.zero_grad if rank else lambda: None
    train(model, ShardedOptimizer(model, optim.SGD), between=clear)


def other_order(rank, model):
    parameters = list(model.parameters())[:: -1 if rank else 1]
    train(model, ShardedOptimizer(model, optim.SGD, parameters))


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (unequal_rates, lockstep.DivergenceError, "at [1.1]"),
        (unaveraged, lockstep.DivergenceError, "never averaged"),
        (one_gradient_cleared, lockstep.DivergenceError, "gradients for different parameters"),
        (other_order, lockstep.MismatchError, "in the same order"),
    ],
)
def test_what_sharding_would_hide_is_an_error(mistake, error, words):
    assert words in report_of(error, lambda rank: mistake(rank, wrap(Net())))


def test_uneven_inputs_are_refused():
    def body(rank):
        model = wrap(Net())
        optimizer = ShardedOptimizer(model, optim.SGD)
        with model.join():
            train(model, optimizer, range(1 + rank))

    assert "run out of data" in report_of(NotImplementedError, body, gone=[0])


@on("a")
def test_what_cannot_be_sharded_is_refused(rank):
    model = wrap(Net())
    with pytest.raises(ValueError, match="does not know how to split"):
        ShardedOptimizer(model, optim.LBFGS)
    with pytest.raises(TypeError, match=r"takes a lockstep\.DistributedDataParallel"):
        ShardedOptimizer(model.module, optim.SGD)
    own = ShardedOptimizer(model, type("Own", (optim.SGD,), {}), split="tensors")
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(own)


class Counting(optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            group["lr"] = 1 / group["count"]
        super().step()


@on("aa")
def test_an_optimizer_that_writes_to_its_groups(rank):
    ours, plain = twins()
    groups = [[{"params": each.parameters(), "count": 0}] for each in (ours, plain)]
    sharded, whole = (
        ShardedOptimizer(ours, Counting, groups[0], split="elements"),
        Counting(groups[1]),
    )
    train(ours, sharded)
    train(plain, whole)
    assert_equal(ours, plain)
    assert_equal(sharded, whole)


@on("aaa")
def test_a_model_that_has_moved_to_another_group_is_refused(rank):
    alone = [dist.new_group([each]) for each in range(3)][rank]
    model = wrap(nn.Linear(2, 2), process_group=alone)
    optimizer = ShardedOptimizer(model, optim.SGD, lr=1)
    model.process_group = dist.group.WORLD
    with pytest.raises(RuntimeError, match="has moved to another group"):
        optimizer.step()

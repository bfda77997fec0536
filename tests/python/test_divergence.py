"""Replicas that drift apart, and the statistics that say when they were last equal."""

import os
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from oracle import mlp, one_pass
from ranks import all_pids, await_waiting, on, report_of, wrap
from reports import assert_says, layouts, pairs
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import lockstep
from lockstep import DivergenceError


def train(rank, derail, model=None, steps=150):
    model = model or wrap(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        one_pass(model, rank)
        if not (step == 5 and rank == 1 and derail(model, optimizer) == "skip"):
            optimizer.step()
    return model


def nudge(model, _optimizer=None):
    list(model.parameters())[-1].data.view(-1)[-1] += 1e-3


@layouts
@pytest.mark.parametrize(
    ("derail", "cause"),
    [
        (
            lambda _, optimizer: optimizer.param_groups[0].update(lr=0.05),
            "0.1 on rank 0, but 0.05 on rank 1",
        ),
        (
            lambda _, optimizer: optimizer.param_groups[0].update(lr=0.10000005),
            "0.1 on rank 0, but 0.10000005 on rank 1",
        ),
        (lambda *_: "skip", "number of optimizer steps differs"),
        (nudge, r"'2.bias' differs(.|\n)*only some ranks"),
    ],
)
def test_divergence_names_the_parameter_the_ranks_the_rounds_and_the_cause(layout, derail, cause):
    report = report_of(DivergenceError, lambda rank: train(rank, derail), layout)
    assert_says(report, r"'[02]\.(weight|bias)'", "between rounds 5 and [78]", cause)
    assert_says(report, r"rank 1 .*its own values", r"rank 2 .*the values of rank 0 +oracle\.py")


@pytest.mark.parametrize("by_hand", [False, True])
def test_one_wrong_element_of_a_large_model_is_found_within_100_rounds(by_hand):
    def body(rank):
        module = mlp()
        module.table = nn.Parameter(torch.zeros(500_000), requires_grad=False)
        model = wrap(module)
        module.table.data[-1] = rank
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(100):
            optimizer.zero_grad()
            model(torch.ones(1, 5)).sum().backward()
            if not by_hand:
                optimizer.step()

    assert_says(report_of(DivergenceError, body), "'table' differs")


@pairs
def test_a_step_on_gradients_that_were_never_averaged(layout):
    def body(rank):
        model = wrap(mlp())
        one_pass(model.module.eval(), rank)
        torch.optim.AdamW(model.parameters(), fused=True).step()

    assert_says(report_of(DivergenceError, body, layout), r"never averaged.*train\(\) mode")


def test_the_rate_of_either_optimizer_is_named():
    def body(rank):
        model = wrap(mlp())
        first, last = (torch.optim.SGD(model.module[i].parameters(), lr=0.5) for i in (0, -1))
        first.param_groups[0]["lr"] /= 1 + rank
        for _ in range(3):
            one_pass(model, rank)
            first.step()
            last.step()

    assert_says(report_of(DivergenceError, body), r"\[0.5, 0.5\] on rank 0, but \[0.25, 0.5\]")


def test_rates_that_did_no_harm_are_not_blamed_later():
    def body(rank):
        model = wrap(mlp())
        (0 * model(torch.ones(5)).sum()).backward()
        torch.optim.SGD(model.parameters(), lr=1 + rank).step()
        train(rank, nudge, model)

    assert_says(report_of(DivergenceError, body), "only some ranks")


def test_ranks_that_step_after_different_rounds():
    def body(rank):
        model = wrap(mlp())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(100):
            one_pass(model, rank, step)
            if step % 2 == rank:
                optimizer.step()
                optimizer.zero_grad()

    assert_says(report_of(DivergenceError, body), "have diverged")


def train_without_backward(model, optimizer, exchange, steps=120):
    parameters = [each for each in model.parameters() if each.requires_grad]
    for step in range(steps):
        loss = model(torch.ones(5) * dist.get_rank()).square().sum()
        gradients = torch.autograd.grad(loss, parameters)
        for parameter, parameter.grad in zip(parameters, gradients, strict=True):
            exchange(step, parameter.grad)
        optimizer.step()


@pytest.mark.parametrize("averaged", [0, 20])
def test_gradients_that_are_set_by_hand(averaged):
    def body(rank):
        model = wrap(mlp())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(10 * rank):  # as for a plot of the schedule
            optimizer.step()

        def exchange(step, gradient):
            dist.all_reduce(gradient if step < averaged else torch.ones(1))

        train_without_backward(model, optimizer, exchange)

    assert_says(report_of(DivergenceError, body), "without a backward pass", "in train_without")


@pytest.mark.parametrize("style", ["plain", "zero", "inner loops"])
@on("aa")
def test_gradients_that_are_set_and_averaged_by_hand(rank, style):
    model = wrap(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if style == "zero":  # with all that is trainable in one rank's share
        model.requires_grad_(False).module[0].weight.requires_grad_()
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01)
    if style == "inner loops":
        for _ in range(6):
            train_without_backward(model, optimizer, lambda *_: None, steps=20)
            for parameter in model.parameters():
                dist.all_reduce(parameter.data, dist.ReduceOp.AVG)
    else:
        train_without_backward(model, optimizer, lambda _, gradient: dist.all_reduce(gradient))
    lockstep.verify(model)
    for _ in range(200 * rank * (style == "plain")):  # a plot of the schedule, afterwards
        optimizer.step()


@pytest.mark.parametrize("error", [DivergenceError, lockstep.MismatchError])
def test_names_stay_text(error):
    def body(rank):
        weight = torch.zeros(1 + rank * (error is not DivergenceError))
        model = wrap(nn.ParameterDict({"é\n\x1b[31m\x9b\u202e€": weight}))
        next(model.parameters()).data += rank
        lockstep.verify(model)

    assert r"é\x0a\x1b[31m\x9b\u202e€" in report_of(error, body)


@on("aa")
def test_replicas_that_differ_for_a_while_on_purpose(rank):
    model = wrap(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    owners = {parameter: index % 2 for index, parameter in enumerate(model.parameters())}
    own_share = torch.optim.SGD([p for p, owner in owners.items() if owner == rank], lr=0.1)
    for _ in range(30):  # each rank steps its share, and then sends it
        model.zero_grad()
        one_pass(model, rank)
        own_share.step()
        for parameter, owner in owners.items():
            dist.broadcast(parameter, owner)
    assert model.stats().comparing
    for _ in range(30):  # local steps between rounds
        with model.no_sync():
            one_pass(model, rank)
            optimizer.step()
        one_pass(model, rank)
        optimizer.step()
        optimizer.zero_grad()
    assert "are not being compared" in str(model.stats())


@on("aa")
@pytest.mark.parametrize("mode", ["warn", " OFF "])
def test_divergence_can_be_a_warning_or_ignored(rank, mode):
    os.environ["LOCKSTEP_DIVERGENCE"] = mode
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = train(rank, nudge, steps=30)
    assert sum("diverged" in str(each.message) for each in caught) == (mode == "warn")
    with pytest.raises(DivergenceError, match=r"2\.bias"):
        lockstep.verify(model)
    os.environ["LOCKSTEP_DIVERGENCE"] = "of"
    with pytest.raises(
        ValueError, match="LOCKSTEP_DIVERGENCE has to be error, warn or off, not 'of'"
    ):
        wrap(mlp())


@on("aaa", "aab")
def test_stats(rank):
    module = mlp()
    module.register_parameter("spare\x1b[31m", nn.Parameter(torch.ones(1)))
    model = wrap(module)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with torch.profiler.profile() as profile:
        pids = all_pids()
        for _ in range(3):
            if rank == 1:
                await_waiting(pids[0], pids[2])
                time.sleep(0.3)
            model(torch.ones(1, 5)).sum().backward()
            optimizer.step()
    assert [event.name for event in profile.events()].count("lockstep:round") == 3
    stats = model.stats()
    assert (stats.rounds, stats.bytes, stats.verified_round) == (3, 3 * 58 * 4, 2)
    assert stats.unused_parameters == ["spare\x1b[31m"]
    assert_says(str(stats), r"rounds +3\n", r"unused parameters +spare\\x1b\[31m")
    if rank != 1:
        assert max(stats.waiting_for, key=stats.waiting_for.get) == 1
        assert_says(str(stats), r"for rank 1 +\d+\.\d+ s")


@on("aa")
def test_verify_shows_in_the_stats(rank):
    model = wrap(mlp())
    model(torch.ones(1, 5)).sum().backward()
    lockstep.verify(model)
    assert model.stats().verified_round == 1

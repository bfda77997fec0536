"""What the gradients should be, from plain copies of the module and no communication."""

import contextlib
import copy

import torch
import torch.distributed as dist
from torch import nn


def data(rank, *shape, salt=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(97 * salt + rank + 1)
    return torch.randn(*shape, generator=generator).to(dtype)


def mlp(*middle):
    return nn.Sequential(nn.Linear(5, 7), *middle, nn.Tanh(), nn.Linear(7, 2))


def bare(model):
    return getattr(model, "module", model)


def no_sync(model):
    return model.no_sync() if hasattr(model, "no_sync") else contextlib.nullcontext()


def one_pass(model, rank, salt=0):
    dtype = next(model.parameters()).dtype
    model(data(rank, 4, 5, salt=salt, dtype=dtype)).square().mean().backward()


def assert_same_everywhere(*tensors, group=None):
    own = [t if t is None else t.detach().to_dense().resolve_conj().tolist() for t in tensors]
    everyone = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, own, group=group)
    assert all(theirs == own for theirs in everyone)


def mean_gradient(copies, name):
    found = [g for each in copies if (g := each.get_parameter(name).grad) is not None]
    if not found:
        return None
    wide = torch.promote_types(found[0].dtype, torch.float64)
    return (sum(g.detach().to_dense().to(wide) for g in found) / len(copies)).to(found[0].dtype)


def assert_gradient(parameter, expected, name):
    assert (parameter.grad is None) == (expected is None), name
    if expected is not None:
        slack = {"atol": 2e-2, "rtol": 2e-2} if expected.itemsize == 2 else {}
        actual = parameter.grad.to_dense()
        torch.testing.assert_close(actual, expected, msg=lambda text: f"{name}: {text}", **slack)


def check(model, step=one_pass, steps=3, plain=None):
    """Trains a little. `step(model, rank)` has to leave the mean gradient each time."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        model.zero_grad()
        copies = [copy.deepcopy(plain or bare(model)) for _ in range(dist.get_world_size())]
        for rank, each in enumerate(copies):
            step(each, rank)
        step(model, dist.get_rank())
        for name, parameter in (plain or bare(model)).named_parameters():
            assert_gradient(parameter, mean_gradient(copies, name), name)
        assert_same_everywhere(*(parameter.grad for parameter in model.parameters()))
        optimizer.step()

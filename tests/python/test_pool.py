"""Large gradients reuse their memory, and stay ordinary tensors."""

import gc
import os
import resource
import statistics

import torch
from oracle import check, data
from ranks import on, wrap
from torch import nn

BYTES = 40 << 20  # more than malloc ever keeps


def large():
    return wrap(nn.Embedding(BYTES // 4 // 64, 64))


def gradient_of(model, rank, scale=1.0):
    model.zero_grad()
    (model(torch.tensor([rank])) * scale).sum().backward()
    return model.module.weight.grad


def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()


@on("aa")
def test_steady_steps_fault_in_no_pages(rank):
    model = large()
    for _ in range(3):
        gradient_of(model, rank)
    faults = []
    for _ in range(5):  # a long wait, or garbage collection, has faults of its own
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        gradient_of(model, rank)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    assert statistics.median(faults) < 20


@on("aa")
def test_a_gradient_that_is_held_is_never_reused(rank):
    model = large()
    held = [gradient_of(model, rank, scale)[:2] for scale in (2.0, 4.0, 6.0, 8.0)]
    assert [each.unique().tolist() for each in held] == [[1], [2], [3], [4]]


@on("aa")
def test_a_forked_child_cannot_change_a_gradient(rank):
    model = large()
    gradient_of(model, rank)
    gradient = gradient_of(model, rank)
    if (child := os.fork()) == 0:
        gradient.fill_(7)
        model.zero_grad()
        del gradient
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert gradient.max() == 0.5


@on("aa")
def test_the_memory_goes_with_the_wrapper(rank):
    model = large()
    module = model.module
    for _ in range(3):
        gradient_of(model, rank)
    module.zero_grad()
    before = resident()
    del model
    gc.collect()
    assert before - resident() > 0.9 * BYTES


@on("aa", "ab")
def test_convolutions_and_activations_of_the_same_size(rank):
    def step(model, rank):
        model(data(rank, 9, 64, 8, 8)).square().mean().backward()

    check(wrap(nn.Sequential(*(nn.Conv2d(64, 64, 3, padding=1) for _ in range(3)))), step, steps=4)

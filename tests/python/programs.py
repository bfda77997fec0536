"""Random training programs, each gradient of which is held against plain copies of the module.

All ranks draw the same program. Each runs it on its wrapper, and on a plain copy for every rank.
"""

import contextlib
import copy
import random

import torch
import torch.distributed as dist
from oracle import assert_gradient, assert_same_everywhere, data, mean_gradient
from torch import nn
from torch.utils.checkpoint import checkpoint

import lockstep

WIDTH = 4


class Convolution(nn.Conv2d):
    def __init__(self):
        super().__init__(2, 2, (2, 1), padding="same")

    def forward(self, x):
        return super().forward(x.view(-1, 2, 2, 1)).reshape(x.shape)


class Lookup(nn.Embedding):
    """Its gradient is sparse, except when the table is also used as a whole."""

    def __init__(self):
        super().__init__(6, WIDTH, sparse=True)

    def forward(self, x):
        rows = super().forward(torch.arange(len(x)) * 2 % 6)
        return x + rows + (self.weight.mean() if len(x) == 5 else 0)


class Offset(nn.Module):
    """Autograd hands both parameters the very same memory as their gradient."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.randn(2, 2)) for _ in range(2))

    def forward(self, x):
        return x * (self.first.view(-1) + self.second.view(-1))


KINDS = [
    *[lambda: nn.Linear(WIDTH, WIDTH)] * 3,
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: nn.LayerNorm(WIDTH),
    Convolution,
    Lookup,
    Offset,
]


class Net(nn.Module):
    def __init__(self, chooser):
        super().__init__()
        self.layers = nn.ModuleList(chooser.choice(KINDS)() for _ in range(chooser.randint(1, 5)))
        linear = [layer for layer in self.layers if isinstance(layer, nn.Linear)]
        if len(linear) > 1 and chooser.random() < 0.5:
            linear[0].weight = linear[1].weight
        self.gain = nn.Parameter(torch.ones(()))  # never frozen

    def forward(self, x, route):
        for index, reentrant in route:
            layer = self.layers[index]
            plain = reentrant is None or isinstance(layer, nn.BatchNorm1d)
            x = (layer(x) if plain else checkpoint(layer, x, use_reentrant=reentrant)).tanh()
        return x


class Failure(Exception):
    pass


def fail(_gradient):
    raise Failure


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        torch.manual_seed(seed * self.size + self.rank)
        cap = self.random.choice([None, 1e-5, 1e-4])
        self.model = lockstep.DistributedDataParallel(Net(self.random), bucket_cap_mb=cap)
        self.copies = [copy.deepcopy(self.model.module) for _ in range(self.size)]
        self.modules = [*self.copies, self.model.module]
        self.same_routes = self.random.random() < 0.5  # lets buckets leave early
        self.graphs = []
        self.averaged = True
        self.log = [f"seed {seed}"]

    def run(self, length):
        actions = [self.forward] * 6 + [self.backward] * 8
        actions += [self.freeze, self.cast, self.zero_grad, self.step, self.step, self.replace]
        for _ in range(length):
            action = self.random.choice(actions)
            self.log.append(action.__name__)
            action()
            for name, parameter in self.model.module.named_parameters():
                expected = self.copies[self.rank].get_parameter(name).grad
                assert_gradient(
                    parameter,
                    expected if expected is None else expected.to_dense(),
                    (name, self.log),
                )

    def route(self):
        count = len(self.model.module.layers)
        if self.same_routes and self.random.random() < 0.8:
            return [(index, None) for index in range(count)]
        wrappings = [None, None, True, False]
        return [
            (self.random.randrange(count), self.random.choice(wrappings))
            for _ in range(self.random.randint(0, 4))
        ]

    def forward(self):
        if len(self.graphs) == 3:
            return
        bypass, salt = self.random.random() < 0.3, self.random.randrange(1000)
        plans = [(self.route(), self.random.randint(3, 5)) for _ in self.copies]

        def loss(callee, module, rank):
            route, rows = plans[rank]
            x = data(rank, rows, WIDTH, salt=salt, dtype=module.gain.dtype).requires_grad_()
            start = x * 1
            output = callee(start, route)
            return start, (output * module.gain if bypass else output).square().mean()

        graphs = [loss(each, each, rank) for rank, each in enumerate(self.copies)]
        own = self.model.module
        self.graphs.append([*graphs, loss(own if bypass else self.model, own, self.rank)])

    def backward(self):
        if not self.graphs:
            return
        graphs = self.graphs.pop(self.random.randrange(len(self.graphs)))
        local = self.random.random() < 0.25
        if self.random.random() < 0.1:  # some ranks fail, and the others never try
            self.log.append("fails")
            failing = [self.random.random() < 0.7 for _ in self.copies]
            for (start, loss), fails in zip(graphs, [*failing, failing[self.rank]], strict=True):
                if fails:
                    start.register_hook(fail)
                    with contextlib.suppress(Failure):
                        loss.backward()
            # How far a failed pass gets is up to autograd, so programs start afresh after one.
            self.zero_grad(to_none=True)
            return
        keep = self.random.random() < 0.2
        for _, loss in graphs[:-1]:
            loss.backward(retain_graph=keep)
        with self.model.no_sync() if local else contextlib.nullcontext():
            graphs[-1][1].backward(retain_graph=keep)
        if keep:
            self.graphs.append(graphs)
        self.averaged = not local
        self.log.append("local" if local else "round")
        if not local:
            self.average_copies()
            assert_same_everywhere(*(parameter.grad for parameter in self.model.parameters()))

    def average_copies(self):
        for name, _ in self.model.module.named_parameters():
            mean = mean_gradient(self.copies, name)
            for each in self.copies:
                each.get_parameter(name).grad = mean if mean is None else mean.clone()

    def freeze(self):
        names = [name for name, _ in self.model.module.named_parameters() if name != "gain"]
        name, trainable = self.random.choice(names), self.random.random() < 0.5
        # A checkpoint could not be recomputed after that.
        for module in self.modules if not self.graphs else ():
            module.get_parameter(name).requires_grad_(trainable)

    def cast(self):
        self.graphs.clear()
        layout = self.random.choice([torch.channels_last, torch.contiguous_format])
        dtype = self.random.choice([torch.float32, torch.float64])
        if dtype != self.model.module.gain.dtype:  # float32's rounding would count as an error
            self.zero_grad(to_none=True)
        for module in self.modules:
            module.to(dtype)
            for layer in module.layers:
                if isinstance(layer, Convolution):
                    layer.to(memory_format=layout)

    def replace(self):
        self.graphs.clear()
        layer = self.random.choice(KINDS)
        index = self.random.randrange(len(self.model.module.layers) + 1)
        torch.manual_seed(self.random.randrange(1000))
        made = layer().to(self.model.module.gain.dtype)
        for module in self.modules:
            if index == len(module.layers):
                module.layers.append(copy.deepcopy(made))
            else:
                module.layers[index] = copy.deepcopy(made)

    def zero_grad(self, to_none=None):
        to_none = to_none or self.random.random() < 0.6
        for module in self.modules:
            module.zero_grad(set_to_none=to_none)

    def step(self):
        if not self.averaged:
            return
        self.graphs.clear()
        torch.optim.SGD(self.model.parameters(), lr=0.05).step()
        with torch.no_grad():
            for name, parameter in self.model.module.named_parameters():
                for each in self.copies:
                    each.get_parameter(name).copy_(parameter)
        lockstep.verify(self.model)

"""Buffers, refused parameters, and compiled modules."""

import pytest
import torch
import torch.distributed as dist
from commands import TRAINING, launch, script
from oracle import assert_same_everywhere, check, data, mlp, one_pass
from ranks import on
from test_gradients import everywhere, in_pairs, wrap
from torch import nn

import lockstep


class Stateful(nn.Linear):
    def __init__(self):
        super().__init__(5, 2)
        self.register_buffer("flags", torch.zeros(3, dtype=torch.bool))
        self.register_buffer("strided", torch.zeros(3, 2).t())
        self.register_buffer("replaced", torch.zeros(2, dtype=torch.complex64), persistent=False)
        self.register_buffer("expanded", torch.zeros(1).expand(4))
        self.register_buffer("sparse", torch.eye(2).to_sparse())
        self.register_buffer("absent", None)
        self.register_buffer("own", torch.zeros(1))

    def forward(self, x):
        self.flags.copy_(x[0, :3] > 0)
        self.strided += x[:2, :3]
        self.own += x[0, 0]
        self.replaced = x[0, :2] * 1j
        self.absent = x[0] if dist.get_rank() else None
        return super().forward(x)


@everywhere
def test_buffers_of_every_kind_follow_rank_zero(rank):
    module, reference = Stateful(), Stateful()
    lockstep.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["own"])
    model = wrap(module)
    for salt in range(3):
        one_pass(model, rank, salt)
        one_pass(reference, 0, salt)
    for name in ("flags", "strided", "replaced"):
        assert torch.equal(module.get_buffer(name), reference.get_buffer(name)), name
    assert torch.equal(module.own, reference.own) == (rank == 0)


@in_pairs
def test_buffers_that_a_retained_graph_holds_catch_up_before_evaluation(rank):
    model = wrap(mlp(nn.BatchNorm1d(7)))
    loss = model(data(rank, 4, 5)).square().sum()
    loss.backward(retain_graph=True)
    loss.backward(retain_graph=True)
    assert_same_everywhere(model.eval()(data(0, 4, 5)))


@on("aa")
@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_averaged_is_refused_by_name(rank):
    with pytest.raises(NotImplementedError, match=r"parameter '0'.*sparse"):
        wrap(nn.ParameterList([torch.eye(2).to_sparse()]))
    with pytest.raises(RuntimeError, match="'weight' is uninitialized"):
        wrap(nn.LazyLinear(2))
    model = wrap(nn.Embedding(4, 2, sparse=True))
    with pytest.raises(lockstep.MismatchError, match=r"(?s)'weight'.*create_graph"):
        model(torch.tensor([1])).square().sum().backward(create_graph=True)
    model = wrap(mlp())
    with (
        torch._dynamo.compiled_autograd._enable(lambda graph: graph),
        pytest.raises(RuntimeError, match="under compiled autograd"),
    ):
        one_pass(model, rank)


@in_pairs
@pytest.mark.parametrize("outside", [False, True])
def test_torch_compile(rank, outside):
    class Deep(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(
                [nn.Linear(5, 256), *(nn.Linear(256, 256) for _ in range(8))]
            )

        def forward(self, x):
            for layer in self.layers:
                x = layer(x).tanh()
            return x

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    module = Deep()
    if outside:
        model = torch.compile(wrap(module, bucket_cap_mb=0.3), backend=backend)
    else:
        model = wrap(torch.compile(module, backend=backend), bucket_cap_mb=0.3)
    check(model, plain=module)
    lockstep.verify(model)
    # Between hosts the graph is cut, so that the first gradients can leave before the last exist.
    assert (len(graphs) > 1) == (model.stats().early_bytes > 0) == model._spans_hosts
    assert graphs


def test_a_step_does_not_import_the_compiler(tmp_path):
    body = "step(); sys.exit('torch._dynamo' in sys.modules)"
    assert launch("run", script(tmp_path, TRAINING, body)).returncode == 0

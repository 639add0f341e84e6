"""What Inductor is given to compile. Its kernels are left uncompiled, which takes no time."""

import pytest
import torch
from torch import nn

import autopar
from autopar.passes.codegen import inductor
from tests.reference import assert_trains_alike, gpt2, prepared, text_batch


@pytest.fixture
def modules(monkeypatch):
    given = []
    monkeypatch.setattr(inductor, "_KERNELS", {})
    monkeypatch.setattr(inductor, "inductor_compile", lambda module, _: given.append(module) or module)
    return given


def step(layers, backend):
    strategy = autopar.Strategy(backend=backend, recompute=".ops")
    model = autopar.compile(gpt2(layers, dropout=0.2), autopar.FakeMesh(dp=1), strategy=strategy)
    torch.manual_seed(0)
    return [model.step(**text_batch()), *(each.grad for each in model.parameters())]


def test_layers_with_dropout_share_their_kernels(modules):
    torch.testing.assert_close(step(3, "inductor"), step(3, "eager"))
    count = len(modules)
    step(5, "inductor")
    assert len(modules) == count


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 24), nn.Linear(24, 1)

    def forward(self, x):
        return self.second(self.first(x).sin().tanh()).sum()


def test_only_the_sizes_that_change_are_symbolic(modules, monkeypatch):
    shapes, compile = [], torch.compile

    def backend(graph, examples):
        values = (x.meta["example_value"] for x in graph.graph.find_nodes(op="placeholder"))
        shapes.extend([type(size) for size in x.shape] for x in values if isinstance(x, torch.Tensor))
        return graph

    monkeypatch.setattr(torch, "compile", lambda module, **options: compile(module, backend=backend, **options))
    reference, batches = prepared(Model()), [torch.randn(n, 4, dtype=torch.float64) for n in (3, 5, 6, 7, 9, 10)]
    model = assert_trains_alike(prepared(Model()), autopar.FakeMesh(dp=1), batches[:1], backend="inductor")
    reference.load_state_dict(model.state_dict())
    for x in batches:
        torch.testing.assert_close(model.step(x), reference(x))
    assert shapes and all(shape == [torch.SymInt, int] for shape in shapes)

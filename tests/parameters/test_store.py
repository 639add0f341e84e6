"""Parameters and buffers that share memory, and buffers that come and go, against eager mode."""

import contextlib

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import autopar
from autopar.errors import PlanError
from tests.ranks import run_ranks
from tests.reference import assert_trains_alike, whole

X = torch.arange(16.0).double().view(4, 4).sin()


class Pair(nn.Module):
    def __init__(self, change=lambda model: None):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = nn.Linear(4, 4).double(), nn.Linear(4, 4).double()
        self.register_buffer("shift", None)
        change(self)

    def forward(self, x):
        x = self.a(x).tanh()
        x = x if self.shift is None else x + self.shift
        return (self.b(x) * getattr(self.b, "gain", 1)).square().mean()


def in_columns(model, second):
    matrix = torch.randn(4, 8, dtype=torch.float64)
    model.a.weight.data, model.b.weight.data = matrix[:, :4], matrix[:, second : second + 4]


SHARED = [
    lambda model: setattr(model.b.weight, "data", model.a.weight.data),
    lambda model: setattr(model.b, "weight", nn.Parameter(model.a.weight.t())),
    lambda model: setattr(model.b.bias, "data", model.a.weight.data[1]),
    lambda model: setattr(model, "shift", model.a.weight.detach()[:, 1]),
    lambda model: in_columns(model, 3),
]
APART = [
    lambda model: setattr(model.b, "weight", model.a.weight),
    lambda model: nn.utils.vector_to_parameters(torch.randn(40, dtype=torch.float64), model.parameters()),
    lambda model: in_columns(model, 4),
]


def shared_memory(kind):
    for change in SHARED:
        for building in (contextlib.nullcontext, autopar.deferred_init):
            with building():
                model = Pair(change)
            with pytest.raises(PlanError, match=r"'a\.weight'.*separate them"):
                autopar.compile(model, kind(dp=2))
    for change in APART:
        assert_trains_alike(Pair(change), kind(dp=2), (X,), steps=2, search="exact")


def buffers_set_later(kind):
    changes = [
        lambda model: None,
        lambda model: setattr(model, "shift", X[0].clone()),
        lambda model: setattr(model, "shift", X[1, :1].clone()),
        lambda model: setattr(model, "shift", None),
        lambda model: setattr(model, "shift", 2 * model.a.bias.detach()),
        lambda model: model.b.register_buffer("gain", X[2].clone()),
        lambda model: model.b.gain.add_(1),
        lambda model: delattr(model.b, "gain"),
    ]
    eager, model = Pair(), autopar.compile(Pair(), kind(dp=2), strategy=autopar.Strategy(zero=3))
    for change in changes:
        change(eager), change(model)
        (expected := eager(X)).backward()
        assert_close(model.step(X), expected.detach())
        assert_close(whole(model.a.weight.grad), eager.a.weight.grad)
        assert_close(dict(model.named_buffers()), dict(eager.named_buffers()))


class Viewing(Pair):
    def __init__(self):
        super().__init__()
        self.transposed = self.a.weight.data.t()

    def forward(self, x):
        return super().forward(x @ self.transposed)


def on_real_ranks():
    shared_memory(autopar.ProcessMesh)
    buffers_set_later(autopar.ProcessMesh)
    with pytest.raises(autopar.Error, match=r"'transposed' is a view of the parameter 'a\.weight'"):
        autopar.compile(Viewing(), autopar.ProcessMesh(dp=2)).step(X)
    # It leaves such a view too, but replaces it before each use.
    model, eager = (Pair(lambda model: nn.utils.spectral_norm(model.a)) for _ in range(2))
    assert_close(autopar.compile(model, autopar.ProcessMesh(dp=2)).step(X), eager(X).detach())


def test_on_real_ranks():
    run_ranks(on_real_ranks, 2)


def test_shared_memory_is_refused_on_a_fake_mesh_and_by_verify():
    shared_memory(autopar.FakeMesh)
    with pytest.raises(PlanError, match="share memory"):
        autopar.verify(Pair(SHARED[0]), 2, (X,))


def test_a_buffer_may_be_set_added_or_removed_between_steps():
    buffers_set_later(autopar.FakeMesh)


class Lazy(Pair):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def forward(self, x):
        if self.shift is None:
            self.shift = self.make(x)
        return super().forward(x)


@pytest.mark.parametrize("make", [lambda x: x.mean(0), lambda x: torch.arange(4.0).double()])
def test_a_buffer_first_set_in_forward_is_refused_with_advice_that_works(make):
    with pytest.raises(autopar.Error, match=r"test_store\.py:\d+ gives the buffer 'shift' its first value"):
        autopar.compile(Lazy(make), autopar.FakeMesh(dp=2)).step(X)
    (model := Lazy(make))(X)
    assert_trains_alike(model, autopar.FakeMesh(dp=2), (X + 1,), search="exact")


def test_a_non_persistent_buffer_may_cache_a_constant():
    eager, model = (Lazy(lambda x: torch.arange(4.0).double()) for _ in range(2))
    model.register_buffer("shift", None, persistent=False)
    assert_close(autopar.compile(model, autopar.FakeMesh(dp=2)).step(X), eager(X).detach())


def test_compile_inside_deferred_init_is_refused():
    with autopar.deferred_init(), pytest.raises(PlanError, match="after that block"):
        autopar.compile(Pair(), autopar.FakeMesh(dp=2))

"""What `compile` must keep of a model whose parameters it replaces, and what it cannot take."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import autopar
from tests.ranks import run_ranks
from tests.reference import assert_trains_alike

X = torch.arange(16.0).double().view(4, 4).sin()


class Transposed(nn.Module):
    """Each term depends on how the weight lies in memory."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.weight = nn.Parameter(torch.randn(6, 4, dtype=torch.float64).t())

    def forward(self, x):
        doubled = self.weight.contiguous().mul_(2)
        by_memory = self.weight.as_strided((4, 6), (6, 1))
        return ((x @ doubled).sin() + (x @ by_memory).cos() + self.weight.t().view(-1)[:6]).mean()


class ReadByMemory(Transposed):
    def forward(self, x):
        return (x @ self.weight.as_strided((4, 6), (6, 1))).cos().mean()


def strides_are_kept(kind):
    for build in (ReadByMemory, Transposed):
        model = assert_trains_alike(build(), kind(dp=2), (X,), steps=2, zero=3)
        assert_close(copy.deepcopy(model).step(X), model.step(X))
        with autopar.deferred_init():
            deferred = build()
        assert_close(autopar.compile(deferred, kind(dp=2)).step(X), build()(X).detach())


def test_a_transposed_parameter_keeps_its_strides_on_a_fake_mesh():
    strides_are_kept(autopar.FakeMesh)


def test_a_transposed_parameter_keeps_its_strides_on_real_ranks():
    run_ranks(strides_are_kept, 2, autopar.ProcessMesh)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("traced", [False, True])
def test_torchscript_is_refused(traced):
    layer = nn.Linear(4, 4).double()
    scripted = torch.jit.trace(layer, X) if traced else torch.jit.script(layer)
    for model, name in ((nn.Sequential(nn.Tanh(), scripted), "The module '1'"), (scripted, "The model")):
        with pytest.raises(autopar.Error, match=rf"{name} \(Linear\) is TorchScript"):
            autopar.compile(model, autopar.FakeMesh(dp=2))
        with pytest.raises(autopar.Error, match="is TorchScript"):
            autopar.verify(model, 2, (X,))

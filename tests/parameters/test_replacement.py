"""What `compile` must keep of a model whose parameters it replaces, and what it cannot take."""

import pytest
import torch
from torch import nn

import autopar

X = torch.arange(16.0).double().view(4, 4).sin()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("script", [torch.jit.script, lambda module: torch.jit.trace(module, X)])
def test_torchscript_is_refused(script):
    scripted = script(nn.Linear(4, 4).double())
    for model, name in ((nn.Sequential(nn.Tanh(), scripted), "The module '1'"), (scripted, "The model")):
        with pytest.raises(autopar.Error, match=rf"{name} \(Linear\) is TorchScript"):
            autopar.compile(model, autopar.FakeMesh(dp=2))
        with pytest.raises(autopar.Error, match="is TorchScript"):
            autopar.verify(model, 2, (X,))

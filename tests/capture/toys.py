"""Small models whose middle is a function, for tests of what a trace does with Python."""

import copy

import pytest
import torch
from torch import nn

import autopar
from tests.reference import assert_close

PINS_ALONE = autopar.Strategy(search="none", microbatches=1)


class Middle(nn.Module):
    """Its forward is `function(self, x)`. `buffers` are registered, and other keywords become plain attributes."""

    def __init__(self, function, buffers=(), **attributes):
        super().__init__()
        self.function = function
        for name, tensor in dict(buffers).items():
            self.register_buffer(name, tensor)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


class Around(nn.Module):
    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle, self.last = nn.Linear(4, 4), middle, nn.Linear(4, 2)
        self.double()

    def forward(self, x):
        return self.last(self.middle(self.first(x))).square().mean()


def batch(step=0, rows=6):
    return torch.randn(rows, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(step))


def compiled(model, **options):
    return autopar.compile(model, autopar.FakeMesh(dp=2), strategy=PINS_ALONE, **options)


def compiles(model):
    return model.compiles


def assert_alike(build, between=lambda model, step: None, steps=3, **options):
    """Trains two models from `build`, one compiled, on a new batch each step; `between` may change them."""
    reference, model = build(), compiled(build(), **options)
    loss_fn = options.get("loss_fn", lambda output, target: output)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in (reference, model)]
    for step in range(steps):
        for each in (reference, model.module):
            between(each, step)
        expected = loss_fn(reference(batch(step)), None)
        expected.backward()
        assert_close(model.step(batch(step)), expected.detach(), f"loss {step}", 1e-9)
        for name, parameter in reference.named_parameters():
            assert_close(model.get_parameter(name).grad, parameter.grad, name, 1e-9)
        for name, buffer in model.named_buffers():
            assert_close(buffer, reference.get_buffer(name).detach(), name, 1e-9)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model


def assert_refused(model, match, file):
    """The refusal names the module and a line of `file`, and leaves the model as it was."""

    def state():
        return [
            (name, id(value), copy.copy(value) if isinstance(value, list | dict) else None)
            for module in model.modules()
            for name, value in vars(module).items()
        ]

    wrapped, before, values = compiled(model), state(), copy.deepcopy(model.state_dict())
    with pytest.raises(autopar.Error, match=match) as caught:
        wrapped.step(batch())
    assert f"module 'middle' at {file}:" in str(caught.value)
    assert state() == before
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)

"""Python state that changes between steps changes the program, and state that was never read does not."""

import dataclasses
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

import autopar
from tests.capture.toys import Around, Middle, assert_alike, batch, compiled, compiles

SCALE = 1.0
SETTINGS = {"scale": 1.0}
THIS = sys.modules[__name__]


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class WithClassAttribute(nn.Module):
    scale = 1.0

    def forward(self, x):
        return x * self.scale


def helper(x):
    return x * SCALE


def tensor(step):
    return torch.tensor([1.0 + step], dtype=torch.float64)


def scaled(read, **attributes):
    return Middle(lambda self, x: x * read(self), **attributes)


CHANGES = {
    "a float": (lambda: scaled(lambda m: m.scale, scale=1.0), lambda m, step: setattr(m, "scale", 1.0 + step)),
    "an attribute that was absent": (
        lambda: scaled(lambda m: getattr(m, "scale", 1)),
        lambda m, step: step and setattr(m, "scale", 1 + step),
    ),
    "a list": (lambda: scaled(lambda m: sum(m.terms), terms=[]), lambda m, step: m.terms.append(1)),
    "a dict": (lambda: scaled(lambda m: m.table["a"][0], table={}), lambda m, step: m.table.update(a=[1 + step])),
    "a nested config": (
        lambda: scaled(lambda m: m.config.inner.scale, config=types.SimpleNamespace(inner=Slotted())),
        lambda m, step: setattr(m.config.inner, "scale", 1.0 + step),
    ),
    "an array": (lambda: scaled(lambda m: float(m.array[0]), array=np.ones(1)), lambda m, step: m.array.fill(1 + step)),
    "a replaced tensor": (lambda: scaled(lambda m: m.scale), lambda m, step: setattr(m, "scale", tensor(step))),
    "a tensor read as a number": (
        lambda: scaled(lambda m: m.scale.item(), scale=tensor(0)),
        lambda m, step: m.scale.data.copy_(tensor(step)),
    ),
    "a later hook": (nn.Tanh, lambda m, step: step and m.register_forward_hook(lambda _, __, output: output * 2)),
    "a later backward hook": (
        nn.Tanh,
        lambda m, step: step and m.register_full_backward_hook(lambda _, made, __: (made[0] * 2,)),
    ),
    "a swapped submodule": (
        lambda: Middle(lambda self, x: self.inner(x)),
        lambda m, step: setattr(m, "inner", [nn.Tanh, nn.ReLU, nn.Sigmoid][step]()),
    ),
    "a patched forward": (nn.Tanh, lambda m, step: step and setattr(m, "forward", lambda x: x * step)),
    "a class attribute": (WithClassAttribute, lambda m, step: setattr(WithClassAttribute, "scale", 1.0 + step)),
    "a helper's global": (
        lambda: Middle(lambda self, x: helper(x)),
        lambda m, step: setattr(THIS, "SCALE", 1.0 + step),
    ),
    "a global dict": (lambda: scaled(lambda m: SETTINGS["scale"]), lambda m, step: SETTINGS.update(scale=1.0 + step)),
    "another module's variable": (
        lambda: scaled(lambda m: THIS.SCALE),
        lambda m, step: setattr(THIS, "SCALE", step + 1),
    ),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_is_followed(case):
    build, change = CHANGES[case]
    assert_alike(lambda: Around(build()), lambda model, step: change(model.middle, step))


def test_a_closure_of_the_loss_function():
    weight = 1.0

    def change(model, step):
        nonlocal weight
        weight = 1.0 + step

    assert_alike(lambda: Around(nn.Tanh()), change, loss_fn=lambda output, target: output * weight)


class Weighted:
    weight = 1.0

    def __call__(self, output, target):
        return output * self.weight


class WeightedModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", tensor(0)[0])

    def forward(self, output, target):
        return output * self.weight


@pytest.mark.parametrize("kind", [Weighted, WeightedModule])
def test_an_attribute_of_the_loss_function(kind):
    loss_fn = kind()

    def change(model, step):
        if step:
            loss_fn.weight = tensor(step)[0]

    assert_alike(lambda: Around(nn.Tanh()), change, loss_fn=loss_fn)


def test_what_was_not_read_or_is_equal_compiles_nothing():
    def change(model, step):
        model.steps_done = step
        model.history.append(step)
        model.middle.sizes, model.middle.scale = [1, 2], float("2.5")
        model.middle.gain.fill_(1 + step)
        model.middle.offset = tensor(step)

    def build():
        middle = Middle(
            lambda m, x: x * m.sizes[1] * m.scale * m.gain + m.offset, {"offset": tensor(0)}, gain=tensor(0)
        )
        model = Around(middle)
        model.history = []
        return model

    assert compiles(assert_alike(build, change)) == 1


def test_modes_alternate_without_compiling_again():
    def build():
        return Around(Middle(lambda self, x: x * (2 if self.training else 3)))

    assert compiles(assert_alike(build, lambda model, step: model.train(step % 2 == 0), steps=6)) == 2


def test_autocast_and_no_grad_are_not_frozen():
    model, reference, x = compiled(Around(nn.Tanh()).float()), Around(nn.Tanh()).float(), batch().float()
    for cast, differentiable in [(False, True), (True, True), (True, False), (False, False), (False, True)]:
        with torch.autocast("cpu", enabled=cast), torch.set_grad_enabled(differentiable):
            found, expected = model(x), reference(x)
        torch.testing.assert_close(found, expected)
        assert found.requires_grad == differentiable


def test_a_submodule_with_weights_cannot_be_swapped():
    model = compiled(Around(nn.Linear(4, 4)))
    model.step(batch())
    model.module.middle = nn.Linear(4, 4).double()
    with pytest.raises(autopar.Error, match=r"'middle.*replaced.*after compile"):
        model.step(batch())

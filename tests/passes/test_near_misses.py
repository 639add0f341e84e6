"""Near misses of the rewrites that a back end makes for speed."""

import pytest
import torch
from torch import nn

import autopar
from autopar import FakeMesh, Strategy
from tests.rules.test_arithmetic import Model


def overwriting(h, x):
    return h.exp()[0] + h, (h * 3).t() + h * 3, (y := h + 1) * y, (z := h - 1).reshape(-1).neg(), z, h.long() / 2, x + 1


CASES = {
    "overwriting": overwriting,
    "overwriting_a_broadcast": lambda h, x: (h[0].neg().expand(2, 2) + h, h.sum().double() * h, h.half() + h),
    "multiply_add": lambda h, x: (h + h.long() * h.long(), h.bfloat16() * 0.3 + h, h[0] + h * h, h * h + h * h),
    "product_that_overflows": lambda h, x: h.half() * h.new_full((), 70).half() + h.new_full((), -6e4).half(),
}


def outputs(function, backend):
    model, x = Model(lambda m, x: function(x * m.gain, x)), torch.tensor([[1001.0, 2.0], [-3.0, 0.5]])
    model.gain, given = nn.Parameter(torch.ones(2)), x.clone()
    with torch.no_grad():
        expected = model(x)
        found = autopar.compile(model, FakeMesh(dp=1), strategy=Strategy(backend=backend))(given)
    torch.testing.assert_close((found, given), (expected, x), rtol=0, atol=0)


@pytest.mark.parametrize("function", CASES.values(), ids=CASES)
def test_eager(function):
    outputs(function, "eager")


def test_inductor_keeps_a_rounding_that_was_asked_for():
    outputs(lambda h, x: h.bfloat16().t().float(), "inductor")

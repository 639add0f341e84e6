"""Near misses of each simplification: the traced graph gives eager mode's values exactly, signs of zeros included."""

import math

import pytest
import torch

from autopar import FakeMesh
from autopar.capture import capture
from autopar.capture.request import Request
from autopar.capture.trees import flatten
from tests.reference import assert_trains_alike
from tests.rules.shardings import CPU, Call, check, run_whole
from tests.rules.test_arithmetic import mlp, randn

aten = torch.ops.aten
X = torch.tensor([[-0.0, 1.5, -2.0, math.inf], [3.0, 0.0, math.nan, 1001.0]])
N = torch.tensor([[0, 1, 2, 3], [4, 5, 6, 7]])


def padded(piece, start, stop, step=1, dim=1):
    return aten.slice_backward(piece, [2, 4], dim, start, stop, step)


def many_small_terms(x, n):
    index = n.new_zeros(2, 100)
    ones = torch.ones_like(index, dtype=torch.bfloat16)
    return torch.full_like(x, 256, dtype=torch.bfloat16) + ones.new_zeros(2, 4).scatter_add(1, index, ones)


CASES = {
    "plus_zero": lambda x, n: (1 / (x + 0), (n > 2) + 0, n + 0.0),
    "times_one": lambda x, n: (n * 1.0, n / 1, n**1.0, (n > 2) * 1, (n > 2) * True, torch.complex(x, x) * 1),
    "equal_numbers": lambda x, n: (n * 2, n * 2.0, x * 0.0, x * -0.0, (n > 2) + 1, (n > 2) + True, (n > 2) + 1.0),
    "equal_fills": lambda x, n: [torch.full_like(x, fill) + x for fill in (0.0, -0.0, 1, True)],
    "repeated_operands": lambda x, n: (x - x, x - x.flip(0), x.flip(0) - x, torch.cat([x, x]), torch.cat([x, x, x])),
    "options": lambda x, n: [torch.div(n, -2, rounding_mode=mode) for mode in (None, "floor", "trunc")],
    "casts": lambda x, n: (x.bfloat16().float(), x.double().float(), n.bool().long(), x.clone().copy_(n[0])),
    "views": lambda x, n: (n.t().reshape(2, 4), n.view(2, 2, 2).permute(1, 2, 0).permute(1, 2, 0), n.view(4, 2).t()),
    "slices": lambda x, n: (n[:, ::2], n[:, -9:9], n[:1, ::9], n.slice_scatter(x[:1].nan_to_num(0, 0).long(), end=1)),
    "empty_pieces": lambda x, n: (torch.cat([n, x[:0]]), torch.cat([x.new_empty(0), n], 1), torch.cat([n[:0], x[:0]])),
    "broadcast": lambda x, n: (x[1, 3].double().expand(4) * x, n[0, 1].expand(2, 4) / n, x[0, 1].expand(0, 4) * x[0]),
    "halves": lambda x, n: (
        padded(n[:, :1], 0, 1) + padded(n[:, :3], 1, 4),
        padded(n[:, :2], 0, 2) + padded(n[:, 2:], 1, 3),
        padded(n[:, :2], 0, 2) + padded(n[:, 2:], 0, 2),
        padded(n[:, :2], 0, 4, 2) + padded(n[:, 2:], 2, 4),
        padded(n[:1], 0, 1, dim=0) + padded(n[:, 1:], 1, 4),
        torch.add(padded(n[:, :2], 0, 2), padded(n[:, 2:], 2, 4), alpha=2),
    ),
    "scatter_into_zeros": lambda x, n: (n + torch.ones_like(n).scatter_add(1, n[:, :1] % 4, n), many_small_terms(x, n)),
    "doubling": lambda x, n: torch.tensor(4e4).half().expand(2, 4) * aten.mul.Scalar(n.half() / 64, 2),
    "no_degrees_of_freedom": lambda x, n: n.float().var(1, correction=4),
}


@pytest.mark.parametrize("function", CASES.values(), ids=CASES)
def test_near_misses(function):
    module = Call(function, (X, N), {})
    inputs, template = flatten({"tensors": module.tensors()})
    graph = capture(module, Request(template, ("tensors",), inputs, CPU, False, True, None)).graph
    sources = {("input", name): tensor for name, tensor in inputs.items()} | {("seed", "seed"): None}
    values = run_whole(graph, sources | {("constant", name): tensor for name, tensor in graph.constants.items()})
    for value, expected in zip(graph.outputs.values(), module(module.tensors()), strict=True):
        found = values[value]
        if expected.is_complex():
            found, expected = map(torch.view_as_real, (found, expected))
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(found.nan_to_num().signbit(), expected.nan_to_num().signbit())


@pytest.mark.parametrize(
    ("size", "stride"),
    [((4, 6), (1, 4)), ((2, 12, 1), (12, 1, 12)), ((3, 2, 4), (4, 12, 1)), ((4, 6), (1, 3)), ((4, 3), (1, 4))],
)
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_a_strided_view_of_all_elements_or_nearly(size, stride, order):
    x = torch.randn(2, 3, 4, dtype=torch.float64, requires_grad=True)
    check(lambda x: x.sin().permute(order).as_strided(size, stride), (x,))


def test_a_gradient_is_split_only_into_terms_of_its_own_shape_and_scale():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, weight: weight.clone())
        backward = staticmethod(lambda ctx, g: torch.add(g + g, g + g.sum(0), alpha=3) + g.sum(0))

    model = mlp(lambda m, x: (x @ Twice.apply(m.up.weight).T).sin().sum() + (m.up.weight + m.up.weight).sum())
    assert_trains_alike(model, FakeMesh(dp=2), (randn(4, 4),), microbatches=2)


def test_a_variance_with_no_degrees_of_freedom_is_infinite_on_any_mesh():
    check(lambda x: x.var(0, correction=3), (torch.tensor([[0.0], [2.0], [1.0]]),))

"""The rewrite fires where keys and values are repeated head by head for attention alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from tests.reference import prepared


def repeated(x, times=3):
    return x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


def tiled(x):
    return x[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2)


def attend(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True).sin().sum()


def read_again(query, key, value):
    key = repeated(key)
    return attend(query, key, repeated(value)) + (key * query).sum()


def penalty(query, key, value):
    (slope,) = torch.autograd.grad(attend(query, repeated(key), repeated(value)), key, create_graph=True)
    return slope.square().sum()


MATCHES = {
    "repeated": lambda q, k, v: attend(q, repeated(k), repeated(v)),
    "frozen keys": lambda q, k, v: attend(q, repeated(k.detach()), repeated(v)),
}
NEAR_MISSES = {
    "tiled": lambda q, k, v: attend(q, tiled(k), tiled(v)),
    "values tiled": lambda q, k, v: attend(q, repeated(k), tiled(v)),
    "other groups": lambda q, k, v: attend(q, repeated(k), repeated(v[:, :1], 6)),
    "the queries too": lambda q, k, v: attend(*[repeated(k)] * 2, repeated(v)) + q.sum(),
    "read again": read_again,
    "a second derivative": penalty,
}


class Attention(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.projections, self.loss = nn.ModuleList(nn.Linear(4, 4 * heads) for heads in (6, 2, 2)), loss

    def forward(self, x):
        return self.loss(*(each(x).unflatten(-1, (-1, 4)).transpose(1, 2) for each in self.projections))


@pytest.mark.parametrize("name", MATCHES | NEAR_MISSES)
def test_against_one_device(name):
    torch.manual_seed(0)
    model, x = prepared(Attention((MATCHES | NEAR_MISSES)[name])), torch.randn(4, 5, 4).double()
    with torch.nn.attention.sdpa_kernel([torch.nn.attention.SDPBackend.MATH]):
        (expected := model(x)).backward()
    gradients, _ = [parameter.grad for parameter in model.parameters()], model.zero_grad()
    model = autopar.compile(model, autopar.FakeMesh(dp=2, tp=2))
    torch.testing.assert_close([model.step(x), *(each.grad for each in model.parameters())], [expected, *gradients])
    heads = {op.arguments["key"].shape[1] for op in model.executable.graph.ops if "attention" in op.name}
    assert (heads == {2}) == (name in MATCHES)

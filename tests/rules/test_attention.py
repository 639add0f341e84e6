"""Causal attention over a sharded sequence: both algorithms are right, and the cheaper one is picked."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import autopar
from tests.reference import assert_trains_alike, prepared


class Attention(nn.Module):
    def __init__(self, heads, key_heads, width=4):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(4, width * count) for count in (heads, key_heads, key_heads))
        self.width = width

    def forward(self, x):
        q, k, v = (each(x).unflatten(-1, (-1, self.width)).transpose(1, 2) for each in self.projections)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).sin().sum()


def moved_by_attention(model):
    instructions = model.executable.lowered.instructions
    return {
        each.method for each in instructions if each.op and "attention" in each.op.name and hasattr(each, "mesh_dim")
    }


@pytest.mark.parametrize("length", [2, 7])
@pytest.mark.parametrize("key_heads", [1, 2, 4])
@pytest.mark.parametrize("algorithm", ["by_heads", "with_gathered_keys"])
def test_each_algorithm_against_one_device(algorithm, key_heads, length, monkeypatch):
    if algorithm == "by_heads":
        monkeypatch.setattr("autopar.rules.attention.with_gathered_keys", lambda *_: None)
    else:
        monkeypatch.setattr("autopar.rules.attention.by_heads", lambda *_: None)
    torch.manual_seed(0)
    x, pins = torch.randn(4, length, 4).double(), {"x": (..., "s", None)}
    options = {"shardings": pins, "microbatches": 2, "steps": 1, "search": "none"}
    model = assert_trains_alike(prepared(Attention(4, key_heads)), autopar.FakeMesh(dp=2, s=3), (x,), **options)
    by_heads = algorithm == "by_heads"
    assert moved_by_attention(model) == ({"all_to_all"} if by_heads else {"all_gather", "reduce_scatter"})


@pytest.mark.parametrize(("key_heads", "length", "moves"), [(8, 32768, "all_to_all"), (2, 64, "all_gather")])
def test_the_cheaper_algorithm_is_picked(key_heads, length, moves):
    with torch.device("meta"):
        model, x = Attention(32, key_heads, 128), torch.empty(1, length, 4)
    options = {"shardings": {"x": (None, "s", None)}, "cluster": "h100", "strategy": autopar.Strategy(search="none")}
    model = autopar.compile(model, autopar.FakeMesh(s=8), **options)
    model.prepare(x)
    assert moves in moved_by_attention(model)


class Widths(nn.Module):
    def __init__(self, value_width, backend):
        super().__init__()
        self.projection, self.widths, self.backend = nn.Linear(4, 2 * (8 + value_width)), [4, 4, value_width], backend

    def forward(self, x):
        operands = self.projection(x).unflatten(-1, (2, -1)).transpose(1, 2).split(self.widths, -1)
        with sdpa_kernel([getattr(SDPBackend, self.backend), SDPBackend.MATH]):
            return F.scaled_dot_product_attention(*operands, is_causal=True).sin().sum()


@pytest.mark.parametrize(
    ("value_width", "backend"),
    [(2, "FLASH_ATTENTION"), (6, "EFFICIENT_ATTENTION"), (4, "MATH")],
)
def test_other_value_widths_and_kernels_stay_fused(value_width, backend):
    torch.manual_seed(0)
    model, x = prepared(Widths(value_width, backend)), torch.randn(4, 7, 4).double()
    model = assert_trains_alike(model, autopar.FakeMesh(dp=2, tp=2), (x,), steps=1)
    assert not [value for value in model.executable.graph.values if value.shape.count(7) > 1]

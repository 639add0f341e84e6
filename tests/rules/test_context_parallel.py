"""Attention under `cp`: each algorithm against one device, under each kind of mask."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from tests.reference import assert_trains_alike, prepared

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
MOVES = {"by_heads": {"all_to_all"}, "with_gathered_keys": {"all_gather", "reduce_scatter"}}


@pytest.fixture(params=MOVES)
def algorithm(request, monkeypatch):
    (other,) = MOVES.keys() - {request.param}
    monkeypatch.setattr(f"autopar.rules.attention.{other}", lambda *_: None)
    return request.param


def mask_of(kind, tags, queries):
    """`tags` has an integer for each key."""
    key = torch.arange(tags.shape[1], device=tags.device)
    query = torch.arange(queries, device=tags.device)[:, None]
    by_key, by_query = tags[:, None, None], tags[:, None, :queries, None]
    return {
        "causal": lambda: None,
        "bidirectional": lambda: None,
        "padded": lambda: by_key < 2,
        "padded causal": lambda: (key <= query) & (by_key < 2),
        "left padded": lambda: (key <= query) & (by_key > 0),
        "finite fill": lambda: torch.where((key <= query) & (by_key < 2), torch.zeros((), dtype=torch.float64), -1e300),
        "packed": lambda: (key <= query) & (by_key == by_query),
        "window": lambda: (key <= query) & (key > query - 5),
        "two-sided window": lambda: (key - query).abs() <= 3,
        "dense": lambda: (key * query + by_key) % 3 != 1,
        "dense by head": lambda: ((key + query) * torch.arange(4)[:, None, None]).double().cos()[None],
    }[kind]()


class Attention(nn.Module):
    def __init__(self, kind, key_heads=2, dropout=0.0, width=4):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(4, width * count) for count in (4, key_heads, key_heads))
        self.kind, self.dropout, self.width = kind, dropout, width

    def forward(self, x, tags, memory=None):
        sources = x, *[x if memory is None else memory] * 2
        q, k, v = (
            each(y).unflatten(-1, (-1, self.width)).transpose(1, 2) for each, y in zip(self.projections, sources)
        )
        mask, causal = mask_of(self.kind, tags, x.shape[1]), self.kind == "causal"
        output = F.scaled_dot_product_attention(q, k, v, mask, self.dropout, causal, enable_gqa=True)
        return output.sin().mean()


def inputs(length, keys=None):
    torch.manual_seed(0)
    tags = torch.randint(3, (2, keys or length)).sort().values
    return torch.randn(2, length, 4).double(), tags, *([torch.randn(2, keys, 4).double()] if keys else [])


def moved_by_attention(model):
    """The kinds of collective over `cp` that move attention's queries, keys or values."""
    instructions = (each for each in model.executable.lowered.instructions if getattr(each, "mesh_dim", "") == "cp")
    return {each.method for each in instructions if "attention" in each.op.name and each.tensor.value.shape[-1] == 4}


@pytest.mark.parametrize(
    "kind",
    [
        *("causal", "bidirectional", "padded", "padded causal", "left padded", "finite fill", "packed", "window"),
        *("two-sided window", "dense", "dense by head"),
    ],
)
def test_each_mask(algorithm, kind):
    model = assert_trains_alike(prepared(Attention(kind)), autopar.FakeMesh(cp=3), inputs(203), steps=1)
    assert moved_by_attention(model) == MOVES[algorithm]


@pytest.mark.parametrize(("key_heads", "length"), [(1, 2), (1, 11), (4, 5)])
def test_fewer_heads_or_tokens_than_ranks(algorithm, key_heads, length):
    assert_trains_alike(prepared(Attention("causal", key_heads)), autopar.FakeMesh(cp=3), inputs(length), steps=1)


@pytest.mark.parametrize("kind", ["causal", "bidirectional", "padded"])
def test_cross_attention(algorithm, kind):
    model = assert_trains_alike(prepared(Attention(kind)), autopar.FakeMesh(cp=3), inputs(7, 11), steps=1)
    assert moved_by_attention(model) == MOVES[algorithm]


@pytest.mark.parametrize("key_heads", [1, 2])
@pytest.mark.parametrize("sizes", [{"dp": 2, "cp": 2, "tp": 2}, {"tp": 2, "cp": 2}], ids=str)
def test_with_heads_sharded_already(algorithm, sizes, key_heads):
    model, pins = prepared(Attention("packed", key_heads)), {"projections.0.weight": ("tp", None)}
    model = assert_trains_alike(model, autopar.FakeMesh(**sizes), inputs(9), steps=1, shardings=pins, search="none")
    assert moved_by_attention(model) == MOVES[algorithm]


@pytest.mark.parametrize("kind", ["causal", "padded", "packed"])
def test_dropout_drops_what_one_rank_does(algorithm, kind):
    def gradients(mesh):
        torch.manual_seed(0)
        model = autopar.compile(prepared(Attention(kind, dropout=0.3)), mesh)
        loss = model.step(*inputs(259))
        assert any("dropout_attention" in op.name for op in model.executable.graph.ops)
        return [loss, *(parameter.grad for parameter in model.parameters())]

    torch.testing.assert_close(gradients(autopar.FakeMesh(cp=3)), gradients(autopar.FakeMesh(dp=1)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("kind", ["causal", "packed"])
def test_half_precision(algorithm, kind, device):
    reference, (x, tags) = Attention(kind, width=16).to(device), inputs(2500 if device == "cuda" else 203)
    strategy, arguments = autopar.Strategy(param_dtype=torch.bfloat16), (x.float().to(device), tags.to(device))
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(cp=2), strategy=strategy)
    model.step(*arguments)
    reference(*arguments).backward()
    for found, expected in zip(model.module.projections, reference.projections):
        assert (found.weight.grad - expected.weight.grad).norm() < 0.03 * expected.weight.grad.norm()

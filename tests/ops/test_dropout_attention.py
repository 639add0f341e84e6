"""Attention with dropout, by blocks, drops the weights that `F.dropout` of the full weights would drop."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from autopar.ops import masks
from tests.reference import prepared
from tests.rewrites.test_attention_masks import DENSE, DESCRIBED, batch, small_tiles


def written_out(query, key, value, mask, p, causal, enable_gqa):
    key, value = (x.repeat_interleave(2, 1) for x in (key, value))
    scores = query @ key.mT / math.sqrt(2)
    mask = torch.ones_like(scores, dtype=torch.bool).tril() if causal else mask
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    blind = scores.isneginf().all(-1, keepdim=True)
    return F.dropout(scores.masked_fill(blind, 0).softmax(-1) * ~blind, p) @ value


class Attention(nn.Module):
    def __init__(self, mask, around):
        super().__init__()
        self.layers, self.mask, self.around = nn.ModuleList(nn.Linear(4, 14) for _ in range(2)), mask, around
        self.attend = F.scaled_dot_product_attention

    def forward(self, x, ids):
        at, causal = torch.arange(x.shape[1]), self.mask == "causal"
        mask = self.mask(at[:, None], at, ids) if callable(self.mask) else None

        def block(x, layer):
            q, k, v = (
                each.unflatten(-1, (n, -1)).transpose(1, 2) for each, n in zip(layer(x).split([8, 4, 2], -1), (4, 2, 2))
            )
            return x + self.attend(q, k, v, mask, 0.3, causal, enable_gqa=True).transpose(1, 2).flatten(2)

        for layer in self.layers:
            x = self.around(block, x, layer)
        return F.dropout(x, 0.2).sin().mean()


def directly(block, x, layer):
    return block(x, layer)


def checkpointed(block, x, layer):
    return checkpoint(block, x, layer, use_reentrant=False)


def with_slope(block, x, layer):
    x = x * layer.bias[0]
    return torch.autograd.grad(block(x, layer).sin().sum(), x, create_graph=True)[0]


def assert_drops_alike(mask, mesh, around=directly, lengths=(11,), **options):
    torch.manual_seed(0)
    reference = prepared(Attention(mask, around))
    model, reference.attend = autopar.compile(copy.deepcopy(reference), mesh, **options), written_out
    reference = autopar.compile(reference, autopar.FakeMesh(dp=1))
    for length in lengths:
        results = []
        for each in (model, reference):
            arguments = batch(length)  # which also sets the seed
            results.append([each.step(*arguments), *(parameter.grad for parameter in each.parameters())])
        torch.testing.assert_close(*results)
    return model.executable.graph


@pytest.fixture(autouse=True)
def _blocks_for_short_sequences(monkeypatch):
    small_tiles(monkeypatch.setattr)
    monkeypatch.setattr("autopar.capture.decompositions.attention._FEW_SCORES", 0)
    monkeypatch.setattr(masks, "_CACHED_SCORES", 100)


MASKS = {"none": None, "causal": "causal"}
MASKS |= {name: DESCRIBED[name] for name in ("padded", "packed", "window", "the lowest float")}
MASKS |= {name: DENSE[name] for name in ("other documents", "by head", "a mild penalty")}


@pytest.mark.parametrize("name", MASKS)
def test_masks(name):
    graph = assert_drops_alike(MASKS[name], autopar.FakeMesh(dp=2, tp=2), strategy=autopar.Strategy(microbatches=2))
    assert any(value.shape.count(11) > 1 for value in graph.values) == (name in DENSE)


@pytest.mark.parametrize("mask", ["causal", DESCRIBED["padded"]], ids=["causal", "padded"])
@pytest.mark.parametrize("pins", [{"x": (None, "s", None)}, {"*.weight": ("s", None)}], ids=["queries", "heads"])
def test_layouts(pins, mask):
    assert_drops_alike(mask, autopar.FakeMesh(s=2, pp=2), shardings=pins, strategy=autopar.Strategy(search="none"))


@pytest.mark.parametrize(
    ("mask", "around"), [("causal", with_slope), (MASKS["padded"], with_slope), ("causal", checkpointed)]
)
def test_second_derivatives_and_checkpoints(mask, around):
    assert_drops_alike(mask, autopar.FakeMesh(dp=2), around)


def test_symbolic_lengths_in_the_blocks_of_a_gpu(monkeypatch):
    monkeypatch.setattr(masks, "reads_values", lambda device: False)
    monkeypatch.setattr(masks, "_MOST_SCORES", 300)
    assert assert_drops_alike(MASKS["padded"], autopar.FakeMesh(dp=2), lengths=(11, 13, 7)).hints


def test_a_plan_for_short_sequences_serves_long_ones(monkeypatch):
    monkeypatch.setattr("autopar.capture.decompositions.attention._FEW_SCORES", 100)
    graph = assert_drops_alike("causal", autopar.FakeMesh(pp=2, tp=2), lengths=(5, 11))
    assert any("dropout_attention" in op.name for op in graph.ops)

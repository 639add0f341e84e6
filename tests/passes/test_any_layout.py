"""Any layout is correct: every op of a transformer block gets a random one, and one device still agrees."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from autopar.completion import layouts
from autopar.ir.context import Reason
from autopar.ir.layout import Role
from tests.reference import assert_trains_alike, prepared


class Block(nn.Module):
    """Fused projections, three heads and odd sizes, so that most cuts are uneven."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(13, 12, padding_idx=11), nn.LayerNorm(12)
        self.qkv, self.out = nn.Linear(12, 36), nn.Linear(12, 12)
        self.gate_up, self.down, self.head = nn.Linear(12, 14), nn.Linear(7, 12), nn.Linear(12, 13)

    def forward(self, ids, labels):
        x = self.embed(ids)
        q, k, v = (part.unflatten(-1, (3, 4)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        gate, up = self.gate_up(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)).chunk(2, -1)
        return F.cross_entropy(self.head(x + self.down(F.silu(gate) * up)).flatten(0, 1), labels.flatten())


MESHES = [
    {"tp": 2},
    {"x": 3},
    {"x": 2, "y": 2},
    {"dp": 2, "tp": 3},
    {"tp": 2, "dp": 2, "pp": 2},
    {"x": 2, "pp": 2, "dp": 2},
]


@pytest.mark.parametrize("seed", range(24))
def test_random_layouts(seed):
    chance = random.Random(seed)

    def at_random(context, axis, fixed=None):
        tensor_axis = context.axes[axis].role is Role.TENSOR
        for value in context.graph.parameters.values():
            context.state.placements[axis][value.index] = chance.randrange(-1, len(context.factoring.factors(value)))
        for op, choices in zip(context.graph.ops, context.factoring.choices):
            choice = chance.choice([choice for choice in choices if not (choice.batch and tensor_axis)])
            context.choose(axis, op, choice, Reason("planner"))
        context.validate()

    torch.manual_seed(seed)
    ids = torch.randint(13, (chance.choice([2, 5, 7]), 5))
    labels = ids.roll(1, 1).masked_fill(torch.rand(ids.shape) < 0.3, -100)
    mesh = autopar.FakeMesh(**MESHES[seed % len(MESHES)])
    options = {"microbatches": chance.choice([1, 3]), "zero": chance.randrange(4), "recompute": chance.random() < 0.3}
    options["schedule"] = chance.choice(["1f1b", "zb-h1", "zb-v"])
    with mock.patch(
        "autopar.completion.complete_axis", mock.create_autospec(layouts.complete_axis, side_effect=at_random)
    ):
        model = assert_trains_alike(prepared(Block()), mesh, (ids, labels), steps=2, **options)
    assert len(model.plan.collectives) > 20

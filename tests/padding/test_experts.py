"""Padding in mixtures of experts whose loss counts each expert's tokens."""

import pytest
import torch
from torch import nn

import autopar
from autopar import FakeMesh
from tests.padding.support import assert_like_eager, compiled, padded
from tests.test_stock_experts import stock


class Mixture(nn.Module):
    def __init__(self, count):
        super().__init__()
        torch.manual_seed(0)
        self.count, self.embed, self.head = count, nn.Embedding(131, 8), nn.Linear(8, 131)
        self.routers = nn.ModuleList(nn.Linear(8, 4) for _ in range(2))
        self.up, self.down = nn.Parameter(torch.randn(4, 12, 8) / 4), nn.Parameter(torch.randn(4, 8, 12) / 4)

    def forward(self, input_ids, attention_mask, labels):
        x, balance = self.embed(input_ids), 0
        mask = attention_mask[..., None].to(x.dtype)
        for router in self.routers:
            scores = router(x).softmax(-1)
            weights, experts = scores.topk(2)
            x = x + autopar.routed_experts(x, experts, weights, self.up, self.down, torch.tanh)
            balance = balance + (self.count(experts, mask) * (scores * mask).sum((0, 1))).sum() / 1000
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten()) + balance


def masked(experts, mask):
    return mask.new_zeros(4).scatter_add(0, experts.flatten(), mask.expand_as(experts).flatten())


def from_one(experts, mask):
    return masked((experts + 1).contiguous() - 1, mask)


def with_padding(experts, mask):
    return masked(experts, mask + 0.5)


def exchanges(model):
    return sum(program.code.count("send_tokens") for program in model.program(0).values())


@pytest.mark.parametrize("count", [masked, from_one, with_padding])
def test_packing_sends_tokens_no_more_often(count):
    dense = compiled(Mixture(count).double(), FakeMesh(ep=2), False, microbatches=1)
    dense.step(**padded())
    batches = padded(), padded(side="left", prompt=2)
    model = assert_like_eager(Mixture(count).double(), FakeMesh(ep=2), *batches, microbatches=1, tolerance=1e-9)
    assert exchanges(model) == exchanges(dense) > 0
    assert ("100%" in model.plan.padding) == (count is not with_padding)


@pytest.mark.parametrize("inputs", ["global", "per_rank"])
def test_a_masked_balance_loss_leaves_padding_dead(inputs):
    model = stock("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    model = assert_like_eager(model, FakeMesh(ep=2), padded(), microbatches=1, inputs=inputs)
    assert model.plan.padding == "Padding is skipped in 100% of the matmul FLOPs."

"""The rewrite fires where one log-probability a token is read, and leaves its near misses alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from tests.reference import assert_trains_alike, prepared


class Head(nn.Linear):
    def __init__(self, loss):
        super().__init__(4, 7)
        self.loss = loss

    def forward(self, x, labels):
        return self.loss(super().forward(x), labels)


def picked(scores, labels, dim=-1):
    return scores.gather(dim, labels.unsqueeze(dim)).sin().sum()


def penalty(logits, labels):
    (slope,) = torch.autograd.grad(picked(logits.log_softmax(-1), labels), logits, create_graph=True)
    return slope.square().sum()


def with_entropy(logits, labels):
    scores = logits.log_softmax(-1)
    return picked(scores, labels) + (scores * scores.exp()).sum()


MATCHES = {
    "cross entropy": lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels, ignore_index=1),
    "by hand": lambda logits, labels: picked(logits.log_softmax(-1), labels),
    "large logits": lambda logits, labels: picked((logits + 1e5).log_softmax(-1), labels),
}
NEAR_MISSES = {
    "another user": with_entropy,
    "a second derivative": penalty,
    "another dimension": lambda logits, labels: picked(logits.log_softmax(1), labels),
    "two classes a token": lambda logits, labels: (
        logits.log_softmax(-1).gather(-1, labels[..., None].repeat(1, 1, 2)).sum()
    ),
    "fewer tokens": lambda logits, labels: picked(logits.log_softmax(-1), labels[:, :2]),
    "half precision": lambda logits, labels: (
        picked(logits.detach().bfloat16().log_softmax(-1).double(), labels) * logits.sum()
    ),
}


@pytest.mark.parametrize("name", MATCHES | NEAR_MISSES)
@pytest.mark.parametrize("sizes", [{"tp": 3}, {"dp": 2, "tp": 8}], ids=str)
def test_against_one_device(name, sizes):
    torch.manual_seed(0)
    model, args = (
        prepared(Head((MATCHES | NEAR_MISSES)[name])),
        (torch.randn(4, 3, 4).double(), torch.randint(7, (4, 3))),
    )
    model = assert_trains_alike(model, autopar.FakeMesh(**sizes), args, shardings={"weight": ("tp", None)}, steps=1)
    assert any("class_log_prob" in op.name for op in model.executable.graph.ops) == (name in MATCHES)
    if name in MATCHES:
        assert {each.kind for each in model.plan.collectives} == {"all_reduce"}

"""torch runs an op while tracing if it knows all its operands. That is not for autopar's ops, nor for custom ones."""

import torch
from torch import nn

import autopar
from tests.fuzz.compare import assert_matches_eager


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3).double()

    def forward(self, x, trips):
        start = torch.tensor(0), x
        _, x = torch.while_loop(lambda i, x: i < trips, lambda i, x: (i + 1, self.layer(x).tanh()), start)
        return {"loss": x.sum()}


def test_a_loop_counts_from_a_literal():
    def train(model, run):
        for trips in (1, 3):
            run.step([torch.randn(4, 3).double(), torch.tensor(trips)], {})

    assert_matches_eager(Looping, train, autopar.FakeMesh(dp=2))

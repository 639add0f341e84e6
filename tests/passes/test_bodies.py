"""The body of a branch gets the sizes of the micro-batch that runs it."""

import torch
from torch import nn

import autopar
from tests.reference import assert_trains_alike, prepared


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)

    def forward(self, x, flag):
        return torch.cond(flag > 1, lambda x: self.linear(x).sin(), lambda x: self.linear(2 * x).cos(), (x,)).mean()


def test_micro_batches_of_unequal_size():
    args = torch.randn(8, 4, 6, dtype=torch.float64), torch.tensor(1)
    assert_trains_alike(prepared(Branching()), autopar.FakeMesh(dp=1), args, steps=1, microbatches=3)

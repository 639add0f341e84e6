"""Capture drops a `clone()`, so a rank may hold overlapping windows where the model had a copy of them."""

import pytest
import torch
from torch import nn

import autopar
from tests.reference import assert_trains_alike

PARTS = {"select": lambda y: y[:, 0], "slice": lambda y: y[:, :1], "diagonal": lambda y: y.diagonal(0, 1, 2)}


class Windows(nn.Module):
    def __init__(self, part):
        super().__init__()
        self.part, self.weight = part, nn.Parameter(torch.randn(6, dtype=torch.float64))

    def forward(self, x):
        windows = x.unfold(1, 6, 1).clone()
        self.part(windows).fill_(1)
        return (windows * self.weight).sum()


@pytest.mark.parametrize("part", PARTS)
def test_a_write_to_one_window_leaves_the_others(part):
    x = torch.randn(4, 8, dtype=torch.float64)
    assert_trains_alike(Windows(PARTS[part]), autopar.FakeMesh(dp=2), (x,), steps=1)

"""An index made from `arange` stands for its dimension only if it still counts 0, 1, 2, ..."""

import pytest
import torch

from autopar import FakeMesh
from tests.reference import assert_trains_alike
from tests.rules.shardings import check
from tests.rules.test_arithmetic import mlp, randn

INDICES = {
    "counts": lambda: torch.arange(6).view(2, 3).reshape(1, 6).t().reshape(-1),
    "transposed": lambda: torch.arange(6).view(2, 3).t().reshape(-1),
    "transposed_beside_a_one": lambda: torch.arange(6).view(2, 1, 3).permute(1, 2, 0).flatten(),
    "negative": lambda: torch.arange(-6, 0),
    "descending": lambda: torch.arange(0, -6, -1),
}


@pytest.mark.parametrize("index", INDICES.values(), ids=INDICES)
def test_reads_and_writes_under_every_sharding(index):
    x, values = (randn(6, 6).requires_grad_() for _ in range(2))
    check(lambda x, values: (x[:, index()], x[index(), index()], x.index_put((index(),), values)), (x, values))


def test_a_channel_shuffle_trains():
    model = mlp(lambda m, x: m.down(m.up(x)[:, torch.arange(10).view(2, 5).t().reshape(-1)]).square().mean())
    assert_trains_alike(model, FakeMesh(dp=2), (randn(6, 4),), search="exact")

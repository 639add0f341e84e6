"""Under mixed precision a frozen weight needs no float32 master, until it is trained."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import autopar
from tests.ranks import run_ranks
from tests.reference import whole


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.base, self.adapter = nn.Linear(8, 8).bfloat16().requires_grad_(False), nn.Linear(8, 8).bfloat16()

    def forward(self, x):
        return self.adapter(self.base(x).tanh()).float().square().mean()


def train(make_mesh, zero):
    """Beside a model whose weights all have masters."""
    x, results = torch.randn(4, 8, generator=torch.Generator().manual_seed(1)).bfloat16(), []
    for master, frozen in ((None, torch.bfloat16), (torch.float32, torch.float32)):
        strategy = autopar.Strategy(param_dtype=torch.bfloat16, master_dtype=master, zero=zero)
        model = autopar.compile(copy.deepcopy(Net()), make_mesh(dp=2), strategy=strategy)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        for step in range(4):
            model.base.requires_grad_(step >= 2)
            model.step(x)
            optimizer.step()
            optimizer.zero_grad()
            assert model.base.weight.dtype == (frozen if step < 2 else torch.float32)
        assert model.compiles == 2
        results.append([whole(each) for each in model.parameters()])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not torch.equal(results[0][0], Net().base.weight.float())


@pytest.mark.parametrize("zero", [0, 3])
def test_a_frozen_weight_keeps_its_type_until_it_is_trained(zero):
    train(autopar.FakeMesh, zero)
    run_ranks(train, 2, autopar.ProcessMesh, zero)


def test_the_plan_counts_no_master_and_no_copy():
    with torch.device("meta"):
        model, x = Net(), torch.empty(4, 8, dtype=torch.bfloat16)
    strategy = autopar.Strategy(param_dtype=torch.bfloat16)
    (memory,) = autopar.compile(model, autopar.FakeMesh(dp=1), strategy=strategy).prepare(x).cost.memory
    assert (memory.parameters, memory.gathered) == (72 * (2 + 4), 72 * 2)


def resume(make_mesh, folder, deferred):
    def build(context):
        with context:
            model = Net()
        model = autopar.compile(model, make_mesh(pp=2), strategy=autopar.Strategy(param_dtype=torch.bfloat16))
        return model, torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step(model, optimizer):
        model.base.requires_grad_(True)
        model.step(torch.ones(4, 8).bfloat16())
        optimizer.step()
        optimizer.zero_grad()

    first, second = build(nullcontext()), build(autopar.deferred_init() if deferred else nullcontext())
    step(*first)
    autopar.save(folder, *first)
    autopar.load(folder, *second)
    step(*first), step(*second)
    torch.testing.assert_close(*([whole(x) for x in run[0].parameters()] for run in (first, second)), rtol=0, atol=0)


@pytest.mark.parametrize("deferred", [False, True])
def test_a_run_that_starts_frozen_loads_a_trained_weight_whole(deferred, tmp_path):
    resume(autopar.FakeMesh, tmp_path / "fake", deferred)
    run_ranks(resume, 2, autopar.ProcessMesh, tmp_path / "real", deferred)

"""The search on graphs that have little to search, or that are not a stack of blocks."""

import pytest
import torch
from torch import nn

import autopar
from autopar import FakeMesh, Schedule
from autopar.errors import PlanError
from tests.planner.small import Chain
from tests.reference import assert_trains_alike

MESHES = [FakeMesh(1), FakeMesh(3), FakeMesh(pp=4, tp=2), FakeMesh(a=2, b=2, c=2)]


class Odd(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.linear, self.unused = body, nn.Linear(6, 6), nn.Linear(6, 6)
        self.scalar = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return self.body(self, x).square().mean()


BODIES = {
    "scalar alone": lambda m, x: x * m.scalar,
    "one block thrice": lambda m, x: m.linear(m.linear(m.linear(x).tanh()).tanh()),
    "weights alone": lambda m, x: m.linear.weight @ m.linear.weight.t(),
    "samples interact": lambda m, x: m.linear(x) @ m.linear(x).t(),
    "size from data": lambda m, x: m.linear(x)[x[:, 0] > 0].sum(0),
    "branch": lambda m, x: torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (m.linear(x),)),
}


@pytest.mark.parametrize("body", BODIES)
def test_it_trains_alike(body):
    torch.manual_seed(0)
    x = torch.randn(5, 6, dtype=torch.float64)
    for mesh in MESHES:
        assert_trains_alike(Odd(BODIES[body]).double(), mesh, (x,), steps=1, search="exact")


@pytest.mark.parametrize("search", ["exact", "mcmc"])
def test_nothing_to_train(search):
    x, strategy = torch.randn(4, 6), autopar.Strategy(search=search)
    for mesh in MESHES:
        for model in (nn.Tanh(), nn.Linear(6, 6).requires_grad_(False)):
            expected, compiled = model(x), autopar.compile(model, mesh, strategy=strategy)
            torch.testing.assert_close(compiled(x), expected)
            assert all(memory.optimizer == 0 for memory in compiled.plan.cost.memory)


def test_a_table_or_stage_pins_shape_a_device_count():
    def train(**options):
        x = torch.randn(4, 6, dtype=torch.float64)
        return assert_trains_alike(Chain(6, 6, 6, 6).double(), FakeMesh(4), (x,), steps=1, search="exact", **options)

    assert train(schedule=Schedule(["0F0 0F1 0B0 0B1", "1F0 1B0 1F1 1B1"])).plan.mesh.size("pp") == 2
    assert train(stages={"layers.2": 1}).plan.stages["layers.2"] == 1
    with pytest.raises(PlanError, match="out of range"):
        train(stages={"layers.2": 9})

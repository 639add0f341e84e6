"""ZeRO that reduces for each micro-batch: the same gradients, without holding them in full."""

import pytest
import torch
from torch import nn

import autopar
from autopar.runtime.executor import StepExecutor
from autopar.runtime.gradients import GradientAccumulator
from tests.reference import assert_trains_alike


class Tied(nn.Module):
    """The embedding's gradient has terms from the first stage and the last; that of `scale` is made after the loop."""

    def __init__(self):
        super().__init__()
        self.embed, self.scale = nn.Embedding(13, 6), nn.Parameter(torch.randn(5))
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(4)))

    def forward(self, ids):
        logits = self.blocks(self.embed(ids)) @ self.embed.weight.T
        return logits.square().mean() + self.scale.square().sum()


@pytest.mark.parametrize(
    ("mesh", "strategy"),
    [
        ({"dp": 2}, {"zero": 2}),
        ({"dp": 3}, {"zero": 3}),
        ({"dp_replicate": 2, "dp_shard": 2}, {}),
        ({"dp": 2, "tp": 2}, {}),
        ({"dp": 2, "pp": 2}, {"schedule": "1f1b"}),
        ({"dp": 2, "pp": 2}, {"schedule": "zb-v", "zero": 3}),
    ],
    ids=str,
)
def test_equals_one_device(mesh, strategy):
    torch.manual_seed(0)
    options = {"microbatches": 3, "reduce_every": "microbatch", "steps": 2, **strategy}
    model = assert_trains_alike(Tied().double(), autopar.FakeMesh(**mesh), (torch.randint(13, (13, 4)),), **options)
    calls = [each for each in model.plan.collectives if each.phase == "gradients"]
    assert sum(each.kind == "reduce_scatter" for each in calls) >= 3
    if "dp_replicate" in mesh:  # the replicas' shards are summed once, at the end
        assert sum(each.mesh_dim == "dp_replicate" for each in calls) < sum(
            each.mesh_dim == "dp_shard" for each in calls
        )


def chain(**strategy):
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(16)))
    strategy = autopar.Strategy(microbatches=3, optimizer="sgd", **strategy)
    return autopar.compile(model, autopar.FakeMesh(dp=4), loss_fn=lambda y, _: y.sum(), strategy=strategy)


def test_holds_no_full_gradients(monkeypatch):
    """Counts the buckets that are being filled or reduced, after each term and at each forward pass."""
    arrived, call, during, between = GradientAccumulator._arrived, StepExecutor._call, [], []

    def watched(self, name):
        arrived(self, name)
        during.append(len(self._memory) + len(self._reducing))

    def called(self, place, microbatch):
        if place.section.name == "FORWARD":
            between.append(len(self.gradients._memory) + len(self.gradients._reducing))
        call(self, place, microbatch)

    monkeypatch.setattr(GradientAccumulator, "_arrived", watched)
    monkeypatch.setattr(StepExecutor, "_call", called)
    found = {}
    for when in "step", "microbatch":
        during.clear(), between.clear()
        (model := chain(zero=2, reduce_every=when)).step(torch.ones(4 * 3 * 256, 512))
        found[when] = max(during), max(between), model.plan.cost.memory[0].gradients
    assert found["step"][1] == 8
    assert found["microbatch"][:2] == (3, 0)
    assert found["microbatch"][2] < 0.6 * found["step"][2]


def test_the_planner_picks_it_where_memory_is_short():
    def plan(**strategy):
        return chain(**strategy).prepare(torch.ones(4 * 3 * 256, 512))

    roomy = plan(zero=3)
    assert roomy.strategy.reduce_every == "step"
    tight = plan(memory_limit=int(0.8 * plan(zero=3, recompute=True).cost.peak_bytes))
    assert tight.strategy.reduce_every == "microbatch"
    assert tight.cost.comm_bytes > roomy.cost.comm_bytes
    assert "reduce_every=microbatch" in tight.explain()


def test_needs_sharded_gradients():
    with pytest.raises(autopar.Error, match="Set zero to 2 or 3"):
        autopar.Strategy(zero=1, reduce_every="microbatch")

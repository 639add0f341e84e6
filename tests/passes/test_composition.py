"""Every schedule, with ZeRO, recomputation, mixed precision and sequence parallelism, equals one device."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from autopar import FakeMesh, Schedule, Strategy
from tests.ranks import run_ranks
from tests.reference import assert_trains_alike, prepared, whole

SCHEDULES = ["fthenb", "1f1b", "vpp", "zb-h1", "zb-vpp", "zb-v"]
RECOMPUTE = [False, True, ("blocks.*.up", "blocks.1"), "checkpoint"]
PINS = {"embed.weight": ("tp", None), "*.up.weight": ("tp", None), "*.down.weight": (None, "tp")}
# Stages 0, 3 and 4 on rank 1; stages 1 and 2 on rank 0.
OWN = """
1F0 2F0 1F1 2F1 1F2 2F2 2I0 1B0 2B1 1I1 2W0 2B2 1B2 1W1
0F0 0F1 0F2 3F0 4F0 4B0 3B0 3F1 4F1 4I1 3B1 3F2 4F2 4B2 3B2 4W1 0B0 0B1 0B2
"""


class Block(nn.Module):
    def __init__(self, sequence_parallel):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 10), nn.Linear(10, 6)
        self.spec = (..., "tp", None) if sequence_parallel else None

    def forward(self, x):
        x = autopar.shard_tensor(x, self.spec) if self.spec else x
        x = x + self.down(F.gelu(self.up(self.norm(x))))
        return autopar.shard_tensor(x, self.spec) if self.spec else x


class Net(nn.Module):
    def __init__(self, checkpointed=False, sequence_parallel=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.checkpointed = nn.Embedding(13, 6), checkpointed
        self.blocks = nn.ModuleList(Block(sequence_parallel) for _ in range(4))
        prepared(self)

    def forward(self, ids, labels):
        x = self.embed(ids)
        for index, block in enumerate(self.blocks):
            x = checkpoint(block, x, use_reentrant=index == 1) if self.checkpointed else block(x)
        return F.cross_entropy(F.linear(x, self.embed.weight).flatten(0, 1), labels.flatten())


def batch(rows=7):
    ids = torch.randint(13, (rows, 5), generator=torch.Generator().manual_seed(0))
    return ids, ids.roll(1, 1).masked_fill(ids < 3, -100)


def train(mesh, schedule, zero, recompute, sequence_parallel=False, **options):
    model, pins = Net(recompute == "checkpoint", sequence_parallel), PINS if "tp" in mesh.dim_names else None
    options |= {"schedule": schedule, "zero": zero, "recompute": recompute != "checkpoint" and recompute}
    return assert_trains_alike(model, mesh, batch(), steps=2, shardings=pins, microbatches=3, **options)


def combinations(shift):
    """Each schedule with two ZeRO levels and two kinds of recomputation; shifts 0 and 2 together have all four."""
    schedules = enumerate([*SCHEDULES, Schedule.parse(OWN)])
    return [(s, (i + k + shift) % 4, RECOMPUTE[(i // 2 + k + shift) % 4]) for i, s in schedules for k in (0, 1)]


@pytest.mark.parametrize(("schedule", "zero", "recompute"), combinations(0), ids=lambda x: str(x)[:7].strip())
def test_each_schedule_on_three_dimensions(schedule, zero, recompute):
    train(FakeMesh(pp=2, dp=2, tp=2), schedule, zero, recompute, sequence_parallel=zero % 2 == 1)


def on_real_ranks():
    for case in combinations(2):
        train(autopar.ProcessMesh(pp=2), *case)
    for zero in range(4):
        train(autopar.ProcessMesh(dp=2), SCHEDULES[zero + 2], zero, RECOMPUTE[zero])
    train(autopar.ProcessMesh(tp=2), "zb-h1", 0, True, sequence_parallel=True)


def test_each_schedule_on_two_real_ranks():
    run_ranks(on_real_ranks, 2)


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_zero_cuts_dp_shard_alone(zero):
    plan = train(FakeMesh(pp=2, dp_replicate=2, dp_shard=2), SCHEDULES[zero + 2], zero, RECOMPUTE[zero]).plan
    assert plan.tensors["ids"].spec == (("dp_replicate", "dp_shard"), None)
    assert set(plan.tensors["blocks.0.up.weight"].storage_spec) == {"dp_shard", None}


def test_split_points():
    plan = train(FakeMesh(pp=2), "1f1b", 0, False, split_points=("blocks.3",)).plan
    ranks = [plan.tensors[f"blocks.{index}.down.weight"].process_mesh.process_ids for index in range(4)]
    assert ranks == [(0,), (0,), (0,), (1,)]


def test_sequence_parallelism_pairs_gathers_with_scatters():
    model = autopar.compile(
        Net(sequence_parallel=True), FakeMesh(tp=2), shardings=PINS, strategy=Strategy(search="none")
    )
    plan = model.prepare(*batch())
    for block, phase in itertools.product(("blocks.1", "blocks.2"), ("forward", "backward")):
        kinds = [c.kind for c in plan.collectives if c.module.startswith(block) and c.phase == phase]
        assert kinds == ["all_gather", "reduce_scatter"]
    assert not [c for c in plan.collectives if c.kind == "all_reduce" and c.bytes == 7 * 5 * 6 * 8]


@pytest.mark.parametrize(("schedule", "zero"), [("1f1b", 0), ("zb-v", 3), ("vpp", 1)])
def test_mixed_precision(schedule, zero):
    exact = Net().float()
    low = copy.deepcopy(exact).bfloat16()
    strategy = Strategy(search="none", schedule=schedule, zero=zero, microbatches=3, param_dtype=torch.bfloat16)
    model = autopar.compile(copy.deepcopy(exact), FakeMesh(pp=2, dp=2, tp=2), shardings=PINS, strategy=strategy)
    model.step(*batch())
    for each in (exact, low):
        each(*batch()).backward()
    assert {x.dtype for parameter in model.parameters() for x in (parameter, parameter.grad)} == {torch.float32}
    found, wanted, rounded = (torch.cat([whole(p.grad).flatten() for p in m.parameters()]) for m in (model, exact, low))
    assert 0.1 < (found - wanted).norm() / (rounded - wanted).norm() < 2

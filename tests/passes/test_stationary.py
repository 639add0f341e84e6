"""Under ZeRO-3 a large weight stays in its shards while few tokens come to it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from tests.ranks import run_ranks
from tests.reference import assert_trains_alike, llama, prepared, text_batch

WIDTH, INNER, CLASSES = 512, 601, 700
IDS = torch.tensor([3, 699, 5, 5, 0, 3, 17, 250, 698, 5, 1])
SMALL = 100_000  # bytes; each matrix has over a MiB


class Model(nn.Module):
    def __init__(self, extra=None):
        super().__init__()
        self.embed, self.extra = nn.Embedding(CLASSES, WIDTH, padding_idx=0), extra
        self.gate, self.up = nn.Linear(WIDTH, INNER), nn.Linear(WIDTH, INNER, bias=False)
        self.down = nn.Parameter(torch.randn(INNER, WIDTH) / 20)

    def forward(self, ids):
        x = self.embed(ids)
        x = x + (self.gate(x).tanh() * self.up(x)) @ self.down
        return F.cross_entropy(F.linear(x, self.embed.weight) / 20, ids) + (self.extra(self) if self.extra else 0)


def build(extra=None):
    torch.manual_seed(0)
    return prepared(Model(extra))


def largest_gather(model):
    return max(each.bytes for each in model.plan.collectives if each.kind == "all_gather" and each.mesh_dim != "tp")


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("sizes", [{"dp": 2}, {"dp": 3}, {"dp_replicate": 2, "dp_shard": 2}, {"dp": 2, "tp": 2}])
def test_no_matrix_is_gathered(sizes, microbatches):
    model = assert_trains_alike(build(), autopar.FakeMesh(**sizes), (IDS,), zero=3, microbatches=microbatches, steps=2)
    assert largest_gather(model) < SMALL


def on_real_ranks():
    assert largest_gather(assert_trains_alike(build(), autopar.ProcessMesh(dp=2), (IDS,), zero=3, steps=2)) < SMALL


def test_on_real_ranks():
    run_ranks(on_real_ranks, 2)


def test_frozen_weights_and_a_single_sample():
    model = build()
    model.up.requires_grad_(False)
    assert largest_gather(assert_trains_alike(model, autopar.FakeMesh(dp=2), (IDS[:1],), zero=3, steps=2)) < SMALL


def test_a_weight_that_is_read_otherwise_too_is_gathered():
    model = build(lambda self: self.down.flip(0).cumsum(0).sin().mean())
    assert largest_gather(assert_trains_alike(model, autopar.FakeMesh(dp=2), (IDS,), zero=3, steps=1)) > SMALL


def test_many_tokens_get_a_program_that_gathers_the_weights():
    reference = build()
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(dp=2), strategy=autopar.Strategy(zero=3))
    moves_tokens = []
    for count in (10, 12, 64, 520):
        ids = torch.randint(CLASSES, (count,))
        (expected := reference(ids)).backward()
        torch.testing.assert_close([model.step(ids), model.down.grad], [expected, reference.down.grad])
        moves_tokens.append("all_to_all" in model.program(0)["forward_0"].code)
    assert moves_tokens == [True, True, True, False]


def test_a_padded_batch():
    model, batch = llama(layers=1, hidden_size=256, intermediate_size=600), text_batch(rows=4)
    options = {"zero": 3, "skip_padding": True, "steps": 1, "tolerance": 1e-5}
    assert_trains_alike(model, autopar.FakeMesh(dp=2), kwargs=batch, **options)


def test_a_plan_leaves_room_for_the_gathers_of_other_batches():
    def peak(ids, limit):
        strategy = autopar.Strategy(zero=3, memory_limit=limit, microbatches=1, recompute=False)
        model = nn.Sequential(nn.Embedding(1 << 16, 64).requires_grad_(False), nn.Linear(64, 1))
        compiled = autopar.compile(model, autopar.FakeMesh(dp=8), loss_fn=torch.sum, strategy=strategy)
        return compiled.prepare(ids).cost.peak_bytes

    table = 4 * 64 << 16
    assert peak(IDS, 2 * table) < table / 2
    with pytest.raises(autopar.errors.PlanError, match="No plan fits"):
        peak(IDS, table)


@pytest.mark.parametrize(("zero", "kind"), [(3, "all_to_all"), (0, "all_gather")])
@pytest.mark.parametrize(("width", "moves"), [(1024, False), (32768, True)])
def test_on_gpus_only_a_weight_that_outlasts_the_latency_is_spared(zero, kind, width, moves):
    with torch.device("meta"):
        model, x = nn.Linear(width, width, bias=False), torch.empty(64, width)
    strategy = autopar.Strategy(zero=zero)
    compiled = autopar.compile(model, autopar.FakeMesh(dp=64), loss_fn=torch.sum, cluster="h100", strategy=strategy)
    assert (kind in {each.kind for each in compiled.prepare(x).collectives}) == moves

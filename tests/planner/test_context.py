"""The planner and `cp`: when it is tried, which algorithm is picked, and what causal attention costs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from autopar import FakeMesh, Strategy
from autopar.ir.geometry import Grid
from autopar.ir.layout import Axis, Factor, Role
from autopar.ops.sharded_masks import sharded_mask
from autopar.planner.search.space import SearchSpace


class Attention(nn.Module):
    def __init__(self, key_heads, causal):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(64, 128 * count) for count in (32, key_heads, key_heads))
        self.causal = causal

    def forward(self, x):
        q, k, v = (each(x).unflatten(-1, (-1, 128)).transpose(1, 2) for each in self.projections)
        return F.scaled_dot_product_attention(q, k, v, is_causal=self.causal, enable_gqa=True).sum()


def planned(mesh, samples, length, key_heads=8, causal=True):
    with torch.device("meta"):
        model, x = Attention(key_heads, causal), torch.empty(samples, length, 64)
    return autopar.compile(model, mesh, cluster="h100", strategy=Strategy(param_dtype=torch.bfloat16)).prepare(x)


@pytest.mark.parametrize(
    ("ranks", "key_heads", "kind"), [(8, 32, "all_to_all"), (8, 1, "all_gather"), (64, 8, "all_gather")]
)
def test_the_cheaper_algorithm_is_picked(ranks, key_heads, kind):
    plan = planned(FakeMesh(cp=ranks), 1, 65536, key_heads)
    assert {each.kind for each in plan.collectives if each.phase == "forward" and each.bytes > 2**20} == {kind}


def test_causal_attention_costs_half_and_scales_with_the_ranks():
    seconds = [
        planned(FakeMesh(cp=ranks), 1, 2**19, 1, causal).cost.compute_seconds
        for ranks, causal in ((1, True), (64, True), (64, False))
    ]
    assert seconds[1] == pytest.approx(seconds[0] / 64, rel=0.05)
    assert seconds[1] == pytest.approx(seconds[2] / 2, rel=0.05)


@pytest.mark.parametrize("length", [4096, 4099])
def test_ranks_compute_equally_many_scores(length):
    grid, scores = Grid((Axis("cp", 4, Role.CONTEXT),)), []
    for rank in range(4):
        runs = grid.runs(Factor(length, mirrored=True), (0,), (rank,))
        shape = 1, 1, sum(stop - start for start, stop in runs), 8
        mask = sharded_mask(torch.empty(0), [], [], [], (None, 0), -torch.inf, torch.float32, shape, length, runs)
        parts = [part for tile in mask.tiles for part in mask.parts(tile)]
        assert not any(part.biased for part in parts)
        areas = ((x.queries.stop - x.queries.start) * (x.keys.stop - x.keys.start) / (1 + x.causal) for x in parts)
        scores.append(sum(areas))
    assert scores == pytest.approx([length**2 / 2 / 4] * 4, rel=0.01)


@pytest.mark.parametrize(
    ("samples", "length", "tried"), [(64, 8192, False), (2, 64, False), (2, 8192, True), (64, 2**17, True)]
)
def test_it_is_tried_only_where_it_can_pay(samples, length, tried, monkeypatch):
    meshes, candidates = [], SearchSpace.mesh_candidates

    def recorded(self):
        found = candidates(self)
        meshes.extend(each.context.mesh for each in found)
        return found

    monkeypatch.setattr(SearchSpace, "mesh_candidates", recorded)
    planned(FakeMesh(64), samples, length)
    assert any("cp" in mesh.dim_names for mesh in meshes) == tried


def test_a_million_tokens_from_a_bare_count(tmp_path):
    from transformers import AutoConfig, LlamaForCausalLM

    from tests.test_docs import ROOT

    with torch.device("meta"):
        model = LlamaForCausalLM(AutoConfig.from_pretrained(ROOT / "examples/configs/llama3-8b", use_cache=False))
        ids = torch.zeros(1, 2**20, dtype=torch.long)
    model = autopar.compile(model, FakeMesh(128), cluster="h100", strategy=Strategy(param_dtype=torch.bfloat16))
    plan = model.prepare(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids)
    # Six operations a weight and token, and seven matmuls over half of the scores in each of 32 layers of width 4,096.
    operations = 6 * 7.5e9 * 2**20 + 7 * 2**40 * 4096 * 32
    assert plan.mesh.size("cp") >= 16 and plan.cost.peak_bytes <= plan.cost.memory_limit
    assert operations / (plan.cost.step_seconds * 128 * 989e12) == pytest.approx(plan.cost.utilisation, rel=0.02)
    assert plan.cost.utilisation > 0.25
    plan.save(tmp_path / "plan.json")
    assert autopar.Plan.load(tmp_path / "plan.json").decisions == plan.decisions

"""Plans for mixtures of experts, and what a plan says of the work that it repeats."""

import pytest
import torch
import transformers
from torch import nn

import autopar
from autopar import FakeMesh, Strategy


def plan_mixtral(mesh, samples, **fields):
    config = transformers.MixtralConfig(num_hidden_layers=2, vocab_size=1024)
    with torch.device("meta"):
        model, ids = transformers.MixtralForCausalLM(config), torch.zeros(samples, 2048, dtype=torch.long)
    strategy = Strategy(param_dtype=torch.bfloat16, **fields)
    return autopar.compile(model, mesh, strategy=strategy, cluster="h100").prepare(input_ids=ids, labels=ids)


def test_a_ranks_compute_does_not_grow_with_the_data_ranks():
    few, many = (plan_mixtral(FakeMesh(dp=dp), dp, zero=3, recompute=False) for dp in (2, 64))
    assert many.cost.compute_seconds == pytest.approx(few.cost.compute_seconds, rel=0.05)
    assert many.repeated == ()


def test_a_device_count_gets_ep_where_weights_outweigh_tokens():
    plan = plan_mixtral(FakeMesh(8), 8)
    assert plan.mesh.size("ep") > 1
    assert plan.cost.step_seconds < plan_mixtral(FakeMesh(dp=8), 8).cost.step_seconds
    assert all(each.step_seconds >= plan.cost.step_seconds for each in plan.runners_up if each.fits)


class SortsByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(64, 4), nn.Parameter(torch.randn(4, 64, 512))

    def forward(self, x):
        chosen, order = self.router(x).argmax(-1).sort()
        ends = torch.searchsorted(chosen, torch.arange(1, 5), out_int32=True)
        return nn.functional.grouped_mm(x[order], self.experts, offs=ends).float().square().mean()


def test_repeated_work_is_named_with_its_cause(tmp_path):
    plan = autopar.compile(SortsByHand().bfloat16(), FakeMesh(dp=4)).prepare(torch.randn(256, 64).bfloat16())
    assert sum(each.share for each in plan.repeated) > 0.6
    assert "along dp: aten._grouped_mm.default" in plan.explain() and "needs all samples at once" in plan.explain()
    plan.save(tmp_path / "plan.json")
    assert autopar.Plan.load(tmp_path / "plan.json").repeated == plan.repeated


def test_one_sample_is_named_as_the_cause():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    plan = autopar.compile(model, FakeMesh(dp=2), loss_fn=lambda y, _: y.sum()).prepare(torch.randn(1, 8))
    assert "because the batch has one sample" in plan.explain()

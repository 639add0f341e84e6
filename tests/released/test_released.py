"""Files that released versions wrote, one folder a commit, keep opening whole. Never write them anew."""

import json
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import autopar
from tests.ranks import run_ranks
from tests.reference import whole

FILES = Path(__file__).with_name("bbc647b")


def build(seed):
    torch.manual_seed(seed)
    first = [nn.Linear(6, 10), nn.GELU(), nn.Linear(10, 6), nn.LayerNorm(6)]
    return nn.Sequential(*first, nn.Linear(6, 10), nn.GELU(), nn.Linear(10, 3)).double()


def replay(steps):
    """The training behind the checkpoint, in plain PyTorch on one device."""
    model = build(0)
    x, target = torch.randn(8, 6).double(), torch.randint(3, (8,))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(steps):
        cross_entropy(model(x), target).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer, x, target


def test_the_checkpoint_holds_the_whole_run():
    expected, expected_optimizer, *_ = replay(3)
    random, model = torch.get_rng_state(), build(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5.0)
    assert autopar.load(FILES / "checkpoint", model, optimizer) == {"step": 3}
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-12)
    assert_close(optimizer.state_dict()["state"], expected_optimizer.state_dict()["state"], rtol=0, atol=1e-12)
    assert optimizer.state_dict()["param_groups"] == expected_optimizer.state_dict()["param_groups"]
    assert torch.equal(torch.get_rng_state(), random)


def resume(make_mesh, **options):
    expected, _, x, target = replay(4)
    model = autopar.compile(build(1), make_mesh(), loss_fn=cross_entropy, **options)
    optimizer = torch.optim.AdamW(model.parameters())
    autopar.load(FILES / "checkpoint", model, optimizer)
    model.step(x, target=target)
    optimizer.step()
    found = {name: whole(tensor) for name, tensor in model.state_dict().items()}
    assert_close(found, dict(expected.state_dict()), rtol=0, atol=1e-10)
    return model


def resume_on_real_ranks():
    resume(lambda: autopar.ProcessMesh(tp=2))


def test_the_checkpoint_resumes_on_real_ranks():
    run_ranks(resume_on_real_ranks, 2)


def test_the_plan_runs_with_its_mesh_stages_strategy_and_layouts():
    saved = json.loads((FILES / "plan.json").read_text())
    model = resume(lambda: autopar.FakeMesh(pp=2, dp=2, tp=2), plan=FILES / "plan.json")
    plan, stored = model.plan, model.compiler.weights.storage
    assert plan.mesh == autopar.FakeMesh(pp=2, dp=2, tp=2) and dict(plan.stages) == saved["stages"]
    assert plan.strategy == autopar.Strategy(**saved["strategy"])
    for name, parameter in saved["decisions"]["parameters"].items():
        assert list(plan.tensors[name].spec) == saved["tensors"][name]["spec"]
        assert (list(stored[name].layout), list(stored[name].holders)) == (parameter["storage"], parameter["holders"])


def test_a_plan_runs_in_which_ep_and_cp_were_free_names():
    model = resume(lambda: autopar.FakeMesh(ep=2, cp=2), plan=FILES / "plan-free-names.json")
    assert model.plan.tensors["0.weight"].spec == ("ep", "cp")


def test_the_cluster_keeps_every_figure():
    saved = json.loads((FILES / "cluster.json").read_text())
    del saved["version"]
    found = autopar.Cluster.resolve(FILES / "cluster.json").model_dump(mode="json")
    assert {field: found[field] for field in saved} == saved

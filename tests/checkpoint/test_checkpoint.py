"""Checkpoints against an unbroken run on one device. The layouts are drawn here, so that every kind occurs."""

import copy
import json
import os
import random
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import DeviceMesh
from torch.testing import assert_close

from autopar.checkpoint import full_state_dict, load, save
from autopar.errors import CheckpointError
from autopar.ir.layout import REPLICATED, Factor, axes_of
from autopar.ir.mesh import FakeMesh
from autopar.ir.storage import Storage
from autopar.parameters.sharded import as_parameter, local_part, relayout
from tests.ranks import RankError, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*in a single process")


class Laid(nn.Module):
    """Stands in for a compiled model: it cuts the parameters, at once or (`deferred`) when `materialize` is called."""

    def __init__(self, module, mesh, deferred=False):
        super().__init__()
        self.module, self.mesh, self.fills, self.deferred = module, mesh, [], True
        self.device_mesh = DeviceMesh("cpu", torch.arange(mesh.size()).view(mesh.shape), mesh_dim_names=mesh.dim_names)
        self.values, wrapped = {}, {}
        for name, whole in list(module.named_parameters(remove_duplicate=False)):
            if whole not in wrapped:
                dims, stages = tuple((Factor(size),) for size in whole.shape), tuple(range(mesh.size("pp")))
                everywhere = Storage(mesh, dims, (REPLICATED,) * len(axes_of(mesh)), stages)
                wrapped[whole] = as_parameter(whole.to("meta"), everywhere, self.device_mesh, whole.requires_grad)
                self.values[name] = whole
            owner, _, leaf = name.rpartition(".")
            setattr(module.get_submodule(owner), leaf, wrapped[whole])
        self.named_parameters, self.state_dict = module.named_parameters, module.state_dict
        self.load_state_dict = module.load_state_dict
        if not deferred:
            self.materialize()

    def storage(self, index, shape):
        dims = tuple((Factor(size // 3, (2, 1)) if size % 3 == 0 else Factor(size),) for size in shape)
        cuts = [(index + axis) % (len(shape) + 1) - 1 for axis in range(len(axes_of(self.mesh)) - 1)]
        stages = range(self.mesh.size("pp"))
        return Storage(self.mesh, dims, (*cuts, REPLICATED), (stages[index % len(stages)],) if index else tuple(stages))

    def defer(self, fill, names):
        if self.deferred:
            self.fills.append(fill)
            self.values |= {
                name: torch.full_like(self.values[name], torch.nan) for name in names if name in self.values
            }
        return self.deferred

    def materialize(self):
        if self.deferred:
            self.deferred = False
            for index, (name, parameter) in enumerate(self.named_parameters()):
                storage = self.storage(index, parameter.shape)
                relayout(parameter, local_part(self.values[name], storage, dist.get_rank()), storage, self.device_mesh)
            for fill in self.fills:
                fill()


class Net(nn.Module):
    def __init__(self, seed, width=7):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.fused = nn.Embedding(13, width), nn.Linear(width, 12)
        self.norm, self.narrow, self.head = nn.BatchNorm1d(5), nn.Linear(1, 1), nn.Linear(width, 13)
        self.scale, self.empty = nn.Parameter(torch.randn(())), nn.Parameter(torch.empty(0, 2), requires_grad=False)
        self.head.weight, self.note = self.embedding.weight, seed
        self.double()

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


OPTIMIZERS = {
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=0.1, fused=True),
    "nadam": lambda groups: torch.optim.NAdam(groups, lr=0.1, foreach=True),
    "adafactor": lambda groups: torch.optim.Adafactor(groups, lr=0.1),
}


class Run:
    """Training whose gradients depend on the weights and on all three generators."""

    def __init__(self, model, kind="adamw"):
        parameters = list(model.parameters())
        self.model, self.optimizer = model, OPTIMIZERS[kind]([{"params": parameters[:3]}, {"params": parameters[3:]}])
        self.extra = {"scheduler": torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5), "step": 0}

    def until(self, last):
        getattr(self.model, "materialize", lambda: None)()
        while self.extra["step"] < last:
            for parameter in self.model.parameters():
                if parameter.requires_grad:
                    noise = torch.randn(parameter.shape, dtype=torch.float64) * random.random() * np.random.rand()
                    parameter.grad = parameter.detach().sin() + noise
            next(self.model.buffers()).add_(1)
            self.optimizer.step()
            self.extra["scheduler"].step()
            self.extra["step"] += 1
        return full_state_dict(self.model)

    def save(self, path):
        save(path, self.model, self.optimizer, self.extra)

    def load(self, path):
        load(path, self.model, self.optimizer, self.extra)
        return self


def start(kind="adamw", mesh=None):
    random.seed(0), np.random.seed(0)
    return Run(Laid(Net(0), mesh) if mesh else Net(0), kind)


def train_and_save(folder):
    for kind in OPTIMIZERS:
        run = start(kind, FakeMesh(pp=2, tp=2))
        state = run.until(3)
        run.save(folder / kind)
    dcp.save(run.model.state_dict(), checkpoint_id=folder / "stock")
    pending = dcp.async_save({"model": run.model.state_dict()}, checkpoint_id=folder / "staged")
    run.model.module.fused.weight.data.neg_()
    pending.result()
    load(folder / "staged", run.model, strict=False)
    save(folder / "apart", run.model, extra={"place": dist.get_rank(), "epoch": 2})
    assert load(folder / "apart", run.model) == {"place": dist.get_rank(), "epoch": 2}
    return state, full_state_dict(run.model, torch.bfloat16)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, run_ranks(train_and_save, 4, folder)


def resume(folder):
    mesh, results = FakeMesh(dp=3), {}
    for kind in OPTIMIZERS:
        for deferred in (False, True):
            run = Run(Laid(Net(1), mesh, deferred), kind).load(folder / kind)
            assert run.extra["step"] == 3 and run.optimizer.param_groups[0]["lr"] == 0.05
            results[kind, deferred] = run.until(6)
    model = Laid(Net(1), mesh)
    state = model.state_dict()
    dcp.load(state, checkpoint_id=folder / "stock")
    model.load_state_dict(state)
    with pytest.warns(UserWarning, match="'place' differed"):
        assert load(folder / "apart", Laid(Net(1), mesh), extra={"place": None})["place"] == 0
    return results, full_state_dict(model)


def test_a_run_resumes_on_another_mesh_and_on_one_device(saved):
    results, through_stock = run_ranks(resume, 3, saved[0])[0]
    for kind in OPTIMIZERS:
        unbroken = start(kind).until(6)
        assert_close(Run(Net(1), kind).load(saved[0] / kind).until(6), unbroken)
        assert_close(results[kind, False], unbroken)
        assert_close(results[kind, True], unbroken)
    assert_close(through_stock, start("adafactor").until(3))


def test_full_state_dict_is_whole_on_rank_0_and_keeps_ties(saved):
    (state, narrow), *others = saved[1]
    assert_close(state, start("adafactor").until(3))
    assert state["head.weight"] is state["embedding.weight"] and others == [({}, {})] * 3
    assert narrow["scale"].dtype == torch.bfloat16 and narrow["norm.num_batches_tracked"].dtype == torch.int64
    model = Net(0)
    full_state_dict(model)["fused.bias"].zero_()
    assert model.fused.bias.all()


def test_stock_tools_and_autopar_read_each_other(saved, tmp_path):
    run = start("adafactor")
    expected = run.until(3)
    dcp_to_torch_save(saved[0] / "adafactor", tmp_path / "all.pt")
    converted = torch.load(tmp_path / "all.pt")
    assert_close(converted["model"], expected)
    assert_close(converted["optimizer"]["state"]["fused.weight"], run.optimizer.state[run.model.fused.weight])
    assert converted["extra"]["step"] == 3
    expected.pop("_extra_state")  # stock tools look for each of its items
    state = {name: torch.zeros_like(value) for name, value in expected.items()}
    dcp.load({"model": state}, checkpoint_id=saved[0] / "adafactor")
    assert_close(state, expected)
    model = Net(1)
    load(saved[0] / "stock", model, strict=False)
    assert_close({name: model.state_dict()[name] for name in expected}, expected)


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def newer(file):
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 99}))


DAMAGE = [
    ("*__1_0.distcp", flip, "__1_0.distcp' is damaged"),
    ("*__2_0.distcp", lambda file: os.truncate(file, 100), "__2_0.distcp' has 100 of"),
    ("*__3_0.distcp", Path.unlink, "__3_0.distcp' is missing"),
    (".metadata", flip, "'.metadata' is damaged"),
    (".metadata", Path.unlink, "neither '.metadata'"),
    ("*.json", lambda file: os.truncate(file, 10), "json' is damaged"),
    ("*.json", Path.unlink, "json' is missing"),
    ("*.json", newer, "version 99"),
]


def refused(run, path, message, **replaced):
    def snapshot():
        tensors = [getattr(each, "local", each).clone() for each in run.model.parameters()]
        return tensors, run.optimizer.param_groups[0]["lr"], run.extra["step"], torch.get_rng_state()

    before = snapshot()
    with pytest.raises(CheckpointError, match=message):
        load(path, **{"model": run.model, "optimizer": run.optimizer, "extra": run.extra} | replaced)
    assert_close(snapshot(), before, rtol=0, atol=0)


def refuse_on_all_ranks(good, folder):
    run = Run(Laid(Net(1), FakeMesh(tp=2)))
    for index, (_, _, message) in enumerate(DAMAGE):
        refused(run, folder / str(index), message)
    refused(run, folder / "absent" if dist.get_rank() else good, "on rank 1: it does not exist")
    with pytest.raises(CheckpointError, match=r"on rank 1: extra\['bad'\] cannot be pickled"):
        save(folder / "new", run.model, extra={"bad": (lambda: 0) if dist.get_rank() else 0})
    with pytest.raises(CheckpointError, match="shared file system"):
        save(folder / f"own{dist.get_rank()}", run.model)
    save(folder / "new", run.model)
    before = sorted(os.listdir(folder / "new")) if dist.get_rank() == 0 else None
    full = mock.Mock(side_effect=OSError("No space left") if dist.get_rank() else None)
    with mock.patch("os.fsync", full), pytest.raises(CheckpointError, match="rank 1: No space left"):
        save(folder / "new", run.model, run.optimizer)
    load(folder / "new", run.model)
    assert dist.get_rank() or sorted(os.listdir(folder / "new")) == [name for name in before if "draft" not in name]


def test_damage_is_refused_by_name_on_every_rank(saved, tmp_path):
    for index, (pattern, damage, _) in enumerate(DAMAGE):
        damage(next(shutil.copytree(saved[0] / "adamw", tmp_path / str(index)).glob(pattern)))
    run_ranks(refuse_on_all_ranks, 2, saved[0] / "adamw", tmp_path)


def test_a_mismatch_is_refused_by_name(saved):
    path, run = saved[0] / "adamw", Run(Net(1))
    refused(Run(Net(1, width=8)), path, r"'embedding.weight' has shape \(13, 7\)")
    refused(Run(Net(1), "nadam"), path, "AdamW, not of NAdam")
    refused(run, path, "2 parameter groups, not 1", optimizer=torch.optim.AdamW(run.model.parameters()))
    groups = [{"params": [run.model.scale]}, {"params": [run.model.head.bias]}]
    refused(run, path, "group 0 differs in 'embedding.weight'", optimizer=torch.optim.AdamW(groups))
    refused(run, path, "no state for 'loader'", extra={"loader": 0})
    refused(run, path, r"extra\['step'\] does not take", extra={"step": torch.Generator()})
    refused(run, path, "another model", model=nn.Linear(2, 2), optimizer=None, strict=False)
    refused(run, path, "no memory", model=Net(0).to("meta"), optimizer=None)
    run.model.wide = run.model.narrow
    del run.model.narrow
    refused(run, path, "lacks 'wide.weight'.*no 'narrow.bias'", optimizer=None)
    loaded = load(path, run.model, strict=False)
    assert (loaded.missing_keys, loaded.unexpected_keys) == (
        ["wide.weight", "wide.bias"],
        ["narrow.bias", "narrow.weight"],
    )
    assert_close(run.model.fused.weight, start().until(3)["fused.weight"])


def test_untied_weights_do_not_load_into_tied_ones(tmp_path):
    model = Net(0)
    model.head.weight = copy.deepcopy(model.head.weight)
    save(tmp_path, model)
    load(tmp_path, Net(1))
    model.head.weight.data[-1, -1] += 1
    save(tmp_path, model)
    with pytest.raises(CheckpointError, match=r"ties 'embedding\.weight' to 'head\.weight'"):
        load(tmp_path, Net(1))


def test_extra_is_restored_in_place(tmp_path):
    def make(seed):
        model, outsider = Net(seed), nn.Parameter(torch.ones(2))
        average = torch.optim.swa_utils.AveragedModel(model)
        optimizers = [torch.optim.Adam([model.scale]), torch.optim.SGD([model.head.bias, outsider], 0.1, 0.9)]
        generator, best = torch.Generator().manual_seed(seed), torch.tensor(float(seed))
        return model, optimizers, {"average": average, "generator": generator, "log": {seed: []}, "best": best}

    model, optimizers, extra = make(0)
    for optimizer in optimizers:
        sum(each.sum() for each in optimizer.param_groups[0]["params"]).backward()
        optimizer.step()
    save(tmp_path, model, optimizers, extra)
    other, other_optimizers, restored = make(1)
    load(tmp_path, other, other_optimizers, dict(restored))
    assert_close(restored["average"].state_dict(), extra["average"].state_dict())
    assert torch.equal(restored["generator"].get_state(), extra["generator"].get_state())
    assert restored["log"] == {0: []} and restored["best"] == 0
    assert_close(*([each.state_dict()["state"] for each in both] for both in (optimizers, other_optimizers)))


def save_until_killed(folder, calls):
    """Dies at the given one of the calls that make a save durable or visible."""

    def counted(function):
        def call(*args, **kwargs):
            if next(countdown) == calls:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return call

    countdown = iter(range(1000))
    with mock.patch.multiple(os, **{name: counted(getattr(os, name)) for name in ("fsync", "replace", "unlink")}):
        save(folder, Net(1), extra={"seed": 1})


def test_a_save_killed_at_any_point_leaves_one_whole_checkpoint(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    seeds = []
    for calls in range(100):
        save(tmp_path, Net(0), extra={"seed": 0})
        assert len([name for name in os.listdir(tmp_path) if name != ".lock"]) == 4  # what the last one left is gone
        try:
            run_ranks(save_until_killed, 1, tmp_path, calls)
            break
        except RankError as error:
            assert "died" in str(error)
        model = Net(2)
        seeds.append(load(tmp_path, model)["seed"])
        assert_close(model.state_dict(), Net(seeds[-1]).state_dict())
    assert seeds == sorted(seeds) and set(seeds) == {0, 1}


def save_a_plain_model(folder):
    for _ in range(3):
        save(folder, Net(0))


def test_ranks_that_each_save_a_plain_model_take_turns(tmp_path):
    run_ranks(save_a_plain_model, 3, tmp_path)
    model = Net(1)
    load(tmp_path, model)
    assert_close(model.state_dict(), Net(0).state_dict())

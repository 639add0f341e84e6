"""Saves and loads of one folder at once, and ranks that are given different ones."""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import autopar
from autopar.checkpoint import folder as folders
from autopar.checkpoint import locks
from autopar.errors import CheckpointError
from tests.ranks import RankError, run_ranks
from tests.reference import whole

pytestmark = pytest.mark.filterwarnings("ignore:.*in a single process")
ROUNDS = 8


def filled(value):
    """Every weight has one value, so a mixture of two checkpoints shows."""
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return model


def values_in(model):
    return {value for parameter in model.parameters() for value in whole(parameter).flatten().tolist()}


def sharded(model):
    strategy = autopar.Strategy(zero=3)
    model = autopar.compile(model, autopar.ProcessMesh(dp=2), loss_fn=nn.functional.mse_loss, strategy=strategy)
    model.prepare(torch.ones(2, 4), target=torch.ones(2, 4))
    return model


def save_and_load(folder, value, wrap=lambda model: model):
    model, other = wrap(filled(value)), wrap(filled(0))
    for _ in range(ROUNDS):
        autopar.save(folder, model, extra={"value": value})
        saved = autopar.load(folder, other)["value"]
        assert values_in(other) == {saved}


def assert_one_checkpoint_after_a_save(folder):
    autopar.save(folder, filled(9))
    assert sorted(file.suffix or file.name for file in folder.iterdir()) == [".distcp", ".json", ".lock", ".metadata"]


def test_threads_take_turns(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(save_and_load, [tmp_path] * 3, (1, 2, 3)))
    assert_one_checkpoint_after_a_save(tmp_path)


def without_a_process_group(folder):
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    save_and_load(folder, rank + 1)


def test_processes_without_a_group_take_turns(tmp_path):
    run_ranks(without_a_process_group, 3, tmp_path)
    assert_one_checkpoint_after_a_save(tmp_path)


def job(folder, value):
    def wrap(model):
        model = sharded(model)
        (folder.parent / f"ready{value}").touch()
        while len(list(folder.parent.glob("ready*"))) < 2:
            time.sleep(0.01)
        return model

    save_and_load(folder, value, wrap)


def test_jobs_on_real_ranks_take_turns(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda value: run_ranks(job, 2, tmp_path / "run", value), (1, 2)))
    assert_one_checkpoint_after_a_save(tmp_path / "run")


def die_while_saving(folder):
    with mock.patch.object(folders, "_commit", lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
        autopar.save(folder, filled(2))


def test_a_killed_saver_leaves_no_lock(tmp_path, monkeypatch):
    autopar.save(tmp_path, filled(1))
    with pytest.raises(RankError, match="died"):
        run_ranks(die_while_saving, 1, tmp_path)
    autopar.load(tmp_path, model := filled(0))
    assert values_in(model) == {1}
    monkeypatch.setattr(locks, "LONGEST_WAIT", 0.0)
    assert_one_checkpoint_after_a_save(tmp_path)


def test_a_saver_that_never_ends_is_not_awaited_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LONGEST_WAIT", 0.2)
    with locks.FileLock(tmp_path / ".lock"), pytest.raises(CheckpointError, match="another save"):
        autopar.save(tmp_path, filled(1))


def test_a_save_within_a_save_leaves_a_whole_checkpoint(tmp_path):
    """As when a signal handler saves. It is tried before each step that changes what is on the disk."""

    def interrupted(function):
        def call(*args, **kwargs):
            if next(countdown) == calls:
                autopar.save(tmp_path, filled(3))
                seen.append(calls)
            return function(*args, **kwargs)

        return call

    seen = []
    for calls in range(100):
        autopar.save(tmp_path, filled(1))
        countdown = iter(range(1000))
        with mock.patch.multiple(os, **{name: interrupted(getattr(os, name)) for name in ("fsync", "replace")}):
            try:
                autopar.save(tmp_path, filled(2))
            except CheckpointError:
                assert calls in seen
        autopar.load(tmp_path, model := filled(0))
        assert values_in(model) == ({3} if calls in seen else {2})
        if calls not in seen:
            break
    assert len(seen) > 3


def deferred():
    with autopar.deferred_init():
        model = filled(0)
    return autopar.compile(model, autopar.FakeMesh(dp=2))


def test_a_deferred_load_keeps_its_checkpoint_through_later_saves(tmp_path):
    autopar.save(tmp_path, filled(1))
    autopar.load(tmp_path, model := deferred())
    for value in (2, 3):
        autopar.save(tmp_path, filled(value))
    model.materialize()
    assert values_in(model) == {1}
    assert_one_checkpoint_after_a_save(tmp_path)


def test_a_deferred_load_refuses_safetensors_that_were_rewritten(tmp_path):
    save_file(filled(1).state_dict(), tmp_path / "model.safetensors")
    autopar.load(tmp_path, model := deferred())
    save_file(filled(2).state_dict(), tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="rewritten"):
        model.materialize()


def load_different_folders(root):
    model, rank = sharded(filled(0)), dist.get_rank()
    for kind in ("own", "published"):
        extra = {"value": 0} if kind == "own" else {}
        with pytest.raises(CheckpointError, match=f"{kind}1.*rank 1 a different one.*{kind}2"):
            autopar.load(root / f"{kind}{rank + 1}", model, extra=extra)
        assert values_in(model) == {0} and extra.get("value", 0) == 0
    with pytest.raises(CheckpointError, match="a different one"):
        autopar.load(root / ("own1", "published1")[rank], model)
    with pytest.raises(CheckpointError, match=r"on rank 1: .* is damaged"):
        autopar.load(root / ("own1", "damaged")[rank], model)
    optimizer = torch.optim.SGD(model.parameters()) if rank else None
    for call in (autopar.load, autopar.save):
        with pytest.raises(CheckpointError, match="rank 1 passes 'model', 'optimizer'"):
            call(root / "own1", model, optimizer)
    with pytest.raises(CheckpointError, match="not the folder that rank 0 sees"):
        autopar.save(root / f"own{rank + 1}", model)
    with pytest.raises(CheckpointError, match="Pass the compiled model as the model"):
        autopar.save(root / "own1", filled(5), extra={"student": model})
    assert values_in(model) == {0}
    for kind, value in (("own", 1), ("published", 2)):
        autopar.load(root / (f"{kind}{value}", f"{kind}-copy")[rank], model)
        assert values_in(model) == {value}


def test_all_ranks_take_the_same_checkpoint_or_raise(tmp_path):
    for value in (1, 2):
        autopar.save(tmp_path / f"own{value}", filled(value), extra={"value": value})
        (tmp_path / f"published{value}").mkdir()
        save_file(filled(value).state_dict(), tmp_path / f"published{value}" / "model.safetensors")
    for source, copy in {"own1": "own-copy", "published2": "published-copy"}.items():
        shutil.copytree(tmp_path / source, tmp_path / copy)
    data = next(shutil.copytree(tmp_path / "own1", tmp_path / "damaged").glob("*.distcp"))
    data.write_bytes(data.read_bytes()[::-1])
    run_ranks(load_different_folders, 2, tmp_path)

import multiprocessing
import os
import re
import shlex
import subprocess
import sys
import time

import pytest
import torch

import autopar as library
import tests.ranks  # noqa: F401  (it tells the fork server what to import)
from tests.cli import toys
from tests.cli.commands import TOYS, autopar, refusal

RUN = f"run {TOYS}:plain --steps 3 --optimizer sgd --lr 0.5 --seed 3"


@pytest.fixture(autouse=True)
def one_fork_server(monkeypatch):
    monkeypatch.setattr(multiprocessing.get_context("forkserver"), "set_forkserver_preload", lambda modules: None)


@pytest.fixture(scope="module")
def one_device():
    torch.manual_seed(3)
    model, batch = toys.plain()
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(6):
        (loss := model(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


def losses(out):
    assert out.count("step time") == 1
    return pytest.approx([float(loss) for loss in re.findall(r"step \d  loss (\S+)", out)], abs=2e-6)


@pytest.mark.parametrize("flags", ["--mesh pp=2,dp=2 --fake", "--mesh pp=2", "--mesh dp=2 --inputs local"])
def test_a_run_follows_one_device(flags, one_device):
    assert one_device[:3] == losses(autopar(f"{RUN} {flags}"))
    assert not multiprocessing.active_children()


def test_a_run_goes_on_from_its_checkpoint(one_device, tmp_path):
    autopar(f"{RUN} --mesh dp=2 --fake --save {tmp_path}/checkpoint")
    assert one_device[3:] == losses(autopar(f"{RUN} --mesh tp=2 --fake --load {tmp_path}/checkpoint"))


def test_under_torchrun(one_device):
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    line = shlex.split(f"{torchrun} -m autopar {RUN} --mesh dp=2")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([sys.executable, *line], capture_output=True, text=True, timeout=200, env=environment)
    assert done.returncode == 0, done.stderr
    assert one_device[:3] == losses(done.stdout)


@pytest.mark.parametrize(("how", "cause"), [("raises", "KeyError: 'no such data'"), ("killed", "SIGKILL")])
def test_one_rank_fails(how, cause):
    message = refusal(f"run {TOYS}:failing --set how={how} --mesh dp=2")
    assert "Rank 1 " in message and cause in message
    assert not multiprocessing.active_children()


def test_ranks_end_when_the_launcher_is_killed(tmp_path):
    line = shlex.split(f"-m autopar run {TOYS}:reporting --set folder={tmp_path} --mesh dp=2 --steps 100000000")
    with subprocess.Popen([sys.executable, *line], stdout=subprocess.PIPE, text=True) as launcher:
        try:
            assert any(text.startswith("step") for text in launcher.stdout)
        finally:
            launcher.kill()
    ranks = [int(file.name) for file in tmp_path.iterdir()]
    assert len(ranks) == 2
    deadline = time.monotonic() + 30
    while any(map(_runs, ranks)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def _runs(process):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(process)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


@pytest.mark.skipif(os.environ.get("AUTOPAR_SLOW") != "1", reason="set AUTOPAR_SLOW=1")
def test_calibrate_writes_a_cluster(tmp_path):
    assert "within a host" in autopar(f"calibrate -o {tmp_path}/here.json")
    assert library.Cluster.load(tmp_path / "here.json").measured

"""One rank fails: the other stops with a message, whoever started the process group. And a launch on two nodes."""

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import autopar
from autopar import ProcessMesh
from tests.ranks import run_ranks
from tests.script import Launch, assert_alike, batch, compiled, language, sgd, step_both, train_both

# The launch's own process group waits for minutes, so these cases pass only if the mesh's timeout holds.
on_two_ranks = Launch(2)
TIMEOUT = 1.5


def impatient(model, step, attempt):
    """Compiles at leisure, and then sets a short timeout: it is the process's, and the latest compile's holds."""
    step(model)
    autopar.compile(torch.nn.Linear(1, 1), init_device_mesh("cpu", (2,)), timeout=TIMEOUT + attempt / 100)
    step(model)
    dist.barrier()
    return model


@on_two_ranks
def a_rank_runs_out_of_data_or_raises_in_its_own_code():
    for attempt, call in enumerate([lambda m: m.step(*batch()), lambda m: m.head.weight.grad.norm()]):
        model = impatient(compiled(language(), ProcessMesh(dp=2), zero=3), lambda m: m.step(*batch()), attempt)
        if dist.get_rank() == 0:
            with pytest.raises(autopar.Error, match="run out of data"):
                call(model)
        dist.barrier()


class Untraceable(torch.nn.Linear):
    def forward(self, x):
        assert dist.get_rank() == 0, "no such file"
        return super().forward(x).sum()


@on_two_ranks
def a_rank_raises_in_tracing():
    with pytest.raises(autopar.Error, match="no such file"):
        compiled(Untraceable(2, 2), ProcessMesh(dp=2)).step(torch.ones(2, 2))


@on_two_ranks
def a_rank_raises_in_a_step():
    model = impatient(compiled(language(), ProcessMesh(pp=2)), lambda m: m.step(*batch()), 2)
    ids, labels = batch()
    with pytest.raises(autopar.Error, match=["Rank 0 failed.*IndexError", "Rank 1 gave up"][dist.get_rank()]):
        model.step(ids + 100, labels)  # only the first stage looks them up
    dist.barrier()
    # What the failed step left on its way must not reach the next.
    model.zero_grad()
    step_both(model, reference := language(), *batch(seed=1))
    assert_alike(model, reference)


@pytest.mark.parametrize("case", on_two_ranks)
def test_on_two_ranks(case):
    on_two_ranks.check(case)


@torch.library.custom_op("failures::trouble", mutates_args=())
def trouble(x: torch.Tensor) -> torch.Tensor:
    if troubles and dist.get_rank() == 0:
        troubles.pop()()
    return x.clone()


troubles = []
trouble.register_fake(torch.empty_like)
autopar.register_rule("failures::trouble", "... -> ...")


class Troubled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(trouble(x)).square().mean()


def interrupted_and_saved(folder):
    def raises():
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, x = compiled(Troubled(4, 4), ProcessMesh(dp=2), zero=3), torch.ones(4, 4)
    model.step(x)
    once = model.weight.grad.full_tensor()
    troubles.append(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) if dist.get_rank() == 0 else contextlib.nullcontext():
        model.step(x)
    assert torch.equal(model.weight.grad.full_tensor(), 2 * once)
    autopar.save(folder, model)
    # A second Ctrl-C does break off the step. The other rank then stops waiting at once.
    troubles.append(raises)
    with pytest.raises([KeyboardInterrupt, autopar.Error][dist.get_rank()]):
        model.step(x)
    autopar.save(folder, model)


def test_ranks_can_save_after_ctrl_c(tmp_path):
    run_ranks(interrupted_and_saved, 2, tmp_path / "saved")  # in a fraction of the mesh's timeout


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def train_until_killed(rank, port, pipe):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    model = compiled(language(), ProcessMesh(tp=2, timeout=60))
    try:
        for step in range(3):
            if (rank, step) == (1, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            model.step(*batch())
    except autopar.Error as error:
        pipe.send(str(error))


def test_a_rank_is_killed():
    context, port = multiprocessing.get_context("forkserver"), free_port()
    ours, theirs = context.Pipe()
    processes = [context.Process(target=train_until_killed, args=(rank, port, theirs)) for rank in range(2)]
    try:
        for process in processes:
            process.start()
        processes[0].join(120)
        assert processes[0].exitcode == 0 and ours.poll() and "died" in ours.recv()
    finally:
        for process in processes:
            process.kill()
            process.join()


def test_four_ranks_train_as_two_torchrun_nodes(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--redirects=2", f"--log-dir={tmp_path}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    options = {"cwd": Path(__file__).parents[2], "env": environment, "stdout": subprocess.PIPE, "text": True}
    nodes = [
        subprocess.Popen([*command, f"--node-rank={node}", "-m", __name__], stderr=subprocess.STDOUT, **options)
        for node in range(2)
    ]
    try:
        outputs = [node.communicate(timeout=240)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    errors = [log.read_text() for log in tmp_path.rglob("stderr.log")]  # of the ranks, without torchrun's own
    assert [(node.returncode, output.count("matches")) for node, output in zip(nodes, outputs)] == [(0, 2)] * 2, errors
    assert len(errors) == 4
    assert not any(noise in text for text in errors for noise in ("terminate called", "Traceback")), errors


if __name__ == "__main__":
    models = compiled(language(), ProcessMesh(pp=2, dp=2, timeout=200), zero=1, microbatches=2), language()
    train_both(*models, sgd(*models))
    print(f"rank {dist.get_rank()} matches one device")


def test_a_deep_pipeline_has_time_to_compile_its_stages_in_turn(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 16)
    meshes = ProcessMesh(pp=2, dp=8), ProcessMesh(pp=16), ProcessMesh(pp=16, timeout=5)
    assert [mesh.timeout for mesh in meshes] == [600, 1920, 5]

"""What the executor holds while it plays a table."""

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import autopar
from autopar.runtime.executor import StepExecutor
from autopar.runtime.gathering import Parameters


@pytest.mark.parametrize("schedule", ["1f1b", "vpp", "zb-h1", "zb-v"])
def test_sent_tensors_do_not_pile_up(schedule, monkeypatch):
    send, held = StepExecutor._send, []

    def counted(self, *args):
        send(self, *args)
        held.append(len(self._sending))

    monkeypatch.setattr(StepExecutor, "_send", counted)

    def most(microbatches):
        held.clear()
        strategy = autopar.Strategy(schedule=schedule, microbatches=microbatches, search="none")
        layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))
        model = autopar.compile(layers, autopar.FakeMesh(pp=3), loss_fn=lambda y, _: y.sum(), strategy=strategy)
        model.step(torch.ones(microbatches, 4))
        return max(held)

    assert most(48) == most(24)


def chain(mesh, layers=8, width=512, **strategy):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    return autopar.compile(model, mesh, loss_fn=lambda y, _: y.sum(), strategy=autopar.Strategy(**strategy))


@pytest.fixture
def gathered(monkeypatch):
    """After each read of a parameter: the bytes that are gathered, and how many gathers are running."""
    get, seen = Parameters.get, []

    def watched(self, name):
        tensor = get(self, name)
        seen.append((sum(x.nbytes for x in self.ready.values()), len(self._running)))
        return tensor

    monkeypatch.setattr(Parameters, "get", watched)
    return seen


def test_few_gathers_run_at_once(gathered):
    chain(autopar.FakeMesh(dp=2), zero=2).step(torch.ones(2, 512))
    assert max(running for _, running in gathered) == 2


@pytest.mark.parametrize("schedule", ["1f1b", "fthenb"])
def test_the_backward_pass_finds_the_last_layers_gathered(gathered, monkeypatch, schedule):
    gather, started = Parameters._gather, []
    monkeypatch.setattr(Parameters, "_gather", lambda *args: started.append(args[1]) or gather(*args))
    model = chain(autopar.FakeMesh(dp=2), zero=3, microbatches=2, schedule=schedule, recompute=False)
    model.step(torch.ones(512, 512))
    planned = [each for each in model.plan.collectives if each.kind == "all_gather"]
    assert len(started) == 2 * len(planned)
    reads = [each.weights for each in planned if each.phase == "backward"]
    assert any("7.weight" in each for each in reads) == (schedule == "fthenb")
    assert max(size for size, _ in gathered) <= model.plan.cost.memory[0].gathered


def test_pipelined_zero_3_keeps_two_chunks(gathered):
    layer, peaks = 4 * 513 * 512, {}
    for zero in 2, 3:
        gathered.clear()
        options = {"schedule": "vpp", "chunks": 4, "microbatches": 4, "search": "none"}
        model = chain(autopar.FakeMesh(pp=2, dp=2), zero=zero, **options)
        model.step(torch.ones(8, 512))
        peaks[zero] = max(size for size, _ in gathered)
        assert max(memory.gathered for memory in model.plan.cost.memory) == peaks[zero]
    assert peaks == {2: 4 * layer, 3: 2 * layer}


def test_all_shapes_share_one_set_of_gradient_buffers():
    model, alive = chain(autopar.FakeMesh(dp=2), layers=2, width=8, zero=0), []
    for rank in range(2, 8):  # each number of dimensions is a program of its own
        model.step(torch.ones(*[2] * (rank - 1), 8))
        storage = model.module[0].weight.grad.untyped_storage()
        alive.append(StorageWeakRef(storage))
        del storage
        model.zero_grad()
    assert model.compiles == 6 and len({ref.cdata for ref in alive if not ref.expired()}) == 1

"""What the executor holds while it plays a table."""

import pytest
import torch
from torch import nn

import autopar
from autopar.runtime.executor import Run


@pytest.mark.parametrize("schedule", ["1f1b", "vpp", "zb-h1", "zb-v"])
def test_sent_tensors_do_not_pile_up(schedule, monkeypatch):
    send, held = Run._send, []

    def counted(self, *args):
        send(self, *args)
        held.append(len(self._sending))

    monkeypatch.setattr(Run, "_send", counted)

    def most(microbatches):
        held.clear()
        strategy = autopar.Strategy(schedule=schedule, microbatches=microbatches, search="none")
        layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))
        model = autopar.compile(layers, autopar.FakeMesh(pp=3), loss_fn=lambda y, _: y.sum(), strategy=strategy)
        model.step(torch.ones(microbatches, 4))
        return max(held)

    assert most(48) == most(24)

"""A profile shows the modules and the model's own ranges, as one of eager mode would with a hook on each module."""

import pytest
import torch
from torch import nn
from torch.profiler import profile, record_function

import autopar
from autopar.runtime import executor


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        with record_function("widen"):
            x = self.up(x).erf()
        return self.down(x.sinh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.blocks(x).square().mean()


def ranges_around(run, op):
    with profile() as profiled:
        run()
    found = []
    for event in (each for each in profiled.events() if each.name.rstrip("_") == op):
        found.append([])
        while event := event.cpu_parent:
            found[-1].insert(0, event.name)
    return [[name for name in names if not name.startswith("autopar")] for names in found]


@pytest.fixture(scope="module")
def step():
    model, x = autopar.compile(Net(), autopar.FakeMesh(dp=2)), torch.randn(4, 4)
    expected = model.module(x)
    model.step(x)
    return lambda: torch.testing.assert_close(model.step(x), expected)


def test_ops_lie_in_their_modules_and_blocks(step):
    assert ranges_around(step, "aten::erf") == [["blocks", f"blocks.{n}", "widen"] for n in (0, 1)]
    assert ranges_around(step, "aten::sinh") == [["blocks", f"blocks.{n}"] for n in (0, 1)]
    assert ranges_around(step, "aten::cosh") == [["blocks (backward)", f"blocks.{n} (backward)"] for n in (1, 0)]


def test_no_range_is_opened_without_a_profiler(step, monkeypatch):
    monkeypatch.delattr(executor, "with_ranges")
    monkeypatch.delattr(record_function, "__enter__")
    step()

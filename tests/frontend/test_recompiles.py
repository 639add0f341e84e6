"""What is said about each compile, and the second plan after a first batch of one sample."""

import copy
import inspect
import io
import logging
import sys

import pytest
import torch
from torch import nn

import autopar
from autopar.planner.search import progress
from tests.ranks import run_ranks
from tests.reference import whole


class Net(nn.Module):
    def __init__(self, over_time=None, width=4):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(4))).double()
        self.over_time, self.scale = over_time, 1.0

    def forward(self, x, kind="mean"):
        h = self.layers(x) * self.scale
        return getattr((self.over_time(h) if self.over_time else h).square(), kind)()


def inputs(samples=4, length=5, width=4):
    return torch.randn(samples, length, width, dtype=torch.float64, generator=torch.Generator().manual_seed(samples))


def second_line(function):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + 1}"


def cropped(h):
    return h[:, 2:] if h.shape[1] > 10 else h


def looped(h):
    return sum(h[:, t] for t in range(h.shape[1]))


def halved(h):
    return h if h.shape[1] < 2 else halved(h[:, 1::2] + h[:, :-1:2]) * (2 if h.shape[1] % 2 else 3)


def test_each_compile_logs_its_reason(caplog):
    model = autopar.compile(Net(cropped), autopar.FakeMesh(dp=2))
    calls = [
        (lambda: model.step(inputs()), "step() in"),
        (lambda: model.step(inputs(length=7)), "new sizes, 'x' (4, 7, 4)"),
        (lambda: model.step(inputs(length=8)), None),
        (lambda: model.step(inputs(length=20)), f"which the model at {second_line(cropped)} treats otherwise"),
        (lambda: model.step(inputs().transpose(0, 1)), "other strides of 'x'"),
        (lambda: model.step(inputs(), kind="sum"), "other arguments, kind='sum'"),
        (lambda: model.evaluate(inputs()), "other outputs or gradients"),
        (lambda: (setattr(model, "scale", 2.0), model.step(inputs())), "s: 'scale' changed"),
        (lambda: model.step(inputs().requires_grad_()), "requires_grad of 'x'"),
    ]
    for call, expected in calls:
        caplog.clear()
        with caplog.at_level(logging.INFO, "autopar"):
            call()
        lines = [record.getMessage() for record in caplog.records if record.name == "autopar"]
        assert len(lines) == bool(expected)
        assert all(expected in line and line.startswith(f"Compiled program {model.compiles} ") for line in lines), lines


@pytest.mark.parametrize("over_time", [looped, halved, cropped])
def test_one_compile_for_each_size_is_reported_once(over_time, caplog):
    reference = Net(over_time)
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(dp=2))
    for length in (9, 13, 10, 11, 12):
        torch.testing.assert_close(model.step(inputs(length=length)), reference(inputs(length=length)))
    lines = [record.getMessage() for record in caplog.records if record.name == "autopar"]
    assert len(lines) == (over_time is not cropped)
    assert all("each size of dimension 1 of 'x'" in line and second_line(over_time) in line for line in lines), lines


def test_a_terminal_shows_the_phases(monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.delenv("AUTOPAR_PROGRESS", raising=False)
    autopar.compile(Net(), autopar.FakeMesh(dp=2)).prepare(inputs())
    assert "compiling program 1: capture" in stream.getvalue() and stream.getvalue().endswith("\r\x1b[K")


@pytest.mark.parametrize("mesh", [autopar.FakeMesh(pp=2, dp=2), autopar.FakeMesh(4)], ids=str)
def test_the_plan_for_one_sample_gives_way(mesh):
    with torch.device("meta"):
        first, fresh = (autopar.compile(Net(width=2048), mesh, cluster="h100") for _ in range(2))
        one, many = (torch.empty(samples, 512, 2048, dtype=torch.float64) for samples in (1, 64))
    poor = first.prepare(one)
    assert poor.digest() != first.prepare(many).digest() == fresh.prepare(many).digest()
    assert first.prepare(one).digest() == first.prepare(many[:32]).digest() == fresh.plan.digest()
    given = autopar.compile(first.module, mesh, plan=poor)
    given.prepare(one)
    assert given.prepare(many) is poor


def test_it_stays_if_no_other_fits(caplog):
    with torch.device("meta"):
        model = autopar.compile(Net(), autopar.FakeMesh(dp=2), strategy=autopar.Strategy(memory_limit="1MiB"))
        assert model.prepare(torch.empty(1, 5, 4).double()) is model.prepare(torch.empty(2, 1 << 20, 4).double())
    assert "keeps the plan" in caplog.text


def _train_across_plans(real):
    reference = Net(width=256)
    mesh = (autopar.ProcessMesh if real else autopar.FakeMesh)(2)
    model = autopar.compile(copy.deepcopy(reference), mesh)
    optimizers, stored = [torch.optim.Adam(each.parameters(), lr=1e-4) for each in (reference, model)], []
    for each, optimizer in zip((reference, model), optimizers):
        for samples in ([1], [1, 16], [16], [1]):
            # The second plan comes between a forward pass and its backward pass, with state in the optimizer.
            sum(each(inputs(count, 16, 256)) for count in samples).backward()
            optimizer.step()
            optimizer.zero_grad()
            stored += [model.compiler.weights.storage] if each is model else []
    assert stored[0] != stored[1] == stored[3]
    for ours, theirs in zip(model.parameters(), reference.parameters()):
        torch.testing.assert_close(whole(ours), theirs)
        assert not real or optimizers[1].state[ours]["exp_avg_sq"].storage_layout == ours.storage_layout


def test_training_goes_on_under_the_second_plan():
    _train_across_plans(False)
    run_ranks(_train_across_plans, 2, True)


def test_a_weight_that_the_second_plan_shards_otherwise_gets_a_new_bucket():
    reference = Net()
    reference.layers = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(2))).double()
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(2), strategy=autopar.Strategy(zero=0))
    for samples in (1, 256):
        model.zero_grad()
        model.step(inputs(samples, 16, 512))
    reference(inputs(256, 16, 512)).backward()
    torch.testing.assert_close(model.layers[0].weight.grad, reference.layers[0].weight.grad)

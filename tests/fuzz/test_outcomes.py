"""The fuzzer's own checks can fail: faults are planted in a compiled model's `step`, and must be reported."""

import pytest
import torch

import autopar
from tests.fuzz import outcomes, programs

SOURCE = """\
from tests.fuzz.prelude import *

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(3))
        self.count = nn.Buffer(randn(1))

    def forward(self, x):
        v1 = x.cos()
        v2 = v1 * self.weight
        return v2.sum(), v2

def train(model, run):
    run.step_with_output([randn(4, 5)[:, :3]], {})

assert_matches_eager(Model, train, autopar.FakeMesh(dp=2))
"""


def fail(error, cause=None):
    raise error from cause


FAULTS = {
    "loss": (outcomes.WRONG, lambda model, x, result: result[0].add_(1e-6)),
    "output": (outcomes.WRONG, lambda model, x, result: result[1][1][0].zero_()),
    "gradient": (outcomes.WRONG, lambda model, x, result: model.weight.grad.mul_(2)),
    "no gradient": (outcomes.WRONG, lambda model, x, result: model.zero_grad()),
    "buffer": (outcomes.WRONG, lambda model, x, result: model.count.fill_(torch.nan)),
    "argument": (outcomes.WRONG, lambda model, x, result: x.div_(4)),
    "around an argument": (outcomes.WRONG, lambda model, x, result: x._base[:, 4].zero_()),
    "refusal": (outcomes.REFUSED, lambda *_: fail(autopar.errors.PlanError("Use fewer stages."))),
    "exception": (outcomes.INTERNAL, lambda *_: fail(KeyError("v3"))),
    "wrapped exception": (outcomes.INTERNAL, lambda *_: fail(autopar.errors.CaptureError("Failed."), KeyError("v3"))),
}


def plant(monkeypatch, fault):
    step = autopar.CompiledModel.step

    def faulty(model, x, **options):
        fault(model, x, result := step(model, x, **options))
        return result

    monkeypatch.setattr(autopar.CompiledModel, "step", faulty)


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_reported(name, monkeypatch):
    kind, fault = FAULTS[name]
    plant(monkeypatch, fault)
    assert outcomes.run(SOURCE).kind == kind


def test_a_program_that_eager_mode_cannot_run_says_nothing():
    assert outcomes.run(SOURCE).kind == outcomes.MATCH
    assert outcomes.run(SOURCE.replace("x.cos()", "x.cos().T")).kind == outcomes.UNFIT


def test_a_failure_shrinks_to_what_it_needs(monkeypatch):
    plant(monkeypatch, FAULTS["gradient"][1])
    source, outcome = outcomes.shrink(SOURCE, outcomes.run(SOURCE))
    assert outcome.kind == outcomes.WRONG and "self.weight" in source and "cos" not in source and "count" not in source


def test_a_seed_gives_one_program():
    assert programs.generate(5) == programs.generate(5) != programs.generate(6)

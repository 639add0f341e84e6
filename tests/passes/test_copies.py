"""Under mixed precision each weight is cast once a step, and each gradient goes straight into its bucket."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import autopar
from autopar.ir.instructions import Accumulate, AccumulateTensor
from autopar.runtime.executor import StepExecutor
from tests.reference import llama, text_batch

aten = torch.ops.aten


@pytest.fixture
def casts(monkeypatch):
    """The shapes of what all ranks' steps cast, by the type that it is cast to."""
    found, step = {torch.float32: Counter(), torch.bfloat16: Counter()}, StepExecutor.step

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if op is aten._to_copy.default and result.dtype != args[0].dtype and result.dtype in found:
                found[result.dtype][tuple(result.shape)] += 1
            return result

    def counted(self):
        with Counting():
            return step(self)

    monkeypatch.setattr(StepExecutor, "step", counted)
    return found


def assert_near(model, reference):
    for (name, found), expected in zip(model.named_parameters(), reference.parameters()):
        assert found.grad.dtype == torch.float32
        assert (found.grad - expected.grad).norm() < 0.05 * expected.grad.norm(), name


@pytest.mark.parametrize("autocast", [False, True], ids=["param_dtype", "autocast"])
@pytest.mark.parametrize("tied", [False, True])
def test_llama(autocast, tied, casts, monkeypatch):
    monkeypatch.setattr("autopar.rewrites.head.FEWEST_LOGITS", 0)
    reference, batch = llama(tie_word_embeddings=tied).float(), text_batch()
    strategy = autopar.Strategy(microbatches=2, param_dtype=None if autocast else torch.bfloat16)
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(dp=1), strategy=strategy)
    with torch.autocast("cpu", enabled=autocast):
        model.step(**batch)
    reference(**batch).loss.backward()
    assert_near(model, reference)
    assert casts[torch.bfloat16][48, 32] == 4  # two layers' gate and up
    assert casts[torch.float32][48, 32] == casts[torch.float32][32, 48] == casts[torch.float32][131, 32] == 0
    terms = [each for each in model.executable.lowered.instructions if isinstance(each, Accumulate)]
    assert {each.name for each in terms if isinstance(each, AccumulateTensor)} == {
        name for name, x in reference.named_parameters() if x.ndim == 1
    }


class Twice(nn.Module):
    """Reads `first.weight` in float32 too, which its cast must not replace."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.second(self.first(x)).float().square().mean() + (1000 * self.first.weight).sin().mean()


@pytest.mark.parametrize("strategy", [{"zero": 2}, {"zero": 3}, {"zero": 3, "recompute": "second"}], ids=str)
def test_zero_gathers_what_autocast_reads(strategy):
    torch.manual_seed(0)
    reference, x = Twice(), torch.randn(64, 8)
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(dp=2), strategy=autopar.Strategy(**strategy))
    with torch.autocast("cpu"):
        loss, expected = model.step(x), reference(x)
    expected.backward()
    torch.testing.assert_close(loss, expected, rtol=1e-3, atol=0)
    assert_near(model, reference)
    dtypes = {name: group.dtype for group in model.executable.lowered.groups[0] for name in group.names}
    assert (dtypes["first.weight"], dtypes["second.weight"]) == (torch.float32, torch.bfloat16)

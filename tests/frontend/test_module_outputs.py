"""`module_outputs` gives what a forward hook sees in eager mode."""

import copy

import pytest
import torch
from torch import nn

import autopar
from tests.ranks import run_ranks
from tests.reference import llama, text_batch

CLOSE = {"rtol": 1e-5, "atol": 1e-5}
NAMES = ["model.layers.0.self_attn", "model.layers.0.mlp.up_proj", "model.layers.1.mlp.up_proj", "lm_head"]


def hooked(model, names, *args, **kwargs):
    model, seen = copy.deepcopy(model), {}

    def keep(name, output):
        seen[name if name not in seen else f"{name}#2"] = output.clone() if torch.is_tensor(output) else output

    for name in names:
        model.get_submodule(name).register_forward_hook(lambda _, __, output, name=name: keep(name, output))
    output = model(*args, **kwargs)
    getattr(output, "loss", output).backward()
    return seen, model


def test_outputs_are_whole_on_any_mesh():
    original, strategy = llama(), autopar.Strategy(microbatches=2)
    model = autopar.compile(copy.deepcopy(original), autopar.FakeMesh(pp=2, dp=2, tp=2), strategy=strategy)
    with model.module_outputs("model.layers.0.self_attn", "*.up_proj", "lm_head") as outputs:
        for batch in (text_batch(8, 9), text_batch(8, 11, seed=1)):
            model.zero_grad()
            model.step(**batch)
            expected, reference = hooked(original, NAMES, **batch)
            assert list(outputs) == NAMES
            torch.testing.assert_close(outputs, expected, **CLOSE)
    torch.testing.assert_close(model.lm_head.weight.grad, reference.lm_head.weight.grad, **CLOSE)
    model.step(**text_batch(8, 9))
    torch.testing.assert_close(outputs, expected, **CLOSE)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.relu, self.unused = nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Tanh()
        self.linear.register_forward_hook(lambda _, __, output: output * 3)

    def forward(self, x):
        return self.relu(self.linear(self.relu(self.linear(x)))).square().mean()


def _read(mesh, call):
    model, x = autopar.compile(Twice(), mesh or autopar.ProcessMesh(dp=2)), torch.randn(6, 4)
    with model.module_outputs("linear", "unused") as outputs:
        getattr(model, call)(x)
    torch.testing.assert_close(outputs, hooked(Twice(), ["linear"], x)[0])
    return model.plan.digest()


@pytest.mark.parametrize("call", ["step", "evaluate", "__call__"])
def test_each_call_is_seen_after_hooks_and_before_writes(call):
    plain = autopar.compile(Twice(), autopar.FakeMesh(dp=2))
    getattr(plain, call)(torch.randn(6, 4))
    assert _read(autopar.FakeMesh(dp=2), call) == plain.plan.digest()


def test_on_real_ranks():
    assert len(set(run_ranks(_read, 2, None, "step"))) == 1


class Branching(Twice):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.linear(x), torch.sin, (x,)).sum()


def test_mistakes_are_refused():
    model = autopar.compile(Branching(), autopar.FakeMesh(dp=2))
    with pytest.raises(autopar.Error, match="nearest are 'linear'"), model.module_outputs("linaer"):
        pass
    with pytest.raises(autopar.Error, match="'linear' cannot be read"), model.module_outputs("linear"):
        model.step(torch.randn(6, 4))

"""Under `detect_anomaly`, a step names the op from which a NaN or an infinity came."""

import copy
import inspect
import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.autograd import detect_anomaly

import autopar
from tests.ranks import run_ranks
from tests.reference import llama, text_batch

pytestmark = pytest.mark.filterwarnings("ignore:Anomaly Detection has been enabled")
PIPELINE = {"stages": {"layers.0": 0, "layers.1": 0, "layers.2": 1}, "strategy": autopar.Strategy(microbatches=2)}


class Spoil(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, gate):
        ctx.save_for_backward(gate)
        return h.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].log(), None  # function


# Each is harmless where `gate` is 1, and none of the first three changes the loss where it is -1.
def root(h, gate):
    return h + (h.square() * (gate + 1)).sqrt() * 0  # root


def function(h, gate):
    return Spoil.apply(h, gate)


def hook(h, gate):
    h = h * 2
    h.register_hook(lambda gradient: gradient * gate.sqrt())  # hook
    return h


def overflow(h, gate):
    return h * (-1e4 * gate).exp()  # overflow


def all_masked(h, gate):
    masked = h.masked_fill(gate < 0, -math.inf)
    return masked.softmax(-1)  # all_masked


def in_branch(h, gate):
    def taken(h):
        return h * gate.log()  # in_branch

    return torch.cond(h.abs().sum() >= 0, taken, lambda h: h * 2, (h,)).sin()


def masked(h, gate):
    """With a mask of -inf, one that overflows, and a NaN that nothing uses."""
    hidden, lowest = torch.arange(4) == 0, torch.finfo(h.dtype).min
    scores = h.masked_fill(hidden, -math.inf) + (hidden * lowest + hidden * lowest) + (~hidden).log()
    return scores.softmax(-1) + torch.where(gate > 0, gate.log(), 0)


def masked_root(h, gate):
    return root(masked(h, gate) + 9, gate)


class Layer(nn.Module):
    def __init__(self, extra=None):
        super().__init__()
        self.linear, self.extra = nn.Linear(4, 4), extra

    def forward(self, h, gate):
        h = self.linear(h)
        return self.extra(h, gate) if self.extra else h.tanh()


class Net(nn.Module):
    def __init__(self, extra, at=1):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Layer(extra if index == at else None) for index in range(3))

    def forward(self, x, gate):
        for layer in self.layers:
            x = layer(x, gate)
        return x.square().mean()


def batch(spoiled=None):
    gate = torch.ones(8, 1)
    if spoiled is not None:
        gate[spoiled] = -1
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(1)), gate


def line_of(marker):
    lines = inspect.getsource(inspect.getmodule(line_of)).splitlines()
    return f"{__file__}:{1 + next(n for n, line in enumerate(lines) if line.endswith(f'  # {marker}'))}"


def failure(run, *args):
    with detect_anomaly(), pytest.raises(autopar.Error, match="Anomaly detection") as caught:
        run(*args)
    return str(caught.value)


@pytest.mark.parametrize(
    ("extra", "direction", "kind", "marker"),
    [
        (root, "backward", "a NaN", "root"),
        (function, "backward", "a NaN", "function"),
        (hook, "backward", "a NaN", "hook"),
        (overflow, "forward", "an infinity", "overflow"),
        (all_masked, "forward", "a NaN", "all_masked"),
        (masked_root, "backward", "a NaN", "root"),
    ],
)
def test_the_op_is_named_on_a_pipeline(extra, direction, kind, marker):
    reference = Net(extra, at=2)
    model = autopar.compile(copy.deepcopy(reference), autopar.FakeMesh(pp=2, dp=2), **PIPELINE)
    # Each data rank has four samples, in two micro-batches. The second stage is on ranks 2 and 3.
    for sample, rank, microbatch in [(7, 3, 1), (1, 2, 0)]:
        text = failure(model.step, *batch(sample))
        place = f"{direction} pass of module 'layers.2' at {line_of(marker)}"
        assert f"{place} makes {kind}, on rank {rank}, micro-batch {microbatch}." in text
    assert all(parameter.grad is None for parameter in model.parameters())
    with detect_anomaly():
        loss = model.step(*batch())
    (expected := reference(*batch())).backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(model.layers[0].linear.weight.grad, reference.layers[0].linear.weight.grad)


def test_masks_are_left_alone():
    for model, inputs in [(Net(masked), dict(zip(["x", "gate"], batch(3)))), (llama(1), text_batch(4))]:
        output = model(**inputs)
        compiled = autopar.compile(copy.deepcopy(model), autopar.FakeMesh(tp=2))
        with detect_anomaly():
            torch.testing.assert_close(compiled.step(**inputs), getattr(output, "loss", output), rtol=1e-5, atol=1e-5)


def test_an_output_may_hold_a_mask():
    model = autopar.compile(Layer(lambda h, gate: -h.masked_fill(gate < 0, -math.inf)), autopar.FakeMesh(dp=2))
    with detect_anomaly():
        assert model(*batch(2))[2].isinf().all()


def test_an_op_in_a_branch_is_named():
    text = failure(autopar.compile(Net(in_branch), autopar.FakeMesh(dp=2)).step, *batch(6))
    assert f"aten.log.default in the forward pass of module 'layers.1' at {line_of('in_branch')} makes a NaN" in text


def test_a_forward_hook_counts_for_its_module():
    model = Net(None)
    model.layers[1].linear.register_forward_hook(lambda _, __, h: Spoil.apply(h, -torch.ones_like(h)))
    text = failure(autopar.compile(model, autopar.FakeMesh(pp=2), **PIPELINE).step, *batch())
    assert f"backward pass of module 'layers.1.linear' at {line_of('function')}" in text


def test_inputs_and_parameters_are_named():
    model, (x, gate) = autopar.compile(Net(None), autopar.FakeMesh(dp=2)), batch()
    assert "the input 'x', which module 'layers.0.linear'" in failure(model.evaluate, x / gate.log() * 0, gate)
    model.layers[1].linear.bias.data[0] = math.nan
    assert "the parameter 'layers.1.linear.bias'" in failure(model.step, x, gate)


def test_a_separate_backward_pass_is_searched():
    model = autopar.compile(Net(root), autopar.FakeMesh(dp=2))
    assert line_of("root") in failure(model(*batch(0)).backward)
    assert "the gradient that the model is given" in failure(model(*batch()).backward, torch.tensor(math.inf))


def test_nothing_is_searched_unless_asked_for():
    model = autopar.compile(Net(root), autopar.FakeMesh(dp=2))
    for context in (nullcontext(), detect_anomaly(check_nan=False)):
        with context:
            model.step(*batch(0))
    assert model.layers[0].linear.weight.grad.isnan().any()


def _on_real_ranks(inputs):
    mesh = autopar.ProcessMesh(pp=2) if inputs == "global" else autopar.ProcessMesh(dp=2)
    options = PIPELINE if inputs == "global" else {"strategy": autopar.Strategy(inputs=inputs)}
    model, rank = autopar.compile(Net(function, at=2), mesh, **options), torch.distributed.get_rank()
    found = failure(model.step, *batch(7 if inputs == "global" or rank else None))
    with detect_anomaly() if rank else nullcontext(), pytest.raises(autopar.Error, match="detect_anomaly"):
        model.step(*batch())
    return found, model.step(*batch())


@pytest.mark.parametrize("inputs", ["global", "per_rank"])
def test_all_real_ranks_raise_alike_and_go_on(inputs):
    (first, loss), (second, _) = run_ranks(_on_real_ranks, 2, inputs)
    assert first == second
    assert f"{line_of('function')} makes a NaN, on rank 1, micro-batch {int(inputs == 'global')}" in first
    torch.testing.assert_close(loss, Net(function, at=2)(*batch()))

"""`autopar.verify` passes what is right, and names where a wrong rule first shows."""

import copy
import inspect

import pytest
import torch
from torch import nn

import autopar
from tests.reference import LLAMA_PINS, llama, text_batch

MESH = autopar.FakeMesh(pp=2, dp=2, tp=2)
PINS_ALONE = autopar.Strategy(search="none")


@torch.library.custom_op("verification::centre", mutates_args=())
def centre(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(-1, keepdim=True)


@torch.library.custom_op("verification::centre_gradient", mutates_args=())
def centre_gradient(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(-1, keepdim=True)


for op in (centre, centre_gradient):
    op.register_fake(torch.empty_like)
    autopar.register_rule(op, "b n -> b n")  # Wrong: the mean needs all of n.
centre.register_autograd(lambda ctx, gradient: centre_gradient(gradient))


class OnlyGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: centre_gradient(gradient))


class Middle(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def network(*middle, dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3)).to(dtype)


def check(model, mesh=MESH, **options):
    dtype = next(model.parameters()).dtype
    x, y = torch.linspace(-2, 2, 48, dtype=dtype).sin().view(8, 6), torch.arange(8) % 3
    return autopar.verify(model, mesh, (x,), target=y, loss_fn=nn.functional.cross_entropy, **options)


def test_a_stock_model_passes_at_the_precision_that_it_really_uses():
    model, batch = llama(), text_batch()
    report = autopar.verify(model, MESH, kwargs=batch, shardings=LLAMA_PINS, strategy=PINS_ALONE)
    assert report.dtype == torch.float32  # Its weights are float64, but not its norms.
    assert report.loss == pytest.approx(model(**batch).loss.item(), rel=1e-5)
    assert len(report.errors) == 1 + len([*model.parameters(), *model.buffers()])
    assert report.worst in str(report)


def test_the_model_and_the_random_state_are_untouched():
    model = network(nn.BatchNorm1d(8), nn.Dropout(0.5))
    before, parameters, state = copy.deepcopy(model.state_dict()), list(model.parameters()), torch.get_rng_state()
    report = check(model)
    assert "same random masks" in report.reference and "evaluation mode" in report.reference
    assert report.tolerance < 1e-7
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(now is then and now.grad is None for now, then in zip(model.parameters(), parameters))
    assert model.training and torch.equal(torch.get_rng_state(), state)


def test_mixed_precision_widens_the_tolerance():
    strategy = autopar.Strategy(param_dtype=torch.bfloat16)
    assert check(network(dtype=torch.float32), strategy=strategy).dtype == torch.bfloat16


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(("function", "phase"), [(centre, "forward"), (OnlyGradient.apply, "backward")])
def test_a_wrong_rule_is_named_where_it_first_shows(function, phase, dropout):
    pins = {"0.weight": ("tp", None), "4.weight": (None, "tp")}
    with pytest.raises(autopar.Error, match=r"first value that differs .* verification\.centre") as caught:
        check(network(Middle(lambda x: function(x)), nn.Dropout(dropout)), shardings=pins, strategy=PINS_ALONE)
    line = inspect.currentframe().f_lineno - 1 if phase == "forward" else OnlyGradient.backward.__code__.co_firstlineno
    assert f"the {phase} of module '1' at {__file__}:{line}" in str(caught.value)


def test_code_that_differs_when_traced_is_caught():
    model = network(Middle(lambda x: x * 2 if torch.compiler.is_compiling() else x))
    with pytest.raises(autopar.Error, match=r"differs is the loss.*when traced"):
        check(model, 2)


def test_a_model_without_values_is_refused():
    with pytest.raises(autopar.Error, match=r"'0\.weight' has none"):
        check(network().to("meta"))


class Ending(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.linear, self.loss = nn.Linear(4, 4), loss
        self.register_buffer("unset", torch.tensor([torch.nan, torch.inf]))

    def forward(self, x):
        return self.loss(self.linear(x))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda y: (-y.square()).log().mean(), "the loss is NaN"),
        (lambda y: y.mean() + torch.inf, "the loss is infinite"),
        (lambda y: (0 * y).sqrt().mean(), "the gradient of 'linear.bias' is NaN"),
    ],
)
def test_results_that_are_not_finite_prove_nothing(loss, message):
    with pytest.raises(autopar.errors.VerificationError, match=message):
        autopar.verify(Ending(loss), 2, torch.ones(4, 4))


def test_a_buffer_may_keep_its_nans_but_the_tolerance_must_be_finite():
    assert "the buffer 'unset'" in autopar.verify(Ending(torch.mean), 2, torch.ones(4, 4)).errors
    for tolerance in (torch.nan, torch.inf, -1.0):
        with pytest.raises(autopar.Error, match="tolerance"):
            autopar.verify(Ending(torch.mean), 2, torch.ones(4, 4), tolerance=tolerance)

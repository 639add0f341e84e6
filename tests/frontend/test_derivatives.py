"""Derivatives are those of eager mode or raise: second ones, and those taken after the model's tensors changed."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import autopar
from tests.frontend.test_arguments import both, floats
from tests.reference import assert_close


def test_a_second_derivative_around_the_model_raises():
    model, reference = both(lambda f, x: f(x).tanh())
    x = floats(4, 3).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    assert_close(slope.detach(), torch.autograd.grad(reference(x).sum(), x)[0], "slope", 1e-9)
    (of_bias,) = torch.autograd.grad(model(x.detach()).sum(), model.linear.bias, create_graph=True)
    for second in (
        lambda: (model(x).sum() + slope.square().sum()).backward(),
        lambda: torch.autograd.grad(of_bias.sum(), model.linear.weight, allow_unused=True),
        lambda: torch.autograd.functional.hessian(lambda x: model(x).sum(), x),
        lambda: torch.autograd.functional.jvp(model, x, torch.ones_like(x)),
    ):
        with pytest.raises(autopar.Error, match="inside forward"):
            second()


def test_forward_mode_and_transforms_around_the_model_raise():
    model, _ = both(lambda f, x: f(x).tanh())
    model(x := floats(4, 3))
    with forward_ad.dual_level(), torch.no_grad(), pytest.raises(autopar.Error, match="forward-mode"):
        model(forward_ad.make_dual(x, x))
    with pytest.raises(autopar.Error, match=r"torch\.func"):
        torch.func.jvp(model, (x,), (x,))


def attend(y, **options):
    heads = torch.stack([y, y.sin()], 1)
    keys = heads[:, :1] if options.get("enable_gqa") else heads
    return F.scaled_dot_product_attention(heads, keys, keys, **options).square().sum()


SCORES = {
    "attention": attend,
    "causal, grouped attention": lambda y: attend(y, is_causal=True, enable_gqa=True, scale=0.3),
    "masked attention": lambda y: attend(y, attn_mask=torch.tensor([[True, False], [False, False]])),
    "cross entropy": lambda y: F.cross_entropy(y[:, 0], torch.tensor([0, 2, -100, 1]), label_smoothing=0.1),
}


def with_penalty(score):
    def function(f, x):
        x = x.detach().requires_grad_()
        value = score(f(x))
        (slope,) = torch.autograd.grad(value, x, create_graph=True)
        return value + slope.square().sum()

    return function


@pytest.mark.parametrize("score", SCORES)
def test_a_gradient_penalty_inside_forward_works(score):
    (model, reference), x = both(with_penalty(SCORES[score])), floats(4, 2, 3)
    with sdpa_kernel(SDPBackend.MATH):  # Eager mode's fused kernel has no second derivative.
        expected = reference(x)
        expected.backward()
    assert_close(model.step(x), expected.detach(), "loss", 1e-9)
    assert_close(model.linear.weight.grad, reference.linear.weight.grad, "gradient", 1e-9)


def test_torch_func_inside_forward_works_through_attention():
    model, reference = both(lambda f, x: torch.func.grad(lambda x: attend(f(x)))(x).square().sum())
    with sdpa_kernel(SDPBackend.MATH):
        reference(floats(4, 2, 3)).backward()
    model.step(floats(4, 2, 3))
    assert_close(model.linear.weight.grad, reference.linear.weight.grad, "gradient", 1e-9)


def test_a_second_derivative_of_ctc_loss_raises():
    def score(y):
        return F.ctc_loss(y.transpose(0, 1).log_softmax(-1), torch.ones(4, 1).long(), [2] * 4, [1] * 4)

    with pytest.raises(autopar.Error, match=r"test_derivatives\.py:\d+ is differentiated twice"):
        both(with_penalty(score))[0].step(floats(4, 2, 3))


PRODUCERS = {
    "attention": lambda f, x: F.scaled_dot_product_attention(*[f(x)] * 3),
    "checkpoint": lambda f, x: checkpoint(lambda y: f(y).tanh(), f(x), use_reentrant=False),
    "reentrant checkpoint": lambda f, x: checkpoint(lambda y: f(y).tanh(), f(x), use_reentrant=True),
}


@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_result_may_be_written_in_place(producer):
    def function(f, x):
        y = PRODUCERS[producer](f, x)
        y += x
        return y.square().sum()

    (model, reference), x = both(function), floats(4, 2, 2, 3)
    with sdpa_kernel(SDPBackend.MATH):
        reference(x).backward()
    model.step(x)
    assert_close(model.linear.weight.grad, reference.linear.weight.grad, "gradient", 1e-9)


def test_a_write_to_a_saved_tensor_inside_a_checkpoint_still_raises():
    model, _ = both(lambda f, x: checkpoint(lambda y: f(y).tanh().add_(1), x, use_reentrant=False).sum())
    with pytest.raises(autopar.Error, match="writes in place"):
        model.step(floats(4, 3))


class Contrast(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.weight, queue = nn.Parameter(floats(3)), floats(3, 5)
        self.teacher = nn.Parameter(floats(3, 3), requires_grad=False)
        if kind == "buffer":
            self.register_buffer("queue", queue)
        else:
            self.queue = nn.Parameter(queue, requires_grad=False) if kind == "frozen" else queue

    def forward(self, x):
        y = (x @ self.teacher) * self.weight
        return y @ self.queue.clone(), y.sum()


@pytest.mark.parametrize("kind", ["buffer", "attribute", "frozen"])
@pytest.mark.parametrize("outputs", [1, 2], ids=["run again", "as guessed"])
def test_a_queue_may_be_updated_before_the_backward_pass(kind, outputs):
    model, reference = autopar.compile(Contrast(kind), autopar.FakeMesh(dp=2)), Contrast(kind)
    for each in (reference, model):
        loss = sum(y.square().sum() for y in each(floats(4, 3))[:outputs])
        each.queue.mul_(5)
        refused = each is model and kind == "frozen"
        with pytest.raises(autopar.Error, match="'queue' was changed") if refused else contextlib.nullcontext():
            loss.backward()
    assert_close(model.weight.grad, None if refused else reference.weight.grad, "gradient", 1e-9)


def test_a_teacher_may_be_updated_before_the_backward_pass():
    model, reference = autopar.compile(Contrast("buffer"), autopar.FakeMesh(dp=2)), Contrast("buffer")
    for each in (reference, model):
        loss = sum(y.square().sum() for y in each(floats(4, 3)))
        each.teacher.mul_(0.5)
        loss.backward()
    assert_close(model.weight.grad, reference.weight.grad, "gradient", 1e-9)

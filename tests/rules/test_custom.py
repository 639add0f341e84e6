"""A user's op falls back without a rule, and is cut with one."""

import pytest
import torch
from torch import Tensor, nn

import autopar
from autopar.errors import PlanError
from autopar.rules import registry
from tests.reference import assert_trains_alike, prepared
from tests.rules.shardings import check


@torch.library.custom_op("test_custom::product", mutates_args=())
def product(left: Tensor, right: Tensor) -> Tensor:
    assert left.is_contiguous() and right.is_contiguous()
    return left @ right


@torch.library.custom_op("test_custom::write", mutates_args=["x"])
def write(x: Tensor) -> None:
    x.zero_()


def _backward(ctx, gradient):
    left, right = ctx.saved_tensors
    return product(gradient.contiguous(), right.t().contiguous()), product(left.t().contiguous(), gradient.contiguous())


product.register_fake(lambda left, right: left.new_empty(left.shape[0], right.shape[1]))
product.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))


class Between(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.weight = nn.Linear(4, 7), nn.Parameter(torch.randn(7, 3))

    def forward(self, x):
        return product(self.first(x).relu(), self.weight).sin().mean()


@pytest.fixture(autouse=True)
def forget_rules(monkeypatch):
    monkeypatch.setattr(registry, "RULES", dict(registry.RULES))


def train():
    x, pins = torch.randn(5, 4, dtype=torch.float64), {"first.weight": ("tp", None), "weight": ("tp", None)}
    plan = assert_trains_alike(prepared(Between()), autopar.FakeMesh(dp=2, tp=2), (x,), steps=1, shardings=pins).plan
    return plan.fallbacks, {each.kind for each in plan.collectives if each.mesh_dim == "tp"}


def test_without_a_rule():
    assert train()[0] == ["test_custom.product.default"]


@pytest.mark.parametrize("target", [product, torch.ops.test_custom.product, "test_custom::product"], ids=str)
def test_with_a_rule(target):
    autopar.register_rule(target, "m k, k n -> m n", summed="k", linear=[[0], [1]], contraction=True)
    assert train() == ([], {autopar.CollectiveKind.ALL_REDUCE})


def test_a_label_that_the_result_lacks_stays_whole_unless_summed():
    autopar.register_rule(product, "... k, k n -> ... n")
    fallbacks, kinds = train()
    assert not fallbacks and kinds != {autopar.CollectiveKind.ALL_REDUCE}


@pytest.mark.parametrize(
    ("target", "labels", "options", "message"),
    [
        ("test_custom::absent", "a -> a", {}, "not a torch.library op"),
        (torch.relu, "a -> a", {}, "not a torch.library op"),
        (write, "a -> a", {}, "writes to an argument"),
        (product, "m k, k n", {}, "malformed"),
        (product, "m (k, k n -> m n", {}, "malformed"),
        (product, "m k, k n -> m n", {"whole": "kk"}, "no label 'kk'. Nearest: 'k'"),
        (product, "m k, k n -> m n", {"linear": [0]}, "lists of positions"),
        (product, "m k, k n -> m n", {"linear": [[2]]}, "lists of positions"),
        (product, "m k -> m n", {}, "names 2 tensors, but there are 3"),
        (product, "mk, kn -> mn", {}, r"does not fit .*test_custom.py.*\(5, 7\)"),
        (product, "m k, n k -> m n", {}, "sizes of 'n' differ|sizes of 'k' differ"),
    ],
)
def test_a_bad_rule(target, labels, options, message):
    with pytest.raises(PlanError, match=message):
        autopar.register_rule(target, labels, **options)
        train()


def test_the_check_of_cuts_finds_a_false_claim():
    autopar.register_rule(product, "m k, k n -> m n", linear=[[0, 1]])
    with pytest.raises(AssertionError, match=r"product.* on 2 ranks"):
        check(product, (torch.randn(4, 5), torch.randn(5, 3)))

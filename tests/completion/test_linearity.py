"""Partial sums before ops that are linear on paper, but round, overflow or divide by zero."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from autopar import FakeMesh, Strategy
from tests.reference import assert_trains_alike
from tests.rules.test_arithmetic import MEGATRON, Model, labelled, mlp, randn, tagger

ROWS = torch.tensor([[1001.0, 3.0, -3.0, 0.6, 0.0], [-1000.0, -1.0, 1.0, 0.6, 2.0]])
USES = {
    "bfloat16": lambda s, zeros: s.bfloat16(),
    "half": lambda s, zeros: (100 * s).half(),
    "half_to_bfloat16": lambda s, zeros: s.half().bfloat16(),
    "integer": lambda s, zeros: s.long(),
    "bool": lambda s, zeros: (s - s.new_tensor([1, 2, -2, 0, 0])).bool(),
    "promoted": lambda s, zeros: s[0] + zeros.bfloat16(),
    "mean_in_bfloat16": lambda s, zeros: s[:1].mean(dtype=torch.bfloat16),
    "written_to_bfloat16": lambda s, zeros: zeros.bfloat16().slice_scatter(s[:2], end=2),
    "over_zero": lambda s, zeros: s / 0,
    "over_zeros": lambda s, zeros: s / zeros,
    "over_clamped": lambda s, zeros: s / zeros.clamp(min=0),
    "over_almost_zero": lambda s, zeros: s / 1e-37,
    "times_infinity": lambda s, zeros: s * math.inf,
    "times_infinities": lambda s, zeros: s * zeros.log(),
    "alpha": lambda s, zeros: torch.add(zeros, s, alpha=math.inf),
    "matmul": lambda s, zeros: s[:, None] @ zeros.log()[None],
    "masked": lambda s, zeros: s.masked_fill(torch.arange(5) > 2, -math.inf),
    "selected": lambda s, zeros: torch.where(torch.arange(5) > 2, s, zeros.log()),
}


def summed(m, x, zeros):
    total = (x * m.gain).sum(0)
    return {name: use(total, zeros) for name, use in USES.items()}


@pytest.mark.parametrize(("ranks", "microbatches"), [(2, 1), (3, 1), (1, 2)])
def test_the_sum_comes_first(ranks, microbatches):
    model = Model(summed).float()
    model.gain, args = nn.Parameter(torch.ones(5)), (ROWS, torch.zeros(5))
    options = {"strategy": Strategy(microbatches=microbatches, search="none"), "batch_dims": {"arg1": None}}
    expected = model(*args)
    compiled = autopar.compile(model, FakeMesh(dp=ranks), loss_fn=lambda y, _: y["selected"][-1], **options)
    torch.testing.assert_close(compiled.step(*args, return_output=True)[1], expected)


@pytest.mark.parametrize("sizes", [{"dp": 2}, {"pp": 2, "dp": 2}], ids=str)
def test_a_loss_over_a_count_keeps_its_shares_and_its_infinity(sizes):
    def losses(m, x, weights):
        return m.down(m.up(x).tanh()).sum(1) * weights

    model, x = mlp(lambda m, x, weights: 2 * losses(m, x, weights).sum() / weights.sum()), randn(4, 4)
    reference = copy.deepcopy(model)
    weights, shares = torch.tensor([1.0, 0.0, 2.0, 1.0], dtype=x.dtype), []
    compiled = assert_trains_alike(model, FakeMesh(**sizes), (x, weights), steps=0, microbatches=2)
    compiled.step(x, weights, losses=shares)
    # Each data rank has two samples, and gives one to each micro-batch.
    torch.testing.assert_close(torch.stack(shares), losses(reference, x, weights).detach().view(2, 2).sum(0) / 2)
    weights = torch.tensor([1.0, 0.0, 0.0, -1.0], dtype=x.dtype)
    assert reference(x, weights).isinf()
    torch.testing.assert_close(compiled.step(x, weights), reference(x, weights).detach())


def test_a_mean_over_labels_is_reduced_after_the_step():
    plan = assert_trains_alike(tagger(), FakeMesh(dp=2), labelled([0, 1, 5, 12]), steps=1).plan
    assert {each.phase for each in plan.collectives} == {"collect", "gradients"}


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_loss_in_bfloat16_is_reduced_once_and_after_the_step(microbatches):
    strategy, shares = Strategy(microbatches=microbatches, zero=0), []
    model, batch = tagger().bfloat16(), labelled([1, 12, 0, 12])
    expected = model(*batch).detach()
    model = autopar.compile(model, FakeMesh(dp=2), strategy=strategy)
    torch.testing.assert_close(model.step(*batch, losses=shares), expected)
    assert sorted(each.phase for each in model.plan.collectives) == ["collect", "gradients"]
    assert shares[0] < shares[1] / 8 if microbatches == 2 else len(shares) == 1


def test_a_loss_is_rounded_once():
    model = Model(lambda m, x: (x * m.gain).sum().bfloat16())
    model.gain = nn.Parameter(torch.ones(()))
    model = autopar.compile(model, FakeMesh(dp=1), strategy=Strategy(microbatches=2))
    assert model.step(ROWS[:, 0]) == 1


def test_gated_branches_share_one_all_reduce():
    def forward(m, x):
        gates = m.gate(x).softmax(-1)
        return sum(gates[:, i, None] * m.down(m.up(x + i).tanh()) for i in range(3)).square().mean()

    model = Model(forward, gate=nn.Linear(4, 3), up=nn.Linear(4, 10), down=nn.Linear(10, 4))
    model.gate.requires_grad_(False)
    plan = assert_trains_alike(model, FakeMesh(tp=2), (randn(5, 4),), steps=1, shardings=MEGATRON, search="none").plan
    assert len(plan.collectives) == 1


def test_narrowed_and_scaled_weight_gradients_stay_in_their_bucket():
    def forward(m, x):
        return F.linear(x, m.up.weight.float() / m.scale.weight.float()).square().mean()

    model = Model(forward, up=nn.Linear(4, 3, bias=False), scale=nn.LayerNorm(4, bias=False)).bfloat16()
    plan = assert_trains_alike(model, FakeMesh(dp=2), (torch.randn(8, 4),), tolerance=0.03, microbatches=2).plan
    assert sorted(each.phase for each in plan.collectives) == ["collect", "gradients"]


def test_an_inputs_gradient_is_summed_before_it_is_divided_by_zero():
    model, x = mlp(lambda m, x: m.down(m.up(x.sqrt())).sum()), torch.zeros(3, 4, dtype=torch.float64)
    (expected,) = torch.autograd.grad(model(x.requires_grad_()), x)
    autopar.compile(model, FakeMesh(tp=2), shardings=MEGATRON).step(x)
    torch.testing.assert_close(x.grad, expected)

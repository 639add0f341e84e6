"""What makes a step quicker leaves its result alone. The sizes here are just large enough to set each of them off."""

from copy import deepcopy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from autopar.ops import matmul as kernels
from autopar.passes.codegen import inductor
from tests.reference import LLAMA_PINS, assert_trains_alike, llama, prepared, text_batch


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.up, self.down = nn.Embedding(701, 384, padding_idx=3), nn.Linear(384, 401), nn.Linear(401, 384)

    def forward(self, ids):
        return F.cross_entropy(F.linear(self.down(self.up(self.embed(ids)).tanh()), self.embed.weight[:9]), ids % 9)


class Table(Wide):
    def forward(self, ids):
        return self.down(self.up(self.embed(ids)).tanh()).square().mean()


@pytest.mark.parametrize("microbatches", [1, 3])
@pytest.mark.parametrize("zero", [0, 3])
@pytest.mark.parametrize("sizes", [{"dp": 2}, {"dp_replicate": 2, "dp_shard": 2, "pp": 2}])
def test_few_rows_are_gathered_not_reduced(sizes, zero, microbatches):
    torch.manual_seed(0)
    ids = torch.tensor([3, 700, 5, 5, 0, 3, 17, 250, 699, 5, 1])
    options = {"zero": zero, "microbatches": microbatches, "steps": 2}
    model = assert_trains_alike(prepared(Table()), autopar.FakeMesh(**sizes), (ids,), **options)
    assert sum(each.bytes for each in model.plan.collectives if each.phase == "gradients") < 20_000
    assert_trains_alike(prepared(Wide()), autopar.FakeMesh(**sizes), (ids,), **options)


class Aliased(nn.Linear):
    """Each temporary has a view, or a later reader, that writing over it would spoil."""

    def forward(self, x):
        y = super().forward(x)
        turned, first = y.t(), y[:1].expand_as(y)
        z = (y * 2 + turned).exp()
        return ((z + first) * z - (y + 1).t() * x.add(y, alpha=3)).sum() + (-x).sum()


def test_writing_in_place_spares_what_is_still_needed():
    torch.manual_seed(0)
    x = 0.1 * torch.randn(4, 4, dtype=torch.float64)
    before = x.clone()
    assert_trains_alike(prepared(Aliased(4, 4)), autopar.FakeMesh(dp=1), (x,), steps=2)
    assert torch.equal(x, before)


def test_gradients_that_the_user_holds_are_not_overwritten():
    model = autopar.compile(prepared(Aliased(4, 4)), autopar.FakeMesh(dp=2))
    model.step(torch.ones(4, 4, dtype=torch.float64))
    held, values = model.weight.grad, model.weight.grad.clone()
    model.zero_grad()
    model.step(torch.zeros(4, 4, dtype=torch.float64))
    assert torch.equal(held, values) and not torch.equal(model.weight.grad, values)


@pytest.mark.parametrize(
    "layout", [torch.clone, lambda x: x.t().contiguous().t(), lambda x: x.repeat(1, 2)[:, : x.shape[1]]]
)
def test_onednn_products(layout, monkeypatch):
    monkeypatch.setattr(kernels, "prefers_onednn", torch.backends.mkldnn.is_available)
    torch.manual_seed(0)
    left, right, bias = layout(torch.randn(600, 33)), layout(torch.randn(33, 530)), torch.randn(530)
    expected, total = (left.double() @ right.double()).float(), torch.full((600, 530), torch.nan)
    kernels.matmul_into(left, right, total, True)
    kernels.matmul_into(left, right, total, False)
    found = [kernels.matmul(left, right), kernels.matmul_with_bias(bias, left, right) - bias, total / 2]
    torch.testing.assert_close(found, [expected] * 3, rtol=1e-4, atol=1e-4)


def test_inductor(monkeypatch):
    options = {"shardings": LLAMA_PINS, "backend": "inductor", "microbatches": 2, "tolerance": 1e-5, "steps": 2}
    monkeypatch.setattr(inductor, "inductor_compile", compiled := mock.Mock(wraps=inductor.inductor_compile))
    assert_trains_alike(llama(heads=2), autopar.FakeMesh(tp=2, pp=2), kwargs=text_batch(), **options)
    assert compiled.call_count > 5


class Gated(nn.Linear):
    def forward(self, x):
        return (super().forward(x).tanh() * x).sum()


def test_inductor_serves_any_number_of_lengths(monkeypatch):
    monkeypatch.setattr(inductor, "inductor_compile", lambda module, _: module)  # the first lengths' kernels
    monkeypatch.setattr(inductor, "_KERNELS", {})
    reference = prepared(Gated(4, 4))
    model = autopar.compile(deepcopy(reference), autopar.FakeMesh(dp=1), strategy=autopar.Strategy(backend="inductor"))
    for length in range(5, 12):
        x = torch.randn(3, length, 4, dtype=torch.float64)
        (expected := reference(x)).backward()
        torch.testing.assert_close((model.step(x), model.weight.grad), (expected.detach(), reference.weight.grad))

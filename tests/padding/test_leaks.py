"""Near misses: models whose padding reaches a result, or would turn into NaN if zeros stood in for it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autopar import FakeMesh
from autopar.padding.dealing import deal
from tests.padding.support import assert_like_eager, compiled, is_packed

LOWEST = torch.finfo(torch.float64).min


class Model(nn.Module):
    """`middle` may mix the tokens, between two matmuls. The loss counts the valid ones."""

    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.middle = nn.Linear(4, 4), nn.Linear(4, 4), middle
        self.double()

    def forward(self, x, valid):
        return (self.last(self.middle(self.first(x), valid)).sin() * valid[..., None]).sum()


def batch(lengths=(5, 2, 6, 3)):
    x = torch.randn(len(lengths), 6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return {"x": x, "valid": torch.arange(6) < torch.tensor(lengths)[:, None]}


def attend(h, **options):
    return F.scaled_dot_product_attention(*[h[:, None]] * 3, **options)[:, 0]


def twice_masked(h, valid):
    """The second mask hides all that the first shows, so the weight spreads over the padding too."""
    scores = (h @ h.mT).masked_fill(~valid[:, None], LOWEST)
    return scores.masked_fill(h[:, None, :, 0] < 9, LOWEST).softmax(-1) @ h


LEAKS = {
    "aten.mean": lambda h, valid: h + h.mean(1, keepdim=True),
    "aten.convolution": lambda h, valid: F.conv1d(h.mT, h.new_ones(4, 4, 3), padding=1).mT,
    "aten.cumsum": lambda h, valid: h.cumsum(1),
    "aten.flip": lambda h, valid: h.flip(1),
    "autopar.attention": lambda h, valid: attend(h),
    "aten.bmm": twice_masked,
}
SUBTLE = {
    "the next token": lambda h, valid: h + F.pad(h[:, 1:], (0, 0, 0, 1)),
    "the last position": lambda h, valid: h * h[:, -1:],
    "the first dead one": lambda h, valid: h + h[torch.arange(4), valid.sum(1) % 6][:, None],
    "keys that are padding": lambda h, valid: attend(h, attn_mask=~valid[:, None, None]),
    "a row that sees nothing": lambda h, valid: (
        (
            h @ h.mT
            + (~valid[:, None] | valid[:, :1, None] ^ valid[:, 2:3, None]) * torch.tensor(LOWEST, dtype=h.dtype)
        ).softmax(-1)
        @ h
    ),
    "a row that a finite mask hides": lambda h, valid: (
        (h @ h.mT).masked_fill(~(valid & valid[:, 2:3])[:, None], LOWEST).softmax(-1) @ h
    ),
    "a mask that does not hide": lambda h, valid: (h @ h.mT).masked_fill(~valid[:, None], -2.0).softmax(-1) @ h,
    "pooling by masked scores": lambda h, valid: (
        h + (h[..., :1].masked_fill(~valid[..., None], -torch.inf).softmax(1) * h).sum(1, keepdim=True)
    ),
    "a norm of shifted tokens": lambda h, valid: F.pad(h[:, 1:] / h[:, 1:].norm(dim=-1, keepdim=True), (0, 0, 1, 0)),
    "a norm of what attention gives": lambda h, valid: (y := attend(h, is_causal=True)) / y.norm(dim=-1, keepdim=True),
    "the samples' order": lambda h, valid: h * torch.arange(4.0)[:, None, None] + h.flip(0),
}
# One set of tokens is live in all layers, so a token that needs the next makes the rest of its sample live.
ALL_LIVE = ("the next token", "keys that are padding")


@pytest.mark.parametrize("op", LEAKS)
def test_an_op_that_reads_the_padding_keeps_it_live_and_is_named(op):
    explanation = assert_like_eager(Model(LEAKS[op]), FakeMesh(dp=2), batch(), tolerance=1e-9).plan.explain()
    assert f"; {op}" in explanation and "test_leaks.py" in explanation and "reads every token" in explanation


@pytest.mark.parametrize("name", SUBTLE)
def test_padding_that_is_read_in_part(name):
    assert_like_eager(
        Model(SUBTLE[name]), FakeMesh(dp=2), batch(), batch((1, 2, 1, 3)), packed=name not in ALL_LIVE, tolerance=1e-9
    )


def test_a_buffer_that_sees_the_padding():
    model = Model(nn.BatchNorm1d(4))
    model.middle.forward = lambda h, _, norm=model.middle: nn.BatchNorm1d.forward(norm, h.flatten(0, 1)).view_as(h)
    expected = model.first(batch()["x"]).mean((0, 1)).detach() / 10
    compiled(model, FakeMesh(dp=2)).step(**batch())
    torch.testing.assert_close(model.middle.running_mean, expected)


def test_a_custom_backward_that_gives_the_padding_a_gradient():
    class Leaks(torch.autograd.Function):
        forward = staticmethod(lambda ctx, h: h.clone())
        backward = staticmethod(lambda ctx, gradient: gradient + 1)

    assert_like_eager(Model(lambda h, _: Leaks.apply(h)), FakeMesh(dp=2), batch(), tolerance=1e-9)


def test_a_mask_from_a_sum_of_floats_is_not_known_to_the_host():
    class Guesses(Model):
        def forward(self, x, valid):
            return super().forward(x, x.sum(-1) > 0)

    assert_like_eager(Guesses(lambda h, _: h), FakeMesh(dp=2), batch(), packed=False, tolerance=1e-9)


def test_the_gradient_of_an_input_is_zero_at_its_dead_tokens():
    model, ours, theirs = Model(lambda h, _: attend(h, is_causal=True)), batch(), batch()
    model(theirs["x"].requires_grad_(), theirs["valid"]).backward()
    (model := compiled(model, FakeMesh(dp=2))).step(ours["x"].requires_grad_(), ours["valid"])
    torch.testing.assert_close(ours["x"].grad, theirs["x"].grad)
    assert is_packed(model)


def test_dealing_fills_uneven_cells_and_balances_the_ranks():
    costs = [9, 8, 7, 1, 1, 1, 2]
    order = deal(costs, [[2, 2], [2, 1]])
    assert sorted(order) == list(range(7))
    assert abs(sum(costs[i] for i in order[:4]) - sum(costs[i] for i in order[4:])) <= 5

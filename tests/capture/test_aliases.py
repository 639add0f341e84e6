"""Whether a write reaches another tensor, or spoils what the backward pass reads, is as in eager mode."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from tests.fuzz.compare import assert_matches_eager
from tests.fuzz.prelude import randn


def transposed_buffer(self, x):
    return self.table.contiguous().div_(4) * x * self.weight


def transposed_parameter(self, x):
    return self.matrix.contiguous().div_(4) * x * self.matrix.as_strided((6,), (1,))


def dropout_that_is_off(self, x):
    h = x * self.weight
    F.dropout(h, 0.5, training=False).add_(1)
    torch.dropout(h, 0.0, True).add_(1)
    return h


def logits_after_their_loss(self, x):
    logits = x * self.weight
    loss = F.cross_entropy(logits, x.argmax(1))
    return loss + logits.mul_(2)


def dropout_and_an_unused_output(self, x):
    """The backward pass finds that only the loss has a gradient, and traces the forward again."""
    mask = F.dropout(torch.ones_like(x)) / 2
    return x * self.weight * mask + x * self.weight * (1 - mask)


def write_through_a_transpose(self, x):
    """`tril` returns a contiguous tensor, and `tril_` keeps the strides that the reads count on."""
    h = x * self.weight
    h.t().tril_()
    return h.as_strided((4, 3), (6, 2)) + h.view(-1)[:3]


def output_through_a_transpose(self, x):
    h = torch.empty_like(x)
    torch.tril(x.t(), out=h.t())
    return h.as_strided((4, 6), (6, 1)) * self.weight


class Model(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.compute, self.weight = compute, nn.Parameter(randn(6))
        self.table, self.matrix = nn.Buffer(randn(6, 4).t()), nn.Parameter(randn(6, 4).t())

    def forward(self, x):
        y = self.compute(self, x)
        return y.sin().sum(), y


@pytest.mark.parametrize(
    "compute",
    [
        transposed_buffer,
        transposed_parameter,
        dropout_that_is_off,
        logits_after_their_loss,
        dropout_and_an_unused_output,
        write_through_a_transpose,
        output_through_a_transpose,
    ],
)
def test_matches_eager_mode(compute):
    x = randn(4, 6)
    assert_matches_eager(lambda: Model(compute), lambda _, run: run.backward([x], {}), autopar.FakeMesh(dp=2))


def test_a_write_to_overlapping_windows_of_the_batch_is_refused():
    model = autopar.compile(Model(lambda self, x: x.mul_(2) * self.weight), autopar.FakeMesh(dp=2))
    windows = randn(9).unfold(0, 6, 1)
    model(windows.clone())
    with pytest.raises(autopar.errors.CaptureError, match="mul_ to a tensor whose elements share memory"):
        model(windows)

"""A write to elements that share memory is refused. The same write to a clone, or before the broadcast, is right."""

import pytest
import torch
from torch import nn

import autopar
from autopar.errors import CaptureError
from tests.fuzz.compare import assert_matches_eager

VIEWS = {"expand": lambda x: x[:, None].expand(-1, 3, -1), "unfold": lambda x: x.unfold(1, 3, 1)}
WRITES = {
    "all": lambda x: x.masked_fill_(x > 0, -1),
    "one copy": lambda x: x[:, 0].fill_(-torch.inf).clamp_(min=-2),
    "detached": lambda x: x.detach().unbind(1)[0].zero_(),
}


class Writing(nn.Module):
    def __init__(self, view, write):
        super().__init__()
        self.view, self.write, self.weight = view, write, nn.Parameter(torch.randn(1, dtype=torch.float64))

    def forward(self, x):
        viewed = self.view(x)
        self.write(viewed)
        return {"loss": (viewed * self.weight).sin().sum() + x.sum()}


def batch():
    return torch.randn(4, 6, dtype=torch.float64)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("view", VIEWS)
def test_refused_with_advice_that_works(view, write):
    view, write, mesh = VIEWS[view], WRITES[write], autopar.FakeMesh(dp=2)
    for model, x in ((Writing(view, write), batch()), (Writing(lambda x: x, write), VIEWS["expand"](batch()))):
        before = x.clone()
        with pytest.raises(CaptureError, match=r"test_shared_elements\.py:\d+ writes with .* Clone it first"):
            autopar.compile(model, mesh).step(x)
        assert torch.equal(x, before)
    assert_matches_eager(
        lambda: Writing(lambda x: view(x).clone(), write), lambda _, run: run.step([batch()], {}), mesh
    )


def test_a_write_to_what_was_expanded_is_seen_in_the_copies():
    def view(x):
        copies = VIEWS["expand"](x)
        x[:, 1:].mul_(2)
        return copies

    def train(model, run):
        for samples in (4, 6):
            run.step([torch.randn(samples, 6, dtype=torch.float64)], {})

    assert_matches_eager(lambda: Writing(view, lambda x: None), train, autopar.FakeMesh(dp=2))

"""Custom ops that give another result on each call, and have no tag to say so."""

import itertools
import random

import numpy as np
import pytest
import torch

import autopar
from autopar import FakeMesh, Strategy
from tests.reference import assert_trains_alike
from tests.rules.test_arithmetic import mlp, randn

_CALLS = itertools.count(1)
_SOURCES = {
    "torch": lambda: torch.rand(()).item(),
    "python": random.random,
    "numpy": np.random.rand,
    "counter": _CALLS.__next__,
    "seeded": lambda: torch.rand((), generator=torch.manual_seed(3)).item(),
}


@torch.library.custom_op("draws::noise", mutates_args=())
def noise(x: torch.Tensor, source: str) -> torch.Tensor:
    return torch.full_like(x, _SOURCES[source]())


noise.register_fake(lambda x, source: torch.empty_like(x))


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("source", ["torch", "python", "numpy"])
def test_a_draw_from_a_global_generator_is_refused(source, backend):
    model = mlp(lambda m, x: (noise(x, source) @ m.up.weight.T).sum())
    with pytest.raises(autopar.Error, match=r"draws.noise.*test_draws.py:\d+.*random.*torch.rand"):
        autopar.compile(model, FakeMesh(dp=2), strategy=Strategy(backend=backend)).step(randn(4, 4))


def test_a_kernel_that_seeds_itself_is_not_random():
    assert_trains_alike(mlp(lambda m, x: m.up(x * noise(x, "seeded")).sum()), FakeMesh(dp=2), (randn(4, 4),))


def test_two_calls_stay_two():
    model = autopar.compile(mlp(lambda m, x: noise(x, "counter") - noise(x, "counter")), FakeMesh(dp=1))
    assert model(randn(4, 4)).eq(-1).all()


def test_recomputation_does_not_call_it_again():
    def forward(m, x):
        def block(x):
            hidden = m.up(x)
            return (m.up.bias * noise(hidden.detach(), "counter")).sum()

        return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)

    model = autopar.compile(mlp(forward), FakeMesh(dp=1), strategy=Strategy(microbatches=1))
    loss = model.step(randn(4, 4))
    torch.testing.assert_close((model.up.bias * model.up.bias.grad).sum().item(), loss.item())

"""Random ops have eager mode's distribution, and give the same numbers on every mesh, replica and recomputation."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.utils.checkpoint import checkpoint

import autopar
from autopar.errors import CaptureError, Error
from autopar.rules.random import hashed_bits

NONE = autopar.Strategy(search="none")
DRAWS = {
    "rand": lambda x: torch.rand(x.shape),
    "rand in bfloat16": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "randn": lambda x: torch.randn(x.shape),
    "randn_like": torch.randn_like,
    "complex randn": lambda x: torch.randn(x.shape, dtype=torch.complex64).imag,
    "uniform_": lambda x: torch.empty_like(x).uniform_(-2, 5),
    "normal_": lambda x: torch.empty_like(x).normal_(3, 0.5),
    "normal": lambda x: torch.normal(x, 2 * x),
    "log_normal_": lambda x: torch.empty_like(x).log_normal_(0.5, 1.5),
    "exponential_": lambda x: torch.empty_like(x).exponential_(3),
    "geometric_": lambda x: torch.empty_like(x).geometric_(0.2),
    "cauchy_": lambda x: torch.empty_like(x).cauchy_(1, 2),
    "bernoulli": lambda x: torch.bernoulli(x * x),
    "bernoulli_": lambda x: torch.empty_like(x).bernoulli_(x[0] ** 3),
    "randint": lambda x: torch.randint(-3, 7, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 1 << 40),
    "random_": lambda x: torch.empty_like(x, dtype=torch.uint8).random_(),
    "randperm": lambda x: torch.randperm(x.numel()).diff(prepend=torch.zeros(1)).reshape(x.shape),
    "multinomial": lambda x: torch.multinomial(x.cumsum(1), x.shape[1], replacement=True),
    "multinomial without replacement": lambda x: torch.multinomial(x.cumsum(1) ** 2, x.shape[1] // 2),
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout1d": lambda x: F.dropout1d(x.unsqueeze(-1), 0.3).squeeze(-1),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "feature_alpha_dropout": lambda x: F.feature_alpha_dropout(x, 0.3, training=True),
    "rrelu": lambda x: F.rrelu(x - 0.7, training=True),
    "gumbel_softmax": lambda x: F.gumbel_softmax(x.unflatten(1, (-1, 4)))[..., 0],
    "poisson": lambda x: torch.poisson(20 * x),
    "binomial": lambda x: torch.binomial(torch.full_like(x, 30), x),
    "gamma": lambda x: distributions.Gamma(x + 1, 2.0, validate_args=False).rsample(),
    "Normal": lambda x: distributions.Normal(x, x + 1).rsample(),
    "Categorical": lambda x: distributions.Categorical(logits=x.unflatten(1, (-1, 4))).sample(),
    "dirichlet": lambda x: distributions.Dirichlet(x + 1, validate_args=False).rsample(),
}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def distance(first, second):
    """The Kolmogorov-Smirnov statistic of two samples of one size."""
    first, second = (x.double().flatten().sort().values for x in (first, second))
    points = torch.cat([first, second])
    ranks = [torch.searchsorted(x, points, right=True) for x in (first, second)]
    return (ranks[0] - ranks[1]).abs().max().item() / math.sqrt(2 * len(first))


def test_distributions_and_meshes():
    torch.manual_seed(0)
    x = torch.rand(101, 200, dtype=torch.float64)
    model, drawn = Function(lambda x: {name: draw(x) for name, draw in DRAWS.items()}), []
    for mesh in (autopar.FakeMesh(dp=1), autopar.FakeMesh(dp=3, tp=2)):
        compiled = autopar.compile(copy.copy(model), mesh, strategy=NONE, shardings={"x": (..., "tp")} if drawn else {})
        torch.manual_seed(1)
        drawn.append(compiled(x))
        assert compiled.plan.fallbacks == []
    again = compiled(x)
    for name, draw in DRAWS.items():
        eager = draw(x)
        torch.testing.assert_close(drawn[1][name], drawn[0][name], msg=name)
        assert (drawn[0][name].shape, drawn[0][name].dtype) == (eager.shape, eager.dtype), name
        assert distance(drawn[0][name], eager) < 1.95, name  # exceeded once in a thousand
        assert not torch.equal(again[name], drawn[0][name]), name
    assert drawn[0]["rand in bfloat16"].max() < 1


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("shape", [(1 << 18,), (512, 512), (64, 64, 64), (1 << 17, 2)])
def test_the_hash_is_uniform_and_independent(shape, wide):
    def nibbles(seed, stream):
        bits = hashed_bits(torch.tensor(seed), stream, [torch.arange(size) for size in shape], wide)
        return bits.long() & 15 if wide else (bits.long() >> 28) & 15

    def excess(first, second):
        """Chi-squared of the pairs, in standard deviations from its mean."""
        counts = torch.bincount((16 * first + second).flatten(), minlength=256).double()
        return abs(((counts - counts.mean()) ** 2 / counts.mean()).sum().item() - 255) / math.sqrt(2 * 255)

    x = nibbles(0, 0)
    pairs = [(x, nibbles(1, 0)), (x, nibbles(0, 1)), (nibbles(1, 0), nibbles(0, 1))]
    pairs += [x.unflatten(dim, (-1, 2)).unbind(dim + 1) for dim in range(x.ndim)]
    pairs += [x.chunk(2, dim) for dim in range(x.ndim)]
    if x.ndim > 1:
        # Keys for rows and columns would show in the four corners of a rectangle.
        (a, b), (c, d) = (half.chunk(2, -1) for half in x.chunk(2, 0))
        pairs += [(a ^ b, c ^ d), ((a - b) % 16, (c - d) % 16)]
    assert max(excess(*pair) for pair in pairs) < 4.5


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 3)

    def region(self, x):
        x = F.rrelu(self.first(x), training=True)
        return F.dropout(x + torch.randn_like(x), 0.4) * torch.poisson(torch.full((6,), 3.0))

    def forward(self, x):
        return (
            self.second(checkpoint(self.region, x, use_reentrant=False) if self.saves else self.region(x))
            .square()
            .mean()
        )


def test_recomputation_and_microbatches_draw_the_same():
    torch.manual_seed(0)
    model, x, gradients = Noisy().double(), torch.randn(7, 4, dtype=torch.float64), []
    for model.saves, sizes, count in ((False, {"dp": 1}, 1), (True, {"dp": 2, "tp": 2, "pp": 2}, 3)):
        options = {"shardings": {"first.weight": ("tp", None)}} if model.saves else {}
        strategy = autopar.Strategy(search="none", microbatches=count)
        compiled = autopar.compile(copy.deepcopy(model), autopar.FakeMesh(**sizes), strategy=strategy, **options)
        torch.manual_seed(1)
        compiled.step(x)
        gradients.append([parameter.grad for parameter in compiled.parameters()])
    torch.testing.assert_close(*gradients)


@torch.library.custom_op("test_random::noise", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise.register_fake(torch.empty_like)
GENERATOR = torch.Generator()


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: x + torch.rand(x.shape, generator=GENERATOR), "torch.Generator"), (noise, "inside its kernel")],
)
def test_draws_that_cannot_be_repeated_are_refused(function, message):
    with pytest.raises(CaptureError, match=message) as caught:
        autopar.compile(Function(lambda x: function(x)), autopar.FakeMesh(dp=2), strategy=NONE)(torch.ones(4, 2))
    assert "test_random.py" in str(caught.value)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.bernoulli(x + 1),
        lambda x: torch.normal(x, -x),
        lambda x: torch.multinomial(x * 0, 1),
        lambda x: torch.randint_like(x, 3, 3),
    ],
)
def test_bad_parameters_raise_as_in_eager_mode(function):
    with pytest.raises(RuntimeError):
        function(torch.ones(4, 2))
    with pytest.raises(Error):
        autopar.compile(Function(function), autopar.FakeMesh(dp=2), strategy=NONE)(torch.ones(4, 2))

"""Random ops as decompositions over hashed bits, so that one seed gives the same numbers on every mesh.

Each distribution is the inverse of its distribution function, applied to uniform numbers.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autopar.ops.hashing import draw_keys, threshold
from autopar.rules.pointwise import checked
from autopar.rules.random import random_bits, random_keys, sample
from autopar.rules.registry import overloads
from autopar.torch_private import current_backward_pass, named_arguments

aten = torch.ops.aten
ByName = dict[str, Any]


def _digits(dtype: torch.dtype) -> int:
    """The bits of a floating type's significand."""
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def _precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"A random op needs {what}")


class Randomness:
    """Numbers the draws of one trace. `seed` is set once the trace has made it."""

    seed: Tensor

    def __init__(self) -> None:
        self._streams = itertools.count()
        self._outer_pass = current_backward_pass()  # the caller's backward() may be what asks for this trace

    def _stream(self) -> int:
        # Restoring torch's generator would not bring back a hashed draw.
        recomputing = current_backward_pass() != self._outer_pass and torch.is_grad_enabled()
        _require(not recomputing, "to run once, not again in a backward pass. Recompute with torch.utils.checkpoint")
        return next(self._streams)

    def bits(self, shape: Sequence[Any], wide: bool = False) -> Tensor:
        indices = [torch.arange(size, device=self.seed.device) for size in shape]
        return random_bits(self.seed, self._stream(), indices, wide)

    def keys(self, like: Tensor, shape: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """The keys of the rows and of the columns from which `bits` would be made."""
        stream, (*rows, columns) = self._stream(), [torch.arange(size, device=self.seed.device) for size in shape]
        return random_keys(self.seed, stream, rows, False), random_keys(self.seed, stream, [columns], True)

    def mask(self, shape: Sequence[Any], probability: float) -> Tensor:
        """True with the given probability."""
        _require(0 <= probability <= 1, f"a probability between 0 and 1, not {probability}")
        limit = threshold(probability)
        return self.bits(shape) < limit if limit < 2**31 else self.seed.new_ones(shape, dtype=torch.bool)

    def below(self, shape: Sequence[Any], power: int) -> Tensor:
        """Integers from 0 up to 2 ** power."""
        bits = self.bits(shape, wide=True) if power > 24 else self.bits(shape) >> (32 - power)
        return bits & ((1 << power) - 1)

    def uniform(self, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
        """In [0, 1), on the grid that `dtype` holds exactly, so that no rounding gives 1."""
        if dtype.is_complex:
            return torch.complex(*(self.uniform(shape, dtype.to_real()) for _ in range(2)))
        return (self.below(shape, _digits(dtype)).to(_precise(dtype)) * 2.0 ** -_digits(dtype)).to(dtype)

    def inside(self, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
        """In (0, 1), and in single precision at least."""
        dtype = _precise(dtype)
        return (self.below(shape, _digits(dtype)) | 1).to(dtype) * 2.0 ** -_digits(dtype)

    def normal(self, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
        if dtype.is_complex:
            return torch.complex(*(self.normal(shape, dtype.to_real()) for _ in range(2))) * math.sqrt(0.5)
        return torch.erfinv(self.inside(shape, dtype) * 2 - 1) * math.sqrt(2)

    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        ops = ((op, draw) for draw, packets in _DRAWS.items() for packet in packets for op in overloads(packet))
        return {op: partial(self._call, op, draw) for op, draw in ops} | {draw_keys: self.keys}

    def _call(self, op: Any, draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments = named_arguments(op, args, kwargs)
        if arguments.get("generator") is not None:
            raise NotImplementedError(
                f"{op} is given a torch.Generator, whose state a compiled step would not advance. "
                "Leave generator= out and call torch.manual_seed before the step, or pass the numbers in"
            )
        tensors = [argument for argument in arguments.values() if isinstance(argument, Tensor)]
        shape = arguments["size"] if "size" in arguments else torch.broadcast_shapes(*(x.shape for x in tensors))
        dtype = arguments.get("dtype") or (tensors[0].dtype if tensors else torch.get_default_dtype())
        dtype = dtype if isinstance(dtype, torch.dtype) else torch.int64  # a schema gives that default as a number
        result = draw(self, arguments | {"name": op.overloadpacket.__name__}, shape, dtype)
        return result.to(arguments["device"]) if arguments.get("device") else result

    def sample(self, name: str, parameters: Sequence[Tensor]) -> Tensor:
        return sample(self.seed, self._stream(), name, list(parameters))


def _dropout(source: Randomness, a: ByName, shape: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    p = 0.0 if a["train"] is False else a["p"]
    kept = source.mask(shape, 1 - p)
    return a["input"] * kept * (1 / (1 - p) if p < 1 else 0.0), kept


def _bernoulli(source: Randomness, a: ByName, shape: Any, dtype: torch.dtype) -> Tensor:
    p: Any = a.get("p", a["self"])
    if not isinstance(p, Tensor):
        return source.mask(shape, p).to(dtype)
    p = checked(p, (p >= 0) & (p <= 1), "A probability given to bernoulli is not between 0 and 1.")
    return (source.uniform(shape, _precise(p.dtype)) < p).to(dtype)


def _uniform(source: Randomness, a: ByName, shape: Any, dtype: torch.dtype) -> Tensor:
    low, high = a.get("from", 0), a.get("to", 1)
    _require(low <= high, f"from <= to, not {low} and {high}")
    shift = complex(low, low) if dtype.is_complex else low
    return source.uniform(shape, dtype) * (high - low) + shift


def _normal(source: Randomness, a: ByName, shape: Any, dtype: torch.dtype) -> Tensor:
    mean, deviation = a.get("mean", 0), a.get("std", 1)
    if isinstance(deviation, Tensor):
        deviation = checked(deviation, deviation >= 0, "A standard deviation given to normal is negative.")
    else:
        _require(deviation >= 0, f"std >= 0, not {deviation}")
    drawn = source.normal(shape, dtype) * deviation + mean
    return (drawn.exp() if a["name"] == "log_normal" else drawn).to(dtype)


def _exponential(source: Randomness, a: ByName, shape: Any, dtype: torch.dtype) -> Tensor:
    _require(a["lambd"] > 0, f"lambd > 0, not {a['lambd']}")
    return (source.inside(shape, dtype).log() / -a["lambd"]).to(dtype)


def _geometric(source: Randomness, a: ByName, shape: Any, dtype: torch.dtype) -> Tensor:
    _require(0 < a["p"] < 1, f"0 < p < 1, not {a['p']}")
    return (source.inside(shape, dtype).log() / math.log1p(-a["p"])).ceil().to(dtype)


def _cauchy(source: Randomness, a: ByName, shape: Any, dtype: torch.dtype) -> Tensor:
    _require(a["sigma"] > 0, f"sigma > 0, not {a['sigma']}")
    return (((source.inside(shape, dtype) - 0.5) * math.pi).tan() * a["sigma"] + a["median"]).to(dtype)


def _integers(source: Randomness, a: ByName, shape: Any, dtype: torch.dtype) -> Tensor:
    low: Any = a.get("low", a.get("from", 0))
    high: Any = a.get("high", a.get("to"))
    if high is None and dtype.is_floating_point:
        high = 2 ** _digits(dtype) + 1
    elif high is None:
        high = 2 if dtype == torch.bool else min(torch.iinfo(dtype).max + 1, 2**63 - 1)
    _require(isinstance(high, Tensor) or low < high, f"low < high, not {low} and {high}")
    return (source.below(shape, 63) % (high - low) + low).to(dtype)


def _permutation(source: Randomness, a: ByName, shape: Any, dtype: torch.dtype) -> Tensor:
    return source.bits([a["n"]], wide=True).argsort(stable=True).to(dtype)


def _multinomial(source: Randomness, a: ByName, shape: Any, dtype: torch.dtype) -> Tensor:
    weights, count = a["self"].double(), a["num_samples"]
    valid = (weights >= 0) & weights.isfinite() & (weights.amax(-1, keepdim=True) > 0)
    weights = checked(weights, valid, "The weights given to multinomial are negative, not finite, or all zero.")
    if a["replacement"] and count > 1:
        totals = weights.cumsum(-1)
        return torch.searchsorted(totals, source.inside([*shape[:-1], count], torch.float64) * totals[..., -1:])
    # Exponential clocks with these rates ring in the order of a draw without replacement.
    return (weights / -source.inside(shape, torch.float64).log()).topk(count).indices


def _randomised_relu(source: Randomness, a: ByName, shape: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    x, lower, upper = a["self"], a["lower"], a["upper"]
    if not a["training"]:
        return aten.leaky_relu(x, (lower + upper) / 2), a["noise"].clone()
    slopes = torch.where(x <= 0, source.uniform(shape, dtype) * (upper - lower) + lower, 1)
    return x * slopes, slopes


def _by_rejection(source: Randomness, a: ByName, shape: Any, dtype: torch.dtype) -> Tensor:
    return source.sample(a["name"], [x.expand(shape) for x in a.values() if isinstance(x, Tensor)])


_DRAWS: dict[Callable[..., Any], list[Any]] = {
    _dropout: [aten.native_dropout],
    _bernoulli: [aten.bernoulli],
    _uniform: [aten.rand, aten.rand_like, aten.uniform],
    _normal: [aten.randn, aten.randn_like, aten.normal, aten.normal_functional, aten.log_normal],
    _exponential: [aten.exponential],
    _geometric: [aten.geometric],
    _cauchy: [aten.cauchy],
    _integers: [aten.randint, aten.randint_like, aten.random],
    _permutation: [aten.randperm],
    _multinomial: [aten.multinomial],
    _randomised_relu: [aten.rrelu_with_noise_functional],
    _by_rejection: [aten.poisson, aten.binomial, aten._standard_gamma, aten._sample_dirichlet],
}

"""Random ops as decompositions over hashed bits, so that one seed gives the same numbers on every mesh."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autopar.rules.random import random_bits

aten = torch.ops.aten
Tensor = torch.Tensor


class Randomness:
    """Numbers the draws of one trace. `seed` is set once the trace has made it."""

    seed: Tensor

    def __init__(self) -> None:
        self._streams = itertools.count()

    def bits(self, shape: Sequence[Any]) -> Tensor:
        indices = [torch.arange(size, device=self.seed.device) for size in shape]
        return random_bits(self.seed, next(self._streams), indices)

    def mask(self, shape: Sequence[Any], probability: float) -> Tensor:
        """True with the given probability."""
        threshold = round(probability * 2**32) - 2**31
        return self.bits(shape) < threshold if threshold < 2**31 else self.seed.new_ones(shape, dtype=torch.bool)

    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
            p = 0.0 if train is False else p
            kept = self.mask(x.shape, 1 - p)
            return x * kept * (1 / (1 - p) if p < 1 else 0.0), kept

        def bernoulli(x: Tensor, p: float, generator: Any = None) -> Tensor:
            return self.mask(x.shape, p).to(x.dtype)

        return {aten.native_dropout.default: dropout, aten.bernoulli.p: bernoulli}

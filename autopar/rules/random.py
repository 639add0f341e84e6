"""Random bits that no mesh changes: a hash of the step's seed, the op's number and the element's global index.

The op takes one `arange` a dimension, so sharding it is sharding those, and it needs no position of its own.
"""

from collections.abc import Sequence

import torch

from autopar.ir.graph import Op
from autopar.ops.hashing import narrow_bits
from autopar.ops.library import define
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, calling, describe, unshardable

Tensor = torch.Tensor

# The multipliers of SplitMix64, as signed integers.
_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)
_WIDE = (0xBF58476D1CE4E5B9 - (1 << 64), 0x94D049BB133111EB - (1 << 64))


def _mix(x: Tensor) -> Tensor:
    x = (x ^ ((x >> 30) & ((1 << 34) - 1))) * _WIDE[0]
    x = (x ^ ((x >> 27) & ((1 << 37) - 1))) * _WIDE[1]
    return x ^ ((x >> 31) & ((1 << 33) - 1))


def hashed_bits(seed: Tensor, stream: int, indices: Sequence[Tensor], wide: bool = False) -> Tensor:
    """Uniform int64s, or int32s whose high bits are as good.

    Rows and columns get strong keys of their own, so for the latter the full-size work is a few 32-bit passes.
    """
    key, indices = _key(seed, stream), _aligned(indices)
    rows, columns = _keys(key, indices[:-1], False), _keys(key, indices[-1:], True)
    return _mix(rows + columns) if wide else narrow_bits(rows, columns)


def _aligned(indices: Sequence[Tensor]) -> list[Tensor]:
    """Each along its own dimension. Those of packed tokens come so, and vary along two."""
    return [x if x.ndim > 1 else x[(..., *[None] * (len(indices) - 1 - dim))] for dim, x in enumerate(indices)]


def _keys(key: Tensor, indices: Sequence[Tensor], of_columns: bool) -> Tensor:
    keys = _mix(~key) if of_columns else key
    for index in indices:
        keys = _mix(keys + index * _GOLDEN)
    return keys


def hashed_keys(seed: Tensor, stream: int, indices: Sequence[Tensor], of_columns: bool) -> Tensor:
    """The keys of the rows or of the columns alone, for an op that makes the bits itself, a block at a time."""
    return _keys(_key(seed, stream), _aligned(indices), of_columns)


def _key(seed: Tensor, stream: int) -> Tensor:
    return _mix(_mix(seed) + stream)


def _fake_bits(seed: Tensor, stream: int, indices: Sequence[Tensor], wide: bool = False) -> Tensor:
    return seed.new_empty([index.shape[0] for index in indices], dtype=torch.int64 if wide else torch.int32)


random_bits = define(
    "random_bits(Tensor seed, int stream, Tensor[] indices, bool wide=False) -> Tensor", hashed_bits, _fake_bits
)
random_keys = define(
    "random_keys(Tensor seed, int stream, Tensor[] indices, bool of_columns) -> Tensor",
    hashed_keys,
    lambda seed, stream, indices, _: _fake_bits(seed, stream, indices, True),
)


@rule(random_bits, random_keys)
def _random_bits(op: Op) -> Rule:
    dims = range(op.results[0].ndim)
    labels = [[], *([dim] for dim in dims), dims]
    return describe(op, labels, local=calling(hashed_bits if op.target is random_bits else hashed_keys))


def _sample(seed: Tensor, stream: int, name: str, parameters: Sequence[Tensor]) -> Tensor:
    generator = torch.Generator(seed.device).manual_seed(int(_key(seed, stream)))
    # The kernel draws in the order of memory, which must not depend on how the tensor was put together.
    return getattr(torch.ops.aten, name).default(*(x.contiguous() for x in parameters), generator)


# A sampler that rejects draws takes a varying number of them, so every rank runs all of it, from one seed.
sample = define(
    "sample(Tensor seed, int stream, str name, Tensor[] parameters) -> Tensor",
    _sample,
    lambda seed, stream, name, parameters: parameters[0].new_empty(parameters[0].shape),
)
rule(sample)(unshardable)

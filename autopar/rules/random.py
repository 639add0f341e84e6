"""Random bits that no mesh changes: a hash of the step's seed, the op's number and the element's global index.

The op takes one `arange` a dimension, so sharding it is sharding those, and it needs no position of its own.
"""

from collections.abc import Sequence

import torch

from autopar.ir.graph import Op
from autopar.ops.library import define
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, calling, describe, unshardable

Tensor = torch.Tensor

# The multipliers of SplitMix64 and of MurmurHash3's finaliser, as signed integers.
_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)
_WIDE = (0xBF58476D1CE4E5B9 - (1 << 64), 0x94D049BB133111EB - (1 << 64))
_NARROW = 0xC2B2AE35 - (1 << 32)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ ((x >> 30) & ((1 << 34) - 1))) * _WIDE[0]
    x = (x ^ ((x >> 27) & ((1 << 37) - 1))) * _WIDE[1]
    return x ^ ((x >> 31) & ((1 << 33) - 1))


def hashed_bits(seed: Tensor, stream: int, indices: Sequence[Tensor], wide: bool = False) -> Tensor:
    """Uniform int64s, or int32s whose high bits are as good.

    Rows and columns get strong keys of their own, so for the latter the full-size work is a few 32-bit passes.
    """
    rows = _key(seed, stream)
    columns = _mix(~rows)
    for index in indices[:-1]:
        rows = _mix(rows.unsqueeze(-1) + index * _GOLDEN)
    if indices:
        rows, columns = rows.unsqueeze(-1), _mix(columns + indices[-1] * _GOLDEN)
    if wide:
        return _mix(rows + columns)
    bits = (rows.to(torch.int32) ^ columns.to(torch.int32)).mul_((columns >> 32).to(torch.int32) | 1)
    bits.bitwise_xor_((bits >> 15).bitwise_and_((1 << 17) - 1))
    return bits.add_((rows >> 32).to(torch.int32)).mul_(_NARROW)


def _key(seed: Tensor, stream: int) -> Tensor:
    return _mix(_mix(seed) + stream)


def _fake_bits(seed: Tensor, stream: int, indices: Sequence[Tensor], wide: bool = False) -> Tensor:
    return seed.new_empty([index.shape[0] for index in indices], dtype=torch.int64 if wide else torch.int32)


random_bits = define(
    "random_bits(Tensor seed, int stream, Tensor[] indices, bool wide=False) -> Tensor", hashed_bits, _fake_bits
)


@rule(random_bits)
def _random_bits(op: Op) -> Rule:
    dims = range(op.results[0].ndim)
    labels = [[], *([dim] for dim in dims), dims]
    return describe(op, labels, local=calling(hashed_bits))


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

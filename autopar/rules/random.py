"""Random bits that no mesh changes: a hash of the step's seed, the op's number and the element's global index.

The op takes one `arange` a dimension, so cutting it is cutting those, and it needs no position of its own.
"""

from collections.abc import Sequence

import torch

from autopar.ir.graph import Op
from autopar.ir.program import Call
from autopar.rules.operators import define
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, describe

Tensor = torch.Tensor

# The multipliers of SplitMix64 and of MurmurHash3's finaliser, as signed integers.
_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)
_WIDE = (0xBF58476D1CE4E5B9 - (1 << 64), 0x94D049BB133111EB - (1 << 64))
_NARROW = (0x85EBCA6B - (1 << 32), 0xC2B2AE35 - (1 << 32))


def _mix(x: Tensor) -> Tensor:
    x = (x ^ ((x >> 30) & ((1 << 34) - 1))) * _WIDE[0]
    x = (x ^ ((x >> 27) & ((1 << 37) - 1))) * _WIDE[1]
    return x ^ ((x >> 31) & ((1 << 33) - 1))


def hashed_bits(seed: Tensor, stream: int, indices: Sequence[Tensor]) -> Tensor:
    """Uniform int32s. Rows and columns get strong keys of their own, so the full-size work is a few 32-bit passes."""
    rows = _mix(seed + stream)
    columns = _mix(rows + _GOLDEN)
    for index in indices[:-1]:
        rows = _mix(rows.unsqueeze(-1) + index * _GOLDEN)
    if indices:
        rows, columns = rows.unsqueeze(-1), _mix(columns + indices[-1] * _GOLDEN)
    bits = (rows.to(torch.int32) ^ columns.to(torch.int32)).mul_(_NARROW[0])
    return (
        bits.bitwise_xor_((bits >> 15).bitwise_and_((1 << 17) - 1)).add_((rows >> 32).to(torch.int32)).mul_(_NARROW[1])
    )


random_bits = define(
    "random_bits(Tensor seed, int stream, Tensor[] indices) -> Tensor",
    hashed_bits,
    lambda seed, stream, indices: seed.new_empty([index.shape[0] for index in indices], dtype=torch.int32),
)


@rule(random_bits)
def _random_bits(op: Op) -> Rule:
    dims = range(op.results[0].ndim)
    labels = [[], *([dim] for dim in dims), dims]
    return describe(op, labels, local=lambda site: Call(hashed_bits, tuple(site.arguments.values())))

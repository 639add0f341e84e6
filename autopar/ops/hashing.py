"""The last step of hashed random bits, which is the only one of full size. `autopar.rules.random` makes the keys."""

import torch

from autopar.ops.library import define

_NARROW = 0xC2B2AE35 - (1 << 32)  # a multiplier of MurmurHash3's finaliser, as a signed integer


def narrow_bits(rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """An int32 for each pair of int64 keys, which are broadcast against each other."""
    bits = (rows.to(torch.int32) ^ columns.to(torch.int32)).mul_((columns >> 32).to(torch.int32) | 1)
    bits.bitwise_xor_((bits >> 15).bitwise_and_((1 << 17) - 1))
    return bits.add_((rows >> 32).to(torch.int32)).mul_(_NARROW)


def threshold(probability: float) -> int:
    """What an int32 of random bits lies below with this probability. For a probability of 1 it is no int32."""
    return round(probability * 2**32) - 2**31


def _empty_keys(like: torch.Tensor, size: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    return like.new_empty(size[:-1], dtype=torch.int64), like.new_empty(size[-1:], dtype=torch.int64)


# The keys of the rows and of the columns of the trace's next draw. The trace decomposes it, as it does torch's draws.
draw_keys = define(
    "draw_keys(Tensor like, SymInt[] size) -> (Tensor, Tensor)",
    lambda like, size: tuple(keys.random_() for keys in _empty_keys(like, size)),
    _empty_keys,
)

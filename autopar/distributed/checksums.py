"""Checksums of tensors' bits, equal for equal values whatever the strides.

A large tensor is read where it lies, with no copy: only its sums along the last dimension and along all others, and a
sample, go into the checksum.
"""

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

_READ_IN_FULL, _SAMPLE, _BLOCK = 1 << 12, 1 << 12, 256  # elements
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ODD = 0x1E3779B97F4A7C15  # spreads a position over all 64 bits


def _summary(tensor: Tensor) -> list[Tensor]:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    bits = tensor.view(_INTEGERS[tensor.element_size()]).squeeze()
    if bits.numel() <= _READ_IN_FULL:
        return [bits]
    rest = []
    if bits.ndim == 1:
        bits, rest = bits.unfold(0, _BLOCK, _BLOCK), [bits[-_BLOCK:]]
    # The sums miss some reorderings, such as that of one-hot rows; the sample sees them.
    step = int((bits.numel() / _SAMPLE) ** (1 / bits.ndim)) | 1
    sample = bits[(slice(None, None, step),) * bits.ndim]
    return [bits.sum(-1, dtype=bits.dtype), bits.sum(list(range(bits.ndim - 1)), dtype=bits.dtype), sample, *rest]


def checksum(tensors: Iterable[Tensor]) -> int:
    """A checksum on the host. For tensors on a GPU, this waits for the device."""
    total = 0
    for part in (part for tensor in tensors if not tensor.is_meta for part in _summary(tensor)):
        total = zlib.crc32(part.cpu().numpy().tobytes(), total)
    return total


def device_checksum(tensor: Tensor) -> Tensor:
    """A checksum as a scalar on the tensor's device, so that nothing waits for it."""
    words = torch.cat([part.reshape(-1).long() for part in _summary(tensor)])
    weights = torch.arange(1, 2 * len(words) + 1, 2, device=words.device).mul_(_ODD)
    return words.mul_(weights.bitwise_xor_(weights >> 29).bitwise_or_(1)).sum()

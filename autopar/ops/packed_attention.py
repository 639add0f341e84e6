"""Causal attention within packed documents, as one call of CUDA's flash kernel with cumulative lengths.

It is off unless `AUTOPAR_UNTRIED` names "flash", because it has not been run on a GPU.
"""

from typing import NamedTuple

import torch

from autopar.ops.host import untried, upload

aten = torch.ops.aten
Tensor = torch.Tensor


class Documents(NamedTuple):
    """Of all samples end to end."""

    bounds: Tensor
    longest: int


def is_enabled(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    suits = device.type == "cuda" and untried("flash") and dtype.itemsize == 2 and width <= 192
    return suits and torch.cuda.get_device_capability(device)[0] >= 8


def documents_of(start: Tensor, samples: int, device: torch.device) -> Documents | None:
    """For causal queries that see the keys from `start` on, if those make documents. `start` is on the host."""
    start = start.expand(samples, -1)
    first = start == torch.arange(start.shape[1], device="cpu")
    if not (first[:, 1:] | (start[:, 1:] == start[:, :-1])).all():
        return None
    bounds = torch.nn.functional.pad(first.flatten().nonzero()[:, 0], (0, 1), value=first.numel())
    return Documents(upload(bounds.int(), device), int(bounds.diff().max()))


def _by_token(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2).flatten(0, 1).contiguous() for x in tensors]


def _by_sample(x: Tensor, samples: int) -> Tensor:
    return x.unflatten(0, (samples, -1)).transpose(1, 2)


def _options(documents: Documents) -> tuple[Tensor, Tensor, int, int, float, bool]:
    return documents.bounds, documents.bounds, documents.longest, documents.longest, 0.0, True


def attend_packed(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float | None
) -> tuple[Tensor, Tensor]:
    output, logsumexp, *_ = aten._flash_attention_forward(
        *_by_token(query, key, value), *_options(documents), False, scale=scale
    )
    return _by_sample(output, len(query)), _by_sample(logsumexp.t(), len(query))


def attend_packed_backward(
    tensors: tuple[Tensor, ...], logsumexp: Tensor, documents: Documents, scale: float | None
) -> tuple[Tensor, ...]:
    """`tensors` are the gradient, the queries, the keys, the values and the output."""
    by_head = logsumexp.transpose(0, 1).flatten(1).contiguous()
    unused = logsumexp.new_empty(2, dtype=torch.uint64), logsumexp.new_empty(0)  # the dropout's state
    found = aten._flash_attention_backward(*_by_token(*tensors), by_head, *_options(documents), *unused, scale=scale)
    return tuple(_by_sample(x, len(logsumexp)) for x in found)

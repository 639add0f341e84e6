"""`nn.TransformerEncoder` with the result of its fast path, which no trace can take.

In inference that path drops the padded positions, runs the layers on a nested tensor, and pads the result with zeros.
"""

from typing import Any

import torch
from torch import Tensor, nn

_slow_forward = nn.TransformerEncoder.forward


def _takes_fast_path(encoder: nn.TransformerEncoder, src: Tensor, mask: Tensor | None, padding: Tensor | None) -> bool:
    """Torch's conditions, except the one on the padding's values."""
    first: Any = encoder.layers[0]
    if padding is None or mask is not None or src.ndim != 3 or first.training or torch.is_autocast_enabled():
        return False
    if not (getattr(encoder, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()):
        return False
    attention = first.self_attn
    tensors = [src, attention.in_proj_weight, attention.in_proj_bias]
    for part in (attention.out_proj, first.norm1, first.norm2, first.linear1, first.linear2):
        tensors += [part.weight, part.bias]
    return not (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors))


def encoder_forward(
    self: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    given = src_key_padding_mask
    if given is None or not _takes_fast_path(self, src, mask, given):
        return _slow_forward(self, src, mask, given, is_causal)
    padded = given != 0
    dropped = torch.arange(src.shape[1], device=src.device) >= (~padded).sum(1, keepdim=True)
    if getattr(self, "mask_check", True):  # The path is taken only if every sample has its padding at the end.
        at_end = (dropped == padded).all()
        dropped = dropped & at_end
        hidden = given if given.dtype == torch.bool else given.masked_fill(dropped, -torch.inf)
    else:
        hidden = dropped
    output = src
    for layer in self.layers:
        output = layer(output, src_mask=None, is_causal=bool(is_causal), src_key_padding_mask=hidden)
    output = output.masked_fill(dropped.unsqueeze(-1), 0)
    return output if self.norm is None else self.norm(output)

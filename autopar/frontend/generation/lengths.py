"""Says which sizes of a call will differ next time, so that its first program serves all lengths and batch sizes."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from autopar.capture.entry import ENTRY


def tokens_of(arguments: Mapping[str, Any], prefix: str = "") -> Tensor | None:
    """The call's token ids or embeddings, whose first two dimensions are the samples and the positions."""
    found = (arguments.get(f"{prefix}{name}") for name in ("input_ids", "inputs_embeds"))
    return next((x for x in found if isinstance(x, Tensor) and x.ndim > 1), None)


def other_shapes(tensors: Mapping[str, Tensor], encoder_decoder: bool) -> dict[str, tuple[int, ...]]:
    """The shapes with other lengths. Lengths that are equal stay so, unless only one of them is the encoder's.

    A wrong guess costs a further compile at most.
    """
    shapes = {}
    for name, x in tensors.items():
        shape = list(x.shape)
        embedded = "inputs_embeds" in name or name.startswith((ENTRY, "encoder_outputs", "mm_encoder_outputs"))
        if x.ndim > 1 and (not x.is_floating_point() or (embedded and x.ndim == 3) or name.endswith("mask")):
            dim = 1 if x.is_floating_point() else -1
            decoders = name.startswith("decoder_") or (name.startswith(ENTRY) and "cross" not in name)
            shape[dim] += 0 if shape[dim] < 2 else 2 if encoder_decoder and not decoders else 1
        shapes[name] = tuple(shape)
    return shapes

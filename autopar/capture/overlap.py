"""Finds tensors in which two elements share memory, as after `expand` or `unfold`. A trace cannot write to those."""

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true


def overlaps_itself(x: Tensor) -> bool:
    """Whether two elements may share memory. With symbolic sizes it only finds broadcasts, and adds no guard."""
    layout = [(step, size) for step, size in zip(x.stride(), x.shape) if not statically_known_true(size == 1)]
    if not all(type(number) is int for pair in layout for number in pair):
        return any(statically_known_true(step == 0) and statically_known_true(size > 1) for step, size in layout)
    reach = 0
    for step, size in sorted(layout):
        if step <= reach:
            return x.numel() > 0
        reach += (size - 1) * step
    return False

"""The key-value cache in a graph. A `slot` names one layer's keys or values, which the ranks keep between calls.

Positions lie along the last dimension but one. The `cache` pass turns both ops into instructions.
"""

from typing import Any, NoReturn

from torch import Tensor

from autopar.errors import ExecutionError
from autopar.ops.library import define

POSITIONS = -2
CACHED = "cache"  # the kind of the graph's outputs that stay on the ranks that made them


def _outside_a_program(*_: Any) -> NoReturn:
    raise ExecutionError("A key-value cache is used inside a branch or a loop. Call generate() with use_cache=False.")


def _appended(new: Tensor, slot: str, length: int) -> Tensor:
    return new.new_empty((*new.shape[:POSITIONS], length, new.shape[-1]))


# Adds `new` to the slot, and gives its latest `length` positions.
cache_append = define("cache_append(Tensor new, str slot, SymInt length) -> Tensor", _outside_a_program, _appended)
# The latest positions of a slot that this call does not add to. `like` has the result's samples and device.
cache_read = define(
    "cache_read(Tensor like, str slot, SymInt[] shape, ScalarType dtype) -> Tensor",
    _outside_a_program,
    lambda like, slot, shape, dtype: like.new_empty(shape, dtype=dtype),
)

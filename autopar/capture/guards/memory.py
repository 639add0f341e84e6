"""Real memory that a trace uses though it is no parameter, buffer or input: tensor attributes and numpy's arrays."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autopar.capture.patches import patched
from autopar.errors import CaptureError
from autopar.torch_private import FunctionalTensor, is_functional, tree_leaves, tree_map_only, untraced

# These read a tensor's memory without an op, so no mode sees them.
_READERS = ("tolist", "numpy", "__repr__", "__dlpack__")
_COPIERS = (torch.tensor, Tensor.new_tensor)
CONSTRUCTORS = frozenset({*_COPIERS, torch.as_tensor, torch.asarray})


def same_values(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first, second) or (
        first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
    )


def _is_real(value: Any) -> bool:
    if not isinstance(value, Tensor) or type(value) is FunctionalTensor or hasattr(value, "fake_mode"):
        return False
    return not is_functional(value) and not value.is_meta


class RealMemory:
    """The real tensors that Python reads, or that share memory with an array. `place` says where the trace is."""

    def __init__(self, place: Callable[[], str]) -> None:
        self.place = place
        self.read: dict[int, Tensor] = {}  # by id, the tensors whose values Python saw
        self._shared: list[tuple[Tensor, Tensor, str]] = []  # those that an array can write to, with a copy

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name in _READERS:
                stack.enter_context(patched(Tensor, name, partial(self._read, getattr(Tensor, name))))
            yield

    def _read(self, method: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not _is_real(tensor):
            return method(tensor, *args, **kwargs)
        self.read[id(tensor)] = tensor
        with untraced():
            result = method(tensor, *args, **kwargs)
        self.record_constant(tensor)
        return result

    def construct(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls one of `CONSTRUCTORS`. Traced, the copy that they make of an array would be put off until the step."""
        nested = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
        self.read |= {id(x): x for x in tree_leaves(nested) if _is_real(x)}
        if function in _COPIERS or kwargs.get("copy"):
            args, kwargs = tree_map_only(np.ndarray, np.copy, (args, kwargs))
        return function(*args, **kwargs)

    def record_constant(self, tensor: Any) -> None:
        with untraced():
            if _is_real(tensor) and tensor.layout is torch.strided and not tensor.untyped_storage().resizable():
                self._shared.append((tensor, tensor.detach().clone(), self.place()))

    def check_unwritten(self) -> None:
        with untraced():
            for tensor, before, place in self._shared:
                if not same_values(tensor, before):
                    tensor.detach().copy_(before)
                    raise CaptureError(
                        f"{place} uses a tensor that shares its memory with an array, and the array is then written "
                        "to, which a program would not do. Copy it with torch.tensor(array), or write with torch."
                    )

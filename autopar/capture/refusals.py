"""Uses of tensors that a trace would lose without a sign."""

import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autopar.capture.control_flow.assertions import check_branch, raised_text
from autopar.capture.decompositions.overrides import Overrides
from autopar.capture.guards.memory import CONSTRUCTORS, RealMemory
from autopar.capture.guards.tables import MISSING, contents, is_users, is_users_module, walk
from autopar.capture.overlap import overlaps_itself
from autopar.errors import CaptureError
from autopar.ir.graph import Source
from autopar.torch_private import FunctionalTensor

_SET_DATA, _GET_GRADIENT = Tensor.data.__set__, Tensor.grad.__get__  # type: ignore[attr-defined,union-attr]
_SPECIAL = frozenset({_SET_DATA, _GET_GRADIENT, Tensor.backward, torch.autograd.backward})
# What a tensor subclass may define without changing any result.
_HARMLESS = re.compile(r"__(module|doc|new|init|dict|weakref|annotations|repr|str|deepcopy|reduce_ex|first.*|stat.*)__")


def check_traceable(source: Source, name: str, tensor: Tensor) -> None:
    what = f"The {source.value} {name!r}"
    if nn.parameter.is_lazy(tensor):
        raise CaptureError(f"{what} has no shape yet. Call the model once before compile(), so that it gets one.")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise CaptureError(f"{what} is sparse, nested or quantized, and cannot be sharded. Make it a dense tensor.")
    own = [member for cls in type(tensor).__mro__ if is_users_module(cls.__module__) for member in vars(cls)]
    if any(hasattr(Tensor, member) and not _HARMLESS.fullmatch(member) for member in own):
        raise CaptureError(
            f"{what} is a {type(tensor).__name__}, a tensor subclass that redefines operations, and a trace would not "
            "see that. Use a plain tensor, and do what the subclass does in forward or in a parametrization."
        )


def check_unshared(written: tuple[Source, str], tensors: Mapping[tuple[Source, str], Tensor], place: str) -> None:
    """A trace takes its tensors for separate ones, so it cannot show a write to one in another."""
    if overlaps_itself(tensors[written]):
        raise CaptureError(
            f"{place} writes to the {written[0].value} {written[1]!r}, whose elements share memory, as after expand() "
            "or unfold(). Clone it first, or do not write in place."
        )
    for key, other in tensors.items():
        if key != written and key[0] is not Source.PARAMETER and _overlap(tensors[written], other):
            raise CaptureError(
                f"{place} writes to the {written[0].value} {written[1]!r}, which shares its memory with the "
                f"{key[0].value} {key[1]!r}. Clone one of them, or do not write in place."
            )


def check_no_views(written: str, buffer: Tensor, others: Iterable[tuple[Any, str]], place: str) -> None:
    """`others` are the tensors and arrays that the model used besides its buffers, with their names."""
    for other, name in others:
        if _overlap(buffer, other):
            raise CaptureError(
                f"{place} writes to the buffer {written!r}, and {name!r} is a view of it, in which a program would not "
                "see the write. Take the view in forward, from the buffer."
            )


def _span(x: Any) -> tuple[Any, int, int] | None:
    """The device of a tensor's or an array's memory, and the addresses where it starts and stops."""
    if isinstance(x, np.ndarray):
        start, reaches = x.ctypes.data, [(size - 1) * step for size, step in zip(x.shape, x.strides)]
        before, after = sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches)
        return (torch.device("cpu"), start + before, start + after + x.itemsize) if x.size else None
    if type(x) is not Tensor or not x.numel() or x.is_meta or x.layout is not torch.strided:
        return None
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride()))
    return x.device, x.data_ptr(), x.data_ptr() + x.itemsize * (1 + last)


def _overlap(first: Any, second: Any) -> bool:
    a, b = _span(first), _span(second)
    return a is not None and b is not None and a[0] == b[0] and max(a[1], b[1]) < min(a[2], b[2])


def guard_arguments(arguments: Mapping[str, Any], place_of: Callable[[set[str]], str]) -> Callable[[Any], None]:
    """Returns a check, to call with the model's output, that the forward stored nothing in a dict or list it was given.

    The trace sees copies, so the caller would never get it. Removing entries is harmless, and so is filling the very
    dict that is returned.
    """
    found = [(name, each.value) for name, tree in arguments.items() for each in walk(tree, {})]
    found += [(name, vars(x)) for name, x in found if isinstance(x, Tensor)]
    tables = [(name, table, contents(table)) for name, table in found if isinstance(table, dict | list | set | deque)]

    def check(output: Any) -> None:
        for name, table, before in tables:
            stored = [key for key, value in contents(table).items() if before.get(key, MISSING) is not value]
            if stored and table is not output and (isinstance(table, dict) or len(table) >= len(before)):
                place = place_of({str(stored[0]), "append", "extend", "update"}) or "The forward"
                raise CaptureError(
                    f"{place} stores {stored[0]!r} in its argument {name!r}, which the caller of a compiled model "
                    "would not see. Return the value, or work on a copy of the argument."
                )

    return check


class Guarded(Overrides):
    """The overrides, with refusals of the torch calls that a program would drop."""

    def __init__(self, memory: RealMemory) -> None:
        super().__init__()
        self.memory, self.place = memory, memory.place

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.item:
            caller: Any = sys._getframe(1)
            while caller.f_code.co_name == "__torch_function__":  # In a branch or a loop, other modes come first.
                caller = caller.f_back
            if caller.f_code is FunctionalTensor.__bool__.__code__:
                return self._truth(args[0], caller.f_back)
        if function in CONSTRUCTORS:
            return self.memory.construct(function, args, kwargs or {})
        if function in _SPECIAL:
            if function == _SET_DATA:
                return self._set_data(*args)
            if function != _GET_GRADIENT:
                raise CaptureError(
                    f"{self.place()} calls backward(), whose gradients a program would drop. "
                    "Add that term to the loss, or use torch.autograd.grad."
                )
            if is_users(sys._getframe(1).f_code.co_filename) and args[0].requires_grad:
                raise CaptureError(
                    f"{self.place()} reads a tensor's .grad, which a program does not have. Read it outside forward "
                    "and pass it in, or use torch.autograd.grad."
                )
        return super().__torch_function__(function, types, args, kwargs)

    def _truth(self, tensor: Tensor, frame: Any) -> Any:
        value = tensor.item()
        if isinstance(value, bool | int | float) or (branch := check_branch(frame)) is None:
            return value
        outcome, text = branch[0], raised_text(frame, branch[1])
        holds = tensor != 0 if outcome else tensor == 0
        torch.ops.aten._assert_async.msg(holds.reshape(()), f"The check in {self.place()} failed{text}")
        return outcome

    def _set_data(self, tensor: Any, value: Tensor) -> None:
        if value is tensor:  # Module.to() does this when there is nothing to convert.
            return
        if type(tensor) is not FunctionalTensor or (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
            raise CaptureError(
                f"{self.place()} sets .data to another shape or type, or on a tensor that is not the model's. "
                "Assign a new tensor, or do that outside forward."
            )
        # Earlier views keep the old values, as in eager mode.
        tensor.elem = torch.empty_like(tensor).copy_(value.detach()).elem  # type: ignore[attr-defined]

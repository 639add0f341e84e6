"""Python numbers among a call's arguments that change from call to call, such as a count of labels or a temperature.

A trace freezes them, so each value would need a program. If the forward only hands a number to torch, it is passed as
a tensor. A `TensorNumber` takes its place: torch sees the tensor, and Python code that asks for the value fails.

    logits / temperature            one program for all temperatures
    {5: 3.0}.get(epoch, 1.0)        one program an epoch
"""

import gc
import weakref
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from autopar.capture import Captured, capture
from autopar.capture.request import Request
from autopar.capture.stand_ins import StandIn
from autopar.errors import CaptureError, Error
from autopar.frontend.equivalence import same_computation
from autopar.ir.graph import substitute
from autopar.torch_private import GetAttrKey, register_pytree_node

_TYPES = {int: torch.int64, float: torch.float64}
_BINARY = "add sub mul truediv floordiv mod divmod pow lshift rshift and or xor"
_COMPARISONS = "eq ne lt le gt ge"
_UNARY = "hash bool int float complex index str repr format neg pos abs invert round trunc floor ceil reduce_ex"


@dataclass
class _Trial:
    """What the forward did with the numbers of one trace. It may catch the error, so that is not enough."""

    value_read: bool = False
    numbers: list[Callable[[], Any]] = field(default_factory=list)  # weak references


_TRIAL: ContextVar[_Trial | None] = ContextVar("trial", default=None)


class TensorNumber(StandIn):
    """Passes for an `int` or a `float` with `isinstance` and `type`, but has no value."""

    def __init__(self, tensor: Tensor, kind: type) -> None:
        self._tensor, self._kind = tensor, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def __getattr__(self, name: str) -> Any:
        if hasattr(self._kind(), name):
            _read_value()
        raise AttributeError(name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = substitute((args, kwargs or {}), TensorNumber, lambda number: number._tensor)
        return function(*args, **kwargs)


def _read_value(*_: Any) -> None:
    if trial := _TRIAL.get():
        trial.value_read = True
    raise CaptureError("The forward reads the value of a number that was passed to it as a tensor.")


def _operator(number: TensorNumber, other: Any, *_: Any) -> Any:
    """As a real number does, it leaves a tensor to the tensor's own method, and equals no text and not None."""
    return NotImplemented if other is None or isinstance(other, Tensor | str) else _read_value()


for _name in [*_COMPARISONS.split(), *(side + name for name in _BINARY.split() for side in ("", "r"))]:
    setattr(TensorNumber, f"__{_name}__", _operator)
for _name in _UNARY.split():
    setattr(TensorNumber, f"__{_name}__", _read_value)


def _traced_number(tensors: Any, kind: type) -> TensorNumber:
    number = TensorNumber(tensors[0], kind)
    if trial := _TRIAL.get():
        trial.numbers.append(weakref.ref(number))
    return number


register_pytree_node(
    TensorNumber,
    lambda number: ([number._tensor], number._kind),
    _traced_number,
    # With an empty key, the tensor has the argument's name.
    flatten_with_keys_fn=lambda number: ([(GetAttrKey(""), number._tensor)], number._kind),
)


def numbers_in(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in named.items() if type(value) in _TYPES and abs(value) < 2**63}


def as_tensors(named: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    chosen = {name: value for name, value in numbers_in(named).items() if name in names}
    return {**named, **{n: TensorNumber(torch.tensor(x, dtype=_TYPES[type(x)]), type(x)) for n, x in chosen.items()}}


def may_be_tensor(module: nn.Module, plain: Captured, request: Request, name: str, value: Any) -> bool:
    """Whether the number `name`, a tensor in `request`, is only handed to torch, which does with it as in `plain`."""
    token = _TRIAL.set(trial := _Trial())
    try:
        same = same_computation(plain, capture(module, request), {name: value})
    except Error:
        return False
    finally:
        _TRIAL.reset(token)
    if same and not trial.value_read and any(number() is not None for number in trial.numbers):
        gc.collect()
    # One that is still there was stored, for Python to read later.
    return same and not trial.value_read and all(number() is None for number in trial.numbers)

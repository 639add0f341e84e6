"""Makes symbolic numbers look like the numbers that they stand for, to the user's code.

    isinstance(x.shape[1], int), type(x.shape[1]) is int      # true, and the size stays symbolic
    f"layer{x.shape[1]}", table[x.shape[1]]                   # right, and the program holds for this size alone

torch's code and ours still see the symbols.
"""

import dis
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from autopar.capture import patches
from autopar.capture.annotations import TRACING
from autopar.capture.guards.tables import CACHED_FUNCTION, is_standard, is_users
from autopar.capture.messages import goes_straight_to_message, is_used_by_model
from autopar.errors import CaptureError
from autopar.torch_private import CHECK_WITH, FunctionalTensor, is_parameter

SYMBOLS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def _users_caller() -> types.FrameType | None:
    """The frame that asked a symbol for something, itself or through Python's library, if it is the user's."""
    frame = sys._getframe(2)
    while frame.f_back and (is_standard(file := frame.f_code.co_filename) or file == patches.__file__):
        frame = frame.f_back
    return frame if is_users(frame.f_code.co_filename) else None


@cache
def _is_library(filename: str) -> bool:
    return not is_users(filename) and not is_standard(filename)


def _class_of(number: Any) -> type:
    """`isinstance` and `match` ask for this when the type does not match, which in torch's code is very often."""
    if _is_library(sys._getframe(1).f_code.co_filename) or not TRACING.get() or not _users_caller():
        return type(number)
    return SYMBOLS[type(number)]


def _text(place: Callable[[], str], original: Callable[..., str], name: str, value: Any, *spec: str) -> str:
    """The `repr` or the `format` of a symbolic number or a traced tensor."""
    if type(value) in SYMBOLS and value.node.has_hint():
        if not (caller := _users_caller()):
            return original(value, *spec)
        if goes_straight_to_message(caller):  # That is no reason to tie the program to this size.
            return f"{getattr(value.node.hint, name)(*spec)} (when traced)"
        return getattr(SYMBOLS[type(value)](value), name)(*spec)
    if is_used_by_model(sys._getframe(1)):
        raise CaptureError(
            f"{place()} makes text of a value that depends on data, which a trace does not have. Compute with the "
            "tensor itself, or return it and format it outside forward. For a message, make the text inside the "
            "print, logging call or raise."
        )
    return repr(value) if spec else original(value)


def _hash(original: Callable[[Any], int], number: Any) -> int:
    if (frame := _users_caller()) is None:
        return original(number)
    # A miss makes a cached function compute its result from the symbol, which then need not be fixed.
    return id(number) if _calls_cached_function(frame) else hash(int(number))


def _calls_cached_function(frame: types.FrameType) -> bool:
    """Whether the frame is now in `name(...)`, where `name` is a global function under `lru_cache`."""
    instructions = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
    starts = [each.positions and (each.positions.lineno, each.positions.col_offset) for each in instructions]
    chain = [each for each, start in zip(instructions, starts) if start == starts[-1]]
    chain = [each for each in chain if each.opname not in ("PUSH_NULL", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "NOP")]
    if [each.opname.partition("_KW")[0] for each in chain] != ["LOAD_GLOBAL", "CALL"]:
        return False
    return isinstance(frame.f_globals.get(chain[0].argval), CACHED_FUNCTION)


def _to_list(tensor: Tensor) -> Any:
    """torch's own form fails on a traced tensor of more than one dimension."""
    return [_to_list(row) for row in tensor] if tensor.ndim else tensor.item()


def _check(original: Callable[..., None], error_type: type, cond: Any, message: Any = None) -> None:
    """Traced, `torch._check` only assumes what it is told about data. The user's is made when the program runs."""
    caller: Any = sys._getframe(1)
    while caller.f_code.co_filename in (torch.__file__, patches.__file__):
        caller = caller.f_back
    if type(cond) is torch.SymBool and not cond.node.has_hint() and is_users(caller.f_code.co_filename):
        holds = torch.scalar_tensor(cond, dtype=torch.bool)  # type: ignore[arg-type]
        torch.ops.aten._assert_async.msg(holds, f"{error_type.__name__}: {message() if message else 'a check failed'}")
    original(error_type, cond, message)


@contextmanager
def plain_numbers(place: Callable[[], str]) -> Iterator[None]:
    """`place` says where the traced code now is."""
    with ExitStack() as stack:
        for kind in SYMBOLS:
            stack.enter_context(patches.claimed_class(kind, _class_of))
        for owner, name in itertools.product([*SYMBOLS, FunctionalTensor], ["__repr__", "__format__"]):
            stack.enter_context(patches.patched(owner, name, partial(_text, place, getattr(owner, name), name)))
        stack.enter_context(patches.patched(torch.SymInt, "__hash__", partial(_hash, torch.SymInt.__hash__)))
        stack.enter_context(patches.patched(FunctionalTensor, "tolist", _to_list))
        stack.enter_context(patches.patched(*CHECK_WITH, partial(_check, getattr(*CHECK_WITH))))
        yield


class StandIn:
    """The base of objects that pass for their `__class__`, also when the user's code calls `type` on them."""


class _ActsAsType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not EagerType:
            return super().__call__(*args, **kwargs)
        if len(args) != 1:
            name, bases, members = args
            return type(name, bases, {"__module__": sys._getframe(1).f_globals.get("__name__"), **members}, **kwargs)
        kind = type(args[0])
        if kind is FunctionalTensor:
            return nn.Parameter if is_parameter(args[0]) else Tensor
        if issubclass(kind, StandIn):
            return args[0].__class__
        return cls if kind is type else SYMBOLS.get(kind, kind)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type) if cls is EagerType else super().__instancecheck__(value)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, type) if cls is EagerType else super().__subclasscheck__(other)

    def __getitem__(cls, item: Any) -> Any:
        return type[item]


class EagerType(type, metaclass=_ActsAsType):
    """Stands for `type` in the user's code during a trace, and gives the type that a value has in eager mode."""

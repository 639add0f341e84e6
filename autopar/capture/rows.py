"""Keeps the number of a tensor's rows symbolic where the model only lists them to join them again.

    features = list(features)       # one entry an image, which would tie the program to this many images
    ...
    torch.cat(features)

In a symbolic trace such a `list` gives a stand-in, which `cat` and `stack` take, and which the model may return. Any
other use of it, or keeping it past the call, ends the trace. The next trace then gives the model real lists.
"""

import dis
import gc
import types
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from autopar.capture.stand_ins import StandIn
from autopar.torch_private import FunctionalTensor, register_pytree_node

_JOINS = {torch.cat: False, torch.concat: False, torch.concatenate: False, torch.stack: True}


class NeedsRealList(BaseException):
    """Not an `Exception`, which the model might catch."""


class SymbolicRows(StandIn):
    def __init__(self, tensor: Tensor, kind: type, lists: "Lists") -> None:
        self.rows, self.kind, self._lists = tensor[...], kind, lists

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def __bool__(self) -> bool:
        return True

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _JOINS or not args or type(rows := args[0]) is not cls or set(kwargs or ()) - {"dim"}:
            raise NeedsRealList
        x, stacks, dim = rows.rows, _JOINS[function], args[1] if args[1:] else (kwargs or {}).get("dim", 0)
        if type(dim) is not int or dim not in range(-(ndim := x.ndim - 1 + stacks), ndim):
            rows._give_up()
        if ndim > 3 and not x.is_contiguous():  # The result might be channels-last.
            rows._give_up()
        joined = x.movedim(0, dim % ndim).clone(memory_format=torch.contiguous_format)
        return joined if stacks else joined.flatten(dim % ndim, dim % ndim + 1)

    def _give_up(self, *_: Any) -> NoReturn:
        self._lists.misused = True  # Code written in C may swallow even this.
        raise NeedsRealList

    def __getattr__(self, name: str) -> Any:
        return self._give_up() if hasattr(self.kind, name) else getattr(self.kind, name)


def listed(children: list[Tensor], kind: type) -> Any:
    """What the caller gets for a stand-in in the model's output."""
    return kind(children[0].unbind())


_USES = ["len", "iter", "reversed", "contains", "getitem", "setitem", "delitem", "add", "radd", "mul", "rmul", "hash"]
_USES += ["eq", "ne", "lt", "le", "gt", "ge", "repr", "str", "format", "reduce", "reduce_ex"]
for _use in _USES:
    setattr(SymbolicRows, f"__{_use}__", SymbolicRows._give_up)
register_pytree_node(SymbolicRows, SymbolicRows._give_up, lambda *_: None)


class _ActsAsBuiltin(type):
    """Another thread may meet the replacement in any role."""

    kind: type
    make: Callable[..., Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.make(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.kind)


class Lists:
    """Replaces `list` and `tuple` in the user's Python modules, while all code that has run there only calls them."""

    def __init__(self) -> None:
        self.made = self.misused = False
        self._alive: weakref.WeakValueDictionary[int, SymbolicRows] = weakref.WeakValueDictionary()
        self._spoiled: set[tuple[int, str]] = set()
        self._builtins = {
            kind.__name__: _ActsAsBuiltin(kind.__name__, (), {"kind": kind, "make": partial(self._make, kind)})
            for kind in (list, tuple)
        }

    def _make(self, kind: type, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        if type(x) is not FunctionalTensor or not x.ndim or type(count := x.shape[0]) is not torch.SymInt:
            return kind(*args, **kwargs)
        if not count.node.has_hint() or not count > 0:
            return kind(x)
        self.made, rows = True, SymbolicRows(x, kind, self)
        self._alive[id(rows)] = rows
        return rows

    def shadow(self, code: types.CodeType, namespace: dict[str, Any], undoing: ExitStack) -> None:
        """Called as `code` starts to run."""
        for name, only_called in _uses(code).items():
            if not only_called:
                self._spoiled.add((id(namespace), name))
                self._restore(namespace, name)
            elif name not in namespace and (id(namespace), name) not in self._spoiled:
                namespace[name] = self._builtins[name]
                undoing.callback(self._restore, namespace, name)

    def _restore(self, namespace: dict[str, Any], name: str) -> None:
        if namespace.get(name) is self._builtins[name]:
            del namespace[name]

    def check(self) -> None:
        """Raises if a stand-in was used otherwise, or is still held after the step."""
        if self._alive:
            gc.collect(0)  # The collector is off during a trace, so all of that is young.
        if self.misused or self._alive:
            raise NeedsRealList


@cache
def _uses(code: types.CodeType) -> dict[str, bool]:
    """Of `list` and `tuple`, those that the code names, and whether it only calls them."""
    if not {"list", "tuple"}.intersection(code.co_names):
        return {}
    skipped = ("PUSH_NULL", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "NOP")
    instructions = [each for each in dis.get_instructions(code) if each.opname not in skipped]
    starts = [each.positions and (each.positions.lineno, each.positions.col_offset) for each in instructions]
    uses: dict[str, bool] = {}
    for index, each in enumerate(instructions):
        if each.argval in ("list", "tuple") and each.opname.endswith(("_GLOBAL", "_NAME")):
            # The next instruction that starts where the name does is the one that applies to it.
            after = (other for other, start in list(zip(instructions, starts))[index + 1 :] if start == starts[index])
            called = each.opname == "LOAD_GLOBAL" and getattr(next(after, None), "opname", "") == "CALL"
            uses[each.argval] = uses.get(each.argval, True) and called
    return uses

"""A digest of Python values that is the same in another process exactly when they would act the same there.

Functions count by their code and closures, classes by their members, and tensors by their shape and type. Anything
that cannot be seen into raises `Unkeyable`.
"""

import contextvars
import enum
import functools
import hashlib
import inspect
import logging
import re
import threading
import types
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autopar.capture.tables import (
    MISSING,
    REGISTERED,
    SCALARS,
    Slots,
    contents,
    has_state,
    is_users,
    is_users_module,
    is_wrapper,
    user_attributes,
)

# Standard modules whose functions depend on their arguments alone, or that a model's results cannot depend on.
_PURE_MODULES_NAMES = (
    "abc builtins cmath collections contextlib contextvars copy dataclasses enum fractions functools heapq bisect "
    "importlib inspect itertools logging math numbers operator packaging re string sys threading types typing "
    "warnings weakref"
)
PURE_MODULES = frozenset(_PURE_MODULES_NAMES.split())
_BY_TYPE = (
    *(logging.Logger, type(threading.Lock()), type(threading.RLock()), inspect.Signature, functools.cached_property),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, type(vars(Iterable)["_abc_impl"])),
    torch.utils.hooks.RemovableHandle,
)
_BY_TEXT = (re.Pattern, types.MethodDescriptorType, types.WrapperDescriptorType, types.UnionType, types.GenericAlias)
_BY_TEXT += (torch.layout, torch.memory_format, slice, type(...), type(NotImplemented), np.dtype, np.generic, np.ufunc)  # type: ignore[assignment]
_HEAP_TYPE = 1 << 9
_OPEN = (types.SimpleNamespace,)


class Unkeyable(Exception):
    """Something may have shaped a trace that another process could not check."""


@functools.lru_cache(maxsize=1 << 14)
def _code(code: types.CodeType, filename: str) -> str:
    constants = [
        _code(x, filename) if isinstance(x, types.CodeType) else sorted(map(repr, x)) if type(x) is frozenset else x
        for x in code.co_consts
    ]
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_argcount, code.co_kwonlyargcount, code.co_flags
    lines = filename, code.co_firstlineno, code.co_linetable, code.co_exceptiontable
    return hashlib.sha256(repr((code.co_code, constants, names, lines)).encode()).hexdigest()


class Digest:
    """Of the modules in `attributes`, by id, only the attributes named there count."""

    def __init__(self, attributes: Mapping[int, list[str]] | None = None) -> None:
        self._attributes = attributes or {}
        self._parts: list[str] = []
        self._seen: dict[int, tuple[int, Any]] = {}

    def hexdigest(self) -> str:
        return hashlib.sha256("\0".join(self._parts).encode(errors="backslashreplace")).hexdigest()

    def add(self, *values: Any) -> "Digest":
        pending, write = list(values), self._parts.append
        while pending:
            value = pending.pop()
            if type(value) in SCALARS:
                write(repr(value))
            elif type(value) is tuple:  # Whether equal tuples are one object differs from run to run.
                write(f"tuple {len(value)}")
                pending += value
            elif id(value) in self._seen:
                write(f"again {self._seen[id(value)][0]}")
            else:
                self._seen[id(value)] = len(self._seen), value
                parts = self._open(value)
                write(f"{type(value).__qualname__} {len(parts)}")
                pending += parts
        return self

    def _open(self, value: Any) -> list[Any]:
        """What stands for `value`."""
        kind = type(value)
        if isinstance(value, Tensor):
            return [tuple(value.shape), value.dtype, value.requires_grad, *user_attributes(value).items()]
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.ModuleType):
            return [value.__name__]
        if isinstance(value, enum.Enum):
            return [kind.__module__, value.name, value.value]
        if isinstance(value, dict | list | tuple | set | frozenset | types.MappingProxyType):
            own = [kind, vars(value)] if has_state(value) and hasattr(value, "__dict__") else []
            if isinstance(value, set | frozenset):
                return [*own, *sorted(Digest().add(item).hexdigest() for item in value)]
            if isinstance(value, list | tuple):
                return [*own, *value]
            return [*own, *(dict.items(value) if isinstance(value, dict) else value.items())]
        if isinstance(value, nn.Module):
            # The keys of hooks count all the hooks that the process has made.
            names = [*REGISTERED, *self._attributes.get(id(value), vars(value))]
            table = {name: vars(value).get(name, MISSING) for name in names}
            return [
                kind,
                *((k, tuple(x.values()) if "_hooks" in k and hasattr(x, "values") else x) for k, x in table.items()),
            ]
        if isinstance(value, _BY_TYPE) or kind is object:
            return [getattr(value, "func", None)]
        if isinstance(value, _BY_TEXT) or kind.__module__ in ("typing", "torch._ops"):
            return [repr(value) if kind.__module__ != "torch._ops" else str(value)]
        return self._wrapper(value)

    def _wrapper(self, value: Any) -> list[Any]:
        if isinstance(value, types.BuiltinFunctionType):
            owner = value.__self__
            if owner is not None and not isinstance(owner, types.ModuleType):
                return [value.__name__, owner]
            if (value.__module__ or "torch").partition(".")[0].lstrip("_") in {*PURE_MODULES, "torch", "numpy"}:
                return [value.__module__, value.__qualname__]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, staticmethod | classmethod) or is_wrapper(value):
            return [value.__wrapped__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, functools.partial | functools.partialmethod):
            return [value.func, value.args, value.keywords]
        if isinstance(value, contextvars.ContextVar):
            return [value.name, value.get(None)]
        if isinstance(value, weakref.ref):
            return [value()]
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()]
        # An extension type may hold more than its attributes show.
        extension = any(base.__flags__ & _HEAP_TYPE == 0 for base in type(value).__mro__[:-1] if base not in _OPEN)
        if has_state(value) and not extension and "pybind11" not in str(type(type(value))):
            return [type(value), getattr(value, "__dict__", None), *contents(Slots(value)).items()]
        raise Unkeyable(f"a {type(value).__module__}.{type(value).__qualname__}")

    def _function(self, function: types.FunctionType) -> list[Any]:
        code = function.__code__
        cells = [contents(cell).get("", MISSING) for cell in function.__closure__ or ()]
        if is_users(code.co_filename):
            return [
                _code(code, code.co_filename),
                function.__defaults__,
                function.__kwdefaults__,
                vars(function),
                *cells,
            ]
        # torch's and Python's code goes with their versions, but their decorators hold the user's functions.
        held = [x for x in cells if type(x) in SCALARS or isinstance(x, types.FunctionType) or _is_users_method(x)]
        return [code.co_filename, code.co_qualname, *held]

    def _class(self, cls: type) -> list[Any]:
        members = sorted(vars(cls).items())
        if is_users_module(cls.__module__):
            members = [
                (k, x) for k, x in members if not k.startswith("__") or callable(x) or isinstance(x, classmethod)
            ]
        else:
            members = [
                (k, x) for k, x in members if isinstance(x, types.FunctionType) and is_users(x.__code__.co_filename)
            ]
        return [cls.__module__, cls.__qualname__, *cls.__bases__, *members]


def _is_users_method(value: Any) -> bool:
    return isinstance(value, types.MethodType) and has_state(value.__self__)

"""Objects that keep their state in C, where no table of attributes shows it.

A guard compares what such an object pickles to. One that cannot be pickled is refused, if the trace may have read it.
"""

import _multiprocessing
import abc
import collections
import contextvars
import enum
import functools
import io
import pickle
import re
import threading
import types
import warnings
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch

from autopar.capture.guards.tables import CACHED_FUNCTION, GENERATORS, VIEWS, Reached, is_inert, is_native

LOCKS = (type(threading.Lock()), type(threading.RLock()))
# These are seen into in another way, or hold nothing that can change.
_UNDERSTOOD = (
    *(dict, list, tuple, set, frozenset, collections.deque, type, types.CellType, types.SimpleNamespace, *VIEWS),
    *(threading.local, contextvars.ContextVar, weakref.ref, *weakref.ProxyTypes, np.ndarray, torch.Tensor, *GENERATORS),
    *(types.FunctionType, types.MethodType, types.ModuleType, functools.partial, CACHED_FUNCTION, enum.Enum),
    *(property, staticmethod, classmethod, types.GetSetDescriptorType, types.MemberDescriptorType, BaseException),
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, types.MethodWrapperType),
    *(types.ClassMethodDescriptorType, type(vars(abc.ABC)["_abc_impl"]), type(vars(Reached)["name"])),
    *(np.ufunc, type(np.sum), slice, re.Match, types.EllipsisType, types.NotImplementedType, *LOCKS),
)
_OPERATORS = frozenset(
    f"__{name}__" for name in ("getitem", "len", "iter", "next", "contains", "bool", "int", "float", "index", "call")
)


@functools.cache
def is_opaque(kind: Any) -> bool:
    native = [cls for cls in kind.__mro__[:-1] if is_native(cls)]
    if not native or issubclass(kind, _UNDERSTOOD) or is_inert(kind) or hasattr(kind, "__members__"):  # a C++ enum
        return False
    # A type that is hashed by value cannot change: dates, decimals, patterns, dtypes.
    return not any(vars(cls).get("__hash__") and "__eq__" in vars(cls) for cls in native)


def may_be_read(value: Any, mentioned: Collection[str]) -> bool:
    """Whether code with these names could get at an opaque object's state."""
    names = (name for cls in type(value).__mro__[:-1] for name in vars(cls))
    return any(name in _OPERATORS or (name in mentioned and not name.startswith("__")) for name in names)


def snapshot(value: Any) -> bytes | None:
    """Bytes that differ when an opaque object's state does, or None if there is no way to tell."""
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return None
    if isinstance(value, _multiprocessing.SemLock):  # Locks and events between processes are made of these.
        return str(value._get_value()).encode()
    try:
        with memoryview(value) as memory:
            return memory.tobytes()
    except (TypeError, ValueError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            first, second = pickle.dumps(value), pickle.dumps(value)
    except Exception:  # An object's own __reduce__ may raise anything.
        return None
    return first if first == second else None

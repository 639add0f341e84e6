"""Python state as tables: the dicts, lists, sets, attributes and closure cells that can be reached from a value."""

import collections
import contextlib
import contextvars
import enum
import functools
import gc
import importlib
import io
import logging
import os
import random
import sys
import sysconfig
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING: Any = _Missing()
SCALARS = frozenset({bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, range, _Missing})
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
REGISTERED = ("_parameters", "_buffers", "_modules")
CACHED_FUNCTION = type(functools.lru_cache(len))
_MACHINERY = ("torch", "numpy", "autopar", "sympy", "mpmath")
_FOLDERS = tuple(os.path.dirname(importlib.import_module(name).__file__ or "") + os.sep for name in _MACHINERY)
_CAPTURE = os.path.dirname(__file__)  # During a trace, its functions stand in the user's classes.
_STANDARD = sysconfig.get_path("stdlib") + os.sep
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
# What these hold is no input of a model, or is guarded in another way.
_INERT = (logging.Filterer, logging.LoggerAdapter, logging.Manager, threading.Thread, io.IOBase, type(os.environ))
_INERT_HOMES = ("autopar", "sympy", "mpmath", "typing", "torch", "numpy", "importlib", "_frozen_importlib", "inspect")
_OPEN_HOMES = (
    *("torch.nn", "torch.distributions", "torch.optim", "torch.amp", "torch.utils.data", "torch.ao"),
    *("numpy.polynomial", "numpy.ma", "numpy.lib"),
)
_WITHOUT_ATTRIBUTES = (types.FunctionType, types.MethodType, type, staticmethod, classmethod, CACHED_FUNCTION)
_ONLY_TABLES = frozenset({dict, list, set})  # with no attributes
_HEAP_TYPE, IMMUTABLE_TYPE = 1 << 9, 1 << 8  # flags of a class; none written in Python has the second


@functools.cache
def is_standard(filename: str) -> bool:
    return filename.startswith("<frozen") or (filename.startswith(_STANDARD) and "-packages" not in filename)


@functools.cache
def is_users(filename: str) -> bool:
    """Whether code is the user's or a model library's, and not Python's, torch's, numpy's or ours."""
    return not is_standard(filename) and not filename.startswith((*_FOLDERS, "<eval_with_key"))


@functools.cache
def is_users_module(name: str | None) -> bool:
    package = (name or "builtins").partition(".")[0]
    return package not in _MACHINERY and package not in sys.stdlib_module_names


def is_data(value: Any) -> bool:
    """Whether `value` is made of scalars alone, so that its `repr` says all there is."""
    if type(value) in (list, tuple, torch.Size):
        return all(map(is_data, value))
    if type(value) is dict:
        return all(map(is_data, value.items()))
    return type(value) in SCALARS or issubclass(type(value), enum.Enum | np.generic)


def user_attributes(tensor: Tensor) -> dict[str, Any]:
    """What the user has set on a tensor, as in `weight.scale = 2`."""
    if hasattr(tensor, "fake_mode"):
        return {name: value for name, value in vars(tensor).items() if is_data(value)}
    return {
        name: value
        for name, value in vars(tensor).items()
        if is_data(value) or not (name.startswith("_") or type(value).__module__.startswith("autopar"))
    }


class Slots:
    """The attributes of an object that has no `__dict__` for them."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        members = ((name, getattr(type(owner), name, None)) for cls in type(owner).__mro__ for name in vars(cls))
        self.names = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


_TABLES = (dict, list, set, collections.deque, types.CellType, Slots, type)


def contents(table: Any) -> dict[Any, Any]:
    if isinstance(table, dict):
        return table.copy() if type(table) is dict else dict(dict.items(table))
    if isinstance(table, type):
        # While a trace records the reads of a class's objects, that method is its own.
        return {name: value for name, value in vars(table).items() if name != "__getattribute__"}
    if isinstance(table, Slots):
        return {name: getattr(table.owner, name, MISSING) for name in table.names}
    if isinstance(table, types.CellType):
        with contextlib.suppress(ValueError):
            return {"": table.cell_contents}
        return {}
    return dict.fromkeys(table) if isinstance(table, set) else dict(enumerate(table))


def put(table: Any, entries: dict[Any, Any]) -> None:
    """Sets entries of a table, and removes those given as MISSING."""
    if isinstance(table, list | set | collections.deque):
        merged = {key: value for key, value in (contents(table) | entries).items() if value is not MISSING}
        table.clear()
        table.update(merged) if isinstance(table, set) else table.extend(merged[key] for key in sorted(merged))
        return
    for key, value in entries.items():
        if isinstance(table, dict):
            base: Any = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict
            base.pop(table, key, None) if value is MISSING else base.__setitem__(table, key, value)
        else:
            owner, name = (table.owner, key) if isinstance(table, Slots) else (table, key or "cell_contents")
            base = type if isinstance(table, type) else object
            base.__delattr__(owner, name) if value is MISSING else base.__setattr__(owner, name, value)


def is_native(cls: type) -> bool:
    """Whether a class is written in C."""
    if cls.__flags__ & (_HEAP_TYPE | IMMUTABLE_TYPE) != _HEAP_TYPE:
        return True
    methods = types.MethodDescriptorType, types.WrapperDescriptorType
    return any(type(member) in methods and member.__objclass__ is cls for member in vars(cls).values())


@functools.cache
def is_inert(kind: type) -> bool:
    """Whether objects are machinery that no result depends on: loggers, files, ops, process groups, annotations."""
    home = str(kind.__module__)
    ours = home.partition(".")[0] in _INERT_HOMES and not home.startswith(_OPEN_HOMES)
    return ours or (issubclass(kind, _INERT) and not issubclass(kind, io.StringIO | io.BytesIO))


def has_state(value: Any) -> bool:
    """Whether an object's attributes are the user's business."""
    kind: Any = type(value)
    return not is_inert(kind) and not issubclass(kind, (Tensor, nn.Module, types.ModuleType, *GENERATORS))


def _referent(proxy: Any) -> Any:
    """What a weak proxy stands for, or None if that is gone."""
    try:
        return proxy.__mro__[0] if isinstance(proxy, type) else proxy.__sizeof__.__self__
    except ReferenceError:
        return None


def _is_wrapper(value: Any) -> bool:
    """Whether `value` stands for its `__wrapped__` and adds nothing: a cache, or a guard of ours."""
    ours = str(type(value).__module__).startswith("autopar.") and "__wrapped__" in getattr(value, "__dict__", ())
    return ours or isinstance(value, CACHED_FUNCTION)


class Reached(NamedTuple):
    value: Any
    name: str  # of the attribute or variable that led to it
    named: bool = False  # it is a table of attributes, which code reads by name


def _parts(value: Any, name: str, ran: Callable[[types.CodeType], bool]) -> Iterator[Reached]:
    """What `value` holds directly, unless as a table."""
    held: Iterable[Any] = ()
    if type(value) is collections.OrderedDict:  # Each module has a dozen, for its hooks.
        yield Reached(vars(value), name, True)
        return
    if isinstance(value, tuple | frozenset):
        held = value
    elif isinstance(value, types.FunctionType) and not value.__code__.co_filename.startswith(_CAPTURE):
        yield Reached(vars(value), name, True)
        if ran(value.__code__):
            cells = map(Reached, value.__closure__ or (), value.__code__.co_freevars)
            yield from (cell for cell in cells if cell.name != "__class__")  # the cell behind super()
            held = value.__defaults__, value.__kwdefaults__
    elif isinstance(value, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
        held = value.__self__, getattr(value, "__func__", None)
    elif isinstance(value, functools.partial):
        held = value.func, value.args, value.keywords
    elif isinstance(value, property):
        held = [value.fget]
    elif isinstance(value, staticmethod | classmethod) or _is_wrapper(value):
        held = [value.__wrapped__]
    elif isinstance(value, type):
        held = *value.__bases__, type(value)
    elif isinstance(value, weakref.ref):
        held = [value()]
    elif isinstance(value, contextvars.ContextVar):
        held = [value.get(None)]
    elif isinstance(value, VIEWS):
        held = gc.get_referents(value)
    elif isinstance(value, np.ndarray) and value.dtype == object:
        held = value.flat
    if not isinstance(value, _WITHOUT_ATTRIBUTES) and has_state(value):
        yield Reached(type(value), name)
        if hasattr(value, "__dict__"):
            yield Reached(vars(value), name, True)
        if hasattr(type(value), "__slots__") and (slots := Slots(value)).names:
            yield Reached(slots, name, True)
    yield from (Reached(item, name) for item in held)


def walk(
    root: Any,
    seen: dict[int, Any],
    name: str = "",
    follow: Callable[[Any], bool] = lambda name: True,
    ran: Callable[[types.CodeType], bool] = lambda code: True,
) -> Iterator[Reached]:
    """Everything that `root` reaches and that is not yet `seen`. `follow` picks among the names of attributes,
    and `ran` the functions whose closures and defaults count.

    It does not enter modules, torch's or Python's: what code reads of those is recorded as it runs.
    """
    pending = [Reached(root, name)]
    while pending:
        value, name, named = pending.pop()
        if type(value) in SCALARS or id(value) in seen:
            continue
        if type(value) in weakref.ProxyTypes:  # A proxy passes for its referent in isinstance(), or raises.
            if (target := _referent(value)) is not None:
                pending += [Reached(target, name), Reached(weakref.ref(target), name)]
            continue
        if isinstance(value, type):
            if not is_users_module(str(value.__module__)) or is_native(value):
                continue
            named = True
        seen[id(value)] = value
        if type(value) not in _ONLY_TABLES:
            pending += _parts(value, name, ran)
        if is_table(value):
            for key, item in contents(value).items():
                special = isinstance(value, type) and key.startswith("__")
                if isinstance(value, type) and type(item) is types.FunctionType:
                    wanted = ran(item.__code__)
                else:
                    wanted = not special and (not named or follow(key))
                if type(key) not in SCALARS:
                    pending.append(Reached(key, name))
                if type(item) not in SCALARS and wanted:
                    pending.append(Reached(item, str(key) if named else name))
        yield Reached(value, name, named)


def is_table(value: Any) -> bool:
    return isinstance(value, _TABLES)

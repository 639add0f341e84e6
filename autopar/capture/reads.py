"""What a trace reads from Python: which code runs, its globals, and which attributes of modules."""

import dis
import inspect
import logging
import os
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any
from unittest import mock

import torch
from torch import nn

from autopar.capture.provenance import stack, users_line
from autopar.capture.tables import MISSING, is_users, is_users_module
from autopar.errors import CaptureError
from autopar.ir.graph import where

_REFLECTION = frozenset({"getattr", "hasattr", "vars", "__dict__", "__getattribute__", "asdict", "attrgetter"})
_SET_ATTRIBUTE, _ENVIRONMENT = nn.Module.__setattr__.__code__, type(os.environ).__getitem__.__code__
# These look in a module's `__dict__` for its parameters and children, and not for its attributes.
_BOOKKEEPERS = _SET_ATTRIBUTE.co_filename, os.path.dirname(__file__)
_LOG = logging.Logger.handle.__code__
_SEEDS = [inspect.unwrap(function).__code__ for function in (torch.manual_seed, torch.seed)]


@dataclass(frozen=True)
class Names:
    """The names in one function's code, with the line of each."""

    variables: frozenset[str]  # global
    imports: frozenset[str]
    loaded: dict[str, int]  # variables, attributes and strings
    stored: dict[str, int]


@cache
def names_in(code: types.CodeType) -> Names:
    variables, imports, loaded, stored = set(), set(), {}, {}  # type: ignore[var-annotated]
    for each in dis.get_instructions(code):
        if isinstance(each.argval, str):
            line = (each.positions and each.positions.lineno) or code.co_firstlineno
            if each.opname.endswith(("_GLOBAL", "LOAD_NAME")):
                variables.add(each.argval)
            elif each.opname == "IMPORT_NAME":
                imports.add(each.argval)
            if "FAST" not in each.opname:
                (stored if each.opname.startswith("STORE") else loaded).setdefault(each.argval, line)
    return Names(frozenset(variables), frozenset(imports), loaded, stored)


class Reads:
    """`reach` is told of each value before the traced code can change it: its table, its name, and the module."""

    def __init__(self, reach: Callable[[dict[str, Any], str, str], None] = lambda *_: None) -> None:
        self.reach = reach
        self.entries: dict[int, tuple[dict[str, Any], set[str]]] = {}  # of modules' and globals' tables, by id
        self.namespaces: dict[int, dict[str, Any]] = {}  # those tables that hold globals
        self.modules: dict[int, dict[str, Any]] = {}  # each known module's attributes, by its id
        self.mentioned: set[str] = set()
        self.environment: set[str] = set()
        self.code: dict[types.CodeType, str] = {}  # with the module in which it first ran
        self.globals_of: dict[types.CodeType, dict[str, Any]] = {}
        self.assignments: dict[tuple[int, str], tuple[str, int]] = {}  # where a module's attribute was last set
        self.complete = True  # False if a debugger took over

    def follows(self, name: Any) -> bool:
        """Whether the code may have read an attribute of this name."""
        return name in self.mentioned or not self.mentioned.isdisjoint(_REFLECTION)

    def add(self, table: dict[str, Any], name: str, module: str = "") -> None:
        names = self.entries.setdefault(id(table), (table, set()))[1]
        if name not in names:
            names.add(name)
            self.reach(table, name, module)

    def add_global(self, namespace: dict[str, Any], name: str, module: str = "") -> None:
        self.namespaces[id(namespace)] = namespace
        self.add(namespace, name, module)

    def place_of(self, names: set[str]) -> str:
        """The first place where code that ran stores one of `names`, or else where it loads one."""
        for kind in ("stored", "loaded"):
            for code, module in self.code.items():
                lines = getattr(names_in(code), kind)
                if found := names & lines.keys():
                    return where(module, f"{code.co_filename}:{min(lines[name] for name in found)}")
        return ""

    @contextmanager
    def recording(self, running: list[str]) -> Iterator[None]:
        """`running` is the stack of modules' names."""
        entries, known = self.entries, self.modules
        ignored: dict[int, types.CodeType] = {}
        asides: list[types.CodeType] = []

        def get_attribute(module: nn.Module, name: str) -> Any:
            table = known.get(id(module))
            if table is not None:
                if name == "__dict__":
                    for each in () if sys._getframe(1).f_code.co_filename.startswith(_BOOKKEEPERS) else list(table):
                        self.add(table, each, running[-1])
                elif name not in entries[id(table)][1]:
                    self.add(table, name, running[-1])
            return object.__getattribute__(module, name)

        def on_call(frame: Any, event: str, argument: Any) -> Any:
            code = frame.f_code
            if id(code) in ignored or asides:
                return None
            if code is _LOG or (code.co_name == "<module>" and frame.f_back.f_code.co_filename.startswith("<frozen")):
                asides.append(code)  # What a log's handlers or a lazy import do is no part of the model.
                frame.f_trace_lines = False
                return on_aside
            if code is _SET_ATTRIBUTE:
                self._assigned(frame)
            elif code is _ENVIRONMENT:
                self.environment.add(frame.f_locals["key"])
            elif code in _SEEDS:
                place = where(running[-1], users_line(stack()))
                raise CaptureError(f"{place} seeds torch's generator, which a program cannot. Seed before the step.")
            else:
                ignored[id(code)] = code
                # Generated code belongs to whoever runs it.
                if is_users((frame.f_back.f_code if code.co_name == "<module>" else code).co_filename):
                    self._ran(code, frame.f_globals, running[-1])
            return None

        def on_aside(frame: Any, event: str, argument: Any) -> Any:
            if event == "return":
                asides.pop()
            return on_aside

        previous = sys.gettrace()
        with mock.patch.object(nn.Module, "__getattribute__", get_attribute):
            sys.settrace(on_call)
            try:
                yield
            finally:
                self.complete = sys.gettrace() is on_call
                sys.settrace(previous if self.complete or sys.gettrace() is None else sys.gettrace())

    def _assigned(self, frame: Any) -> None:
        module, name, caller = frame.f_locals["self"], frame.f_locals["name"], frame.f_back
        while caller.f_code.co_name == "__setattr__":
            caller = caller.f_back
        if id(module) in self.modules:
            self.assignments[id(self.modules[id(module)]), name] = caller.f_code.co_filename, caller.f_lineno

    def may_have_run(self, function: Any) -> None:
        """For a function behind a cache, which acts as if it ran, and so do the functions that it names."""
        function = inspect.unwrap(function) if callable(function) and hasattr(function, "cache_info") else function
        if isinstance(function, types.FunctionType):
            code = function.__code__
            if code not in self.code and is_users(code.co_filename):
                self._ran(code, function.__globals__, "")
                for name in names_in(code).variables:
                    self.may_have_run(function.__globals__.get(name))

    def _ran(self, code: types.CodeType, namespace: dict[str, Any], module: str) -> None:
        names = names_in(code)
        self.code[code], self.globals_of[code] = module, namespace
        self.mentioned.update(names.loaded)
        for name in names.variables:
            self.add_global(namespace, name, module)
        pending = [namespace.get(name) for name in names.variables] + [sys.modules.get(name) for name in names.imports]
        seen = set()
        while pending:
            value = pending.pop()
            if isinstance(value, types.ModuleType) and value not in seen and value is not torch.ops:
                seen.add(value)
                for name in [*names.loaded, *names.stored]:
                    inner = vars(value).get(name, MISSING)
                    # Of torch and Python, only functions count: they may have been patched.
                    if inner is not MISSING and (is_users_module(value.__name__) or callable(inner)):
                        self.add_global(vars(value), name, module)
                    pending.append(inner)

"""What a trace reads from Python: which code runs, its globals, and which attributes of objects and modules."""

import builtins
import dis
import inspect
import logging
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import nn

from autopar.capture.annotations import TRACING
from autopar.capture.guards.tables import MISSING, is_native, is_users, is_users_module
from autopar.capture.patches import is_patch, patched, paused, swapped
from autopar.capture.provenance import users_line
from autopar.capture.rows import Lists
from autopar.capture.stand_ins import EagerType
from autopar.errors import CaptureError
from autopar.ir.graph import where
from autopar.torch_private import untraced

# Code that names one of these may read any attribute.
_REFLECTION = frozenset({"getattr", "hasattr", "vars", "__dict__", "__getattribute__", "attrgetter", "getmembers"})
_REFLECTION |= {"asdict", "astuple", "repr", "format", "format_map", "dumps"}
_EVERYTHING = frozenset({"__dict__", "__reduce_ex__", "__reduce__", "__getstate__"})  # reading one reads all attributes
_SET_ATTRIBUTE, _ENVIRONMENT = nn.Module.__setattr__.__code__, type(os.environ).__getitem__.__code__
# These look in an object's `__dict__` for their own ends, and not for the model's.
_BOOKKEEPERS = _SET_ATTRIBUTE.co_filename, os.path.dirname(__file__)
_LOG = logging.Logger.handle.__code__
_IS_COMPILING = torch.compiler.is_compiling
# Calls of these are recorded by kind, however the function was imported.
_RECORDED_FUNCTIONS = {
    "seed": (torch.manual_seed, torch.seed, torch.cuda.manual_seed, torch.cuda.manual_seed_all, torch.cuda.seed),
    "get_rng_state": (torch.get_rng_state, torch.cuda.get_rng_state),
    "set_rng_state": (torch.set_rng_state, torch.cuda.set_rng_state),
    "thread": (threading.Thread.start, ThreadPoolExecutor.submit, Connection.recv),
    "environment": (type(os.environ).__iter__,),
}
_RECORDED = {
    id(inspect.unwrap(each).__code__): kind for kind, functions in _RECORDED_FUNCTIONS.items() for each in functions
}


@dataclass(frozen=True)
class CodeNames:
    """The names in one function's code, with the line of each."""

    variables: frozenset[str]  # global
    imports: frozenset[str]
    loaded: dict[str, int]  # variables, attributes and strings
    stored: dict[str, int]


@cache
def names_in(code: types.CodeType) -> CodeNames:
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
    return CodeNames(frozenset(variables), frozenset(imports), loaded, stored)


def _variables(namespace: dict[str, Any]) -> list[str]:
    return [name for name in namespace if not name.startswith("__")]


def _aside(importing: bool) -> ExitStack:
    """What a log's handlers or an import do is no part of the model. An import runs as it would outside the trace."""
    aside = ExitStack()
    if importing:
        for context in (untraced(), paused(), torch.enable_grad()):
            aside.enter_context(context)
        aside.callback(TRACING.reset, TRACING.set(False))
    return aside


class Reads:
    """The reads of one trace. `reach` gets each value's table and name before the traced code can change it."""

    def __init__(self, reach: Callable[[dict[str, Any], str], None]) -> None:
        self.reach = reach
        self.entries: dict[int, tuple[dict[str, Any], set[str]]] = {}  # of modules' and globals' tables, by id
        self.namespaces: dict[int, dict[str, Any]] = {}  # those tables that hold globals
        self.objects: dict[int, dict[str, Any]] = {}  # by id, the attributes of those whose every read is recorded
        self.modules: dict[int, dict[str, Any]] = {}  # those of them that are torch's modules
        self.python_modules: list[Any] = []  # those that were reached, which need not be in sys.modules
        self.mentioned: set[str] = set()
        self.near_objects: set[str] = set()  # the names in any code, a library's too, that read one of `objects`
        self.environment: set[str] = set()
        self.code: dict[types.CodeType, str] = {}  # with the module in which it first ran
        self.assignments: dict[tuple[int, str], tuple[str, int]] = {}  # where a module's attribute was last set
        self.calls: dict[str, str] = {}  # for each kind of recorded function that was called, the first place
        self.lists: Lists | None = None  # in a trace that keeps the number of a tensor's rows symbolic
        self._classes: dict[type, Callable[[Any, str], Any]] = {nn.Module: object.__getattribute__}
        self._thread = threading.get_ident()
        self._patches: ExitStack | None = None  # while recording
        self._asides: list[ExitStack] = []

    def follows(self, name: Any) -> bool:
        """Whether the code may have read an attribute of this name."""
        return name in self.mentioned or not self.mentioned.isdisjoint(_REFLECTION)

    def ran(self, code: types.CodeType) -> bool:
        """Whether code may have run. A library's is not recorded."""
        return code in self.code or not is_users(code.co_filename)

    def add(self, table: dict[str, Any], name: str) -> None:
        names = self.entries.setdefault(id(table), (table, set()))[1]
        if name not in names:
            names.add(name)
            if not (table.get(name) is EagerType or is_patch(table.get(name))):  # These are gone after the trace.
                self.reach(table, name)

    def record(self, value: Any) -> bool:
        """Has each read of an object's attributes recorded from now on. False if its class does not allow that."""
        kind = type(value)
        if not isinstance(value, nn.Module) and kind not in self._classes:
            getters = (vars(cls).get("__getattribute__") for cls in kind.__mro__ if cls not in self._classes)
            getter = next(filter(None, getters))
            # Code of the class's own may go around the recording.
            if is_native(kind) or type(getter) is not types.WrapperDescriptorType or hasattr(kind, "__getattr__"):
                return False
            self._classes[kind] = getter
            self._patch(kind)
        table = self.objects[id(value)] = vars(value)
        self.entries.setdefault(id(table), (table, set()))
        return True

    def add_global(self, namespace: dict[str, Any], name: str) -> None:
        self.namespaces[id(namespace)] = namespace
        self.add(namespace, name)

    def place_of(self, names: set[str]) -> str:
        """The first place where code that ran stores one of `names`, or else where it loads one."""
        for kind in ("stored", "loaded"):
            for code, module in self.code.items():
                lines = getattr(names_in(code), kind)
                if found := names & lines.keys():
                    return where(module, f"{code.co_filename}:{min(lines[name] for name in found)}")
        return ""

    def _patch(self, kind: type) -> None:
        entries, known, get = self.entries, self.objects, self._classes[kind]

        def get_attribute(value: Any, name: str) -> Any:
            table = known.get(id(value))
            if table is not None and name not in entries[id(table)][1] and self._listening():
                code = sys._getframe(1).f_code
                by_model = not code.co_filename.startswith(_BOOKKEEPERS)
                if by_model and kind is not nn.Module:
                    self.near_objects.update(code.co_names)
                if name not in _EVERYTHING:
                    self.add(table, name)
                elif by_model:
                    for each in list(table):
                        self.add(table, each)
            return get(value, name)

        if self._patches:
            self._patches.enter_context(swapped(kind, "__getattribute__", get_attribute))

    def _listening(self) -> bool:
        return not self._asides and threading.get_ident() == self._thread

    def record_python_module(self, module: Any) -> None:
        """Has the user's reads of a Python module's variables recorded, if it is theirs."""
        if self._patches and type(module) is types.ModuleType and is_users_module(vars(module).get("__name__")):
            module.__class__ = self._module_class
            self._patches.callback(self._release, module)

    def _release(self, module: Any) -> None:
        if type(module) is self._module_class:
            module.__class__ = types.ModuleType

    def _record_python_modules(self) -> None:
        """Records all of the user's modules, since code can get at any through `import` or `sys.modules`."""
        get = types.ModuleType.__getattribute__

        def get_variable(module: Any, name: str) -> Any:
            try:
                return get(module, name)
            finally:  # A module's __getattr__ may have just made the variable.
                if self._listening() and is_users(sys._getframe(1).f_code.co_filename):
                    namespace = get(module, "__dict__")
                    for each in _variables(namespace) if name == "__dict__" else [name]:
                        self.add_global(namespace, each)

        self._module_class = type("module", (types.ModuleType,), {"__getattribute__": get_variable, "__slots__": ()})
        for module in [*sys.modules.values(), *self.python_modules]:
            self.record_python_module(module)

    @contextmanager
    def recording(self, running: list[str], raised: Callable[[BaseException, Any, Any], None]) -> Iterator[None]:
        """`running` is the stack of modules' names. `raised` is told of exceptions that the user's code may catch."""
        ignored: dict[int, types.CodeType] = {}
        catching: dict[int, types.CodeType] = {}
        asides = self._asides

        def on_call(frame: Any, event: str, argument: Any) -> Any:
            code = frame.f_code
            if id(code) in ignored or asides:
                return None
            importing = code.co_name == "<module>" and frame.f_back.f_code.co_filename.startswith("<frozen")
            # torch hashes modules to list each once, and a metric's hash reads all of its state.
            listing = code.co_name == "__hash__" and frame.f_back.f_code.co_filename == _SET_ATTRIBUTE.co_filename
            if code is _LOG or importing or listing:
                asides.append(_aside(importing))
                frame.f_trace_lines = False
                return on_aside
            if code is _SET_ATTRIBUTE:
                self._assigned(frame)
            elif code is _ENVIRONMENT:
                self.environment.add(frame.f_locals["key"])
            elif id(code) in _RECORDED:
                self.calls.setdefault(_RECORDED[id(code)], where(running[-1], users_line()))
            elif id(code) not in catching:
                # Generated code belongs to whoever runs it.
                users = is_users((frame.f_back.f_code if code.co_name == "<module>" else code).co_filename)
                (catching if users and code.co_exceptiontable else ignored)[id(code)] = code
                if users:
                    self._ran(code, frame.f_globals, running[-1])
            if id(code) not in catching:
                return None
            frame.f_trace_lines = False
            return on_catching

        def on_catching(frame: Any, event: str, argument: Any) -> Any:
            if event == "exception":
                raised(argument[1], frame, argument[2])
            return on_catching

        def on_aside(frame: Any, event: str, argument: Any) -> Any:
            if event == "return":
                asides.pop().close()
                if frame.f_code.co_name == "<module>":
                    for module in list(sys.modules.values()):
                        self.record_python_module(module)
            return on_aside

        def set_trace(function: Any) -> None:
            if function is not on_call:
                self.calls.setdefault("settrace", where(running[-1], users_line()))
            install(function)

        with untraced():  # Its first use imports modules, and each import from here on uses it.
            pass
        previous, install = sys.gettrace(), sys.settrace
        with ExitStack() as self._patches:
            for kind in self._classes:
                self._patch(kind)
            self._record_python_modules()
            self._patches.enter_context(patched(sys, "settrace", set_trace))
            install(on_call)
            try:
                yield
            finally:
                self._patches, last = None, sys.gettrace()
                install(previous if last in (on_call, None) else last)  # or a debugger's
        if last is not on_call or "settrace" in self.calls:
            raise CaptureError(
                f"{self.calls.get('settrace', 'The forward')} replaces Python's trace function, as a debugger or a "
                "coverage tool does, so autopar cannot record which Python state the rest of the model reads. Start "
                "the tool before the call, and use breakpoint() on the uncompiled model."
            )

    def _assigned(self, frame: Any) -> None:
        module, name, caller = frame.f_locals["self"], frame.f_locals["name"], frame.f_back
        while caller.f_code.co_name == "__setattr__":
            caller = caller.f_back
        if id(module) in self.modules:
            self.assignments[id(self.modules[id(module)]), name] = caller.f_code.co_filename, caller.f_lineno

    def _shadow(self, namespace: dict[str, Any], name: str) -> None:
        """Gives the traced code our form of a builtin, or of a function that it imported before that was patched."""
        value, before = namespace.get(name, vars(builtins).get(name)), namespace.get(name, MISSING)
        if self._patches and (value is type or value is _IS_COMPILING):
            namespace[name] = EagerType if value is type else torch.compiler.is_compiling
            undo = partial(namespace.pop, name) if before is MISSING else partial(namespace.update, {name: before})
            self._patches.callback(undo)

    def may_have_run(self, function: Any) -> None:
        """Counts a cached function as having run, and the functions that it names: a cache hit stands for a call."""
        function = inspect.unwrap(function) if callable(function) and hasattr(function, "cache_info") else function
        if isinstance(function, types.FunctionType):
            code = function.__code__
            if code not in self.code and is_users(code.co_filename):
                self._ran(code, function.__globals__, "")
                for name in names_in(code).variables:
                    self.may_have_run(function.__globals__.get(name))

    def _ran(self, code: types.CodeType, namespace: dict[str, Any], module: str) -> None:
        names = names_in(code)
        self.code[code] = module
        self.mentioned.update(names.loaded)
        for name in [*names.variables, *(_variables(namespace) if "globals" in names.variables else ())]:
            self.add_global(namespace, name)
            self._shadow(namespace, name)
            if name not in namespace and name in vars(builtins):
                self.add_global(vars(builtins), name)
        if self.lists and self._patches:
            self.lists.shadow(code, namespace, self._patches)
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
                        self.add_global(vars(value), name)
                    pending.append(inner)

"""The model's Python state during a trace: lent traced tensors, compared with what it was, and put back."""

import gc
import random
import types
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from autopar.capture.guards.opaque import is_opaque, may_be_read, snapshot
from autopar.capture.guards.reads import Reads
from autopar.capture.guards.tables import (
    CACHED_FUNCTION,
    GENERATORS,
    MISSING,
    REGISTERED,
    SYMBOLIC,
    contents,
    has_state,
    is_data,
    is_table,
    is_users,
    is_users_module,
    put,
    walk,
)
from autopar.errors import CaptureError
from autopar.ir.graph import where
from autopar.torch_private import FunctionalTensor, buffers_of, parameters_of, unsaved_buffers_of


class Unavailable:
    """Stands where a forward left a tensor for later. A program keeps none, so any use of it raises."""

    def __init__(self, message: str) -> None:
        self.message = message

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise CaptureError(self.message)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        found = (x for x, *_ in walk((args, kwargs), {}) if isinstance(x, cls))
        next(found)._refuse()

    def __repr__(self) -> str:
        return f"<{self.message}>"


_BINARY = [side + name for name in ("add", "sub", "mul", "truediv", "matmul", "pow") for side in ("", "r")]
for _name in (*_BINARY, "neg", "bool", "float", "int", "len", "iter", "getitem", "array", "lt", "le", "gt", "ge"):
    setattr(Unavailable, f"__{_name}__", Unavailable._refuse)


@dataclass
class _Table:
    holder: Any
    before: dict[Any, Any]
    name: str  # of the attribute or variable that led to it; empty if its keys are such names
    trusted: bool = False  # it belongs to one of torch's own modules
    partial: bool = False  # globals: only the entries that code names are ours to compare
    module: Any = None  # the one whose attributes, parameters, buffers or children it holds
    path: str = ""  # that module's name


class Change(NamedTuple):
    table: _Table
    key: Any
    value: Any

    @property
    def name(self) -> str:
        return self.table.name or str(self.key)

    @property
    def is_buffer(self) -> bool:
        return self.table.module is not None and self.table.holder is buffers_of(self.table.module)


def traced_values(value: Any) -> list[Any]:
    return [x for x, *_ in walk(value, {}) if isinstance(x, (FunctionalTensor, *SYMBOLIC))]


def _structure(value: Any) -> Any:
    """The plain data and the types in `value`, without the identity of its tensors and objects."""
    if is_data(value):
        return repr(value)
    found = [x for x, *_ in walk(value, {})]
    groups = [x if isinstance(x, tuple) else contents(x).values() for x in found if is_table(x) or isinstance(x, tuple)]
    return type(value), tuple(tuple(repr(x) if is_data(x) else type(x) for x in group) for group in groups)


def _generator_state(generator: Any) -> str:
    if isinstance(generator, np.random.Generator):
        return str(generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return "" if isinstance(generator, random.SystemRandom) else str(hash(generator.getstate()))
    _, keys, *rest = generator.get_state()
    return str((hash(keys.tobytes()), rest))


def _has_attributes(value: Any) -> bool:
    return not isinstance(value, type) and has_state(value) and type(getattr(value, "__dict__", None)) is dict


class PythonState:
    """The tables, arrays and generators that the traced code has reached, each with what it held before."""

    def __init__(self, model: nn.Module, roots: list[Any]) -> None:
        self.model, self.reads = model, Reads(self._reach)
        self.names: dict[int, str] = {}  # by id, what the user calls each tensor that was reached
        self._tables: dict[int, _Table] = {}
        self._seen: dict[int, Any] = {}
        self._lent: Mapping[int, Tensor] = {}
        self._loans: dict[tuple[int, Any], int] = {}  # per table and key, the id of the tensor that was there
        self._generators: list[tuple[Any, str, str]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray, str]] = []
        self._opaque: list[tuple[Any, bytes | None, str]] = []
        self._generator_reached = False  # one of torch's
        self._caches: list[tuple[Any, int]] = []
        self._random = random.getstate(), np.random.get_state(), torch.get_rng_state(), torch.initial_seed()
        for name, module in model.named_modules():
            self._add_module(module, name)
        for generator in (random.random.__self__, np.random.rand.__self__):  # type: ignore[attr-defined]
            self._walk(generator, "random")
        for root in roots:
            self._walk(root, "")

    def _add_module(self, module: nn.Module, name: str) -> None:
        table = vars(module)
        if id(module) not in self.reads.modules:
            self.reads.record(module)
            self.reads.modules[id(module)] = table
            for holder in (table, *(table[key] for key in REGISTERED)):
                known = self._remember(_Table(holder, dict(holder), ""))
                known.module, known.path, self._seen[id(holder)] = module, name, holder
            self._walk(type(module), "")

    def _reach(self, table: dict[str, Any], name: str) -> None:
        known = self._tables.get(id(table)) or self._remember(_Table(table, {}, "", partial=True))
        if known.partial:
            known.before[name] = table.get(name, MISSING)
            self._lend(known, [name])
        private = name.startswith("_") and "hooks" not in name
        trusted = private and known.module is not None and not is_users_module(type(known.module).__module__)
        self._walk(known.before.get(name), name, trusted)

    def _walk(self, root: Any, root_name: str, trusted: bool = False) -> None:
        for value, name, named in walk(root, self._seen, root_name):
            if is_opaque(type(value)):  # type: ignore[arg-type]
                self._opaque.append((value, snapshot(value), name))
            if _has_attributes(value) and self.reads.record(value):  # What it holds is reached when that is read.
                self._seen[id(vars(value))] = vars(value)
                self._remember(_Table(vars(value), dict(vars(value)), ""))
            if is_table(value):
                self._remember(_Table(value, contents(value), "" if named else name, trusted and value is root))
            elif isinstance(value, Tensor):
                self.names[id(value)] = name
            elif isinstance(value, nn.Module):
                for module in value.modules():
                    self._add_module(module, name)
            elif isinstance(value, GENERATORS):
                self._generators.append((value, _generator_state(value), name))
            elif isinstance(value, np.ndarray) and value.flags.writeable and not isinstance(value, np.memmap):
                self._arrays.append((value, value.copy(), name))
            elif isinstance(value, types.ModuleType):
                self.reads.python_modules.append(value)
                self.reads.record_python_module(value)
            elif isinstance(value, torch.Generator):
                self._generator_reached = True
            elif isinstance(value, CACHED_FUNCTION):
                self._caches.append((value, value.cache_info().misses))
                self.reads.may_have_run(value)

    def _remember(self, table: _Table) -> _Table:
        known = self._tables.setdefault(id(table.holder), table)
        self._lend(known, list(known.before))
        return known

    def _lend(self, table: _Table, keys: list[Any]) -> None:
        loans = {key: id(table.before[key]) for key in keys if id(table.before[key]) in self._lent}
        if loans:
            self._loans |= {(id(table.holder), key): real for key, real in loans.items()}
            put(table.holder, {key: self._lent[real] for key, real in loans.items()})

    def lend(self, tensors: Mapping[int, Tensor]) -> None:
        """Puts `tensors` wherever the parameters and buffers with those ids are held."""
        self._lent = tensors
        for table in self._tables.values():
            self._lend(table, list(table.before))

    def _differences(self) -> Iterator[Change]:
        for table in self._tables.values():
            now = {key: table.holder.get(key, MISSING) for key in table.before} if table.partial else None
            now = contents(table.holder) if now is None else now
            if len(now) != len(table.before) or any(table.before.get(key, MISSING) is not x for key, x in now.items()):
                for key in [*now, *(key for key in table.before if key not in now)]:
                    if now.get(key, MISSING) is not table.before.get(key, MISSING):
                        yield Change(table, key, now.get(key, MISSING))

    def changes(self) -> list[Change]:
        """What the traced code has changed, but for buffers, and for what torch's own modules do to themselves."""
        found, lent = [], set(map(id, self._lent.values()))
        for change in self._differences():
            table, key, value = change
            before, loan = table.before.get(key, MISSING), self._loans.get((id(table.holder), key))
            module, equal = table.module, is_data(value) and is_data(before) and repr(value) == repr(before)
            if equal or value is self._lent.get(loan or 0) or (change.is_buffer and loan):
                continue
            if change.is_buffer and key not in unsaved_buffers_of(module):
                raise self._new_buffer(change)
            brings_weights = isinstance(value, nn.Module) and any(id(x) not in lent for x in value.parameters())
            if module is not None and (table.holder is parameters_of(module) or brings_weights):
                raise CaptureError(
                    f"{self.place(change)} makes or replaces the parameters of {key!r}, which no optimizer has. "
                    "Do that before compile(): one eager forward is enough for a model that builds itself."
                )
            file, _ = self.reads.assignments.get((id(table.holder), key), ("", 0))
            if key == "training" or (not table.trusted and (not file or is_users(file))):
                found.append(change)
        return found

    def place(self, change: Change) -> str:
        name, module = change.table.path, change.table.module
        line = self.reads.assignments.get((id(None if module is None else vars(module)), change.key))
        if change.key == "training":
            return self.reads.place_of({"train", "eval", "training"})
        if line:
            return where(name, f"{line[0]}:{line[1]}")
        return self.reads.place_of({change.name}) or where(name, "")

    def structures(self) -> dict[tuple[int, Any], tuple[Change, Hashable]]:
        return {(id(each.table), each.key): (each, _structure(each.value)) for each in self.changes()}

    def check_outside_torch(self) -> None:
        for generator, state, name in self._generators:
            # Another thread may have drawn from the shared generators; then no code of the trace names them.
            names = {name, *(each for each in dir(generator) if name == "random" and self._is_drawn(each, generator))}
            if _generator_state(generator) != state and (place := self.reads.place_of(names)):
                kind = "Python's" if isinstance(generator, random.Random) else "numpy's"
                raise CaptureError(
                    f"{place} draws from {kind} random generator, and a program would repeat that one draw. "
                    "Use torch.rand with torch.where, or draw outside forward and pass the result in."
                )
        if "thread" in self.reads.calls:
            raise CaptureError(
                f"{self.reads.calls['thread']} hands work to another thread or process, where a trace sees nothing. "
                "Call the function directly, or outside forward."
            )
        for opaque in self._opaque:
            self._check_opaque(*opaque)
        for array, before, name in self._arrays:
            if array.tobytes() != before.tobytes():
                raise CaptureError(
                    f"{self.reads.place_of({name}) or 'The forward'} writes to the array {name!r}, which a compiled "
                    "program would not do again. Keep it in a buffer."
                )

    def _check_opaque(self, value: Any, before: bytes | None, name: str) -> None:
        place = self.reads.place_of({name}) or "The forward"
        if before is not None and snapshot(value) != before:
            raise CaptureError(
                f"{place} changes {name!r}, which a compiled program would not do again. "
                "Keep the value in a buffer, or change it outside forward."
            )
        names = self.reads.mentioned | self.reads.near_objects
        if before is None and name in names and may_be_read(value, names):
            kind = type(value)
            what = "advances the iterator" if isinstance(value, Iterator) else f"reads the {kind.__name__} in"
            raise CaptureError(
                f"{place} {what} {name!r}, whose state autopar cannot check, so a program would go on using this "
                "one result. Get the value outside forward, and pass it in or keep it in an attribute."
            )

    def check_generator(self, draws: bool) -> None:
        """A program's random numbers come from one seed a step, so the forward cannot steer torch's generator."""
        calls, reads = self.reads.calls, self.reads
        direct = self._generator_reached or not reads.mentioned.isdisjoint({"default_generator", "default_generators"})
        by_method = reads.place_of({"manual_seed", "seed", "set_state", "set_offset"}) if direct else ""
        if place := calls.get("seed") or (torch.initial_seed() != self._random[3] and by_method):
            raise CaptureError(f"{place} seeds torch's generator, which a program cannot. Seed before the step.")
        place = calls.get("set_rng_state") or by_method
        if place and (draws or not (by_method or "get_rng_state" in calls)):
            raise CaptureError(
                f"{place} sets the state of torch's generator, as fork_rng and set_rng_state do, but a program's "
                "draws do not come from it. To use a mask twice, draw it once and keep it; to recompute, use "
                "torch.utils.checkpoint."
            )

    def holders(self, tensor: Tensor) -> list[str]:
        """The names under which the traced code could still find a lent tensor, of those that it read."""
        entries, names = self.reads.entries, []
        for (holder, key), real in self._loans.items():
            table = self._tables[holder]
            read = holder not in entries or key in entries[holder][1]
            if real == id(tensor) and read and contents(table.holder).get(key) is self._lent[real]:
                names.append(table.name or str(key))
        return names

    def arrays(self) -> list[tuple[np.ndarray, str]]:
        """The arrays that were reached, with their names."""
        return [(array, name) for array, _, name in self._arrays]

    def _is_drawn(self, name: str, generator: Any) -> bool:
        """Whether a global of this name is a method of `generator`, as after `from random import uniform`."""
        return any(getattr(space.get(name), "__self__", None) is generator for space in self.reads.namespaces.values())

    def restore(self) -> None:
        tables: dict[int, tuple[Any, dict[Any, Any]]] = {}
        for table, key, _ in self._differences():
            tables.setdefault(id(table), (table.holder, {}))[1][key] = table.before.get(key, MISSING)
        for holder, entries in tables.values():
            put(holder, entries)
        for array, before, _ in self._arrays:
            if array.tobytes() != before.tobytes():
                array[...] = before
        for function, misses in self._caches:
            if function.cache_info().misses != misses and traced_values(tuple(gc.get_referents(function))):
                function.cache_clear()

    def restore_generators(self) -> None:
        random.setstate(self._random[0])
        np.random.set_state(self._random[1])
        if self.reads.calls.keys() & {"seed", "set_rng_state"} or torch.initial_seed() != self._random[3]:
            torch.set_rng_state(self._random[2])

    def keep(self, changes: list[Change], stashes: list[Change]) -> bool:
        """After `restore`, redoes what can be redone of a forward's changes; True if its reads may have changed.

        Plain values stay as eager mode would leave them, unless they go with a cache of traced tensors. In `stashes`
        an `Unavailable` is left.
        """
        # A flag is set again by each train(), and the second call has shown that the program does not depend on it.
        changes = [change for change in changes if change.key != "training"]
        plain = not any(traced_values(change.value) for change in changes)
        for change in changes if plain else ():
            put(change.table.holder, {change.key: change.value})
        for change in stashes:
            if change.is_buffer:
                raise self._new_buffer(change)
            message = (
                f"{self.place(change)} leaves a tensor in {change.name!r}, but a compiled program keeps none "
                "there. Return it from forward, use it in loss_fn or metrics, or copy it into a buffer."
            )
            put(change.table.holder, {change.key: _withheld(change.value, Unavailable(message))})
        return plain and bool(changes)

    def _new_buffer(self, change: Change) -> CaptureError:
        """Only a non-persistent buffer that caches a constant may be made in forward: nobody can miss it."""
        return CaptureError(
            f"{self.place(change)} gives the buffer {change.name!r} its first value, but a compiled program can only "
            "update buffers that have one. Give it a tensor of its shape before the step, or call the model once "
            "before compile()."
        )


def _withheld(value: Any, stand_in: Unavailable) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_withheld(item, stand_in) for item in value)
    if type(value) is dict:
        return {key: _withheld(item, stand_in) for key, item in value.items()}
    return stand_in if traced_values(value) else value

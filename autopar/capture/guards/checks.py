"""Notices, on every step, whether Python state that a trace read has changed.

    guards = Guards(model)
    key = guards.fingerprint()          # the same number again whenever the model is back in this state
    capture(model, Request(..., guards=guards))

Only what the traced code read is guarded, so a counter that the training loop keeps on the model costs nothing.
"""

import collections
import itertools
import logging
import operator
import os
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autopar.capture.guards.memory import same_values
from autopar.capture.guards.opaque import LOCKS, is_opaque, may_be_read, snapshot
from autopar.capture.guards.reads import Reads
from autopar.capture.guards.tables import MISSING, REGISTERED, Slots, contents, is_data, is_table, is_users_module, walk
from autopar.torch_private import global_module_hooks

_REMEMBERED = 16
_LEVELS = frozenset({"level", "isEnabledFor", "getEffectiveLevel"})
_SETTINGS = frozenset(
    {"get_float32_matmul_precision", "are_deterministic_algorithms_enabled", "is_anomaly_enabled", "initial_seed"}
)
_ALL_MISSING = itertools.repeat(MISSING)
_flat = itertools.chain.from_iterable
_metadata = operator.attrgetter("shape", "dtype", "requires_grad")


class Guard:
    """One state of Python: table entries, entire tables and arrays' values. The usual check runs no Python loop."""

    def __init__(self) -> None:
        self._seen: set[Any] = set()
        # Single entries of dicts and of classes, each as three columns: the tables, the names and the values.
        self._entries: tuple[list[Any], list[Any], list[Any]] = ([], [], [])
        self._classes: tuple[list[Any], list[Any], list[Any]] = ([], [], [])
        self._entire: tuple[list[Any], list[Any]] = ([], [])  # lists, sets and dicts' views, and their items end to end
        self._sized: tuple[list[Any], list[int]] = ([], [])  # those and the tables of attributes, and their lengths
        self._empty: list[Any] = []
        self._cells: tuple[list[Any], list[Any]] = ([], [])  # closures' cells, and what they held
        self._others: list[tuple[Callable[[], Any], Any]] = []
        self._checks: list[Callable[[], bool]] = []
        self._texts: dict[int, str] = {}  # of plain data, by id: an equal list in a list's place is no change
        # Programs read parameters and buffers by name, so one may be replaced: everywhere at once, by a new tensor.
        self._weights: dict[int, Tensor] = {}
        self._places = collections.Counter[int]()  # by id, how many of the guarded places hold each tensor

    def holds(self) -> bool:
        replaced: list[tuple[Tensor, Tensor]] = []
        same = partial(self._same, replaced)
        return (
            same(list(map(dict.get, *self._entries[:2], _ALL_MISSING)), self._entries[2])
            and not any(self._empty)
            and list(map(len, self._sized[0])) == self._sized[1]
            and same(_in_cells(self._cells[0]), self._cells[1])
            and same(list(_flat(self._entire[0])), self._entire[1])
            and same(list(map(types.MappingProxyType.get, *self._classes[:2], _ALL_MISSING)), self._classes[2])
            and same([read() for read, _ in self._others], [value for _, value in self._others])
            and (not replaced or self._tied_as_before(replaced))
            and all(check() for check in self._checks)
        )

    def changed(self) -> list[str]:
        """The names of the attributes and variables that have other values now."""
        entries = (entry for columns in (self._entries, self._classes) for entry in zip(*columns))
        values = ((name, table.get(name, MISSING), then) for table, name, then in entries)
        return [str(name) for name, now, then in values if now is not then and not self._alike(now, then)]

    def _same(self, replaced: list[tuple[Tensor, Tensor]], now: list[Any], then: list[Any]) -> bool:
        """Adds the weights that were replaced to `replaced`."""
        if all(map(operator.is_, now, then)):
            return True
        pairs = list(itertools.compress(zip(now, then), map(operator.is_not, now, then)))
        replaced += [pair for pair in pairs if id(pair[1]) in self._weights]
        return all(self._alike(*pair) for pair in pairs)

    def _alike(self, now: Any, then: Any) -> bool:
        if id(then) in self._weights:
            return isinstance(now, Tensor) and now.shape == then.shape and now.dtype == then.dtype
        if type(then) is types.MethodType:
            return type(now) is types.MethodType and now == then
        return id(then) in self._texts and is_data(now) and repr(now) == self._texts[id(then)]

    def _tied_as_before(self, replaced: list[tuple[Tensor, Tensor]]) -> bool:
        counts = collections.Counter((id(now), id(then)) for now, then in replaced)
        new = {now for now, _ in counts}
        everywhere = all(count == self._places[then] for (_, then), count in counts.items())
        return everywhere and len(new) == len(counts) and new.isdisjoint(self._places)

    def _new(self, *key: Any) -> bool:
        known = key in self._seen
        self._seen.add(key)
        return not known

    def _held(self, values: Iterable[Any]) -> list[Any]:
        values = list(values)
        self._places.update(id(value) for value in values if issubclass(type(value), Tensor))
        self._texts.update({id(value): repr(value) for value in values if is_data(value)})
        return values

    def _add_call(self, function: Callable[[Any], Any], argument: Any) -> None:
        if self._new(function, argument if isinstance(argument, str) else id(argument)):
            self._others.append((partial(function, argument), self._held([function(argument)])[0]))

    def add_entries(self, table: Any, names: Iterable[Any]) -> None:
        names = [name for name in names if self._new(id(table), name)]
        values = self._held(map(contents(table).get, names, _ALL_MISSING))
        if isinstance(table, Slots):
            self._others += zip([partial(getattr, table.owner, name, MISSING) for name in names], values)
            return
        columns, view = (self._classes, vars(table)) if isinstance(table, type) else (self._entries, table)
        for column, added in zip(columns, ([view] * len(names), names, values)):
            column += added

    def add_table(self, table: Any) -> None:
        if not self._new(id(table)):
            return
        if isinstance(table, types.CellType):
            self._cells[0].append(table)
            self._cells[1].extend(self._held(_in_cells([table])))
        elif not table:
            self._empty.append(table)
        else:
            base: Any = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict
            for view in (base.keys(table), base.values(table)) if isinstance(table, dict) else (table,):
                self._add_length(view)
                self._entire[0].append(view)
                self._entire[1].extend(self._held(view))

    def _add_length(self, table: Any) -> None:
        self._sized[0].append(table)
        self._sized[1].append(len(table))

    def add_values(self, array: Any) -> None:
        if self._new(id(array), "values"):
            if isinstance(array, Tensor):
                self._checks.append(partial(same_values, array, array.detach().clone()))
            else:
                then = array.tobytes()
                self._checks.append(lambda: array.tobytes() == then)

    def add(self, model: nn.Module, reads: Reads, roots: Iterable[Any], values: Iterable[Tensor]) -> None:
        """Guards what was read, what that and `roots` reach, and the values of the tensors `values`."""
        roots, seen = [*roots, *map(type, model.modules()), *global_module_hooks()], dict[int, Any]()
        self._weights |= {id(weight): weight for weight in (*model.parameters(), *model.buffers())}
        for table in reads.modules.values():
            weights = [x for name in REGISTERED[:2] for x in table[name].values() if x is not None]
            for weight in weights:
                self.add_entries(vars(weight), filter(reads.mentioned.__contains__, vars(weight)))
            roots += [table[name] for name in REGISTERED]
        for table, names in reads.entries.values():
            seen[id(table)] = table
            self.add_entries(table, names)
            roots += [table[name] for name in names if name in table]
        used = reads.mentioned.union(*(names for _, names in reads.entries.values()))
        names_near = reads.mentioned | reads.near_objects
        for value, _, named in _flat(walk(root, seen, follow=reads.follows, ran=reads.ran) for root in roots):
            kind: Any = type(value)
            if is_opaque(kind) and may_be_read(value, names_near) and snapshot(value) is not None:
                self._add_call(snapshot, value)
            if isinstance(value, type):
                self.add_entries(value, filter(used.__contains__, contents(value)))
            elif named:
                self.add_entries(value, filter(reads.follows, contents(value)))
                # A new attribute may hide the class's, or a default.
                if isinstance(value, dict) and self._new(id(value), len):
                    self._add_length(value)
            elif is_table(value):
                self.add_table(value)
            else:
                self._add_leaf(value, reads)
        self._add_call(operator.call, torch.get_default_dtype)
        for name in reads.mentioned & _SETTINGS:
            self._add_call(operator.call, getattr(torch, name))
        for name in reads.environment:
            self._add_call(os.getenv, name)
        if "environment" in reads.calls:
            self._add_call(list, os.environ)
        for tensor in values:
            self.add_values(tensor)

    def _add_leaf(self, value: Any, reads: Reads) -> None:
        """Guards what can change in a value that is no table."""
        if isinstance(value, ContextVar):
            self._add_call(value.get, None)
        elif isinstance(value, np.ndarray):
            self.add_values(value)
        elif isinstance(value, weakref.ref):
            self._add_call(_is_gone, value)
        elif isinstance(value, LOCKS[0]) and "locked" in reads.mentioned:
            self._add_call(LOCKS[0].locked, value)
        elif isinstance(value, logging.Logger) and not reads.mentioned.isdisjoint(_LEVELS):
            self._add_call(logging.Logger.getEffectiveLevel, value)
        elif isinstance(value, Tensor) and id(value) not in self._weights:
            self._add_call(_metadata, value)
            self.add_entries(vars(value), filter(reads.mentioned.__contains__, vars(value)))
        elif isinstance(value, torch.Generator) and "initial_seed" in reads.mentioned:
            self._add_call(torch.Generator.initial_seed, value)
        elif isinstance(value, types.ModuleType):
            # Reads are recorded on the user's plain modules alone. Of the others, the data that code names counts.
            table = vars(value)
            if type(value) is not types.ModuleType or not is_users_module(table.get("__name__")):
                names = [name for name in reads.mentioned & table.keys() if name[0] != "_" and is_data(table[name])]
                self.add_entries(table, names)
                for inner in filter(is_table, map(table.get, names)):
                    self.add_table(inner)


def _is_gone(reference: weakref.ref[Any]) -> bool:
    return reference() is None


def _in_cells(cells: list[types.CellType]) -> list[Any]:
    try:
        return list(map(operator.attrgetter("cell_contents"), cells))
    except ValueError:  # One is empty.
        return [contents(cell).get("", MISSING) for cell in cells]


class Guards:
    """Numbers the states of Python that a model has been traced in."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._guards: dict[int, Guard] = {}  # the latest last
        self._current = self._unused = 0
        self.inputs: list[Mapping[str, Tensor]] = []  # some of those that it was traced for
        self.cache = ""  # where a trace filled a cache, if one has

    def fingerprint(self) -> int:
        """Changes when a program traced under the present number may no longer be right."""
        holding = (number for number in reversed(self._guards) if self._guards[number].holds())
        self._current = next(holding, self._unused)
        if self._current in self._guards:
            self._guards[self._current] = self._guards.pop(self._current)
        return self._current

    def changed(self) -> str:
        """For a message: what differs from the state that it is nearest to, if that has a name."""
        others = (guard.changed() for number, guard in self._guards.items() if number != self._current)
        names = min((set(names) for names in others), key=len, default=())
        return ", ".join(map(repr, sorted(names)[:3]))

    def record(self, reads: Reads, held: list[Any], values: list[Tensor], changed: bool) -> None:
        """Adds what a trace read to the latest fingerprint; or to a new one, if the trace `changed` the state."""
        if changed and self._current in self._guards:
            del self._guards[self._current]
            self._current = self._unused
        if self._current not in self._guards:
            self._guards[self._current], self._unused = Guard(), self._unused + 1
            if len(self._guards) > _REMEMBERED:
                del self._guards[next(iter(self._guards))]
        self._guards[self._current].add(self._model, reads, held, values)

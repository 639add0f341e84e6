"""Notices, on every step, whether Python state that a trace read has changed.

    watch = Watch(model)
    key = watch.fingerprint()           # the same number again whenever the model is back in this state
    capture(model, Request(..., watch=watch))

Only what the traced code read is watched, so a counter that the training loop keeps on the model costs nothing.
"""

import itertools
import operator
import os
import types
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autopar.capture.reads import Reads
from autopar.capture.tables import MISSING, REGISTERED, Slots, contents, is_data, is_table, walk
from autopar.torch_private import global_module_hooks

_REMEMBERED = 16
_flat = itertools.chain.from_iterable


class Guard:
    """Entries of tables, whole tables and values of arrays, as they were. The usual check runs no Python loop."""

    def __init__(self) -> None:
        self._seen: set[Any] = set()
        self._tables: list[Any] = []
        self._names: list[Any] = []
        self._values: list[Any] = []
        self._classes: tuple[list[Any], list[Any], list[Any]] = ([], [], [])
        self._whole: list[Any] = []  # lists, sets, and the keys and values of dicts
        self._lengths: list[int] = []
        self._items: list[Any] = []
        self._empty: list[Any] = []
        self._others: list[tuple[Callable[[], Any], Any]] = []
        self._checks: list[Callable[[], bool]] = []
        self._texts: dict[int, str] = {}  # of plain data, by id: an equal list in a list's place is no change
        self._weights: set[int] = set()  # programs read parameters and buffers by name, so these may be replaced

    def holds(self) -> bool:
        views, names, values = self._classes
        return (
            self._same(list(map(dict.get, self._tables, self._names, itertools.repeat(MISSING))), self._values)
            and not any(self._empty)
            and list(map(len, self._whole)) == self._lengths
            and self._same(list(_flat(self._whole)), self._items)
            and self._same(list(map(types.MappingProxyType.get, views, names, itertools.repeat(MISSING))), values)
            and self._same([read() for read, _ in self._others], [value for _, value in self._others])
            and all(check() for check in self._checks)
        )

    def _same(self, now: list[Any], then: list[Any]) -> bool:
        if all(map(operator.is_, now, then)):
            return True
        return all(self._alike(*pair) for pair in itertools.compress(zip(now, then), map(operator.is_not, now, then)))

    def _alike(self, now: Any, then: Any) -> bool:
        if id(then) in self._weights:
            return isinstance(now, Tensor) and now.shape == then.shape and now.dtype == then.dtype
        if isinstance(then, types.MethodType):
            return isinstance(now, types.MethodType) and now == then
        return id(then) in self._texts and is_data(now) and repr(now) == self._texts[id(then)]

    def _new(self, *key: Any) -> bool:
        known = key in self._seen
        self._seen.add(key)
        return not known

    def _held(self, values: Iterable[Any]) -> list[Any]:
        values = list(values)
        self._texts.update({id(value): repr(value) for value in values if is_data(value)})
        return values

    def _add_call(self, function: Callable[[Any], Any], argument: Any) -> None:
        if self._new(function, argument if isinstance(argument, str) else id(argument)):
            self._others.append((partial(function, argument), self._held([function(argument)])[0]))

    def add_entries(self, table: Any, names: Iterable[Any]) -> None:
        names = [name for name in names if self._new(id(table), name)]
        values = self._held(map(contents(table).get, names, itertools.repeat(MISSING)))
        if isinstance(table, Slots):
            self._others += zip([partial(getattr, table.owner, name, MISSING) for name in names], values)
            return
        columns = self._classes if isinstance(table, type) else (self._tables, self._names, self._values)
        for column, added in zip(
            columns, ([vars(table) if isinstance(table, type) else table] * len(names), names, values)
        ):
            column += added

    def add_table(self, table: Any) -> None:
        if not self._new(id(table)):
            return
        if isinstance(table, types.CellType):
            self._add_call(_in_cell, table)
        elif not table:
            self._empty.append(table)
        else:
            for view in (dict.keys(table), dict.values(table)) if isinstance(table, dict) else (table,):
                self._whole.append(view)
                self._lengths.append(len(view))
                self._items += self._held(view)

    def add_values(self, array: Any) -> None:
        if self._new(id(array), "values"):
            if isinstance(array, Tensor):
                self._checks.append(partial(torch.equal, array, array.clone()))
            else:
                then = array.tobytes()
                self._checks.append(lambda: array.tobytes() == then)

    def add(self, model: nn.Module, reads: Reads, roots: Iterable[Any], values: Iterable[Tensor]) -> None:
        """Watches what was read, what that and `roots` reach, and the values of the tensors `values`."""
        roots, seen = [*roots, *map(type, model.modules()), *global_module_hooks()], dict[int, Any]()
        self._weights.update(map(id, [*model.parameters(), *model.buffers()]))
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
        for value, _, named in _flat(walk(root, seen, follow=reads.follows) for root in roots):
            if isinstance(value, type):
                self.add_entries(value, filter(used.__contains__, vars(value)))
            elif named:
                self.add_entries(value, filter(reads.follows, contents(value)))
                if isinstance(value, dict):  # A new attribute may hide the class's, or a default.
                    self._add_call(len, value) if value else self.add_table(value)
            elif is_table(value):
                self.add_table(value)
            elif isinstance(value, ContextVar):
                self._add_call(value.get, None)
            elif isinstance(value, np.ndarray):
                self.add_values(value)
        for name in reads.environment:
            self._add_call(os.getenv, name)
        for tensor in values:
            self.add_values(tensor)


def _in_cell(cell: types.CellType) -> Any:
    return contents(cell).get("", MISSING)


class Watch:
    """Numbers the states of Python that a model has been traced in."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._guards: dict[int, Guard] = {}  # the latest last
        self._current = self._unused = 0

    def fingerprint(self) -> int:
        """Changes when a program traced under the present number may no longer be right."""
        self._current = next(
            (number for number in reversed(self._guards) if self._guards[number].holds()), self._unused
        )
        if self._current in self._guards:
            self._guards[self._current] = self._guards.pop(self._current)
        return self._current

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

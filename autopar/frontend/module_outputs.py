"""Lets the caller read any module's output.

with model.module_outputs("layers.*.mlp") as outputs:
    model.step(**batch)
outputs["layers.3.mlp"]
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from autopar.capture import Captured
from autopar.capture.request import Key
from autopar.capture.trees import unflatten
from autopar.capture.watching import WATCHED
from autopar.errors import ExecutionError, nearest


class ModuleOutputs:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.names: tuple[str, ...] = ()  # the modules that calls now watch
        self._readers: list[tuple[set[str], dict[str, Any]]] = []

    @contextmanager
    def reading(self, patterns: Sequence[str]) -> Iterator[dict[str, Any]]:
        names, before, outputs = self._matching(patterns), self.names, dict[str, Any]()
        self.names = tuple(sorted({*before, *names}))
        self._readers.append((names, outputs))
        try:
            yield outputs
        finally:
            self.names = before
            self._readers.pop()

    def _matching(self, patterns: Sequence[str]) -> set[str]:
        """A module with several names goes by its first."""
        first = {module: name for name, module in self.module.named_modules()}
        known = {name: first[module] for name, module in self.module.named_modules(remove_duplicate=False)}
        names = set()
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise ExecutionError(f"module_outputs takes names as in named_modules(), not {type(pattern).__name__}.")
            if not (found := {known[name] for name in known if fnmatchcase(name, pattern)}):
                raise ExecutionError(f"No module is named {pattern!r}. The nearest are {nearest(pattern, known)}.")
            names |= found
        return names

    def deliver(self, captured: Captured, results: Mapping[Key, Tensor]) -> None:
        """Gives each reader the outputs of the call that has just run, in the order in which the modules returned."""
        if not self._readers:
            return
        tensors: dict[str, dict[str, Tensor]] = {call: {} for call in captured.watched}
        for (kind, name), tensor in results.items():
            if kind == WATCHED:
                call, _, leaf = name.partition(":")
                tensors[call][leaf] = tensor.clone()  # It may lie in memory that the next call uses again.
        found = {call: unflatten(template, tensors[call]) for call, template in captured.watched.items()}
        for names, outputs in self._readers:
            outputs.clear()
            outputs |= {call: x for call, x in found.items() if call in names or call.rpartition("#")[0] in names}

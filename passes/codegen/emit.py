"""Emission: one program as a `GraphModule` over plain local tensors.

def forward(self, rank, sizes):
    weight = rank.parameter('mlp.down.weight')
    mm = torch.ops.aten.mm.default(hidden, weight)
    mm_1 = rank.all_reduce(mm, 'tp', 'sum')

Sizes that are the same at every call are written in; the rest are entries of `sizes`. Ranks whose written sizes are
equal share the module.
"""

import math
import operator
import re
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import fx

from autopar.ir.geometry import Coordinates, Grid
from autopar.ir.graph import substitute
from autopar.ir.instructions import Compute, Instruction
from autopar.ir.layout import PARTIAL_MAX, PARTIAL_MIN, placed
from autopar.ir.program import Local, Query, emptiness, scalar
from autopar.passes.codegen.draws import without_draws
from autopar.rules.registry import is_opaque
from autopar.torch_private import LazyGraphModule

aten = torch.ops.aten
_VARIABLE = (Local, Query, sympy.Basic)


class Program:
    """A program's instructions, and the modules made from them so far."""

    def __init__(self, name: str, instructions: list[Instruction], device: torch.device) -> None:
        self.name, self.instructions, self.device = name, instructions, device
        queries: dict[Query, None] = {}
        checked: dict[Any, list[Query]] = {}
        self._guards: dict[Instruction, list[Query]] = {}
        for instruction in instructions:
            substitute(instruction.arguments, (Query, sympy.Basic), lambda x: queries.setdefault(_query(x)))
            if isinstance(instruction, Compute) and instruction.rule is not None and not instruction.sized_by_data:
                tensors = (*instruction.operands, *instruction.results)
                keys = [(local.dims, local.layout) for local in tensors]
                checked.update({key: emptiness(local) for key, local in zip(keys, tensors) if key not in checked})
                self._guards[instruction] = [guard for key in keys for guard in checked[key]]
        self._queries = list(queries)
        self.emptiness = list({guard: None for guards in checked.values() for guard in guards})
        self._modules: dict[Any, fx.GraphModule] = {}
        self.passed: dict[fx.GraphModule, list[Query]] = {}  # what each module's `sizes` answer

    def specialise(self, grid: Grid, at: Coordinates, microbatches: int) -> list[tuple[fx.GraphModule, list[Any]]]:
        """Per micro-batch, the module that the rank at `at` runs and its `sizes`. They count from that of `at`."""
        points = [placed(at, len(at) - 1, at[-1] + index) for index in range(microbatches)]
        open_sizes = bool(grid.symbols) or grid.batch_sizes is not None
        written: dict[Query, Any] = {}
        passed: dict[Query, list[Any]] = {}
        for query in self._queries:
            answers = [query.answer(grid, point) for point in points]
            if query.positional or answers.count(answers[0]) < len(answers) or (open_sizes and _varies(query.args)):
                passed[query] = answers
            else:
                written[query] = answers[0]
        constants, result = tuple(written.items()), []
        for index, point in enumerate(points):
            empty = frozenset(guard for guard in self.emptiness if guard.answer(grid, point))
            checked = self._guards.items() if empty else ()
            empty_shards = [each for each, guards in checked if not empty.isdisjoint(guards)]
            shapes = list({result.shape: None for each in empty_shards for result in each.results})
            if (constants, empty) not in self._modules:
                self._modules[constants, empty] = self._emit(written, [*passed, *shapes], set(empty_shards), empty)
                self.passed[self._modules[constants, empty]] = [*passed, *shapes]
            sizes = [answers[index] for answers in passed.values()] + [shape.answer(grid, point) for shape in shapes]
            result.append((self._modules[constants, empty], sizes))
        return result

    def _emit(
        self, written: Mapping[Query, Any], passed: list[Query], empty_shards: set[Instruction], empty: frozenset[Query]
    ) -> fx.GraphModule:
        graph = fx.Graph()
        rank, sizes = graph.placeholder("rank"), graph.placeholder("sizes")
        nodes: dict[Any, Any] = dict(written)
        for index, query in enumerate(passed):
            if query not in nodes:
                name: str | None = query.function.__name__.strip("_")
                nodes[query] = graph.create_node("call_function", operator.getitem, (sizes, index), name=name)

        def look_up(variable: Any) -> Any:
            return nodes[variable if isinstance(variable, Local) else _query(variable)]

        for instruction in self.instructions:
            results = instruction.results
            if instruction in empty_shards and not _runs_on_nothing(instruction, empty):
                for local in results:
                    arguments = nodes[local.shape], _identity(local)
                    options = {"dtype": local.dtype, "device": "cpu" if instruction.on_host else self.device}  # type: ignore[attr-defined]
                    nodes[local] = graph.call_function(aten.full.default, arguments, options)
                continue
            name = _identifier(results[0].value.name) if len(results) == 1 and instruction.slots is None else None
            node = instruction.emit(graph, rank, substitute(instruction.arguments, _VARIABLE, look_up), name)
            if isinstance(instruction, Compute) and instruction.op and is_opaque(instruction.target):
                node.target = without_draws(instruction.op, self.device, fallback=instruction.rule is None)
            node.meta["instruction"] = instruction
            if instruction.slots is None:
                nodes.update(dict.fromkeys(results, node))
            for slot, local in zip(instruction.slots or (), results):
                name = _identifier(local.value.name)
                nodes[local] = graph.create_node("call_function", operator.getitem, (node, slot), name=name)
        for key, node in nodes.items():
            if isinstance(key, Local):
                node.meta["local"] = key
        graph.output(None)
        return LazyGraphModule({}, graph, self.name)


def _query(variable: Any) -> Query:
    return variable if isinstance(variable, Query) else scalar(variable)


def _varies(argument: Any) -> bool:
    """Whether a query's arguments hold a symbolic size or the batch, which may be split anew."""
    if isinstance(argument, tuple):
        return getattr(argument, "batch", False) or any(map(_varies, argument))
    return isinstance(argument, sympy.Basic)


def _runs_on_nothing(instruction: Any, empty: frozenset[Query]) -> bool:
    """Many kernels fail on empty tensors, so they are not run; but one with an addend must still pass that on."""
    return bool(instruction.rule.addends) and empty.isdisjoint(emptiness(instruction.results[0]))


def _identity(local: Local) -> Any:
    """What leaves a partial result's reduction unchanged."""
    extreme = min(local.layout)
    if extreme not in (PARTIAL_MAX, PARTIAL_MIN):
        return 0
    if local.dtype == torch.bool:
        return extreme == PARTIAL_MIN
    if local.dtype.is_floating_point:
        return math.inf if extreme == PARTIAL_MIN else -math.inf
    return torch.iinfo(local.dtype).max if extreme == PARTIAL_MIN else torch.iinfo(local.dtype).min


def _identifier(name: str) -> str:
    return re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_") or "value"

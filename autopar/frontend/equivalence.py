"""Whether two traces compute the same, op for op."""

from collections.abc import Mapping
from typing import Any

import torch

from autopar.capture import Captured
from autopar.ir.graph import Op, Value, substitute


def same_computation(first: Captured, second: Captured, numbers: Mapping[str, Any] | None = None) -> bool:
    """`numbers` are inputs of the second that the first has as Python numbers, with their values."""
    constants = zip(first.graph.constants.values(), second.graph.constants.values())
    return _listing(first, {}) == _listing(second, numbers or {}) and all(_same_constant(*pair) for pair in constants)


def _same_constant(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first is second or (first.dtype == second.dtype and torch.equal(first, second))


def _listing(captured: Captured, numbers: Mapping[str, Any]) -> list[Any]:
    graph = captured.graph
    spelled: dict[Value, Any] = {x: (kind.value, n) for kind, each in graph.sources.items() for n, x in each.items()}
    spelled |= {graph.inputs[name]: number for name, number in numbers.items()}
    spelled |= {result: f"%{op.index}.{slot}" for op in graph.ops for slot, result in enumerate(op.results)}

    def spell(arguments: Any) -> str:
        return repr(substitute(arguments, Value, spelled.__getitem__))

    def describe(op: Op) -> Any:
        results = [(result.shape, result.dtype) for result in op.results]
        return getattr(op.target, "overloadpacket", op.target), spell((op.args, op.kwargs, op.guard)), results

    ops = list(map(describe, graph.ops))
    conditions = {guard.expr for guard in captured.shapes.environment.guards}
    return [ops, spell((graph.outputs, graph.gradients)), list(graph.constants), captured.template, conditions]

"""The `Editor`, through which a rewrite reads and changes the joint graph."""

from copy import copy
from typing import Any

from autopar.capture.builder import linked, signature_of
from autopar.ir.graph import Graph, Op, Value


class Editor:
    """Changes ops in place. A value's `users` are stale until `finish`, so a rewrite must not match an op twice."""

    def __init__(self, graph: Graph, batch_parts: int = 1) -> None:
        self.graph, self._changed = graph, False
        self.batch_parts = batch_parts  # into how many parts the data ranks and micro-batches will likely split a batch
        self._inserted: dict[Op, list[Op]] = {}  # by the op that they precede
        self._results = {*graph.outputs.values(), *(term for terms in graph.gradients.values() for term in terms)}
        self._guards = {op.guard for op in graph.ops}

    def users(self, value: Value) -> list[Op | None]:
        """The ops that read a value, and None if it is also a result of the graph or guards a branch."""
        return [*value.users, *([None] if value in self._results or value in self._guards else [])]

    def replace(self, op: Op, target: Any, args: tuple[Any, ...], results: list[Value], kwargs: Any = None) -> None:
        """Makes `op` another op, in the same place. Any of its results that are passed on keep their users."""
        op.target, op.args, op.kwargs, op.operands, op.results = target, args, kwargs or {}, [], results
        op.signature = signature_of(target, args, op.kwargs, results, op.operands)
        op.slots, self._changed = tuple(range(len(results))) if len(results) > 1 else None, True
        for result in results:
            result.producer = op

    def add(self, before: Op, target: Any, args: tuple[Any, ...], results: list[Value], kwargs: Any = None) -> Op:
        """A new op just before another, with that one's module, line and pass."""
        op = copy(before)
        self.replace(op, target, args, results, kwargs)
        self._inserted.setdefault(before, []).append(op)
        return op

    def call(self, before: Op, target: Any, args: tuple[Any, ...], result: Value, kwargs: Any = None) -> Value:
        """As `add`, for an op with one result, which it returns."""
        return self.add(before, target, args, [result], kwargs).results[0]

    def finish(self) -> None:
        """Puts the added ops in their places, and drops the ops that have lost their last user."""
        if not self._changed:
            return
        graph, used, kept = self.graph, set(self._results), []
        for op in reversed([each for old in graph.ops for each in (*self._inserted.pop(old, ()), old)]):
            if op.loops or not used.isdisjoint(op.results):  # a loop's ops may serve its next trip alone
                used.update(op.dependencies)
                kept.append(op)
        graph.ops, self._changed = kept[::-1], False
        graph.values = linked([value for value in graph.values if value.producer is None], graph.ops)
        present = set(graph.values)
        graph.gradient_of = {a: b for a, b in graph.gradient_of.items() if a in present and b in present}


def like(value: Value, name: str, shape: tuple[Any, ...] | None = None) -> Value:
    return Value(name, value.shape if shape is None else shape, value.dtype)


def plain(*ops: Op) -> bool:
    """Whether none of the ops is in a branch or a loop."""
    return not any(op.guard or op.loops for op in ops)

"""One rank's bytes and seconds for single values and ops, on one mesh."""

from collections.abc import Sequence

from autopar.ir.graph import Op, Value
from autopar.ir.layout import EXPERTS, REPLICATED, Axis
from autopar.planner.cost.instructions import InstructionCosts
from autopar.planner.cost.ops import OpCostModel
from autopar.planner.search.blocks import Choices, layouts_of, local, options
from autopar.planner.search.folding import FoldedGraph


class Sizes:
    """`axes` are those that the search decides. The others, and the micro-batches, shard the batch."""

    def __init__(
        self, folded: FoldedGraph, op_costs: OpCostModel, axes: Sequence[Axis], data_ranks: int, microbatches: int = 1
    ):
        self.folded, self.op_costs, self.axes = folded, op_costs, tuple(axes)
        self._seconds: dict[tuple[Op, Choices], float] = {}
        self.batch_parts = data_ranks * microbatches
        sizes = [*(axis.size for axis in axes), self.batch_parts]
        self.expert_ranks = op_costs.mesh.size(EXPERTS)
        self.costs = InstructionCosts(folded.graph, folded.flops, op_costs, sizes, microbatches, self.expert_ranks)

    def units(self, value: Value) -> list[int]:
        return [self.folded.graph.hint(factor.units) for _, factor in self.folded.context.factoring.factors(value)]

    def nbytes(self, value: Value, layout: tuple[int, ...] = ()) -> float:
        layout = self.folded.with_batch(value, layout[: len(self.axes)] or (REPLICATED,) * len(self.axes))
        itemsize = value.dtype.itemsize if value.dtype else 0
        return self.costs.elements(self.folded.context.dims(value), layout) * itemsize

    def seconds(self, op: Op, choices: Choices) -> float:
        """The time of the op's cheapest algorithm."""
        folded = self.folded
        if op in folded.views:
            return 0.0
        op = folded.twin(op)
        if (found := self._seconds.get((op, choices))) is not None:
            return found
        # Only an algorithm's collectives name an axis.
        rule = folded.context.rules[op.index]
        if (key := (op, choices, *[axis.name for axis in self.axes if rule and rule.algorithms])) not in folded.lowered:
            layouts = layouts_of(folded, op, choices)
            operands = [local(folded, value, layout) for value, layout in zip(op.operands, layouts)]
            folded.lowered[key] = [each.instructions for each in options(folded, self.axes, op, layouts, operands, {})]
        return self._seconds.setdefault((op, choices), min(map(self.costs.seconds, folded.lowered[key])))

    def with_backward(self, op: Op, choices: Choices) -> float:
        others = (*self.folded.helpers[op], *self.folded.backward[op])
        mirrored = (self.seconds(each, self.folded.mirror(op, choices, each)) for each in others)
        return self.seconds(op, choices) + sum(mirrored)

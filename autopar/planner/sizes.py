"""One rank's bytes and seconds for single values and ops, on one mesh."""

from collections.abc import Sequence

from autopar.ir.graph import Op, Value
from autopar.ir.layout import REPLICATED, Axis
from autopar.planner.blocks import Choices, layouts_of, local, options
from autopar.planner.instruction_costs import InstructionCosts
from autopar.planner.outline import Outline
from autopar.planner.prices import Prices


class Sizes:
    """`axes` are those that the search decides. The others, and the micro-batches, shard the batch."""

    def __init__(self, outline: Outline, prices: Prices, axes: Sequence[Axis], data_ranks: int, microbatches: int = 1):
        self.outline, self.prices, self.axes, self.batch_parts = outline, prices, tuple(axes), data_ranks * microbatches
        sizes = [*(axis.size for axis in axes), self.batch_parts]
        self.costs = InstructionCosts(outline.graph, outline.flops, prices, sizes, microbatches)

    def units(self, value: Value) -> list[int]:
        return [self.outline.graph.hint(factor.units) for _, factor in self.outline.context.factoring.factors(value)]

    def nbytes(self, value: Value, layout: tuple[int, ...] = ()) -> float:
        layout = self.outline.with_batch(value, layout[: len(self.axes)] or (REPLICATED,) * len(self.axes))
        return self.costs.elements(self.outline.context.dims(value), layout) * (
            value.dtype.itemsize if value.dtype else 0
        )

    def seconds(self, op: Op, choices: Choices) -> float:
        """Of the op's cheapest algorithm."""
        outline = self.outline
        if op in outline.views:
            return 0.0
        if (key := (op, choices, *[axis.name for axis in self.axes])) not in outline.lowered:
            layouts = layouts_of(outline, op, choices)
            operands = [local(outline, value, layout) for value, layout in zip(op.operands, layouts)]
            outline.lowered[key] = [
                each.instructions for each in options(outline, self.axes, op, layouts, operands, {})
            ]
        return min(map(self.costs.seconds, outline.lowered[key]))

    def with_backward(self, op: Op, choices: Choices) -> float:
        others = (*self.outline.helpers[op], *self.outline.backward[op])
        return self.seconds(op, choices) + sum(
            self.seconds(each, self.outline.mirror(op, choices, each)) for each in others
        )

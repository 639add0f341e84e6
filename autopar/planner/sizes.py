"""One rank's bytes and seconds for ops that are not lowered yet."""

from collections.abc import Sequence

from autopar.ir.factoring import Choice
from autopar.ir.graph import Op, Value
from autopar.ir.layout import REPLICATED
from autopar.planner.outline import Outline
from autopar.planner.prices import Prices, accumulated, touched

Cuts = tuple[Choice, ...]  # one an axis


class Sizes:
    """`axes` are the sizes of the axes that the search decides. The others, and the micro-batches, cut the batch."""

    def __init__(self, outline: Outline, prices: Prices, axes: Sequence[int], data_ranks: int, microbatches: int = 1):
        self.outline, self.prices, self.axes = outline, prices, tuple(axes)
        self.rows, self.microbatches = data_ranks * microbatches, microbatches
        self.graph, self.factoring = outline.graph, outline.context.factoring
        self._bytes: dict[tuple[object, ...], float] = {}

    def units(self, value: Value) -> list[int]:
        return [units for units, _ in self.outline.shape(value)[1]]

    def share(self, value: Value, layout: Sequence[int], by_rows: bool = True) -> float:
        share = 1.0
        for index, (units, batch) in enumerate(self.outline.shape(value)[1]):
            parts = self.rows if batch and by_rows else 1
            if index in layout:
                for size, placement in zip(self.axes, layout):
                    parts *= size if placement == index else 1
            if parts > 1 and units:
                share *= -(-units // parts) / units
        return share

    def nbytes(self, value: Value, layout: tuple[int, ...] = (), by_rows: bool = True) -> float:
        key = (value, layout, by_rows)
        if (found := self._bytes.get(key)) is None:
            found = self._bytes[key] = self.outline.shape(value)[0] * self.share(value, layout, by_rows)
        return found

    def mirror(self, op: Op, cuts: Cuts, other: Op) -> Cuts:
        """How a backward op or a helper runs when `op` runs as `cuts`."""
        key = (op, other, *[cut.slot for cut in cuts])
        if key not in self.outline.mirrors:
            family, choices = self.factoring.family, self.factoring.choices[other.index]
            self.outline.mirrors[key] = tuple(
                next((each for each in choices if family(other, each) == family(op, cut)), choices[0]) for cut in cuts
            )
        return self.outline.mirrors[key]

    def seconds(self, op: Op, cuts: Cuts) -> float:
        if op in self.outline.views:
            return 0.0
        by_rows = any(choice.batch for choice in self.factoring.choices[op.index])
        tensors, given = (*op.operands, *op.results), len(op.operands)
        layouts = layouts_of(op, cuts)
        sizes = [self.nbytes(value, layout, by_rows) for value, layout in zip(tensors, layouts)]
        operations = self.outline.flops[op.index]
        if operations:
            rows = next((value for value in tensors if by_rows and self.factoring.has_batch(value)), None)
            base = self.share(rows, ()) if rows else 1.0
            slots = [cut.slot for cut in cuts]
            for slot in dict.fromkeys(slot for slot in slots if slot):
                layout = [slot[1] if other == slot else REPLICATED for other in slots]
                base *= self.share(tensors[slot[0]], layout, by_rows) / self.share(tensors[slot[0]], (), by_rows)
            operations *= base
            if op in self.outline.deferrable:
                sizes[-1] = accumulated(sizes[-1], sum(sizes[:given]), self.microbatches)
        return self.prices.op(op, operations, touched(op, sizes[:given], sizes[given:]), sum(sizes[given:]))

    def with_backward(self, op: Op, cuts: Cuts) -> float:
        others = (*self.outline.helpers[op], *self.outline.backward[op])
        return self.seconds(op, cuts) + sum(self.seconds(other, self.mirror(op, cuts, other)) for other in others)


def layouts_of(op: Op, cuts: Cuts) -> list[tuple[int, ...]]:
    """Of the operands as the op needs them, and then of its results."""
    return list(zip(*[cut.needs + cut.gives for cut in cuts])) or [()] * (len(op.operands) + len(op.results))

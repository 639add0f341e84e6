"""Instructions for parts of the model that have a layout but no completed context, so that the search can price them.

Their layouts have one entry for each axis that the search decides, and a last one for the batch, which stands for all
the data ranks and micro-batches together. So the instructions serve every count of those. On the experts' weights
that entry stands for `ep` alone.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from autopar.ir.factoring import Choice
from autopar.ir.graph import Op, Value
from autopar.ir.instructions import AccumulateExperts, AccumulateMatmul, Compute, Instruction, Send, alias_of
from autopar.ir.layout import REPLICATED, Axis, Layout, Role
from autopar.ir.program import Local, Place, Section
from autopar.ops.experts import sorted_outer
from autopar.passes.experts import with_sorted_rows
from autopar.passes.partition.algorithms import Lowering, Price, cheapest, lowerings
from autopar.passes.partition.reshard import moves
from autopar.passes.prune import pruned
from autopar.planner.search.folding import FoldedGraph

Choices = tuple[Choice, ...]  # one an axis
FORWARD, BACKWARD = Place(Section.FORWARD, 0), Place(Section.BACKWARD, 0)
_BATCH = Axis("batch", 1, Role.TIME)


def layouts_of(folded: FoldedGraph, op: Op, choices: Choices) -> list[Layout]:
    """The layouts in which the op needs its operands, and then those of its results."""
    options = folded.context.factoring.choices[op.index]
    batch = next((choice for choice in options if choice.batch), options[0])
    over_batch = [max(placement, REPLICATED) for placement in batch.needs + batch.gives]
    for position, value in enumerate((*op.operands, *op.results) if folded.experts else ()):
        if not folded.context.factoring.has_batch(value):
            over_batch[position] = folded.expert_placement(value)
    return list(zip(*[choice.needs + choice.gives for choice in choices], over_batch))


def local(folded: FoldedGraph, value: Value, layout: Layout) -> Local:
    return Local(value, folded.context.dims(value), layout, value.dtype)


def options(
    folded: FoldedGraph,
    axes: Sequence[Axis],
    op: Op,
    layouts: Sequence[Layout],
    operands: list[Local],
    shared: dict[Any, Local],
) -> list[Lowering]:
    """Each way to run `op`. A weight's gradient is added straight into its bucket."""
    results = [local(folded, value, layout) for value, layout in zip(op.results, layouts[len(operands) :])]
    rule, place = folded.context.rules[op.index], BACKWARD if op.backward else FORWARD
    found = lowerings(op, rule, operands, results, place, (*axes, _BATCH), shared)
    if op.target is torch.ops.aten.mm.default and op in folded.deferrable:
        left, right = operands
        found[0].instructions = [
            AccumulateMatmul("", left, right, False, gradient=results[0], arithmetic=1.0).at(place, op)
        ]
    return found


class BlockLowering:
    """The forward and backward instructions of `ops`. Whatever comes from outside them is taken to exist already."""

    def __init__(
        self, folded: FoldedGraph, axes: Sequence[Axis], layout: Mapping[Any, Any], ops: Sequence[Op], price: Price
    ):
        self.folded, self.axes, self.layout, self.price = folded, tuple(axes), layout, price
        self.instructions: list[Instruction] = []
        self._versions: dict[Value, dict[Layout, Local]] = {}
        self._shared: dict[Any, Local] = {}
        mirrored, gradients = [], dict[tuple[Value, Layout, Layout], Op]()
        for op in ops:
            state = layout[folded.like[op]]
            choices = tuple([option.choice for option in state])
            for helper in folded.helpers[op]:
                self._run(helper, folded.mirror(op, choices, helper))
            for position, value in enumerate(op.operands if state else ()):
                if value not in folded.context.input_only:
                    (have, wanted), (need, given) = self.flow(value), zip(*[option.takes[position] for option in state])
                    self._reshard(value, have, need, op)
                    if given != wanted and value in folded.differentiable:
                        gradients[value, given, wanted] = op
            self._run(op, choices)
            mirrored += [(other, folded.mirror(op, choices, other)) for other in folded.backward[op]]
        for op, choices in sorted(mirrored, key=lambda pair: pair[0].index):
            self._run(op, choices)
        for (value, given, wanted), op in gradients.items():
            self.instructions += self._moves(
                local(folded, value, self.folded.with_batch(value, given)), wanted, BACKWARD, op
            )

    def flow(self, value: Value) -> tuple[Layout, Layout]:
        return flow(self.folded, self.layout, len(self.axes), value)

    def programs(self, leaving: Sequence[Value], kept: Sequence[Value], expert_ranks: int) -> list[Instruction]:
        """All its instructions. `leaving` go on to the next block, whose backward pass reads those that are `kept`."""
        sent, read = (
            [
                self._version(value, self.folded.with_batch(value, self.flow(value)[0]), FORWARD)
                for value in values
                if value.dtype
            ]
            for values in (leaving, kept)
        )
        forward = [each for each in self.instructions if each.place is FORWARD]
        backward = [each for each in self.instructions if each.place is BACKWARD]
        found = [*forward, Send(sent, place=FORWARD), Send(read, place=BACKWARD), *backward]
        if not self.folded.experts:
            return found
        # The pass makes the results anew, so it works on a copy. What nothing here reads is needed outside.
        copies: dict[Local, Local] = {}
        found = [each.copied(each.place, copies) for each in found]
        unread = set(copies.values()).difference(x for each in found for x in each.operands)
        return list(map(self._accumulated, pruned(with_sorted_rows(found, len(self.axes), expert_ranks), unread)))

    def _accumulated(self, each: Instruction) -> Instruction:
        if not isinstance(each, Compute) or each.target is not sorted_outer or each.op not in self.folded.deferrable:
            return each
        return AccumulateExperts("", *each.args, gradient=each.results[0], arithmetic=1.0).at(each.place, each.op)

    def _version(self, value: Value, layout: Layout, place: Place) -> Local:
        """The value in that layout, at no cost: the reshards that the layouts call for are made apart."""
        versions = self._versions.setdefault(value, {})
        if layout not in versions:
            made = local(self.folded, value, layout)
            if near := next(
                (x for x in versions.values() if x.layout[:-1] == layout[:-1]), next(iter(versions.values()), None)
            ):
                self.instructions.append(alias_of(near).at(place, near.producer.op if near.producer else None, [made]))
            versions[layout] = made
        return versions[layout]

    def _moves(self, source: Local, layout: Layout, place: Place, op: Op) -> list[Instruction]:
        axes, (*own, last) = (*self.axes, _BATCH), source.layout
        if last == REPLICATED or last not in (*own, *layout) or self.folded.context.factoring.has_batch(source.value):
            return list(moves(source, (*layout, last), axes, place, op))
        # Another axis shards the experts too. Only the finest can come or go, so the move is priced without `ep`.
        full = source.laid_out((*own, REPLICATED))
        found = [alias_of(source).at(place, op, [full]), *moves(full, (*layout, REPLICATED), axes, place, op)]
        return [*found, alias_of(found[-1].results[0]).at(place, op, [source.laid_out((*layout, last))])]

    def _reshard(self, value: Value, have: Layout, need: Layout, op: Op) -> None:
        if have != need and self.folded.with_batch(value, need) not in self._versions.get(value, ()):
            self.instructions += self._moves(
                self._version(value, self.folded.with_batch(value, have), FORWARD), need, FORWARD, op
            )
            (moved,) = self.instructions[-1].results
            self._versions[value][moved.layout] = moved

    def _run(self, op: Op, choices: Choices) -> None:
        layouts, place = layouts_of(self.folded, op, choices), BACKWARD if op.backward else FORWARD
        operands = [self._version(value, layout, place) for value, layout in zip(op.operands, layouts)]
        lowering = cheapest(options(self.folded, self.axes, op, layouts, operands, self._shared), self.price)
        self.instructions += lowering.instructions
        self._versions.update({result.value: {result.layout: result} for result in lowering.results})


def flow(folded: FoldedGraph, layout: Mapping[Any, Any], axes: int, value: Value) -> tuple[Layout, Layout]:
    """The layout in which a value is made, and that in which its gradient is wanted."""
    state = layout.get(folded.like.get(value.producer or value))  # type: ignore[arg-type]
    if not state:
        return ((REPLICATED,) * axes,) * 2
    position = value.producer.results.index(value) if value.producer else 0
    return tuple(zip(*[option.gives[position] for option in state]))  # type: ignore[return-value]

"""Under ZeRO-3, finds the weights that stay in their shards because the tokens are far cheaper to move.

    y = mm(x, all_gather(w))      ->      y = all_to_all(mm(all_gather(x), w))

Each rank then does its share of the matmul for all data ranks' tokens, as under tensor parallelism. That pays for a
matrix with few tokens, as in generation, and for an embedding's table. All other ops keep their layouts.
"""

from typing import NamedTuple

import torch

from autopar.ir.context import DistributedContext
from autopar.ir.factoring import Choice
from autopar.ir.graph import Op, Value
from autopar.ir.layout import REPLICATED, Layout, Size, placed
from autopar.passes.gathered_gradients import has_few_tokens, is_quicker, note_limit
from autopar.passes.lowered import Lowered

aten = torch.ops.aten

# Where each op has its weight, and its tokens if it has any that travel.
_POSITIONS = {aten.mm.default: (1, 0), aten.addmm.default: (2, 1), aten.embedding.default: (0, None)}
_OUTGROWN = 2  # at this many times the most tokens that pay, gathering is quicker again


class Stationary(NamedTuple):
    """How an op runs along the one axis over which its weight is stored."""

    axis: int
    choice: Choice

    def needs(self, context: DistributedContext, op: Op) -> list[Layout]:
        return [placed(layout, self.axis, need) for layout, need in zip(context.needs(op), self.choice.needs)]

    def gives(self, context: DistributedContext, op: Op) -> list[Layout]:
        return [placed(context.layout(x), self.axis, given) for x, given in zip(op.results, self.choice.gives)]


def stationary_ops(lowered: Lowered) -> dict[Op, Stationary]:
    """Fills `lowered.stationary`, and returns every op that reads one of those parameters or a view of it."""
    context, found = lowered.context, dict[Op, Stationary]()
    if not (lowered.gathers_in_programs and lowered.settings.moves_tokens):
        return found
    for name, value in context.graph.parameters.items():
        stored = context.state.storage[name].layout
        axes = [axis for axis, (kept, used) in enumerate(zip(stored, context.layout(value))) if kept != used]
        if len(axes) == 1 and (readers := _readers(lowered, value, axes[0], stored[axes[0]])):
            lowered.stationary.add(name)
            found |= readers
    for op in found:
        if op.target in _POSITIONS:
            note_limit(context.graph, *_traffic(op), _OUTGROWN)
    return found


def _readers(lowered: Lowered, parameter: Value, axis: int, placement: int) -> dict[Op, Stationary]:
    """Empty unless all of them can do with its shard, and gain by that."""
    context, found, pending = lowered.context, dict[Op, Stationary](), [(parameter, placement)]
    size = lowered.parameter_elements(parameter.name) * parameter.dtype.itemsize
    while pending:
        value, placement = pending.pop()
        for op in value.users:
            is_view = op.results[0] in context.weights
            if (
                op.guard
                or op.loops
                or op in context.state.late
                or not (is_view or _pays(lowered, op, value, axis, size))
            ):
                return {}
            at, choices = op.operands.index(value), context.factoring.choices[op.index]
            choice = next((each for each in choices if each.slot and each.needs[at] == placement), None)
            if choice is None or choice.batch or not _is_free(context, op, Stationary(axis, choice)):
                return {}
            found[op] = Stationary(axis, choice)
            pending += [(op.results[0], choice.gives[0])] * is_view
    return found


def _pays(lowered: Lowered, op: Op, weight: Value, axis: int, size: int) -> bool:
    if op.target not in _POSITIONS or op.operands[_POSITIONS[op.target][0]] is not weight:
        return False
    _, moved, rows = _traffic(op)
    few = op.operands.count(weight) == 1 and has_few_tokens(lowered.context, weight, moved, rows)
    return few and is_quicker(lowered, axis, moved, size)


def _traffic(op: Op) -> tuple[Value, list[Value], Size | None]:
    """The weight, what would travel in its place, and a matmul's rows."""
    weight, tokens = (at if at is None else op.operands[at] for at in _POSITIONS[op.target])
    assert weight is not None
    return weight, [*op.results, *([tokens] if tokens else [])], tokens.shape[0] if tokens else None


def _is_free(context: DistributedContext, op: Op, way: Stationary) -> bool:
    """Whether the op's tensors are sharded along the axis by samples at most, and by no other axis as it would be."""
    usual = context.state.choices[way.axis][op.index]
    if not usual.batch and set(usual.needs + usual.gives) != {REPLICATED}:
        return False
    layouts = (*way.needs(context, op), *way.gives(context, op))
    return all(layout[way.axis] < 0 or layout.count(layout[way.axis]) == 1 for layout in layouts)

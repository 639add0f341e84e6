"""A completed context's decisions by name, so that another trace of the model, or another process, can repeat them.

Any layout is correct, so a decision that a new trace has no place for is dropped, and the Completer fills the gap.
"""

from collections import Counter
from dataclasses import dataclass

from autopar.completion.stages import staged_ops
from autopar.ir.context import DistributedContext
from autopar.ir.factoring import Choice
from autopar.ir.graph import Op, Value
from autopar.ir.layout import Dims, Layout, Role

REPLICATE, OPEN = "r", "?"


@dataclass(frozen=True)
class ParameterDecision:
    dims: Dims
    layout: Layout  # for computing
    storage: Layout
    holders: tuple[int, ...]


@dataclass(frozen=True)
class Decisions:
    parameters: dict[str, ParameterDecision]
    # By module and op ("aten.mm.default 1" is the module's second): its stage, then per axis what it shards.
    ops: dict[str, dict[str, str]]
    batch_axes: tuple[int, ...]


def _keys(context: DistributedContext) -> dict[Op, str]:
    counts: Counter[tuple[str, str]] = Counter()
    keys = {}
    for op in staged_ops(context):
        keys[op] = f"{op.name} {counts[op.module, op.name]}"
        counts[op.module, op.name] += 1
    return keys


def _spell(context: DistributedContext, op: Op, choice: Choice) -> str:
    """A sharding as tensor.dimension.factor. The factor counts from the end, so a batch of one does not shift it."""
    if choice.slot is None:
        return REPLICATE if choice is context.factoring.choices[op.index][0] else OPEN
    position, index = choice.slot
    factors = context.factoring.factors((*op.operands, *op.results)[position])
    return f"{position}.{factors[index][0]}.{sum(dim == factors[index][0] for dim, _ in factors[index + 1 :])}"


def record(context: DistributedContext) -> Decisions:
    state, ops = context.state, dict[str, dict[str, str]]()
    roles = [axis.role for axis in context.axes[:-1]]
    for op, key in _keys(context).items():
        choices = [column[op.index] for column in state.choices]
        # A data axis shards the batch wherever there is one, and this trace's may have had a single sample. Likewise
        # `cp` and the sequence.
        words = [
            OPEN
            if role is Role.CONTEXT or (role is Role.DATA and (c.batch or c.routed or not c.slot))
            else _spell(context, op, c)
            for c, role in zip(choices, roles)
        ]
        ops.setdefault(op.module, {})[key] = " ".join([str(state.stages[op.index]), *words])
    parameters = {}
    for name, value in context.graph.parameters.items():
        stored = state.storage[name]
        parameters[name] = ParameterDecision(context.dims(value), context.layout(value), stored.layout, stored.holders)
    return Decisions(parameters, ops, tuple(sorted(state.batch_axes)))


def recall(
    context: DistributedContext, decisions: Decisions
) -> tuple[list[dict[Op | Value, Choice | int]], dict[Op, int]]:
    """Per mesh axis what is fixed, and the stages that are wanted."""
    parameters = context.graph.parameters
    fixed: list[dict[Op | Value, Choice | int]] = [
        {value: decisions.parameters[name].layout[axis] for name, value in parameters.items()}
        for axis in range(len(context.axes) - 1)
    ]
    stages = {}
    for op, key in _keys(context).items():
        if (line := decisions.ops.get(op.module, {}).get(key)) is None:
            # A rewrite may have fired in one of the traces alone. The op then stays with its module, and its weights.
            if op.module in decisions.ops and not context.weights.keys().isdisjoint(op.operands):
                stages[op] = min(int(other.split()[0]) for other in decisions.ops[op.module].values())
            continue
        stage, *words = line.split()
        stages[op] = int(stage)
        for column, word in zip(fixed, words):
            spelled = (each for each in context.factoring.choices[op.index] if _spell(context, op, each) == word)
            if word != OPEN and (choice := next(spelled, None)):
                column[op] = choice
    return fixed, stages

"""Completes the micro-batch axis. It is like a mesh dimension, but nothing can be gathered inside its loop.

So a reduction over the batch that depends on the inputs alone (the count of labels) runs *early*, before the loop, and
an op that needs any other value in full runs *late*, after it. If the training itself needs a late op on the batch,
samples interact, and there can be only one micro-batch.

That is, unless they interact only through *statistics*, such as the tokens that each expert got: reductions over the
batch in the forward pass, of which the gradient is no such reduction again. An extra forward pass makes those first.
"""

from autopar.completion.layouts import passes_partial
from autopar.errors import PlanError
from autopar.ir.context import DistributedContext, Reason
from autopar.ir.factoring import Choice
from autopar.ir.graph import Op, Value, ancestors
from autopar.ir.layout import PARTIAL, REPLICATED

_BATCH, _DEFAULT = Reason("batch"), Reason("default")


def find_early(context: DistributedContext) -> None:
    factoring = context.factoring
    roots = [
        op
        for op in context.graph.ops
        if not op.backward
        and op.results[0] in context.input_only
        and any(map(factoring.has_batch, op.operands))
        and not any(_keeps_samples(context, op, choice) for choice in factoring.choices[op.index])
    ]
    context.state.early = frozenset(ancestors(op.results[0] for op in roots))


def _keeps_samples(context: DistributedContext, op: Op, choice: Choice) -> bool:
    """Whether `choice` shards every operand that has a batch, and leaves nothing partial."""
    needs = (need for value, need in zip(op.operands, choice.needs) if context.factoring.has_batch(value))
    return choice.batch and min(choice.gives) >= 0 and all(need >= 0 for need in needs)


def interaction(context: DistributedContext) -> tuple[Op | None, frozenset[Value]]:
    """The op at which samples first interact, or that each micro-batch would run on all of them; and the statistics."""
    context.backup()
    found = _complete(context) or _repeated(context), context.state.statistics
    context.restore()
    return found


def complete_microbatches(context: DistributedContext, count: int, strict: bool = True) -> None:
    """Where samples interact, more than one is refused, or unless `strict` becomes one."""
    state = context.state
    batched = any(map(context.factoring.has_batch, context.graph.inputs.values()))
    found = _complete(context) if count > 1 and batched else None
    if count > 1 and batched and not strict:
        found = found or _repeated(context)
    if found and strict:
        why = "lets samples interact" if context.rules[found.index] else "has no rule that shards the batch"
        several = sum(value.ndim > 0 for value in context.graph.inputs.values()) > 1
        raise PlanError(
            f"microbatches={count} would change the result: {found.name} in {found.where} {why}, so it needs the "
            "whole batch at once. Use microbatches=1, or leave it to the planner."
            + (" If an argument does not hold samples, say so with batch_dims={name: None}." if several else "")
        )
    state.microbatches = count if batched and not found else 1
    if state.microbatches == 1:
        state.choices[-1] = [choices[0] for choices in context.factoring.choices]
        state.placements[-1], state.late = [REPLICATED] * len(context.graph.values), _reporting(context)
        state.statistics = frozenset()


def _reporting(context: DistributedContext) -> frozenset[Op]:
    """The last steps to a loss or a metric, from one that needs a sum first, as `total / count` does.

    Run late, they leave that sum's all-reduce until after the backward pass, which then does not wait for it.
    """
    last, predicates = set[Op](), {op.guard for op in context.graph.ops}
    for op in reversed(context.graph.ops):
        if op.backward or op.loops or op.guard or any(value.ndim for value in (*op.operands, *op.results)):
            continue
        users = (user for value in op.results for user in value.users)
        if context.rules[op.index] and last.issuperset(users) and predicates.isdisjoint(op.results):
            last.add(op)
    late: set[Op] = set()
    for op in sorted(last, key=lambda op: op.index):
        waits = context.rules[op.index].linear and len(context.factoring.choices[op.index]) == 1
        if (waits and not context.floats(op)) or any(value.producer in late for value in op.operands):
            late.add(op)
    return frozenset(late)


def _complete(context: DistributedContext) -> Op | None:
    state = context.state
    state.statistics = frozenset()
    if not (blocked := _sweep(context)):
        return None
    operands = (x for op in state.late & ancestors(x for op in blocked for x in op.results) for x in op.operands)
    reduced = frozenset(x for x in operands if state.placements[-1][x.index] <= PARTIAL)
    if reduced and not any(x.producer.backward or x.producer.guard or x.producer.loops for x in reduced):  # type: ignore[union-attr]
        state.statistics = reduced
        if not _sweep(context):
            return None
    return next(iter(blocked.values()))


def _sweep(context: DistributedContext) -> dict[Op, Op]:
    """Places each op in or after the loop. Returns those that must be in it but cannot, each with the cause."""
    graph, state = context.graph, context.state
    causes: dict[Op, Op] = {}  # each late op, with the first late op that it depends on
    for op in graph.ops:
        choices = context.factoring.choices[op.index]
        cause = next((causes[value.producer] for value in op.dependencies if value.producer in causes), None)
        choice = None if cause else choices[0] if op in state.early else _in_loop(context, op)
        if choice is None:
            causes[op] = cause or op
        context.choose(-1, op, choice or choices[0], _BATCH if choice and choice.batch else _DEFAULT)
    state.late = frozenset(causes)
    if not causes:
        return {}
    if looping := {op: cause for op, cause in causes.items() if op.loops}:
        return looping
    # A metric or a check may see all samples after the loop; that costs memory only for what it reads.
    essential = [value for (kind, _), value in graph.outputs.items() if kind not in ("metric", "check", "watched")]
    needed = ancestors([*essential, *graph.gradient_terms])
    late = (op for op in causes if op in needed and any(map(context.factoring.has_batch, (*op.operands, *op.results))))
    return {op: causes[op] for op in late}


def _repeated(context: DistributedContext) -> Op | None:
    """An op that reads full inputs is right in any micro-batch, but it and all after it are done again in each."""
    state = context.state
    for op, choice in zip(context.graph.ops, state.choices[-1]):
        inside = not (choice.batch or op.backward or op in state.late or context.floats(op))
        if inside and any(map(context.factoring.has_batch, op.operands)):
            return op
    return None


def _in_loop(context: DistributedContext, op: Op) -> Choice | None:
    state, choices = context.state, context.factoring.choices[op.index]
    placements = [REPLICATED if x in state.statistics else state.placements[-1][x.index] for x in op.operands]
    for choice in sorted((choice for choice in choices if choice.batch), key=lambda choice: min(choice.gives) < 0):
        if all(have in (need, REPLICATED) for have, need in zip(placements, choice.needs)):
            return choice
    if all(placement == REPLICATED for placement in placements):
        return choices[0]
    return next((choice for choice in choices if choice.slot is None and passes_partial(choice, placements)), None)

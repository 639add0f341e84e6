"""Makes a weight's gradient from its gathered operands, where those are far smaller than the gradient itself.

An embedding's gradient is a few rows of a large table, and with few tokens a matrix's is a matmul of two thin ones.
Gathering those costs each data rank the full matmul, or under ZeRO just its stored part, and saves the reduction.
"""

from collections.abc import Sequence

import torch

from autopar.ir.context import DistributedContext, Reason
from autopar.ir.graph import Graph, Op, Value
from autopar.ir.layout import PARTIAL, REPLICATED, Size
from autopar.passes.lowered import Lowered

aten = torch.ops.aten

_SMALLEST = 1 << 20  # bytes of a gradient that is worth collectives of its own
# A matmul over this many rows takes about as long as all-reducing its result, on Gloo and on NVLink alike.
_MOST_ROWS = 256
_OUTGROWN = 8
_MAKERS = (aten.mm.default, aten.embedding_dense_backward.default)


def gathered_gradients(lowered: Lowered) -> None:
    context = lowered.context
    for name, terms in context.graph.gradients.items():
        chains = [_chain(term) for term in terms]
        if not all(chain and pays(context, chain[-1]) for chain in chains):
            continue
        for axis in sorted(context.state.batch_axes):
            stored = context.state.storage[name].layout[axis]
            # An all-reduce goes round the ranks twice.
            size = lowered.gradient_dtype(name).itemsize * (2 if stored == REPLICATED else 1)
            size *= lowered.parameter_elements(name)
            quicker = (is_quicker(lowered, axis, chain[-1].operands, size) for chain in chains)
            if all(context.layout(term)[axis] == PARTIAL for term in terms) and all(quicker):
                for chain in chains:
                    note_limit(context.graph, *_traffic(chain[-1]), _OUTGROWN)
                    _redirect(context, axis, chain, stored if len(context.state.batch_axes) == 1 else REPLICATED)


def pays(context: DistributedContext, op: Op) -> bool:
    """Whether the gradient that `op` makes is better gathered than reduced."""
    return op.target in _MAKERS and has_few_tokens(context, *_traffic(op))


def _traffic(op: Op) -> tuple[Value, list[Value], Size | None]:
    return op.results[0], op.operands, op.operands[0].shape[1] if op.target is aten.mm.default else None


def has_few_tokens(context: DistributedContext, weight: Value, moved: Sequence[Value], rows: Size | None) -> bool:
    """Whether some tensors are better moved than a weight or its gradient. `rows` are a matmul's."""
    graph, size = context.graph, context.graph.nbytes(weight)
    # Ranks with inputs of their own may have padded them apart, and then their samples cannot be gathered.
    if context.local_inputs or context.per_rank or size < _SMALLEST:
        return False
    return (rows is None or graph.hint(rows) <= _MOST_ROWS) and 2 * sum(map(graph.nbytes, moved)) <= size


def is_quicker(lowered: Lowered, axis: int, moved: Sequence[Value], size: int) -> bool:
    """Whether moving some tensors is quicker than gathering `size` bytes, with each collective's latency counted."""
    context = lowered.context
    return lowered.settings.moving_pays(context.axes[axis].name, [*map(context.graph.nbytes, moved)], size)


def note_limit(graph: Graph, weight: Value, moved: Sequence[Value], rows: Size | None, times: int) -> None:
    """Has a trace of symbolic sizes give way to a new one when it gets several times as many tokens as are few."""
    size, most = (moved[0].numel, graph.hint(weight.numel) // 2) if rows is None else (rows, _MOST_ROWS)
    if not isinstance(size, int):
        graph.limit(size, times * max(most, graph.hint(size)))


def _chain(term: Value) -> list[Op]:
    """The ops from a term back through its transposes to what computes it; none if anything else uses one."""
    chain: list[Op] = []
    while term.producer and len(term.users) == min(len(chain), 1):
        chain.append(term.producer)
        if term.producer.target is not aten.permute.default:
            return chain
        term = term.producer.operands[0]
    return []


def _redirect(context: DistributedContext, axis: int, chain: list[Op], placement: int) -> None:
    for op in chain:
        choices = context.factoring.choices[op.index]
        # Every rank has all of an embedding's rows anyway, and a slice of the result costs less than masking them.
        options = () if op.target is aten.embedding_dense_backward.default else choices
        choice = next((each for each in options if each.gives == (placement,) and not each.batch), choices[0])
        context.choose(axis, op, choice, Reason("default"))
        placement = choice.needs[0]

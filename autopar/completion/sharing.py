"""Lets the backward pass's ops share collectives, with each other and with the forward pass.

Under sequence parallelism, a backward op that only follows its neighbours would transfer for itself:

    scatter(dq) + scatter(dk) + scatter(dv)      ->      scatter(dq + dk + dv)
    gather(g), gather(transpose(g))              ->      full = gather(g); full, transpose(full)
"""

import torch

from autopar.ir.context import DistributedContext, Reason
from autopar.ir.graph import DENSE_VIEWS, Op
from autopar.ir.layout import PARTIAL, REPLICATED


def share_transfers(context: DistributedContext, axis: int) -> None:
    _reuse_gathered(context, axis)
    _pass_views_and_sums(context, axis)


def _reuse_gathered(context: DistributedContext, axis: int) -> None:
    """The backward of a replicated op need not follow a saved value's sharding, if the forward has gathered it."""
    choices, placements, reasons = (getattr(context.state, name)[axis] for name in ("choices", "placements", "reasons"))
    forward = (op for op in context.graph.ops if not op.backward)
    gathered = {v for op in forward for v, need in zip(op.operands, choices[op.index].needs) if need == REPLICATED}
    gathered = {value for value in gathered if placements[value.index] >= 0}

    def sharded_for(op: Op | None, kind: str) -> bool:
        if op is None or not op.backward or not choices[op.index].slot:
            return False
        return reasons[op.results[0].index].kind == kind and not any(choices[each.index].slot for each in op.origins)

    for op in context.graph.ops:
        if sharded_for(op, "operand") and not gathered.isdisjoint(op.operands):
            pending = [op]
            while pending:  # with the ops that were sharded only to feed it
                each = pending.pop()
                context.choose(axis, each, context.factoring.choices[each.index][0], Reason("default"))
                gathered.update(each.results)
                pending += [v.producer for v in each.operands if v.producer and sharded_for(v.producer, "consumer")]


def _pass_views_and_sums(context: DistributedContext, axis: int) -> None:
    choices, placements = context.state.choices[axis], context.state.placements[axis]
    backward = [
        op for op in context.graph.ops if op.backward and op.target in (*DENSE_VIEWS, torch.ops.aten.add.Tensor)
    ]
    for op in backward:
        if choices[op.index].slot and all(placements[v.index] == PARTIAL and len(v.users) == 1 for v in op.operands):
            passing = (each for each in context.factoring.choices[op.index] if set(each.needs) == {PARTIAL})
            if (choice := next(passing, None)) and all(v.shape == op.operands[0].shape for v in op.operands):
                context.choose(axis, op, choice, Reason("operand", op.operands[0]))
    terms = set(context.graph.gradient_terms)
    for op in reversed(backward):
        result = op.results[0]
        if op.target in DENSE_VIEWS and placements[result.index] >= 0 and result not in terms:
            uses = (pair for user in result.users for pair in zip(user.operands, choices[user.index].needs))
            if {need for value, need in uses if value is result} == {REPLICATED}:
                context.choose(axis, op, context.factoring.choices[op.index][0], Reason("consumer", result.users[0]))

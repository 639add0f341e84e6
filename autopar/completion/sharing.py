"""Moves the backward pass's collectives past its views and sums, so that more ops share each.

Under sequence parallelism, a backward op that only follows its neighbours would transfer for itself:

    scatter(dq) + scatter(dk) + scatter(dv)      ->      scatter(dq + dk + dv)
    gather(g), gather(transpose(g))              ->      whole = gather(g); whole, transpose(whole)
"""

import torch

from autopar.ir.context import DistributedContext, Reason
from autopar.ir.layout import PARTIAL, REPLICATED

aten = torch.ops.aten
_VIEWS = (aten.reshape.default, aten.permute.default)


def share_transfers(context: DistributedContext, axis: int) -> None:
    choices, placements = context.state.choices[axis], context.state.placements[axis]
    backward = [op for op in context.graph.ops if op.backward and op.target in (*_VIEWS, aten.add.Tensor)]
    for op in backward:
        if choices[op.index].slot and all(placements[v.index] == PARTIAL and len(v.users) == 1 for v in op.operands):
            passing = (each for each in context.factoring.choices[op.index] if set(each.needs) == {PARTIAL})
            if (choice := next(passing, None)) and all(v.shape == op.operands[0].shape for v in op.operands):
                context.choose(axis, op, choice, Reason("operand", op.operands[0]))
    terms = {term for terms in context.graph.gradients.values() for term in terms}
    for op in reversed(backward):
        result = op.results[0]
        if op.target in _VIEWS and placements[result.index] >= 0 and result not in terms:
            needs = {
                n for user in result.users for v, n in zip(user.operands, choices[user.index].needs) if v is result
            }
            if needs == {REPLICATED}:
                context.choose(axis, op, context.factoring.choices[op.index][0], Reason("consumer", result.users[0]))

"""Each micro-batch's share of a loss that is finished after them, because its sums must come first.

    loss = total / count        ->        [2 * part_0, 2 * part_1, part_0 + part_1] / count

The last entry is the loss. Each other is what it would be if all micro-batches were like that one.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from autopar.ir.context import DistributedContext
from autopar.ir.graph import Value, substitute
from autopar.ir.layout import PARTIAL, REPLICATED, Factor
from autopar.ir.program import Call, Local, Place
from autopar.passes.partition.versions import Versions


def _varies(context: DistributedContext, value: Value) -> bool:
    return value.producer in context.state.late or context.layout(value)[-1] != REPLICATED


def steps_to(context: DistributedContext, loss: Value) -> list[Value]:
    """The values from sums over the micro-batches to the loss; none unless every op between is linear on paper."""
    pending, found = [loss], {loss}
    while pending:
        value = pending.pop()
        if value.ndim or (op := value.producer) is None:
            return []
        if op not in context.state.late:
            if context.layout(value)[-1] != PARTIAL:
                return []
            continue
        varying = {position: x for position, x in enumerate(op.operands) if _varies(context, x)}
        rule, cast = context.rules[op.index], op.target is torch.ops.aten._to_copy.default
        if not (varying and rule and any(varying.keys() <= set(positions) for positions in rule.linear)):
            return []
        # A number's type would count for less beside a tensor of entries than beside another number.
        same = all(x.dtype == value.dtype for x in varying.values())
        if not (cast or (same and torch.Tag.pointwise in op.target.tags)):
            return []
        pending += set(varying.values()) - found
        found.update(varying.values())
    return sorted(found, key=lambda value: value.index)


def estimates_and_total(parts: Tensor) -> Tensor:
    return torch.cat([parts * len(parts), parts.sum(0, keepdim=True)])


def shares_of(entries: Tensor) -> Tensor:
    """The loss is split evenly if the shares do not add up to it, as infinities of both signs do not."""
    shares, loss = entries[:-1] / (len(entries) - 1), entries[-1]
    close = torch.isclose(shares.sum(), loss, rtol=torch.finfo(loss.dtype).eps ** 0.75, atol=0)
    return torch.where(close, shares, loss / len(shares))


def loss_shares(versions: Versions, steps: list[Value], place: Place, each_part: Callable[[Value], Local]) -> Local:
    context, found = versions.context, dict[Value, Local]()
    count, layout = context.state.microbatches, (REPLICATED,) * len(context.axes)

    def operand(value: Value) -> Local:
        return found.get(value) or versions.fetch(value, layout, place, op)

    for value in steps:
        if (op := value.producer) and op in context.state.late:
            call = Call(op.target, *substitute((op.args, op.kwargs), Value, operand))
        else:
            call = Call(estimates_and_total, (each_part(value),))
        (found[value],) = versions.emit(call, [Local(value, ((Factor(count + 1),),), layout, value.dtype)], place, op)
    entries = found[steps[-1]]
    return versions.emit(Call(shares_of, (entries,)), [replace(entries, dims=((Factor(count),),))], place, op)[0]

"""How `ep` shards an op of routed experts: by its experts and by its samples at once, which no other axis may do.

    expert_matmul(rows, experts, weight)    rows and experts by sample, weight by expert: tokens go by all-to-all

Where there are no samples to shard, as with a batch of one, each rank has all tokens and serves its own experts' pairs.
"""

from collections.abc import Mapping, Sequence

from autopar.ir.context import DistributedContext
from autopar.ir.factoring import Choice
from autopar.ir.graph import Op, Value
from autopar.ir.layout import REPLICATED


def routed_choices(choices: Sequence[Choice], by_expert: Mapping[int, int]) -> list[Choice]:
    """`by_expert` has the position of the one tensor with an entry for each expert, and the index of that factor."""
    found = []
    for slot in by_expert.items():
        for choice in (*(choice for choice in choices if choice.batch), choices[0]):
            placements, count = [*choice.needs, *choice.gives], len(choice.needs)
            placements[slot[0]] = slot[1]
            found.append(Choice(tuple(placements[:count]), tuple(placements[count:]), slot, routed=True))
    return found


def routed_choice(context: DistributedContext, op: Op) -> Choice | None:
    """None in a branch or a loop, which the ranks of `ep` need not all enter."""
    choices = context.factoring.choices[op.index]
    if not choices[-1].routed or op.guard or op.loops:
        return None
    return next(choice for choice in choices if choice.routed)


def expert_families(context: DistributedContext) -> dict[int | None, list[tuple[Op, Choice]]]:
    """The factors that count experts, each with the ops that can be sharded by it."""
    found: dict[int | None, list[tuple[Op, Choice]]] = {}
    for op in context.graph.ops:
        if choice := routed_choice(context, op):
            found.setdefault(context.factoring.family(op, choice), []).append((op, choice))
    return found


def expert_placement(context: DistributedContext, families: Mapping[int | None, object], value: Value) -> int:
    own = context.factoring.families[value.index] if families else ()
    return next((index for index, family in enumerate(own) if family in families), REPLICATED)


def expert_layouts(
    context: DistributedContext, axis: int, fixed: Mapping[Op | Value, Choice | int]
) -> dict[Op | Value, Choice | int]:
    """`fixed`, with the experts' parameters and ops sharded, unless a pin or an earlier plan says otherwise."""
    families, found, unsharded = expert_families(context), dict(fixed), dict[int, bool]()
    for value in context.graph.parameters.values():
        if (placement := expert_placement(context, families, value)) >= 0:
            pin, family = context.pins[axis].get(value), context.factoring.families[value.index][placement]
            if not pin or placement in pin.allowed:
                found.setdefault(value, placement)
            unsharded[family] = unsharded.get(family, True) and found.get(value) != placement
    for key, ops in families.items():
        found.update(() if unsharded.get(key) else ops)  # type: ignore[arg-type]
    return found

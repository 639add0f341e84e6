"""Completes a data axis under `inputs="per_rank"`, where the graph is one rank's call and so has nothing to shard.

The exception is `ep`, which shards the experts' weights. A rank's tokens count as replicated, but they are its own, and
go to their experts by all-to-all. That holds only if nothing else meets those weights or their gradients.
"""

from collections.abc import Mapping

from autopar.completion.experts import expert_layouts, routed_choice
from autopar.errors import PlanError
from autopar.ir.context import DistributedContext, Reason
from autopar.ir.factoring import Choice
from autopar.ir.graph import Op, Value
from autopar.ir.layout import EXPERTS, REPLICATED

_PLANNED = Reason("planner")


def complete_separate_axis(context: DistributedContext, axis: int, fixed: Mapping[Op | Value, Choice | int]) -> None:
    """`fixed` is empty for the first plan. Later traces must keep its parameters' placements."""
    name, placements = context.axes[axis].name, context.state.placements[axis]
    if context.gathers_experts:
        context.pins[axis].clear()
    elif name == EXPERTS:
        layouts = expert_layouts(context, axis, fixed).items()
        weights = {x: at for x, at in layouts if isinstance(x, Value) and isinstance(at, int) and at >= 0}
        if (obstacle := _shard_experts(context, axis, weights)) and fixed:
            raise PlanError(
                f'{obstacle} uses the experts\' weights outside a routed layer, but with inputs="per_rank" they stay '
                "sharded over ep. Name that mesh dimension dp, and shard them with Strategy(zero=3)."
            )
    for pin in (pin for value, pin in context.pins[axis].items() if placements[value.index] not in pin.allowed):
        raise PlanError(
            f'The pin {pin.text} shards along {name}. With inputs="per_rank" each data rank computes alone, so leave '
            "that dimension out of the pin. Strategy(zero=3) shards the parameters over it."
        )


def _shard_experts(context: DistributedContext, axis: int, weights: Mapping[Value, int]) -> str | None:
    """Shards these weights and the ops on them. If that cannot be done, it changes nothing, and says where."""
    graph, factoring = context.graph, context.factoring
    families = {factoring.families[value.index][placement] for value, placement in weights.items()}
    sharded, chosen = dict(weights), dict[Op, Choice]()
    for op in graph.ops if weights else ():
        have, options = tuple(sharded.get(x, REPLICATED) for x in op.operands), factoring.choices[op.index]
        if routed_choice(context, op) and factoring.family(op, options[-1]) in families:
            options = options[-1:]  # the one that leaves the tokens as they are
        elif max(have, default=REPLICATED) == REPLICATED:
            continue
        else:
            options = tuple(each for each in options if min(*have, *each.gives) >= 0)
        if not (choice := next((each for each in options if each.needs == have), None)):
            return op.where
        chosen[op] = choice
        sharded.update({result: at for result, at in zip(op.results, choice.gives) if at >= 0})
    if not sharded.keys().isdisjoint(graph.outputs.values()):
        return "An output"
    for name, terms in graph.gradients.items():
        parameter = graph.parameters[name]
        for term in (term for term in terms if term in sharded or parameter in sharded):
            if (sharded.get(term), context.dims(term)) != (sharded.get(parameter), context.dims(parameter)):
                return f"The gradient of {name!r}"
    for value, placement in weights.items():
        context.state.placements[axis][value.index], context.state.reasons[axis][value.index] = placement, _PLANNED
    for op, choice in chosen.items():
        context.choose(axis, op, choice, _PLANNED)
    return None

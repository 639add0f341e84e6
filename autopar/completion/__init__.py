"""The Completer: from a few pins to a dist attr for every tensor and op.

context = make_context(graph, FakeMesh(pp=2, tp=2), pins)
complete(context, pins, Guidance(stage_ranks=(0, 1), microbatches=4))
context.tensor_attr(graph.parameters["up.weight"]).spec     # ("tp", None)
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from autopar.completion.batch import batch_dims as batch_dims
from autopar.completion.batch import tables
from autopar.completion.decisions import Decisions
from autopar.completion.factors import factorize
from autopar.completion.layouts import complete_axis
from autopar.completion.microbatches import complete_microbatches, find_early
from autopar.completion.per_rank import complete_separate_axis
from autopar.completion.pins import pin_shardings, pin_stages
from autopar.completion.sharing import share_transfers
from autopar.completion.stages import balanced, complete_stages
from autopar.completion.storage import complete_storage
from autopar.errors import PlanError, nearest
from autopar.ir.context import DistributedContext
from autopar.ir.factoring import Choice
from autopar.ir.graph import Graph, Op, Value
from autopar.ir.layout import CONTEXT, Role
from autopar.ir.mesh import Mesh
from autopar.ir.storage import Storage
from autopar.rules import rules_of
from autopar.rules.rule import Rule


@dataclass(frozen=True)
class Pins:
    """What the user has said about the model's tensors."""

    shardings: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    stages: Mapping[str, int] = field(default_factory=dict)
    batch_dims: Mapping[str, int | None] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # each further name of a tied tensor, with its first


def make_context(
    graph: Graph,
    mesh: Mesh,
    pins: Pins,
    local_inputs: bool = False,
    earlier: Decisions | None = None,
    any_shape: bool = False,
) -> DistributedContext:
    """With `earlier` decisions the parameters keep their factors, and pins may name arguments that this call lacks.

    With `any_shape`, the factors also serve meshes of other shapes.
    """
    arguments = {part for name in graph.inputs for part in (name, name.partition(".")[0])}
    for name in pins.batch_dims.keys() - arguments if earlier is None else ():
        raise PlanError(f"batch_dims names {name!r}, which is no tensor argument. Nearest: {nearest(name, arguments)}.")
    shapes = {name: value.shape for name, value in graph.inputs.items()}
    batch = {graph.inputs[name]: dim for name, dim in batch_dims(shapes, pins.batch_dims).items()}
    settled = {value: earlier.parameters[name].dims for name, value in graph.parameters.items()} if earlier else {}
    rules = _rules(graph)
    while True:
        factoring = factorize(graph, rules, batch, settled, local_inputs, any_shape or mesh.size(CONTEXT) > 1)
        context = DistributedContext(graph, mesh, rules, factoring, local_inputs)
        unbatched = batch.keys() & tables(context, pins.batch_dims)
        if not unbatched:
            break
        batch = {value: dim for value, dim in batch.items() if value not in unbatched}
    pin_shardings(context, pins.shardings, pins.aliases, strict=earlier is None)
    find_early(context)
    return context


def _rules(graph: Graph) -> list[Rule | None]:
    """An op on a size that depends on data has none: no rank could know its share beforehand."""
    unknown = {value for value in graph.values if graph.data_sized(value)}
    if not unknown:
        return rules_of(graph.ops)
    known = [op for op in graph.ops if unknown.isdisjoint(op.operands) and unknown.isdisjoint(op.results)]
    found = dict(zip(known, rules_of(known)))
    return [found.get(op) for op in graph.ops]


@dataclass(frozen=True)
class Guidance:
    """What the planner, or an earlier plan, has decided. The Completer settles whatever is left at None."""

    stage_ranks: tuple[int, ...] = (0,)
    microbatches: int = 1
    strict: bool = True  # whether to refuse several micro-batches where samples interact, or to take one
    batch_axes: Sequence[int] | None = None
    layouts: Sequence[Mapping[Op | Value, Choice | int]] | None = None  # by axis: ops' choices, parameters' placements
    stages: Mapping[Op, int] | None = None
    zero: int = 0
    split_points: tuple[str, ...] = ()
    storage: dict[str, Storage] | None = None


def usual_batch_axes(context: DistributedContext) -> list[int]:
    """The data dimensions, and any freely named one that no pin uses."""
    unused = [all(min(pin.allowed) < 0 for pin in pins.values()) for pins in context.pins]
    return [
        i for i, axis in enumerate(context.axes) if axis.role is Role.DATA or (axis.role is Role.FREE and unused[i])
    ]


def complete(context: DistributedContext, pins: Pins, given: Guidance) -> None:
    state, ranks = context.state, given.stage_ranks
    state.batch_axes = frozenset(usual_batch_axes(context) if given.batch_axes is None else given.batch_axes)
    state.batch_axes |= set(context.context_axes)
    for axis in range(len(context.axes) - 1):
        if axis in context.separate_axes:
            complete_separate_axis(context, axis, given.layouts[axis] if given.layouts else {})
        else:
            complete_axis(context, axis, given.layouts[axis] if given.layouts else None)
    for axis in sorted(set(range(len(context.axes) - 1)) - state.batch_axes):
        share_transfers(context, axis)
    complete_microbatches(context, given.microbatches, given.strict)
    pin_stages(context, pins.stages, ranks)
    stages = balanced(context, len(ranks), given.split_points) if given.stages is None else given.stages
    complete_stages(context, ranks, stages)
    if given.storage is None:
        complete_storage(context, given.zero)
    else:
        state.storage = given.storage

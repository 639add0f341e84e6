"""Checks a plan that was given, before any of it is used. Any layout is correct, but not any storage."""

from autopar.completion.decisions import ParameterDecision
from autopar.errors import PlanError
from autopar.ir.graph import Graph
from autopar.ir.layout import EXPERTS, REPLICATED, Axis, Role, axes_of, factors_of, shape_of, sharding_axes, spec_of
from autopar.ir.mesh import PIPELINE
from autopar.planner.plan import ModelIdentity, Plan
from autopar.planner.problem import stage_ranks

_ANEW = "Make all changes to the model before compiling, and plan it anew."


def check_model(plan: Plan, model: ModelIdentity) -> None:
    if plan.model != model:
        other = f"a {plan.model.name}, not a {model.name}" if plan.model.name != model.name else "its modules differ"
        raise PlanError(f"The plan was made for another model: {other}. {_ANEW}")


def check_parameters(plan: Plan, graph: Graph) -> None:
    planned = {name: shape_of(stored.dims) for name, stored in plan.decisions.parameters.items()}
    found = {name: value.shape for name, value in graph.parameters.items()}
    for name in sorted(planned.keys() | found.keys()):
        if planned.get(name) != found.get(name):
            raise PlanError(
                f"The plan was made for another model: there {name!r} is {planned.get(name, 'absent')}, and here it is "
                f"{found.get(name, 'absent')}. {_ANEW}"
            )


def check_decisions(plan: Plan) -> None:
    if fault := _fault(plan):
        raise PlanError(f"The plan is damaged: {fault}. Do not edit a plan; give pins or a Strategy, and plan anew.")


def _fault(plan: Plan) -> str | None:
    strategy, decisions, axes = plan.strategy, plan.decisions, axes_of(plan.mesh)
    if None in (strategy.microbatches, strategy.chunks, strategy.schedule, strategy.zero, strategy.recompute):
        return "its strategy leaves a field open"
    stages = [str(stage) for stage in range(len(stage_ranks(strategy, plan.mesh)))]
    if len(plan.cost.stages.forward) != len(stages) or len(plan.cost.memory) != plan.mesh.size(PIPELINE):
        return "its costs are those of another pipeline"
    # A plan from before `ep` had a meaning may shard only weights by it.
    data = {index for index, axis in enumerate(axes) if axis.role is Role.DATA and axis.name != EXPERTS}
    possible = {index for index, axis in enumerate(axes) if axis.role is not Role.TENSOR and index < len(axes) - 1}
    if not data <= set(decisions.batch_axes) <= possible:
        return f"the batch cannot be sharded along the axes {decisions.batch_axes}"
    for module, lines in decisions.ops.items():
        for line in lines.values():
            if len(words := line.split()) < len(axes) or words[0] not in stages:
                return f"the entry {line!r} of module {module!r} fits neither its stages nor its mesh"
    for name, stored in decisions.parameters.items():
        if not _sound(plan, stored, axes):
            return f"the parameter {name!r} cannot be stored as it says"
        specs = tuple(spec_of(stored.dims, layout, axes) for layout in (stored.layout, stored.storage))
        if name not in plan.tensors or specs != (plan.tensors[name].spec, plan.tensors[name].storage_spec):
            return f"its entry for {name!r} under `tensors` disagrees with its decisions"
    return None


def _sound(plan: Plan, stored: ParameterDecision, axes: tuple[Axis, ...]) -> bool:
    factors = [factor for _, factor in factors_of(stored.dims)]
    sizes = [size for factor in factors for size in (factor.units, *factor.widths)]
    if any(type(size) is not int or size < 0 for size in sizes) or any(factor.batch for factor in factors):
        return False
    if not stored.holders or list(stored.holders) != sorted(set(stored.holders) & set(range(plan.mesh.size(PIPELINE)))):
        return False
    for layout in (stored.layout, stored.storage):
        if len(layout) != len(axes) or layout[-1] != REPLICATED:
            return False
        if not all(REPLICATED <= placement < len(factors) for placement in layout):
            return False
    # ZeRO shards further along the batch's axes, and only more finely than a factor is sharded for computing.
    return all(
        used == REPLICATED
        and axis in plan.decisions.batch_axes
        and max(sharding_axes(stored.layout, kept), default=-1) < axis
        for axis, (used, kept) in enumerate(zip(stored.layout, stored.storage))
        if used != kept
    )

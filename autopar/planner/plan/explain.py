"""A plan in words: why a value has its layout, and where the step's time and memory go."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from autopar.errors import PlanError, nearest
from autopar.ir.context import DistributedContext
from autopar.ir.graph import Op, Source, Value
from autopar.ir.layout import EXPERTS, REDUCTIONS, REPLICATED, Role
from autopar.passes.lowered import CHEAP_OPS
from autopar.planner.cost.step import Cost, PeakMemory
from autopar.planner.strategy import Strategy
from autopar.schedules import Schedule

if TYPE_CHECKING:
    from autopar.planner.plan import Plan

Notes = Mapping[tuple[int, Value], str]  # by axis and value, the costs behind a choice of the search
_MFU = "matmul FLOPs / the devices' peak FLOPs in that time"


def format_bytes(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def format_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{2 if seconds * scale < 100 else 0}f} {unit}"


def room_left(peak: int, limit: int) -> str:
    return f"{format_bytes(abs(limit - peak))} {'to spare' if peak <= limit else 'too much'}"


def describe_memory(memory: PeakMemory) -> str:
    return ", ".join(f"{kind} {format_bytes(size)}" for kind, size in memory)


def describe_rate(cost: Cost) -> str:
    """What a device gets through in a second, such as "3,140 tokens"; nothing for a plan that does not say."""
    rate, unit = (cost.tokens_per_second, "tokens") if cost.tokens_per_second else (cost.samples_per_second, "samples")
    return f"{rate:,.{0 if rate >= 100 else 2}f} {unit}" if rate else ""


def describe_host(cost: Cost) -> str:
    return (
        f"The host is the limit: it takes {cost.host_ratio:.1f} times as long to launch the kernels as the device to "
        "run them. Larger micro-batches or Strategy(cuda_graphs=True) would help."
    )


def describe_strategy(strategy: Strategy, pipelined: bool) -> str:
    parts = [f"microbatches={strategy.microbatches}", f"zero={strategy.zero}"]
    if strategy.reduce_every == "microbatch":
        parts.append("reduce_every=microbatch")
    if pipelined:
        name = "custom" if isinstance(strategy.schedule, Schedule) else strategy.schedule
        parts += [f"schedule={name}", f"chunks={strategy.chunks}"]
    if strategy.recompute is True:
        parts.append("recompute=all")
    elif strategy.recompute:
        named = len(set(strategy.recompute) - {CHEAP_OPS})
        levels = ["cheap ops"] * (CHEAP_OPS in strategy.recompute) + [f"{named} named"] * bool(named)
        parts.append(f"recompute={' and '.join(levels)}")
    return ", ".join(parts)


def why(context: DistributedContext, axis: int, value: Value, notes: Notes | None = None) -> str:
    """A value's placement along one axis, and the pin, cost or intent at the end of its chain of reasons."""
    state, seen, through = context.state, {value}, ""
    current, reason = value, state.reasons[axis][value.index]
    while isinstance(reason.detail, Op | Value):
        if isinstance(reason.detail, Op):
            if not through:
                link = "mirrors" if reason.kind == "forward" else "suits"
                through = f" so that it {link} {reason.detail.name} in {reason.detail.where}"
            following = next(iter(reason.detail.results), current)
        else:
            following = reason.detail
        if following in seen:
            break
        current, reason = following, state.reasons[axis][following.index]
        seen.add(current)
    place = f" for {current.name!r}" if current.source else f" in {current.producer.where}" if current.producer else ""
    place = "" if current is value else place
    if reason.kind == "pin":
        cause = f"the pin {reason.detail}{place}"
    elif reason.kind == "planner" and context.axes[axis].name == EXPERTS:
        cause = f"the role of {EXPERTS}, which shards the experts"
    elif reason.kind == "planner":
        note = (notes or {}).get((axis, current))
        cause = f"the planner's choice{place}" + (f" ({note})" if note else "")
    elif reason.kind == "batch" or (axis in state.batch_axes and current.source is Source.PARAMETER):
        what = {Role.DATA: "batch", Role.CONTEXT: "sequence"}.get(context.axes[axis].role)
        cause = f"the role of {context.axes[axis].name}, which shards the {what or 'batch'}"
    else:
        reached = repr(current.name) if current.source else f"the op{place}"
        ending = "it" if current is value else reached
        return f"{_placement(context, axis, value)}{through}, since no pin or sharding reaches {ending}"
    link = " because of" if current is value and not through else ", which follows from"
    return f"{_placement(context, axis, value)}{through}{link} {cause}"


def _placement(context: DistributedContext, axis: int, value: Value) -> str:
    placement = context.state.placements[axis][value.index]
    if placement < 0:
        return "it is replicated" if placement == REPLICATED else f"it is a partial {REDUCTIONS[placement]}"
    dim, factor = context.factoring.factors(value)[placement]
    units = "samples" if factor.batch else "units" if len(factor.widths) == 1 else "units of each fused section"
    return f"dimension {dim} is sharded by its {context.graph.hint(factor.units)} {units}"


def explain_tensor(plan: "Plan", name: str) -> str:
    if name not in plan.tensors:
        near = nearest(name, plan.tensors)
        raise PlanError(f"The plan has no parameter, buffer or argument {name!r}. Nearest: {near}.")
    tensor = plan.tensors[name]
    factors = ", ".join(" x ".join(map(str, sizes)) or "1" for sizes in tensor.factors)
    lines = [f"{name}: shape {tensor.shape}, in factors ({factors}), computed as {tensor.spec}"]
    lines += [f"  along {dim}, {reason}" for dim, reason in tensor.reasons.items()]
    if name in plan.decisions.parameters and tensor.storage_spec != tensor.spec:
        lines.append(f"  stored as {tensor.storage_spec}, because of zero={plan.strategy.zero}")
    if tensor.process_mesh != plan.mesh:
        lines.append(f"  on pipeline rank {plan.mesh.coordinates(tensor.process_mesh.process_ids[0])['pp']}")
    return "\n".join(lines)


def explain_plan(plan: "Plan") -> str:
    cost, cluster, pipelined = plan.cost, plan.cluster, len(plan.cost.memory) > 1
    figures = "were measured by `autopar calibrate`" if cluster.measured else "are estimates, not measured on it"
    lines = [
        f"{plan.model.name} on the mesh ({plan.mesh}): {describe_strategy(plan.strategy, pipelined)}",
        f"Step: {format_seconds(cost.step_seconds)}, bubble {cost.bubble:.1%}, MFU {cost.utilisation:.1%} ({_MFU})",
        *([f"  {rate} a second for each device"] if (rate := describe_rate(cost)) else []),
        f"  compute {format_seconds(cost.compute_seconds)}, optimizer update {format_seconds(cost.update_seconds)}",
        f"  exposed communication {format_seconds(cost.exposed_seconds)} of "
        f"{format_seconds(cost.communication_seconds)}; {format_bytes(cost.comm_bytes)} sent by a rank",
        f"Peak memory: {format_bytes(cost.peak_bytes)} of {format_bytes(cost.memory_limit)}, "
        + room_left(cost.peak_bytes, cost.memory_limit),
        *(
            f"  {f'pipeline rank {rank}: ' if pipelined else ''}{describe_memory(memory)}"
            for rank, memory in enumerate(cost.memory)
        ),
    ]
    if cost.host_ratio > 1 and not plan.strategy.cuda_graphs:
        lines.append(describe_host(cost))
    if plan.fallbacks:
        lines.append(f"Replicated for want of a rule: {', '.join(plan.fallbacks)}")
    if plan.repeated:
        lines.append(f"Repeated work, {sum(each.share for each in plan.repeated):.0%} of what a rank computes:")
    lines += [
        f"  {each.share:.0%} along {each.mesh_dim}: {', '.join(each.ops)} in {', '.join(each.modules)}, "
        f"because {each.reason}"
        for each in plan.repeated
    ]
    if plan.statistics:
        lines.append(f"An extra forward pass makes the whole batch's sums for {'; '.join(plan.statistics[:3])}")
    if plan.padding:
        lines.append(plan.padding)
    lines.append("Runners-up:" if plan.runners_up else "Runners-up: none")
    lines += [
        f"  {each.description}: {format_seconds(each.step_seconds)}, {format_bytes(each.peak_bytes)}"
        + ("" if each.fits else " (does not fit)")
        for each in plan.runners_up
    ]
    lines.append(f"Times and memory are predicted. The rates of the cluster {cluster.name!r} {figures}.")
    return "\n".join(lines)

"""The cost of a step, from its real programs: each instruction's price, and each tensor's lifetime."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence

import numpy as np
import torch

from autopar.ir.graph import Graph, Source, ancestors
from autopar.ir.instructions import Accumulate, AccumulateMatmul, Instruction, Keep, Reshard, Unshard
from autopar.ir.mesh import PIPELINE
from autopar.ir.program import EVERYWHERE, LOOP, Place, Section
from autopar.passes.collectives import Transfer
from autopar.passes.lowered import Group, Lowered
from autopar.planner.cost.cluster import collective_traffic
from autopar.planner.cost.instructions import Programs, instruction_costs
from autopar.planner.cost.ops import together
from autopar.planner.cost.step import (
    Cost,
    ParameterFootprint,
    PeakMemory,
    StepCostModel,
    Work,
    by_rank,
    forward_seconds,
)
from autopar.planner.problem import Problem, table
from autopar.planner.strategy import Strategy
from autopar.schedules import lower, simulate
from autopar.schedules.lowering import RESIDENT_STAGES, receive_buffers

_CALLING_OPS = 10  # what it costs the executor to call a program


def estimate(problem: Problem, strategy: Strategy, lowered: Lowered, transfers: Sequence[Transfer]) -> Cost:
    """`strategy` is the decided one, and `transfers` are those of `lowered`."""
    context, state, limit = lowered.context, lowered.context.state, problem.memory_limit
    meter, programs, count = _Meter(problem, lowered), lowered.programs(), state.microbatches
    ranks = range(context.mesh.size(PIPELINE))
    zero = lowered.settings.zero if any(group.gathered for gs in lowered.groups.values() for group in gs) else 0
    step_costs = StepCostModel(meter.op_costs, strategy, zero, count, len(state.stage_ranks))
    stages = [[programs.get(Place(s, stage), []) for s in LOOP] for stage in range(len(state.stage_ranks))]
    works = list(map(meter.work, stages))
    own = by_rank(works, state.stage_ranks, state.microbatches)
    moved = [[each for each in transfers if state.stage_ranks[each.stage] == rank] for rank in ranks]
    held = [meter.footprint(rank, moved[rank]) for rank in ranks]
    room = [limit - sum(step_costs.resident(footprint)) - work.working for footprint, work in zip(held, own)]
    costs = step_costs.costs(works, state.stage_ranks, room)
    schedule = table(strategy, context.mesh, count, costs)
    timeline = simulate(schedule, costs)
    if len(ranks) > 1:
        own = by_rank(works, state.stage_ranks, count, receive_buffers(lower(schedule, costs=costs)))
    standing = [
        meter.standing(x for stage, owner in zip(stages, state.stage_ranks) if owner == rank for x in stage)
        for rank in ranks
    ]
    peaks = [(peak, work.working, 0.0) for peak, work in zip(timeline.peak_bytes, own)]
    if step_costs.late_gradients:
        peaks = [meter.single_peak(stages[0], works[0])]
    sizes = (
        step_costs.memory(footprint, saved, working + extra, to_come)
        for footprint, (saved, working, to_come), extra in zip(held, peaks, standing)
    )
    memory = tuple(PeakMemory(**dict(zip(PeakMemory.model_fields, map(round, each)))) for each in sizes)
    outside = sum(
        meter.costs.seconds(program)
        for (section, where), program in programs.items()
        if section not in LOOP and where in (EVERYWHERE, state.stage_ranks[-1])
    )
    if preview := lowered.preview and lowered.preview.programs():
        first = [meter.costs.seconds(preview.get(Place(Section.FORWARD, stage), [])) for stage in range(len(stages))]
        outside += forward_seconds(first, state.stage_ranks, count)
    exposed, updates = list(map(step_costs.exposed, held, own)), list(map(step_costs.update, held))
    seconds = timeline.seconds + outside + max(map(sum, zip(exposed, updates)))
    blocking = [count * work.communication for work in own]
    matmuls = ((n, op.operands[0].dtype) for op, n in zip(context.graph.ops, meter.costs.flops) if n)
    ideal = sum(n / problem.cluster.compute_rate(dtype) for n, dtype in matmuls)
    device_seconds = seconds * context.mesh.size() or math.inf
    return Cost(
        step_seconds=seconds,
        bubble=timeline.bubble,
        peak_bytes=max(each.total for each in memory),
        param_bytes=max(each.parameters for each in memory),
        comm_bytes=round(max(sum(map(meter.sent, each)) for each in moved)),
        compute_seconds=max(count * (work.seconds - work.communication) for work in own),
        communication_seconds=max(b + h.gather_seconds + h.reduce_seconds for b, h in zip(blocking, held)),
        exposed_seconds=max(map(sum, zip(blocking, exposed))),
        update_seconds=max(updates),
        utilisation=ideal / device_seconds,
        memory_limit=limit,
        memory=memory,
        microbatches=count,
        stages=costs,
        host_ratio=meter.host_ratio,
        samples_per_second=context.batch_size / device_seconds,
        tokens_per_second=_tokens(context.graph) / device_seconds,
    )


def _tokens(graph: Graph) -> int:
    """The size of the largest input from which an embedding's indices follow."""
    indices = [op.operands[1] for op in graph.ops if op.target is torch.ops.aten.embedding.default]
    read = {*indices, *(value for op in ancestors(indices) for value in op.operands)}
    inputs = (value for value in graph.inputs.values() if value in read and not value.dtype.is_floating_point)
    return max((graph.hint(value.numel) for value in inputs if value.ndim <= 2), default=0)


class _Meter:
    def __init__(self, problem: Problem, lowered: Lowered) -> None:
        self.problem, self.lowered, self.context, self.graph = problem, lowered, lowered.context, lowered.context.graph
        self.costs, self._known = (
            instruction_costs(self.context, problem.cluster, problem.strategy),
            dict[Hashable, object](),
        )
        self.op_costs, self.elements, self.nbytes = self.costs.op_costs, self.costs.elements, self.costs.nbytes
        self._busiest = 0.0, 0.0  # of the stages so far: the device's seconds and the host's

    @property
    def host_ratio(self) -> float:
        return self._busiest[1] / (self._busiest[0] or math.inf)

    def sent(self, transfer: Transfer) -> float:
        ranks = self.context.mesh.size(transfer.mesh_dim)
        return transfer.calls * collective_traffic(transfer.kind.value, transfer.bytes, ranks)[1]

    def call(self, transfer: Transfer) -> float:
        return self.op_costs.collective(transfer.kind.value, transfer.bytes, transfer.mesh_dim)

    def work(self, programs: list[list[Instruction]]) -> Work:
        """A stage's forward, backward and weight programs."""
        analysed = Programs(programs[0], programs[1], programs[2], self._known)
        work, (computing, waiting, launching) = self.costs.work(analysed), map(np.sum, self.costs.times(analysed))
        self._busiest = max(self._busiest, (float(computing + waiting), float(launching)), key=max)
        calling = _CALLING_OPS * self.problem.cluster.op_overhead_seconds
        return Work._make([*(seconds + calling * bool(each) for seconds, each in zip(work, programs)), *work[3:]])

    def single_peak(self, programs: list[list[Instruction]], work: Work) -> tuple[float, float, float]:
        """The activations, the working memory, and the gradients still to come, at the peak of a one-pass step.

        A bucket is allocated at its first term, and by then the backward pass has freed some activations.
        """
        levels = self.costs.levels(Programs(programs[0], programs[1], programs[2], self._known))
        buckets = {name: bucket for bucket in self.lowered.buckets.get(0, []) for name in bucket.names}
        to_come, seen = np.zeros_like(levels), set()
        for index, each in enumerate(each for program in programs for each in program):
            if isinstance(each, Accumulate) and (bucket := buckets[each.name]) not in seen:
                seen.add(bucket)
                to_come[: 2 * index + 1] += self.size(bucket.names, bucket.dtype.itemsize)
        peak = (levels - to_come).argmax()
        activations = min(levels[peak], work.activations)
        return activations, levels[peak] - activations, to_come[peak]

    def standing(self, programs: Iterable[list[Instruction]]) -> float:
        """What a rank holds through the step beside its weights: the call's tensors, results, and waiting operands."""
        state = self.context.state
        sources = (named for kind, named in self.graph.sources.items() if kind is not Source.PARAMETER)
        total = sum(self.graph.nbytes(value) for named in sources for value in named.values())
        for each in (each for program in programs for each in program if isinstance(each, Keep | AccumulateMatmul)):
            size = sum(map(self.nbytes, each.operands))
            if isinstance(each, Keep):
                total += size * (state.microbatches if each.how == "list" else 1)
            else:
                total += size * (min(together(self.nbytes(each.gradient), size), state.microbatches) - 1)
        return total

    def copies(self, rank: int) -> int:
        """The most bytes of parameters that are gathered or cast at once, with the flat buffer of one gather."""
        lowered, groups = self.lowered, self.lowered.groups.get(rank, [])

        def copied(group: Group) -> list[str]:
            return [x for x in group.names if group.gathered or group.dtype.itemsize != self.problem.itemsize(x)]

        sizes = [self.size(copied(group), group.dtype.itemsize) for group in groups]

        def held(indices: Collection[int]) -> int:
            packed = (sizes[index] for index in indices if groups[index].gathered and len(groups[index].names) > 1)
            return sum(sizes[index] for index in indices) + max(packed, default=0)

        if lowered.gathers_in_programs:
            live, peak = set[int](), 0
            for instruction in (each for each in lowered.instructions if isinstance(each, Unshard | Reshard)):
                live ^= {instruction.group}
                peak = max(peak, held(live))
            return peak
        stages: dict[int, list[int]] = defaultdict(list)
        for index, group in enumerate(groups):
            stages[group.stage].append(index)
        resident = RESIDENT_STAGES if lowered.gathers_by_stage else None
        largest = sorted(stages.values(), key=held, reverse=True)[:resident]
        return held([index for indices in largest for index in indices])

    def size(self, names: Sequence[str], itemsize: int) -> int:
        values = [self.graph.parameters[name] for name in names]
        return itemsize * sum(self.elements(self.context.dims(value), self.context.layout(value)) for value in values)

    def footprint(self, rank: int, transfers: Sequence[Transfer]) -> ParameterFootprint:
        problem, lowered = self.problem, self.lowered
        elements = {
            name: self.elements(storage.dims, storage.layout)
            for name, storage in self.context.state.storage.items()
            if rank in storage.holders
        }
        stored = {name: count * problem.itemsize(name) for name, count in elements.items()}
        trained = [name for name in elements if name in problem.trainable]
        buckets = lowered.buckets.get(rank, [])
        full = [self.size(bucket.names, bucket.dtype.itemsize) for bucket in buckets if bucket.scattered]
        kept = sum(b.dtype.itemsize * elements.get(name, 0) for b in buckets if not b.scattered for name in b.names)
        once = [each for each in transfers if each.op is None]
        return ParameterFootprint(
            stored=sum(stored.values()),
            trained=sum(stored[name] for name in trained),
            trained_elements=sum(elements[name] for name in trained),
            tensors=len(trained),
            largest=max((stored[name] for name in trained), default=0),
            copies=self.copies(rank),
            gradients=sum(full) + kept,
            bucket=max(full, default=0),
            gather_seconds=sum(t.calls * self.call(t) for t in once if t.kind == "all_gather"),
            reduce_seconds=sum(t.calls * self.call(t) for t in once if t.phase == "gradients"),
            waiting=sum(self.size(b.names, b.dtype.itemsize) for b in buckets if b.scattered and b.rounds == 1),
        )

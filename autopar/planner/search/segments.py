"""What each segment of the model costs under one layout, without lowering it. Equal segments are summed up once."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from autopar.completion.stages import block_of
from autopar.ir.graph import Op, Value
from autopar.ir.instructions import Instruction
from autopar.ir.program import Local
from autopar.passes.recompute import Regions, recomputed, regions_of
from autopar.planner.cost.instructions import Programs
from autopar.planner.cost.step import Work
from autopar.planner.problem import Problem
from autopar.planner.search.blocks import FORWARD, BlockLowering, flow
from autopar.planner.search.folding import Decision, FoldedGraph
from autopar.planner.search.sizes import Sizes
from autopar.planner.search.tables import FanoutNode, JointChoice


class SegmentWeights(NamedTuple):
    """A segment's parameters on one rank, before ZeRO shards them; in bytes, but for the counts and the seconds."""

    stored: float
    trained: float
    trained_elements: float
    tensors: float
    used: float  # in the type in which they are computed with
    cast: float  # the part of that which is a copy even without ZeRO
    gradients: float
    shared: float  # the gradients that another stage adds to as well
    reduce_seconds: float  # along the axes that do not shard the batch
    thin: float  # the gradients that are made from gathered operands; then for one micro-batch:
    thin_gathers: float  # how many operands,
    thin_operands: float  # their bytes on one rank,
    thin_seconds: float  # and the time of the matmuls on those alone
    largest: float

    @classmethod
    def total(cls, rows: np.ndarray) -> "SegmentWeights":
        return cls._make([*rows[:, :-1].sum(0).tolist(), rows[:, -1].max(initial=0).item()])


@dataclass(frozen=True)
class Segment:
    ops: tuple[Op, ...]  # with the views of parameters that they are the first to use
    parameters: tuple[Value, ...]
    borrowed: tuple[Value, ...]  # parameters that an earlier segment uses too
    leaving: tuple[Value, ...]  # the values that are alive at its end
    block: str  # the module to name for recomputing it, if there is one
    regions: tuple[Hashable, ...]  # by op, what the user has it recomputed with
    kind: int = 0  # the index of the last segment that is like it

    @cached_property
    def outside(self) -> list[Value]:
        """The values that it reads or passes on, but does not make."""
        made = {value for op in self.ops for value in op.results}
        return [value for value in (*(x for op in self.ops for x in op.operands), *self.leaving) if value not in made]


def describe_segments(folded: FoldedGraph, runs: Sequence[Sequence[Op]], recompute: Any) -> list[Segment]:
    context, region, block = folded.context, regions_of(recompute, folded.graph.modules), cache(block_of)
    ends = {
        v: max((u.index for u in v.users if not u.backward), default=0)
        for run in runs
        for op in run
        for v in op.results
    }
    seen, alive, parts = set[Decision](), list[Value](), list[Segment]()
    for run in runs:
        views, used, pending = [], dict[Value, None](), [v for op in run for v in op.operands if v in context.weights]
        while pending:
            if (value := pending.pop()).producer is None:
                used[value] = None
            else:
                views += [value.producer] if value.producer not in seen else []
                seen.add(value.producer)
                pending.append(value.producer.operands[0])
        ops = tuple(sorted([*(op for op in run if op in folded.like), *views], key=lambda op: op.index))
        alive = [v for v in (*alive, *(v for op in run for v in op.results)) if ends[v] > run[-1].index]
        regions = tuple(map(region, ops))
        own, borrowed = tuple(v for v in used if v not in seen), tuple(v for v in used if v in seen)
        parts.append(Segment(ops, own, borrowed, tuple(alive), block(run[0].module), regions))
        seen.update(used)
    parts = parts or [Segment((), (), (), (), "", ())]
    unused = tuple(value for value in folded.graph.parameters.values() if value not in seen)
    parts[0] = replace(parts[0], parameters=parts[0].parameters + unused)
    keys = [
        (
            *(tuple(map(folded.like.get, sites)) for sites in (part.ops, part.parameters, part.borrowed)),
            tuple(map(context.dims, part.leaving)),
            tuple(name is None for name in part.regions),
        )
        for part in parts
    ]
    kinds = {key: index for index, key in enumerate(keys)}
    return [replace(part, kind=kinds[key]) for part, key in zip(parts, keys)]


class Summary:
    """Arrays with a row for each segment: its `Work`, its `Work` when recomputed, and its `SegmentWeights`."""

    def __init__(
        self,
        problem: Problem,
        sizes: Sizes,
        layout: Mapping[Decision | FanoutNode, JointChoice],
        segments: Sequence[Segment],
        pipelined: bool,
    ) -> None:
        self.problem, self.sizes, self.axes, self.layout = problem, sizes, sizes.axes, layout
        self.folded, self.context = sizes.folded, sizes.folded.context
        kinds = dict.fromkeys(segment.kind for segment in segments)
        works = {kind: self._works(segments[kind]) for kind in kinds}
        weights = {kind: self._weights(segments[kind], pipelined) for kind in kinds}
        self.plain, self.recomputed = (np.array([works[s.kind][i] for s in segments]) for i in (0, 1))
        self.weights = np.array([weights[segment.kind] for segment in segments])

    def _works(self, segment: Segment) -> tuple[Work, Work]:
        """The segment's work with the recomputation that the user asked for, and with its whole block recomputed."""
        states = [self.layout[self.folded.like[op]] for op in segment.ops]
        flows = [flow(self.folded, self.layout, len(self.axes), value) for value in segment.outside]
        if (key := (segment.ops, self.axes, *states, *flows)) not in self.folded.lowered:
            self.folded.lowered[key] = self._programs(segment)
        split, *others = map(self.sizes.costs.work, self.folded.lowered[key])

        def adjusted(work: Work) -> Work:
            """Takes the weight gradients' time from the split backward pass, and counts the incoming gradient."""
            inputs = max(work.input_gradient - split.weight_gradient, 0.0)
            changes = {"weight_gradient": split.weight_gradient, "deferred": split.deferred}
            return work._replace(input_gradient=inputs, working=work.working + work.message, **changes)

        return adjusted(others[0]), adjusted(others[1])

    def _programs(self, segment: Segment) -> list[Programs]:
        folded, regions = self.folded, dict(zip(segment.ops, segment.regions))
        block = BlockLowering(folded, self.axes, self.layout, segment.ops, self.sizes.costs.seconds)
        plain = block.programs(segment.leaving, [value for value in segment.leaving if value in folded.saved])
        regions.update({helper: regions[op] for op in segment.ops for helper in folded.helpers[op]})

        def recomputing(region_of: Regions) -> list[Instruction]:
            copies: dict[Local, Local] = {}
            own = [each.copied(each.place, copies) for each in block.programs(segment.leaving, segment.leaving)]
            return recomputed(own, region_of, lambda local: False)

        def programs(instructions: list[Instruction], later: Collection[Op | None] = ()) -> Programs:
            found: list[list[Instruction]] = [[], [], []]
            for each in instructions:
                found[0 if each.place is FORWARD else 1 + (each.op in later)].append(each)
            return Programs(found[0], found[1], found[2], folded.alike)

        given = recomputing(regions.get) if any(region is not None for region in segment.regions) else plain
        whole = recomputing(lambda op: segment.block) if segment.block else given
        return [programs(plain, folded.deferrable), programs(given), programs(whole)]

    def _weights(self, segment: Segment, pipelined: bool) -> SegmentWeights:
        problem, rows = self.problem, [[0.0] * len(SegmentWeights._fields)]
        for value in (*segment.parameters, *(segment.borrowed if pipelined else ())):
            (layout, partial), itemsize = (
                flow(self.folded, self.layout, len(self.axes), value),
                problem.itemsize(value.name),
            )
            used, trained = self.sizes.nbytes(value, layout), value.name in problem.trainable
            count = used / value.dtype.itemsize
            gradient = count * (problem.strategy.gradient_dtype or value.dtype).itemsize
            gradient *= value in self.folded.differentiable
            # A bucket's one call serves many gradients, so only their bytes count.
            axes = [axis.name for axis, a, b in zip(self.axes, layout, partial) if a != b]
            price = self.sizes.op_costs.collective
            seconds = sum(price("all_reduce", gradient, name) - price("all_reduce", 0, name) for name in axes)
            stored, shared = count * itemsize, gradient * (value in segment.borrowed)
            cast = used * (itemsize != value.dtype.itemsize)
            makers, share = self.folded.thin.get(value, []), used / max(self.sizes.nbytes(value), 1)
            operands = [
                self.sizes.nbytes(operand)
                for op in makers
                for operand in op.operands
                if operand.dtype.is_floating_point
            ]
            matmuls = sum(self.folded.flops[op.index] for op in makers) * share / self.sizes.batch_parts
            thin = [
                gradient * bool(makers),
                len(operands),
                sum(operands),
                matmuls / problem.cluster.compute_rate(value.dtype),
            ]
            counts = [stored, stored * trained, count * trained, trained, used, cast, gradient, shared, seconds]
            rows.append([*counts, *thin, stored])
        return SegmentWeights.total(np.array(rows))

"""What each segment of the model costs under one layout, without lowering it. Equal segments are summed up once."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from autopar.completion.stages import block_of
from autopar.ir.graph import Op, Value
from autopar.ir.instructions import Instruction
from autopar.passes.lowered import recomputes_ops
from autopar.passes.recompute import recomputed, regions_of
from autopar.passes.recompute_ops import with_ops_recomputed
from autopar.planner.cost.instructions import Programs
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
    context, region = folded.context, regions_of(recompute, folded.graph.modules)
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
        parts.append(Segment(ops, own, borrowed, tuple(alive), block_of(run[0].module), regions))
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


class Level(NamedTuple):
    """How much of a segment is recomputed, beside the modules that the user has named."""

    ops: bool = False
    block: bool = False


class Summary:
    """Arrays with a row for each segment: its `Work` at each level of recomputation, and its `SegmentWeights`."""

    def __init__(
        self,
        problem: Problem,
        sizes: Sizes,
        layout: Mapping[Decision | FanoutNode, JointChoice],
        segments: Sequence[Segment],
        pipelined: bool,
    ) -> None:
        self.problem, self.sizes, self.axes, self.layout = problem, sizes, sizes.axes, layout
        self.folded, self.context, self.segments = sizes.folded, sizes.folded.context, segments
        self.least = Level(ops=recomputes_ops(problem.strategy.least_recompute(problem.cluster)))
        self._kinds = {kind: self._lowered(segments[kind]) for kind in dict.fromkeys(each.kind for each in segments)}
        self._splits = {kind: sizes.costs.work(each.split) for kind, each in self._kinds.items()}
        # The experts' parameters are counted apart from the others, since `ep` has sharded them already.
        apart = (False, True) if sizes.expert_ranks > 1 else (False,)
        weights = {kind: [self._weights(segments[kind], pipelined, each) for each in apart] for kind in self._kinds}
        self._apart = np.array([weights[each.kind] for each in segments])
        self.plain, self.weights = self._rows(self.least), self._apart.sum(1)

    def held(self, segments: Any = slice(None)) -> tuple[SegmentWeights, ...]:
        """The parameters of some segments: those that `ep` does not shard, and then any that it does."""
        return tuple(map(SegmentWeights.total, self._apart[segments].swapaxes(0, 1)))

    @cached_property
    def lean(self) -> np.ndarray:
        """With the cheap ops recomputed. Like the next, it is made only where memory is short."""
        return self._rows(Level(ops=True))

    @cached_property
    def recomputed(self) -> np.ndarray:
        """With the segment's whole block recomputed."""
        return self._rows(self.least._replace(block=True))

    @cached_property
    def to_come(self) -> np.ndarray:
        """The bytes of gradients that have no term yet while each segment's backward pass runs."""
        tied = {value for segment in self.segments for value in segment.borrowed}
        alone = [tied.isdisjoint(segment.parameters) for segment in self.segments]
        gradients = self.weights[:, SegmentWeights._fields.index("gradients")] * alone
        return gradients.cumsum() - gradients

    def _rows(self, level: Level) -> np.ndarray:
        """Takes the weight gradients' time from the split backward pass, and counts the incoming gradient."""
        works = {}
        for kind, split in self._splits.items():
            work = self.sizes.costs.work(self._kinds[kind].at(level))
            inputs = max(work.input_gradient - split.weight_gradient, 0.0)
            changes = {"weight_gradient": split.weight_gradient, "deferred": split.deferred}
            works[kind] = work._replace(input_gradient=inputs, working=work.working + work.message, **changes)
        return np.array([works[segment.kind] for segment in self.segments])

    def _lowered(self, segment: Segment) -> "_SegmentPrograms":
        states = [self.layout[self.folded.like[op]] for op in segment.ops]
        flows = [flow(self.folded, self.layout, len(self.axes), value) for value in segment.outside]
        if (key := (segment.ops, self.axes, self.sizes.expert_ranks, *states, *flows)) not in self.folded.lowered:
            block = BlockLowering(self.folded, self.axes, self.layout, segment.ops, self.sizes.costs.seconds)
            self.folded.lowered[key] = _SegmentPrograms(segment, block, self.sizes, self.problem.strategy.fuses)
        return self.folded.lowered[key]

    def _weights(self, segment: Segment, pipelined: bool, experts: bool) -> SegmentWeights:
        problem, rows = self.problem, [[0.0] * len(SegmentWeights._fields)]
        for value in (*segment.parameters, *(segment.borrowed if pipelined else ())):
            if experts != (self.sizes.expert_ranks > 1 and self.folded.expert_placement(value) >= 0):
                continue
            (layout, summed), itemsize = (
                flow(self.folded, self.layout, len(self.axes), value),
                problem.itemsize(value.name),
            )
            used, trained = self.sizes.nbytes(value, layout), value.name in problem.trainable
            count = used / value.dtype.itemsize
            gradient = count * (problem.strategy.gradient_dtype or value.dtype).itemsize
            gradient *= value in self.folded.differentiable
            # A bucket's one call serves many gradients, so only their bytes count.
            axes = [axis.name for axis, a, b in zip(self.axes, layout, summed) if a != b]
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


class _SegmentPrograms:
    """One segment's instructions under one layout, through the same passes that recompute in the real programs."""

    def __init__(self, segment: Segment, block: BlockLowering, sizes: Sizes, fuses: bool) -> None:
        self.segment, self.folded, self.nbytes = segment, sizes.folded, sizes.costs.nbytes
        self.fuses, self._levels = fuses, dict[Level, Programs]()
        self._lower = partial(block.programs, segment.leaving, expert_ranks=sizes.expert_ranks)
        self.plain = self._lower([x for x in segment.leaving if x in self.folded.saved])
        self.split = self._programs(self.plain, self.folded.deferrable)

    def at(self, level: Level) -> Programs:
        level = Level(block=True) if level.block and self.segment.block else Level(ops=level.ops)
        if level not in self._levels:
            self._levels[level] = self._programs(self._instructions(level))
        return self._levels[level]

    def _instructions(self, level: Level) -> list[Instruction]:
        segment, folded = self.segment, self.folded
        named = any(region is not None for region in segment.regions)
        if not (named or any(level)):
            return self.plain
        # The next segment may recompute from any value that it is given, so all of them stay.
        found = self._lower(segment.leaving)
        found = [each if each.place is FORWARD else copy(each) for each in found]  # the passes rewire these
        if named or level.block:
            regions = {
                each: region for op, region in zip(segment.ops, segment.regions) for each in (op, *folded.helpers[op])
            }
            found = recomputed(found, (lambda op: segment.block) if level.block else regions.get, lambda local: False)
        return with_ops_recomputed(found, folded.graph, self.nbytes, self.fuses) if level.ops else found

    def _programs(self, instructions: list[Instruction], later: Collection[Op | None] = ()) -> Programs:
        found: list[list[Instruction]] = [[], [], []]
        for each in instructions:
            found[0 if each.place is FORWARD else 1 + (each.op in later)].append(each)
        return Programs(found[0], found[1], found[2], self.folded.alike)

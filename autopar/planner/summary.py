"""What each segment of the model costs under one layout, without lowering it. Equal segments are summed up once."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from autopar.completion.pins import enclosing, matching
from autopar.completion.stages import block_of
from autopar.ir.graph import Op, Value
from autopar.ir.layout import REPLICATED, Axis, Layout
from autopar.passes.reshard import route
from autopar.planner.cost import Work
from autopar.planner.outline import Outline, Site
from autopar.planner.problem import Problem
from autopar.planner.sizes import Sizes, layouts_of
from autopar.planner.space import Hub, State

_Buffer = tuple[Value, Layout]


class Weights(NamedTuple):
    """A segment's parameters on one rank, before ZeRO cuts them; in bytes, but for the counts and the seconds."""

    stored: float
    trained: float
    trained_elements: float
    tensors: float
    used: float  # in the type in which they are computed with
    cast: float  # the part of that which is a copy even without ZeRO
    gradients: float
    shared: float  # the gradients that another stage adds to as well
    reduce_seconds: float  # along the axes that do not cut the batch
    thin: float  # the gradients that are made from gathered operands; then for one micro-batch:
    thin_gathers: float  # how many operands,
    thin_operands: float  # their bytes on one rank,
    thin_seconds: float  # and the time of the products on those alone
    largest: float

    @classmethod
    def total(cls, rows: np.ndarray) -> "Weights":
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


def describe_segments(outline: Outline, runs: Sequence[Sequence[Op]], recompute: object) -> list[Segment]:
    context, globs = outline.context, recompute if isinstance(recompute, tuple) else ()
    named = {name for glob in globs for name in matching(glob, outline.graph.modules, "module")}
    block = cache(block_of)

    @cache
    def region(module: str) -> str | None:
        return block(module) if recompute is True else next((n for n in enclosing(module) if n in named), None)

    ends = {
        v: max((u.index for u in v.users if not u.backward), default=0)
        for run in runs
        for op in run
        for v in op.results
    }
    seen, alive, parts = set[Site](), list[Value](), list[Segment]()
    for run in runs:
        views, used, pending = [], dict[Value, None](), [v for op in run for v in op.operands if v in context.weights]
        while pending:
            if (value := pending.pop()).producer is None:
                used[value] = None
            else:
                views += [value.producer] if value.producer not in seen else []
                seen.add(value.producer)
                pending.append(value.producer.operands[0])
        ops = tuple(sorted([*(op for op in run if op in outline.like), *views], key=lambda op: op.index))
        alive = [v for v in (*alive, *(v for op in run for v in op.results)) if ends[v] > run[-1].index]
        regions = tuple(op.checkpoint or None if (name := region(op.module)) is None else name for op in ops)
        own, borrowed = tuple(v for v in used if v not in seen), tuple(v for v in used if v in seen)
        parts.append(Segment(ops, own, borrowed, tuple(alive), block(run[0].module), regions))
        seen.update(used)
    parts = parts or [Segment((), (), (), (), "", ())]
    unused = tuple(value for value in outline.graph.parameters.values() if value not in seen)
    parts[0] = replace(parts[0], parameters=parts[0].parameters + unused)
    keys = [
        (
            *(tuple(map(outline.like.get, sites)) for sites in (part.ops, part.parameters, part.borrowed)),
            tuple(map(context.dims, part.leaving)),
            tuple(name is None for name in part.regions),
        )
        for part in parts
    ]
    kinds = {key: index for index, key in enumerate(keys)}
    return [replace(part, kind=kinds[key]) for part, key in zip(parts, keys)]


class Summary:
    """By segment, as rows of arrays: its `Work`, that if the planner has it recomputed, and its `Weights`."""

    def __init__(
        self,
        problem: Problem,
        sizes: Sizes,
        axes: Sequence[Axis],
        layout: Mapping[Site | Hub, State],
        segments: Sequence[Segment],
        pipelined: bool,
    ) -> None:
        self.problem, self.sizes, self.axes, self.layout = problem, sizes, tuple(axes), layout
        self.outline, self.context = sizes.outline, sizes.outline.context
        kinds = dict.fromkeys(segment.kind for segment in segments)
        works = {kind: _Walk(self, segments[kind]).works() for kind in kinds}
        weights = {kind: self._weights(segments[kind], pipelined) for kind in kinds}
        self.plain, self.recomputed = (np.array([works[s.kind][i] for s in segments]) for i in (0, 1))
        self.weights = np.array([weights[segment.kind] for segment in segments])

    def flow(self, value: Value) -> tuple[Layout, Layout]:
        """The layout in which a value is made, and that in which its gradient is wanted."""
        state = self.layout.get(self.outline.like.get(value.producer or value))  # type: ignore[arg-type]
        if not state:
            return ((REPLICATED,) * len(self.axes),) * 2
        position = value.producer.results.index(value) if value.producer else 0
        return tuple(zip(*[option.gives[position] for option in state]))  # type: ignore[return-value]

    def reshard(self, value: Value, source: Layout, target: Layout) -> tuple[float, float]:
        """The seconds in all, and those in collectives."""
        prices, copying, waiting = self.sizes.prices, 0.0, 0.0
        for before, after in pairwise((source, *route(self.context.dims(value), source, target, self.axes)[1])):
            have, need, axis = next(step for step in zip(before, after, self.axes) if step[0] != step[1])
            sizes = self.sizes.nbytes(value, before), self.sizes.nbytes(value, after)
            if have == REPLICATED:
                copying += prices.op(None, 0.0, 2 * min(sizes))
            else:
                kinds = ("all_gather", "all_to_all") if have >= 0 else ("all_reduce", "reduce_scatter")
                waiting += prices.collective(kinds[need >= 0], max(sizes), axis.name)
        return copying + waiting, waiting

    def _weights(self, segment: Segment, pipelined: bool) -> Weights:
        problem, rows = self.problem, [[0.0] * len(Weights._fields)]
        for value in (*segment.parameters, *(segment.borrowed if pipelined else ())):
            (layout, partial), itemsize = self.flow(value), problem.itemsize(value.name)
            used, trained = self.sizes.nbytes(value, layout), value.name in problem.trainable
            count = used / value.dtype.itemsize
            gradient = count * (problem.strategy.gradient_dtype or value.dtype).itemsize
            gradient *= value in self.outline.differentiable
            # A bucket's one call serves many gradients, so only their bytes count.
            axes = [axis.name for axis, a, b in zip(self.axes, layout, partial) if a != b]
            price = self.sizes.prices.collective
            seconds = sum(price("all_reduce", gradient, name) - price("all_reduce", 0, name) for name in axes)
            stored, shared = count * itemsize, gradient * (value in segment.borrowed)
            cast = used * (itemsize != value.dtype.itemsize)
            makers, share = self.outline.thin.get(value, []), self.sizes.share(value, layout)
            operands = [
                self.sizes.nbytes(operand)
                for op in makers
                for operand in op.operands
                if operand.dtype.is_floating_point
            ]
            products = sum(self.outline.flops[op.index] for op in makers) * share / self.sizes.rows
            thin = [
                gradient * bool(makers),
                len(operands),
                sum(operands),
                products / problem.cluster.compute_rate(value.dtype),
            ]
            counts = [stored, stored * trained, count * trained, trained, used, cast, gradient, shared, seconds]
            rows.append([*counts, *thin, stored])
        return Weights.total(np.array(rows))


class _Walk:
    """Goes through one segment's forward and backward ops, as its programs would."""

    def __init__(self, summary: Summary, segment: Segment) -> None:
        self.summary, self.segment, self.outline, self.sizes = summary, segment, summary.outline, summary.sizes
        self.seconds, self.waiting = [0.0, 0.0, 0.0], 0.0  # forward, input gradient, weight gradient
        self.owners: dict[_Buffer | Value, _Buffer | None] = {}  # whose memory a value, or one layout of it, uses
        self.lives: dict[_Buffer, list[int]] = {}  # the ticks at which a buffer is made and last read
        self.deferred: set[_Buffer | None] = set()
        self.moved: set[tuple[Value, Layout, Layout, bool]] = set()
        self.spent: list[tuple[float, float]] = []  # by forward op, as `Summary.reshard` counts
        self.ticks: list[int] = []  # by forward op, the tick at its end
        self.tick = 0
        mirrored = []
        for op in segment.ops:
            state = summary.layout[self.outline.like[op]]
            cuts, before = tuple([option.choice for option in state]), (self.seconds[0], self.waiting)
            for helper in self.outline.helpers[op]:
                self.run(helper, self.sizes.mirror(op, cuts, helper), 0)
            self.fetch(op, state)
            self.run(op, cuts, 0)
            self.spent.append((self.seconds[0] - before[0], self.waiting - before[1]))
            self.ticks.append(self.tick)
            mirrored += [(other, self.sizes.mirror(op, cuts, other)) for other in self.outline.backward[op]]
        self.turn = self.tick = self.tick + 1
        for value in segment.leaving:
            if value in self.outline.saved and (owner := self.owners.get(value)):
                self.lives[owner][1] = self.turn
        for op, cuts in sorted(mirrored, key=lambda pair: pair[0].index):
            self.run(op, cuts, 2 if op in self.outline.deferrable else 1)
        for value, source, target, backward in sorted(self.moved, key=lambda move: (move[0].index, *move[1:])):
            if backward:
                self.pay(1, *summary.reshard(value, source, target))

    def pay(self, phase: int, seconds: float, waiting: float) -> None:
        self.seconds[phase] += seconds
        self.waiting += waiting

    def fetch(self, op: Op, state: State) -> None:
        for position, value in enumerate(op.operands if state else ()):
            if value in self.outline.context.input_only:
                continue
            (have, wanted), (need, given) = self.summary.flow(value), zip(*[option.takes[position] for option in state])
            if have != need and (value, have, need, False) not in self.moved:
                self.moved.add((value, have, need, False))
                self.pay(0, *self.summary.reshard(value, have, need))
                self.read(self.owners.get(value))
                self.owners[value, need], self.lives[value, need] = (value, need), [self.tick, self.tick]
            if given != wanted and value in self.outline.differentiable:
                self.moved.add((value, given, wanted, True))

    def read(self, owner: _Buffer | None) -> None:
        if owner:
            self.lives[owner][1] = self.tick

    def run(self, op: Op, cuts: tuple, phase: int) -> None:
        self.tick += 1
        self.seconds[phase] += self.sizes.seconds(op, cuts)
        layouts = layouts_of(op, cuts)
        owners = [
            self.owners.get((value, layout), self.owners.get(value)) for value, layout in zip(op.operands, layouts)
        ]
        for owner in owners:
            self.read(owner)
        if phase == 2:
            self.deferred.update(o for o in owners if o and o[0].producer not in self.outline.deferrable)
        for value, layout in zip(op.results, layouts[len(op.operands) :]):
            if op in self.outline.views:
                self.owners[value] = owners[0]
            elif not (phase == 2 and self.outline.flops[op.index]):  # such a product adds straight into its bucket
                self.owners[value], self.lives[value, layout] = (value, layout), [self.tick, self.tick]

    def works(self) -> tuple[Work, Work]:
        segment, changes = self.segment, [0.0] * (self.tick + 2)
        sizes = {buffer: self.sizes.nbytes(*buffer) for buffer in self.lives}
        for buffer, (start, stop) in self.lives.items():
            changes[start] += sizes[buffer]
            changes[stop + 1] -= sizes[buffer]
        saved = [buffer for buffer, (start, stop) in self.lives.items() if start < self.turn <= stop]
        activations = sum(sizes[buffer] for buffer in saved)
        message = sum(self.sizes.nbytes(value, self.summary.flow(value)[0]) for value in segment.leaving)
        deferred = sum(size for buffer, size in sizes.items() if buffer in self.deferred)
        working = max(accumulate(changes)) - activations + message
        work = Work(*self.seconds, self.waiting, activations, deferred, working, message)  # type: ignore[call-arg]
        given = self.recomputing(work, saved, segment.regions)
        return given, self.recomputing(work, saved, [segment.block] * len(segment.ops)) if segment.block else given

    def recomputing(self, work: Work, saved: list[_Buffer], regions: Sequence[Hashable]) -> Work:
        """A region keeps what others read of it, and runs again up to the last value that it dropped."""
        if all(region is None for region in regions):
            return work
        region_of, ticks = dict(zip(self.segment.ops, regions)), np.array(self.ticks)
        boundary = {
            self.owners.get(value)
            for op, region in region_of.items()
            for value in op.results
            if any(not user.backward and region_of.get(user) != region for user in value.users)
        }
        made = {buffer: int(np.searchsorted(ticks, self.lives[buffer][0])) for buffer in saved}
        dropped = [buffer for buffer in saved if buffer not in boundary and regions[made[buffer]] is not None]
        last = {regions[made[buffer]]: made[buffer] for buffer in dropped}
        again = [
            spent for index, (spent, region) in enumerate(zip(self.spent, regions)) if index <= last.get(region, -1)
        ]
        freed = sum(self.sizes.nbytes(*buffer) for buffer in dropped)
        added = sum(self.sizes.nbytes(*buffer) for buffer in self.lives if buffer in boundary and buffer not in made)
        return work._replace(
            input_gradient=work.input_gradient + sum(seconds for seconds, _ in again),
            communication=work.communication + sum(waiting for _, waiting in again),
            activations=work.activations - freed + added * bool(dropped),
            working=work.working + freed,
        )

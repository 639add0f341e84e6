"""The partitioner: from the completed graph to instructions over local tensors, each in its place.

Every operand is fetched in the layout that the op needs, which inserts the reshards. The micro-batch axis is
partitioned like any other, except that its gathers and reductions are values that leave the loop.
"""

from collections.abc import Sequence
from typing import Any

import torch

from autopar.errors import ExecutionError
from autopar.ir.context import FLOATING
from autopar.ir.graph import Op, Source, Value, ancestors
from autopar.ir.instructions import (
    AccumulateTensor,
    Collect,
    Keep,
    Output,
    ReadKept,
    ReadParameter,
    ReadSource,
    alias_of,
)
from autopar.ir.layout import PARTIAL, REDUCTIONS, REPLICATED, Factor, Layout, placed
from autopar.ir.program import EVERYWHERE, LOOP, Call, Local, Place, Section, split_of
from autopar.ops.cache import CACHED
from autopar.passes.lowered import STATISTIC, Lowered
from autopar.passes.partition.algorithms import cheapest, lowerings
from autopar.passes.partition.outline import outline
from autopar.passes.partition.shares import loss_shares, steps_to
from autopar.passes.partition.stationary import stationary_ops
from autopar.passes.partition.versions import Versions
from autopar.rules.control_flow import MARKS, carried

COLLECT, FINISH = Place(Section.COLLECT, EVERYWHERE), Place(Section.FINISH, EVERYWHERE)


def shape_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return torch.tensor(tensor.shape, device=tensor.device)


def expect_shape(tensor: torch.Tensor, shape: Sequence[int], where: str) -> torch.Tensor:
    if tensor.shape != tuple(shape):
        raise ExecutionError(f"In {where}, the data gave the shape {tuple(tensor.shape)}, but {shape} is needed.")
    return tensor


def raise_if(failed: torch.Tensor, message: str) -> None:
    if failed.any():
        raise ExecutionError(message)


def _sized_by_data(op: Op) -> bool:
    return torch.Tag.dynamic_output_shape in getattr(op.target, "tags", ())


def partition(lowered: Lowered) -> None:
    partitioner = _Partitioner(lowered)
    partitioner.preview() if lowered.settings.previews else partitioner.run()
    if partitioner.guards or any(each.op and each.op.loops for each in lowered.instructions):
        outline(lowered, partitioner.guards)


class _Partitioner:
    def __init__(self, lowered: Lowered) -> None:
        self.lowered, self.context, self.graph = lowered, lowered.context, lowered.context.graph
        self.state, self.axes = self.context.state, self.context.axes
        self.time, self.replicated = len(self.axes) - 1, (REPLICATED,) * len(self.axes)
        self.versions = Versions(lowered, self.obtain)
        self.fetch, self.emit = self.versions.fetch, self.versions.emit
        self.made: dict[Value, Local] = {}
        self.early = self.state.early if self.state.microbatches > 1 else frozenset()
        self.keys, self.shared = 0, dict[Any, Local]()
        self.guards = self.versions.guards
        self.ways = stationary_ops(lowered)
        self.known = frozenset() if lowered.settings.previews else self.state.statistics

    def run(self) -> None:
        terms: dict[Op | None, list[tuple[str, Value]]] = {}
        for name, values in self.graph.gradients.items():
            self.lowered.partial[name] = self.partial_axes(name, values)
            for term in values:
                op = term.producer
                terms.setdefault(op if op and op.backward and self.place(op) else None, []).append((name, term))
        for backward in (False, True):
            for op in self.graph.ops:
                if op.backward is backward and (place := self.place(op)):
                    self.lower(op, place)
                    for name, term in terms.get(op, ()):
                        self.accumulate(name, term, place)
            for (kind, name), value in self.graph.outputs.items():
                if kind.endswith("_gradient") is backward and kind != CACHED:
                    self.give(kind, name, value, FINISH if backward else COLLECT)
        for name, term in terms.get(None, ()):
            self.accumulate(name, term, Place(Section.BACKWARD, self.home(self.graph.parameters[name])))

    def preview(self) -> None:
        """Only the statistics, and what they need. That includes all that their loops carry."""
        needed = ancestors(self.state.statistics)
        for op in reversed(self.graph.ops):
            if op.target is carried and not op.backward and any(op.loops[0] in each.loops for each in needed):
                needed |= ancestors(op.results)
        for op in self.graph.ops:
            if op in needed and (place := self.place(op)):
                self.lower(op, place)
        for value in sorted(self.state.statistics, key=lambda value: value.index):
            self.give(STATISTIC, str(value.index), value, COLLECT)

    def place(self, op: Op) -> Place | None:
        """None for an op that floats."""
        if op in self.state.late:
            return FINISH if op.backward else COLLECT
        stage = self.state.stages[op.index]
        return None if stage == FLOATING else Place(Section.BACKWARD if op.backward else Section.FORWARD, stage)

    def home(self, value: Value) -> int:
        """A stage for a floating value that no stage asks for: one that holds it if it is a weight, else the last."""
        ranks = self.state.stage_ranks
        if value not in self.context.weights:
            return len(ranks) - 1
        return ranks.index(self.state.storage[self.context.weights[value]].holders[0])

    def lower(self, op: Op, place: Place) -> None:
        if op.target is carried:
            return self.close(op, place)
        guarded = op.guard and op.target not in MARKS and op.results[0] not in self.context.weights
        guard = self.fetch(op.guard, self.replicated, place, op) if op.guard and guarded else None
        if way := self.ways.get(op):
            operands = [self.moved(*each, place, op) for each in zip(op.operands, way.needs(self.context, op))]
            results = list(map(self.versions.new, op.results, way.gives(self.context, op)))
        else:
            operands = [self.fetch(value, need, place, op) for value, need in zip(op.operands, self.context.needs(op))]
            results = [self.versions.new(value, self.context.layout(value)) for value in op.results]
        rule = self.context.rules[op.index]
        options = lowerings(op, rule, operands, results, place, self.axes, self.shared)
        lowering = cheapest(options, self.lowered.settings.price)
        self.lowered.instructions += lowering.instructions
        results, own = lowering.results, [each for each in lowering.instructions if each not in lowering.common]
        if rule is None and op.slots is None and _sized_by_data(op) and not self.graph.data_sized(op.results[0]):
            # The trace took this size to be that of another tensor, as an op further on demands.
            unchecked, results = results[0], [self.versions.new(op.results[0])]
            self.emit(Call(expect_shape, (unchecked, unchecked.shape, op.where)), results, place, op)
            own.append(self.lowered.instructions[-1])
        self.guards.update(dict.fromkeys(own, guard) if guard else {})
        if way and op.results[0] not in self.context.weights:
            results = [self.versions.reshard(x, self.context.layout(x.value), place, op) for x in results]
        for result in (each for each in results if each.value not in self.known):
            self.versions.offer(result, place)
            if result.dtype or place.stage != EVERYWHERE or op in self.state.late:
                self.made[result.value] = result

    def moved(self, value: Value, layout: Layout, place: Place, op: Op) -> Local:
        """An operand for a stationary weight. The forward pass's is not saved, as it holds all data ranks' tokens."""
        if op.backward or value in self.context.weights or value in self.context.input_only:
            return self.fetch(value, layout, place, op)
        if (key := (value, layout, place)) not in self.shared:
            usual = self.fetch(value, self.context.needs(op)[op.operands.index(value)], place, op)
            self.shared[key] = self.versions.reshard(usual, layout, place, op)
        return self.shared[key]

    def close(self, op: Op, place: Place) -> None:
        """A carried value ends each trip laid out as it began."""
        (following, start), (result,) = op.operands, op.results
        first = self.made[start]
        last = Local(result, first.dims, first.layout, first.dtype)
        args = (self.fetch_like(following, start, first.layout, place, op), first, *op.args[2:])
        self.emit(Call(carried, args), [last], place, op)
        if last.dims != self.context.dims(result):
            last = self.relabelled(last, start, result, place, op)
        self.made[result] = self.versions.offer(last, place)

    def fetch_like(self, value: Value, like: Value, layout: Layout, place: Place, op: Op | None) -> Local:
        """A value in a layout of another of its shape, whose factors may differ."""
        if self.context.dims(value) == self.context.dims(like):
            return self.fetch(value, layout, place, op)
        local = self.fetch(value, self.translated(layout, like, value), place, op)
        return self.versions.reshard(self.relabelled(local, value, like, place, op), layout, place, op)

    def translated(self, layout: Layout, old: Value, new: Value) -> Layout:
        """A layout of `old` for `new`, without sharding the factors that the two do not share."""
        ours, theirs = (self.context.factoring.families[value.index] for value in (old, new))
        dims, other = (self.context.factoring.factors(value) for value in (old, new))
        shared = {i: j for i, a in enumerate(zip(ours, dims)) for j, b in enumerate(zip(theirs, other)) if a == b}
        return tuple(placement if placement < 0 else shared.get(placement, REPLICATED) for placement in layout)

    def relabelled(self, local: Local, old: Value, new: Value, place: Place, op: Op | None) -> Local:
        layout = self.translated(local.layout, old, new)
        alias = alias_of(self.versions.reshard(local, self.translated(layout, new, old), place, op))
        return self.emit(alias, [Local(local.value, self.context.dims(new), layout, local.dtype)], place, op)[0]

    def obtain(self, value: Value, layout: Layout, place: Place, op: Op | None) -> Local:
        producer = value.producer
        if value in self.known:
            return self.emit(ReadSource(STATISTIC, str(value.index)), [self.versions.new(value)], place, op)[0]
        if value.source and (place.section in LOOP or value.source is not Source.PARAMETER):
            return self.read(value, place, op)
        if place.stage == EVERYWHERE and producer and value.dtype is None:
            self.lower(producer, place)  # only tensors travel, so a number is read again
            return self.versions.at_hand(value, place)[-1]
        if place.stage == EVERYWHERE:
            return self.leave(self.in_loop(value), place, op)
        assert producer is not None
        if made := self.place(producer):
            # From another stage. A partial sum is reduced first, where its other consumers can share that.
            partial = min(self.made[value].layout[:-1], default=0) <= PARTIAL
            return self.fetch(value, layout, made, op) if partial else self.made[value]
        if producer in self.early and place.section in LOOP:
            before = Place(Section.BEFORE, self.state.stage_ranks[place.stage])
            if min(self.context.layout(value)) <= PARTIAL:
                layout = placed(layout, self.time, REPLICATED)
            else:
                layout = self.context.layout(value)
            key = self.keep(self.fetch(value, layout, before, op), before, "same", op)
            return self.emit(ReadKept(key), [self.versions.new(value, layout)], place, op)[0]
        self.float(producer, place)
        return self.made[value]

    def float(self, op: Op, place: Place) -> None:
        """Computes a floating op here, after those of its ancestors that are not here yet."""
        missing, pending = {op}, list(op.dependencies)
        while pending:
            value = pending.pop()
            earlier = value.producer
            if earlier is None or earlier in missing or (earlier in self.early and place.section in LOOP):
                continue
            if not self.versions.at_hand(value, place):
                missing.add(earlier)
                pending += earlier.dependencies
        for each in sorted(missing, key=lambda each: each.index):
            self.lower(each, place)

    def read(self, value: Value, place: Place, op: Op | None) -> Local:
        assert value.source is not None
        if value.source is Source.PARAMETER:
            stays = value.name in self.lowered.stationary
            stored = self.state.storage[value.name].layout if stays else self.context.layout(value)
            return self.emit(ReadParameter(value.name), [self.versions.new(value, stored)], place, op)[0]
        layout = self.context.input_layout(value) if value.source is Source.INPUT else self.replicated
        return self.emit(ReadSource(value.source.value, value.name), [self.versions.new(value, layout)], place, op)[0]

    def in_loop(self, value: Value) -> Local:
        producer = value.producer
        if producer and self.place(producer):
            return self.made[value]
        section = Section.BACKWARD if producer and producer.backward else Section.FORWARD
        return self.fetch(value, self.context.layout(value), Place(section, self.home(value)), producer)

    def keep(self, local: Local, place: Place, how: str, op: Op | None) -> str:
        self.keys += 1
        key = f"{local.value.name}#{self.keys}"
        self.emit(Keep(key, local, how), [], place, op)
        return key

    def leave(self, local: Local, place: Place, op: Op | None, each: bool = False) -> Local:
        """A value of the loop, over all micro-batches, on all pipeline ranks. With `each`, one entry a micro-batch."""
        assert local.producer is not None
        made, time = local.producer.place, local.layout[-1]
        how = "list" if each or time >= 0 else REDUCTIONS.get(time, "same")
        key, owner = self.keep(local, made, how, op), self.state.stage_ranks[made.stage]
        full = Local(local.value, local.dims, placed(local.layout, self.time, REPLICATED), local.dtype)
        if each:
            full.dims = ((Factor(self.state.microbatches),),)
        split, shape = split_of(local, self.time) if time >= 0 else None, full.shape
        if self.graph.data_sized(local.value):
            # The other pipeline ranks must be told its size first.
            sizes = self.derived(shape_tensor, local, (local.value.ndim,), torch.int64, made, op)
            shape = self.derived(torch.Tensor.tolist, self.leave(sizes, place, op), (), None, place, op)  # type: ignore[assignment]
        return self.emit(Collect(key, owner, shape, local.dtype, split), [full], place, op)[0]

    def derived(
        self, function: Any, local: Local, shape: tuple[int, ...], dtype: Any, place: Place, op: Op | None
    ) -> Local:
        result = Local(
            Value(function.__name__, shape, dtype), tuple((Factor(n),) for n in shape), self.replicated, dtype
        )
        return self.emit(Call(function, (local,)), [result], place, op)[0]

    def each_part(self, value: Value) -> Local:
        """A number that is a partial sum over the micro-batches, as a full tensor with one entry for each."""
        parts = self.leave(self.in_loop(value), COLLECT, value.producer, each=True)
        return self.versions.reshard(parts, self.replicated, COLLECT, value.producer)

    def give(self, kind: str, name: str, value: Value, place: Place) -> None:
        local: Any = self.made.get(value)
        if kind == "loss" and local and local.layout[-1] == PARTIAL and self.place(value.producer):  # type: ignore[arg-type]
            kind, local = "losses", self.each_part(value)
        elif kind == "loss" and (steps := steps_to(self.context, value)):
            kind, local = "losses", loss_shares(self.versions, steps, place, self.each_part)
        else:
            local = self.fetch(value, self.replicated, place, value.producer)
        call = Call(raise_if, (local, name)) if kind == "check" else Output(kind, name, local)
        self.emit(call, [], place, value.producer)

    def partial_axes(self, name: str, terms: list[Value]) -> tuple[int, ...]:
        """Where a term is partial, the sum waits for the bucket's one reduction; elsewhere it arrives as stored."""
        layout, stored = self.context.layout(self.graph.parameters[name]), self.state.storage[name].layout
        if self.context.separate_axes:  # Data ranks share their buckets, which thus must not depend on the graph.
            return tuple(axis for axis in sorted(self.state.batch_axes) if layout[axis] == REPLICATED)
        partial: list[int] = []
        for axis, placements in enumerate(self.state.placements[:-1]):
            # A finer split of a factor cannot be made before a coarser one.
            waits = stored[axis] >= 0 and any(stored[other] == stored[axis] for other in partial)
            if layout[axis] == REPLICATED and (waits or any(placements[term.index] == PARTIAL for term in terms)):
                partial.append(axis)
        return tuple(partial)

    def accumulate(self, name: str, term: Value, place: Place) -> None:
        parameter, op = self.graph.parameters[name], term.producer
        if op in self.state.late or self.context.layout(term)[-1] not in (PARTIAL, REPLICATED):
            place = FINISH
        partial = set(self.lowered.partial[name])
        if place != FINISH and self.state.microbatches > 1:
            partial.add(self.time)
        layout = tuple(PARTIAL if axis in partial else p for axis, p in enumerate(self.state.storage[name].layout))
        for axis in partial.intersection(
            self.context.separate_axes
        ):  # Each rank's term is its own, and counts in full.
            layout = placed(layout, axis, REPLICATED)
        local = self.fetch_like(term, parameter, layout, place, op)
        if place == FINISH:
            place = Place(Section.FINISH, self.state.storage[name].holders[0])
        self.emit(AccumulateTensor(name, local, gradient=local), [], place, op)

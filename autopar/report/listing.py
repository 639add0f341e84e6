"""The annotated graph as rows, which text, JSON, DOT and HTML all draw from.

A row is a source, an op, or a parameter's update; after a pass it is an instruction. `fold` merges the rows that
numbered modules have in common, one row at a time, so that a first layer with an extra op still folds with the rest:

    blocks.0.up  mm  f32[256, 256] (dp, tp)
    blocks.1.up  mm  f32[256, 256] (dp, tp)     ->      blocks.{0,1}.up x2  mm  f32[256, 256] (dp, tp)
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

from autopar.completion.layouts import collective_between
from autopar.completion.pins import enclosing, matching
from autopar.ir.context import FLOATING, DistributedContext
from autopar.ir.graph import Op, Source, Value
from autopar.ir.instructions import Collective, Compute, Instruction
from autopar.ir.layout import PARTIAL, REDUCTIONS, REPLICATED, Axis, Dims, Layout, placed, spec_of
from autopar.ir.program import EVERYWHERE, LOOP, Local
from autopar.passes.collectives import Transfer, transfers
from autopar.passes.lowered import Lowered

_NUMBER = re.compile(r"(?<![^._])[0-9]+(?![^.])")  # of "layers.3" or "layer_3"


class ListedTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    spec: tuple[Any, ...]
    partial: tuple[tuple[str, str], ...]  # mesh dimensions, each with how its parts combine
    dims: Dims
    layout: Layout


class Move(NamedTuple):
    kind: str
    mesh_dim: str
    bytes: int | None  # None where nothing is sent, or it is sent in a bucket with others


class Resharding(NamedTuple):
    """A `Move` with its tensor. Sent to another stage, that has the same layout afterwards."""

    move: Move
    name: str
    before: ListedTensor
    after: ListedTensor


@dataclass(frozen=True)
class Row:
    phase: str
    op: str
    names: tuple[str, ...]
    results: tuple[ListedTensor, ...]
    operands: tuple[str, ...]
    reshards: tuple[Move, ...]
    line: str
    modules: tuple[str, ...]  # several once folded
    ranks: tuple[int, ...]  # the pipeline ranks that run it; none if it runs wherever it is needed
    note: str = ""
    values: tuple[Value, ...] = ()
    reshardings: tuple[Resharding, ...] = ()
    members: tuple["Row", ...] = ()  # once folded, the row of each module


class _UniqueNames:
    """Tells apart, by a suffix, values of one name and the versions of one value."""

    def __init__(self) -> None:
        self._names: dict[Value | Local, str] = {}
        self._seen: Counter[str] = Counter()

    def __call__(self, named: Value | Local) -> str:
        if named not in self._names:
            base = (named.value if isinstance(named, Local) else named).name
            self._names[named] = f"{base}'{self._seen[base]}" if self._seen[base] else base
            self._seen[base] += 1
        return self._names[named]

    def so_far(self, value: Value) -> str:
        """Without giving a name to a value that only the instructions have."""
        return self._names.get(value, value.name)


def graph_rows(lowered: Lowered, stored_dtype: Any = None) -> list[Row]:
    """The completed graph: forward, backward and update. `stored_dtype` is the master weights', if there are any."""
    context, graph = lowered.context, lowered.context.graph
    moved: dict[Op | None, list[Transfer]] = defaultdict(list)
    for transfer in transfers(lowered):
        moved[transfer.op].append(transfer)
    rows, listed, name = [], set(), _UniqueNames()
    for op in sorted(graph.ops, key=lambda op: op.backward):
        for value in op.operands:
            if value.source and value not in listed:
                listed.add(value)
                rows.append(_source_row(context, value, op, name))
        rows.append(_op_row(context, op, moved[op], name))
    trained = [each for each in graph.parameters if each in graph.gradients]
    return rows + [_update_row(lowered, each, stored_dtype, name) for each in trained]


def instruction_rows(lowered: Lowered) -> list[Row]:
    """The instructions as they stand, program by program. Shapes are global."""
    context, name = lowered.context, _UniqueNames()

    def row(instruction: Instruction) -> Row:
        (section, stage), op = instruction.place, instruction.op
        rank = context.state.stage_ranks[stage] if section in LOOP else stage
        return Row(
            section.name.lower(),
            _op_name(instruction.target) if isinstance(instruction, Compute) else f"rank.{instruction.method}",
            tuple(map(name, instruction.results)),
            tuple(_local(context, each) for each in instruction.results),
            tuple(map(name, instruction.operands)),
            (),
            op.line if op else "",
            (op.module if op else "",),
            () if rank == EVERYWHERE else (rank,),
            f"over {instruction.mesh_dim}" if isinstance(instruction, Collective) else "",
        )

    return [row(each) for each in sorted(lowered.instructions, key=lambda each: each.place.section)]


def narrow(rows: Sequence[Row], globs: Iterable[str], modules: Iterable[str]) -> list[Row]:
    """The rows inside the modules that the globs match."""
    modules = list(modules)
    chosen = {name for glob in globs for name in matching(glob, modules, "module")}
    return [row for row in rows if not chosen.isdisjoint(enclosing(row.modules[0]))]


def fold(rows: Sequence[Row]) -> list[Row]:
    """Each distinct row once, with all its modules. A folded value goes by the name of its first."""
    seen: Counter[Hashable] = Counter()
    groups: dict[Hashable, list[Row]] = {}
    following: dict[Hashable, Hashable] = {}  # a linked list: a row that only a later layer has goes in its place
    previous: Hashable = None
    last: Hashable = None
    for row in rows:
        (module,) = row.modules
        own = tuple(name.removeprefix(module) for name in row.names if name.startswith(f"{module}."))
        alike = row.phase, row.op, own, row.results, row.reshards, row.line, row.note
        seen[module, alike] += 1
        key = pattern(module), alike, seen[module, alike]
        if key not in groups:
            after = previous if previous and _family(module) == _family(groups[previous][0].modules[0]) else last
            following[key], following[after] = following.get(after), key
            last = key if after == last else last
        groups.setdefault(key, []).append(row)
        previous = key
    first = {name: kept for group in groups.values() for row in group for name, kept in zip(row.names, group[0].names)}
    folded, current = [], following.get(None)
    while current:
        group, current = groups[current], following[current]
        ranks = tuple(sorted({rank for row in group for rank in row.ranks}))
        operands = tuple(first.get(name, name) for name in group[0].operands)
        modules = tuple(row.modules[0] for row in group)
        folded.append(replace(group[0], operands=operands, modules=modules, ranks=ranks, members=tuple(group)))
    phases = list(dict.fromkeys(row.phase for row in rows))
    return sorted(folded, key=lambda row: phases.index(row.phase))


@cache
def pattern(module: str) -> str:
    """A module's name with a star for each number."""
    return _NUMBER.sub("*", module)


def _family(module: str) -> str | None:
    """The outermost list that a module is in."""
    return module[: number.start()] if (number := _NUMBER.search(module)) else None


def label(modules: Sequence[str]) -> str:
    """Modules of one pattern as one name, such as "layers.{0-3,5}.mlp"."""
    columns = iter(zip(*(map(int, _NUMBER.findall(module)) for module in modules)))

    def numbers(match: re.Match[str]) -> str:
        found = set(next(columns))
        return match[0] if len(found) == 1 else f"{{{spans(found)}}}"

    return _NUMBER.sub(numbers, modules[0])


def spans(numbers: Iterable[int]) -> str:
    """Such as "0-3,5"."""
    found = set(numbers)
    starts, stops = (sorted(n for n in found if n + step not in found) for step in (-1, 1))
    return ",".join(f"{start}-{stop}" if stop > start else f"{start}" for start, stop in zip(starts, stops))


def _op_name(target: Any) -> str:
    return str(getattr(target, "overloadpacket", None) or target.__name__).removeprefix("aten.")


def _tensor(context: DistributedContext, value: Value, dims: Dims, layout: Layout, dtype: Any) -> ListedTensor:
    return _listed(tuple(map(context.graph.hint, value.shape)), dtype, dims, layout, context.axes)


@lru_cache(maxsize=4096)  # layers repeat
def _listed(shape: tuple[int, ...], dtype: Any, dims: Dims, layout: Layout, axes: tuple[Axis, ...]) -> ListedTensor:
    return ListedTensor(
        shape,
        str(dtype or "number").removeprefix("torch."),
        spec_of(dims, layout, axes),
        tuple((axis.name, REDUCTIONS[each]) for axis, each in zip(axes[:-1], layout) if each <= PARTIAL),
        dims,
        layout,
    )


def _local(context: DistributedContext, local: Local) -> ListedTensor:
    return _tensor(context, local.value, local.dims, local.layout, local.dtype)


def _laid_out(context: DistributedContext, value: Value) -> ListedTensor:
    return _tensor(context, value, context.dims(value), context.layout(value), value.dtype)


def _ranks(context: DistributedContext, stages: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted({context.state.stage_ranks[stage] for stage in stages if stage != FLOATING}))


def _source_row(context: DistributedContext, value: Value, user: Op, name: _UniqueNames) -> Row:
    assert value.source is not None
    owner = value.name.rpartition(".")[0] if value.source in (Source.PARAMETER, Source.BUFFER) else ""
    phase, ranks = "backward" if user.backward else "forward", _ranks(context, context.stages_of(value))
    results = (_laid_out(context, value),)
    return Row(phase, value.source.value, (name(value),), results, (), (), "", (owner,), ranks, values=(value,))


def _op_row(context: DistributedContext, op: Op, moved: list[Transfer], name: _UniqueNames) -> Row:
    sliced = [
        (Move("slice", context.axes[axis].name, None), value, context.layout(value), axis, need)
        for value, needs in zip(op.operands, context.needs(op))
        for axis, (have, need) in enumerate(zip(context.layout(value), needs[:-1]))
        if have == REPLICATED and need >= 0
    ]
    names, operands = tuple(map(name, op.results)), tuple(map(name, op.operands))
    moves = [Move(str(each.kind), each.mesh_dim, each.bytes) for each in moved]
    reshardings = [
        Resharding(move, name.so_far(each.tensors[0].value), *(_local(context, x) for x in each.tensors))
        for move, each in zip(moves, moved)
        if each.tensors
    ]
    for move, value, layout, axis, need in sliced:
        after = _tensor(context, value, context.dims(value), placed(layout, axis, need), value.dtype)
        reshardings.append(Resharding(move, name(value), _laid_out(context, value), after))
    stages = context.stages_of(op.results[0]) if op.results else ()
    return Row(
        "backward" if op.backward else "forward",
        _op_name(op.target),
        names,
        tuple(_laid_out(context, value) for value in op.results),
        operands,
        (*moves, *dict.fromkeys(each[0] for each in sliced)),
        op.line,
        (op.module,),
        _ranks(context, stages),
        "no rule: runs replicated" if context.rules[op.index] is None else "",
        tuple(op.results),
        tuple(reshardings),
    )


def _update_row(lowered: Lowered, name: str, dtype: Any, names: _UniqueNames) -> Row:
    """The stored layout, which the gradient and the optimizer's state share, and the way to it and back."""
    context = lowered.context
    value, storage = context.graph.parameters[name], context.state.storage[name]
    reduced = [
        Move(collective_between(PARTIAL, storage.layout[axis]), context.axes[axis].name, None)
        for axis in lowered.partial.get(name, ())
    ]
    gathered = [
        Move("all_gather", axis.name, None)
        for axis, stored, used in zip(context.axes[:-1], storage.layout, context.layout(value))
        if stored != used
    ]
    return Row(
        "update",
        "update",
        (f"{name}'",),
        (_tensor(context, value, storage.dims, storage.layout, dtype or value.dtype),),
        tuple(map(names, (value, *context.graph.gradients[name]))),
        (*reduced, *gathered),
        "",
        (name.rpartition(".")[0],),
        storage.holders,
        values=(value,),
    )

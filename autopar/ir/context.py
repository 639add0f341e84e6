"""The DistributedContext: one compile's graph, and everything that has been decided about it.

Decisions are kept by axis, in flat lists, since the axes are completed one at a time and a backup is then a few list
copies. `tensor_attr` and `op_attr` put them together.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from autopar.errors import PlanError
from autopar.ir.factoring import Choice, Factoring
from autopar.ir.geometry import Grid
from autopar.ir.graph import DENSE_VIEWS, Graph, Op, Source, Value
from autopar.ir.layout import PARTIAL, REDUCTIONS, REPLICATED, Axis, Dims, Layout, Role, axes_of, spec_of
from autopar.ir.mesh import PIPELINE, Mesh
from autopar.ir.storage import Storage

FLOATING = -1  # the stage of an op that is computed on each stage that needs it
_PARAMETER_VIEWS = (*DENSE_VIEWS, torch.ops.aten._to_copy.default)


class Reason(NamedTuple):
    """Why a value has its placement: "pin", "planner", "batch", "operand", "consumer", "forward" or "default"."""

    kind: str
    detail: Any = None  # a pin's text, or the neighbouring value or op


class Pin(NamedTuple):
    allowed: frozenset[int]  # placements; several where the pin leaves dimensions open
    text: str


@dataclass
class State:
    choices: list[list[Choice]]  # by axis and op
    placements: list[list[int]]  # by axis and value
    reasons: list[list[Reason]]
    # Those that shard the batch wherever nothing says otherwise; and `cp`, which does the same to the sequence.
    batch_axes: frozenset[int] = frozenset()
    microbatches: int = 1
    early: frozenset[Op] = frozenset()  # run once, before the micro-batches
    late: frozenset[Op] = frozenset()  # run once, after them
    # Reductions over the whole batch that every micro-batch needs. A forward pass of its own makes them first.
    statistics: frozenset[Value] = frozenset()
    stages: list[int] = field(default_factory=list)  # by op
    stage_ranks: tuple[int, ...] = (0,)
    storage: dict[str, Storage] = field(default_factory=dict)

    def copy(self) -> "State":
        columns = {name: list(map(list, getattr(self, name))) for name in ("choices", "placements", "reasons")}
        return replace(self, **columns, stages=list(self.stages), storage=dict(self.storage))  # type: ignore[arg-type]


@dataclass(frozen=True)
class TensorDistAttr:
    process_mesh: Mesh
    spec: tuple[Any, ...]
    partial: dict[str, str]  # mesh dimension (or "microbatch"): how the parts combine
    stages: tuple[int, ...]  # none for a value that each stage computes or reads by itself
    chunk: int | None
    pinned: frozenset[str]  # the mesh dimensions that a pin speaks of
    reasons: dict[str, Reason]

    @property
    def dims_mapping(self) -> tuple[Any, ...]:
        return dims_mapping(self.spec, self.process_mesh)


@dataclass(frozen=True)
class OpDistAttr:
    process_mesh: Mesh
    needs: tuple[Layout, ...]
    gives: tuple[Layout, ...]
    stage: int


def dims_mapping(spec: tuple[Any, ...], mesh: Mesh) -> tuple[Any, ...]:
    index = mesh.dim_names.index
    return tuple(-1 if e is None else index(e) if isinstance(e, str) else tuple(map(index, e)) for e in spec)


class DistributedContext:
    def __init__(self, graph: Graph, mesh: Mesh, rules: list[Any], factoring: Factoring, local_inputs: bool) -> None:
        self.graph, self.mesh, self.rules, self.factoring = graph, mesh, rules, factoring
        self.local_inputs = local_inputs
        self.per_rank = False  # whether the graph is one data rank's call, and not that of all together
        self.gathers_experts = False  # whether such a call reads all experts, as ranks that stop apart must
        count = len(axes_of(mesh))
        self.pins: list[dict[Value, Pin]] = [{} for _ in range(count)]
        self.stage_pins: dict[Op, tuple[frozenset[int], str]] = {}
        self._original = State(
            [[choices[0] for choices in factoring.choices]] * count,
            [[REPLICATED] * len(graph.values)] * count,
            [[Reason("default")] * len(graph.values)] * count,
            stages=[0] * len(graph.ops),
        )
        self.state = self._original.copy()
        self._backups: list[State] = []

    def backup(self) -> None:
        self._backups.append(self.state.copy())

    def restore(self, original: bool = False) -> None:
        """Returns to the last backup, or to the state before anything was completed."""
        if original:
            self._backups = [self._original.copy()]
        if not self._backups:
            raise PlanError("There is no backup to restore. Call backup() first, or restore(original=True).")
        self.state = self._backups.pop()

    @property
    def axes(self) -> tuple[Axis, ...]:
        return axes_of(self.mesh, self.state.microbatches)

    @property
    def context_axes(self) -> list[int]:
        return [index for index, axis in enumerate(self.axes) if axis.role is Role.CONTEXT]

    @property
    def separate_axes(self) -> list[int]:
        """Those along which ranks make calls of their own. They shard stored parameters, and nothing in the graph."""
        return [index for index, axis in enumerate(self.axes) if axis.role is Role.DATA] if self.per_rank else []

    @property
    def grid(self) -> Grid:
        axes = self.axes
        data = [i for i, axis in enumerate(axes) if axis.role is Role.DATA and not self.per_rank]
        free = [i for i, axis in enumerate(axes) if axis.role is Role.FREE and self._may_shard_batch(i)]
        return Grid(axes, (*data, *free, len(axes) - 1))

    def _may_shard_batch(self, axis: int) -> bool:
        inputs = (self.state.placements[axis][value.index] >= 0 for value in self.graph.inputs.values())
        return any(choice.batch for choice in self.state.choices[axis]) or any(inputs)

    @cached_property
    def batch_size(self) -> int:
        factors = (factor for value in self.graph.inputs.values() for _, factor in self.factoring.factors(value))
        return max((self.graph.hint(factor.units) for factor in factors if factor.batch), default=1)

    def dims(self, value: Value) -> Dims:
        return self.factoring.dims[value.index]

    def layout(self, value: Value) -> Layout:
        return tuple([column[value.index] for column in self.state.placements])

    def input_layout(self, value: Value) -> Layout:
        """How an input arrives: replicated, or with local inputs, with its samples sharded over the data ranks."""
        batch = self.factoring.batch_placement(value) if self.local_inputs else REPLICATED
        return tuple(batch if axis.role is Role.DATA else REPLICATED for axis in self.axes)

    def needs(self, op: Op) -> list[Layout]:
        return list(zip(*[column[op.index].needs for column in self.state.choices]))

    def choose(self, axis: int, op: Op, choice: Choice, reason: Reason) -> None:
        state = self.state
        state.choices[axis][op.index] = choice
        for result, placement in zip(op.results, choice.gives):
            state.placements[axis][result.index], state.reasons[axis][result.index] = placement, reason

    @cached_property
    def input_only(self) -> frozenset[Value]:
        """The values that depend on no parameter, and on no loop."""
        found = {value for value in self.graph.values if value.source not in (None, Source.PARAMETER)}
        for op in self.graph.ops:
            if found.issuperset(op.dependencies) and not op.loops:
                found.update(op.results)
        return frozenset(found)

    @cached_property
    def weights(self) -> Mapping[Value, str]:
        """The parameters and their views and casts, with the parameter's name."""
        found = {value: name for name, value in self.graph.parameters.items()}
        for op in self.graph.ops:
            if op.target in _PARAMETER_VIEWS and op.operands[0] in found:
                found[op.results[0]] = found[op.operands[0]]
        return found

    def floats(self, op: Op) -> bool:
        return not op.results or op.results[0] in self.input_only or op.results[0] in self.weights

    def stages_of(self, value: Value) -> tuple[int, ...]:
        """Where a value is made; for a parameter, where it is used."""
        if value in self.weights:
            found = (
                self.stages_of(op.results[0]) if self.floats(op) else (self.state.stages[op.index],)
                for op in value.users
            )
            return tuple(sorted({stage for stages in found for stage in stages} - {FLOATING}))
        stage = self.state.stages[value.producer.index] if value.producer else FLOATING
        return () if stage == FLOATING else (stage,)

    def process_mesh(self, ranks: tuple[int, ...]) -> Mesh:
        """The sub-mesh of one pipeline rank; for none or several, the whole mesh."""
        return self.meshes[ranks[0]] if len(set(ranks)) == 1 else self.mesh

    @cached_property
    def meshes(self) -> list[Mesh]:
        """The meshes in use: one a pipeline rank."""
        count = self.mesh.size(PIPELINE)
        return [self.mesh.select(pp=rank) for rank in range(count)] if count > 1 else [self.mesh]

    def peers(self, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ranks from which `rank` gets activations, and those to which it sends them."""
        here, ranks = self.mesh.coordinates(rank).get(PIPELINE, 0), self.state.stage_ranks
        line = self.mesh.axis_group(rank, PIPELINE) if len(self.meshes) > 1 else (rank,)
        hops = sorted({hop for hop in pairwise(ranks) if hop[0] != hop[1]})
        return tuple(line[a] for a, b in hops if b == here), tuple(line[b] for a, b in hops if a == here)

    def tensor_attr(self, value: Value) -> TensorDistAttr:
        axes, layout, stages, ranks = self.axes, self.layout(value), self.stages_of(value), self.state.stage_ranks
        storage = self.state.storage.get(value.name) if value.source is Source.PARAMETER else None
        return TensorDistAttr(
            self.process_mesh(storage.holders if storage else tuple(ranks[stage] for stage in stages)),
            spec_of(self.dims(value), layout, axes),
            {axis.name: REDUCTIONS[placement] for axis, placement in zip(axes, layout) if placement <= PARTIAL},
            stages,
            ranks[: stages[0]].count(ranks[stages[0]]) if stages else None,
            frozenset(axis.name for axis, pins in zip(axes, self.pins) if value in pins),
            {axis.name: reasons[value.index] for axis, reasons in zip(axes[:-1], self.state.reasons)},
        )

    def op_attr(self, op: Op) -> OpDistAttr:
        stage = self.state.stages[op.index]
        mesh = self.process_mesh(() if stage == FLOATING else (self.state.stage_ranks[stage],))
        return OpDistAttr(mesh, tuple(self.needs(op)), tuple(map(self.layout, op.results)), stage)

    def validate(self) -> None:
        """Raises unless every op runs in a way that its rule allows, every pin holds, and stages follow the data."""
        state = self.state
        for axis, choices, placements, pins in zip(self.axes, state.choices, state.placements, self.pins):
            for op, choice in zip(self.graph.ops, choices):
                if choice not in self.factoring.choices[op.index] or (choice.batch and not axis.may_shard_batch):
                    raise PlanError(f"{op.name} in {op.where} cannot be sharded that way along {axis.name}.")
                if choice.gives != tuple(placements[result.index] for result in op.results):
                    raise PlanError(f"{op.name} in {op.where} does not give its results' layout along {axis.name}.")
            for value, pin in pins.items():
                if placements[value.index] not in pin.allowed:
                    raise PlanError(f"The pin {pin.text} does not hold for {value.name!r} along {axis.name}.")
        for op, stage in zip(self.graph.ops, state.stages):
            if stage == FLOATING and not (self.floats(op) or op in state.late):
                raise PlanError(f"{op.name} in {op.where} has no stage.")
            for producer in (value.producer for value in op.dependencies if value.producer):
                before = state.stages[producer.index]
                against = before < stage if producer.backward else before > stage and not op.backward
                if against and FLOATING not in (before, stage):
                    raise PlanError(f"{op.where} is on stage {stage}, but needs {producer.where} on stage {before}.")
        for op, (allowed, text) in self.stage_pins.items():
            if state.stages[op.index] not in (FLOATING, *allowed):
                raise PlanError(f"The stage pin {text} does not hold for {op.name} in {op.where}.")

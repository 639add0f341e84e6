"""The `Plan`: what was decided, as versioned JSON."""

import os
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from autopar.completion.decisions import Decisions, record
from autopar.completion.pins import enclosing
from autopar.completion.stages import staged_ops
from autopar.ir.context import dims_mapping
from autopar.ir.graph import Source
from autopar.ir.layout import spec_of
from autopar.ir.mesh import Mesh
from autopar.passes.collectives import CollectiveKind, transfers
from autopar.passes.lowered import Lowered
from autopar.planner.files import read_json, write_json
from autopar.planner.strategy import Strategy

Spec = tuple[str | tuple[str, ...] | None, ...]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class TensorPlan(_Frozen):
    shape: tuple[int, ...]
    process_mesh: Mesh
    spec: Spec
    storage_spec: Spec

    @property
    def dims_mapping(self) -> tuple[Any, ...]:
        return dims_mapping(self.spec, self.process_mesh)


class Collective(_Frozen):
    kind: CollectiveKind
    mesh_dim: str
    bytes: int
    stage: int
    phase: str
    module: str
    line: str


class Plan(_Frozen):
    version: Literal[1] = 1
    mesh: Mesh
    strategy: Strategy
    stages: dict[str, int]  # by module, the stage on which it begins
    tensors: dict[str, TensorPlan]
    collectives: list[Collective]
    fallbacks: list[str]
    decisions: Decisions

    def save(self, path: str | os.PathLike[str]) -> None:
        write_json(path, self)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        return read_json(path, cls)


def make_plan(lowered: Lowered, strategy: Strategy, aliases: dict[str, str]) -> Plan:
    context, graph = lowered.context, lowered.context.graph
    tensors = {}
    for name, value in (graph.inputs | graph.sources[Source.BUFFER] | graph.parameters).items():
        attr, storage = context.tensor_attr(value), context.state.storage.get(name)
        stored = spec_of(storage.dims, storage.layout, context.axes) if storage else (None,) * value.ndim
        shape = tuple(map(graph.hint, value.shape))
        tensors[name] = TensorPlan(shape=shape, process_mesh=attr.process_mesh, spec=attr.spec, storage_spec=stored)
    stages: dict[str, int] = {}
    for op in staged_ops(context):
        if op.module not in stages:
            for module in enclosing(op.module):
                stages.setdefault(module, context.state.stages[op.index])
    collectives = []
    for kind, mesh_dim, size, stage, phase, origin, calls in transfers(lowered):
        module, line = (origin.module, origin.line) if origin else ("", "")
        entry = Collective(kind=kind, mesh_dim=mesh_dim, bytes=size, stage=stage, phase=phase, module=module, line=line)
        collectives += [entry] * calls
    return Plan(
        mesh=context.mesh,
        strategy=strategy,
        stages=stages,
        tensors=tensors | {alias: tensors[name] for alias, name in aliases.items()},
        collectives=collectives,
        fallbacks=sorted({op.name for op, rule in zip(graph.ops, context.rules) if rule is None}),
        decisions=record(context),
    )

"""The `Plan`: what was decided, why, and what it is predicted to cost, as versioned JSON.

plan.save("plan.json")
print(Plan.load("plan.json").explain("up.weight"))
"""

import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import SerializationInfo, model_serializer, model_validator
from torch import nn

from autopar.completion.decisions import Decisions, record
from autopar.completion.pins import enclosing
from autopar.completion.stages import staged_ops
from autopar.ir.context import DistributedContext, dims_mapping
from autopar.ir.graph import Source, Value
from autopar.ir.layout import spec_of
from autopar.ir.mesh import Mesh
from autopar.padding import explain_padding
from autopar.passes.collectives import CollectiveKind, transfers
from autopar.passes.lowered import Lowered
from autopar.planner.cost.cluster import Cluster
from autopar.planner.cost.step import Cost, Frozen
from autopar.planner.files import read_json, write_json
from autopar.planner.plan import plan_file
from autopar.planner.plan.explain import Notes, explain_plan, explain_tensor, why
from autopar.planner.plan.places import Portable
from autopar.planner.plan.repeats import RepeatedWork, repeated_work
from autopar.planner.problem import Problem, table
from autopar.planner.strategy import Strategy
from autopar.schedules import Schedule, Timeline, simulate

Spec = tuple[str | tuple[str, ...] | None, ...]


class TensorPlan(Frozen):
    shape: tuple[int, ...]
    process_mesh: Mesh
    spec: Spec
    storage_spec: Spec
    factors: tuple[tuple[int, ...], ...]  # the sizes into which each dimension falls, outermost first
    reasons: dict[str, Portable]  # by mesh dimension

    @property
    def dims_mapping(self) -> tuple[Any, ...]:
        return dims_mapping(self.spec, self.process_mesh)


class CollectiveCall(Frozen):
    kind: CollectiveKind
    mesh_dim: str
    bytes: int
    stage: int
    phase: str
    module: str  # for a bucket, the innermost one that has all of its weights
    line: Portable
    weights: tuple[str, ...] = ()  # those that it gathers, or whose gradients it reduces, as one bucket


class RunnerUp(Frozen):
    description: str
    step_seconds: float
    peak_bytes: int
    fits: bool


class ModelIdentity(Frozen):
    """`structure` is a hash of the modules' names and classes, and of which tensors are tied."""

    name: str
    structure: str

    @classmethod
    def of(cls, model: nn.Module, aliases: Mapping[str, str]) -> "ModelIdentity":
        tree = [(name, type(module).__name__) for name, module in model.named_modules(remove_duplicate=False)]
        text = repr((tree, sorted(aliases.items())))
        return cls(name=type(model).__name__, structure=hashlib.sha256(text.encode()).hexdigest()[:32])


class Plan(Frozen):
    version: Literal[1] = 1
    model: ModelIdentity
    mesh: Mesh
    strategy: Strategy
    cluster: Cluster
    cost: Cost
    runners_up: list[RunnerUp]
    fallbacks: list[str]
    repeated: tuple[RepeatedWork, ...] = ()
    statistics: tuple[Portable, ...] = ()  # where the batch is reduced to what an extra forward pass must make first
    padding: Portable = ""  # whether dead tokens are skipped, or what prevents it
    stages: dict[str, int]  # by module, the stage on which it begins
    tensors: dict[str, TensorPlan]
    collectives: list[CollectiveCall]
    decisions: Decisions

    def save(self, path: str | os.PathLike[str]) -> None:
        write_json(path, self)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        return read_json(path, cls)

    def explain(self, name: str | None = None) -> str:
        """Why the named parameter, buffer or argument has its layout; with no name, where time and memory go."""
        return explain_plan(self) if name is None else explain_tensor(self, name)

    def digest(self) -> str:
        """Equal for plans that give the same programs. Predictions and explanations do not count."""
        return plan_file.digest(self.model_dump(mode="json", include=set(plan_file.DECIDING)))

    def table(self) -> Schedule:
        """The schedule's compute actions, by pipeline rank."""
        return table(self.strategy, self.mesh, self.cost.microbatches, self.cost.stages)

    def timeline(self) -> Timeline:
        """The table played against the stages' predicted times."""
        return simulate(self.table(), self.cost.stages)

    def __repr__(self) -> str:
        return f"<Plan for {self.model.name} on ({self.mesh})>"

    def __str__(self) -> str:
        return self.explain()

    @model_serializer(mode="wrap", when_used="json")
    def _pack(self, serialize: Any, info: SerializationInfo) -> dict[str, Any]:
        fields = serialize(self.model_copy(update={"tensors": {}, "collectives": []}))
        if "mesh" in fields:
            fields["mesh"] = plan_file.pack_mesh(self.mesh)
        if "tensors" in fields:
            fields["tensors"] = {
                name: tensor.model_dump(mode="json", exclude={"process_mesh"})
                | {"pipeline_rank": plan_file.pipeline_rank(self.mesh, tensor.process_mesh)}
                for name, tensor in self.tensors.items()
            }
        if "collectives" in fields:
            fields["collectives"] = plan_file.pack_collectives(self.collectives)
        return fields | ({"digest": plan_file.digest(fields)} if fields.keys() >= set(plan_file.DECIDING) else {})

    @model_validator(mode="before")
    @classmethod
    def _unpack(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or not isinstance(fields.get("mesh"), dict):
            return fields
        if not isinstance(fields["mesh"].get("shape"), list):  # not from JSON
            return fields
        try:
            fields, mesh = dict(fields), plan_file.unpack_mesh(fields["mesh"])
            if fields.pop("digest") != plan_file.digest(fields):
                raise ValueError("its model, mesh, strategy or decisions were changed after it was saved")
            fields["strategy"] = plan_file.with_safe_messages(fields["strategy"])
            meshes, tensors = plan_file.pipeline_meshes(mesh), {}
            for name, tensor in fields["tensors"].items():
                tensors[name] = dict(tensor)
                tensors[name]["process_mesh"] = meshes[tensors[name].pop("pipeline_rank")]
            collectives = plan_file.unpack_collectives(fields["collectives"], CollectiveCall)
            if strangers := {row[1] for row in fields["collectives"]} - set(mesh.dim_names):
                raise ValueError(f"a collective runs along {min(strangers)!r}, which its mesh lacks")
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"an entry is missing or of the wrong kind ({error!r})") from None
        return fields | {"mesh": mesh, "tensors": tensors, "collectives": collectives}


def make_plan(
    problem: Problem,
    model: ModelIdentity,
    strategy: Strategy,
    lowered: Lowered,
    cost: Cost,
    runners_up: Sequence[RunnerUp] = (),
    notes: Notes | None = None,
) -> Plan:
    context, graph = lowered.context, lowered.context.graph
    named = graph.inputs | graph.sources[Source.BUFFER] | graph.parameters
    tensors = {name: _tensor_plan(context, name, value, notes) for name, value in named.items()}
    collectives = []
    for each in transfers(lowered):
        op = next(iter(graph.parameters[each.weights[0]].users), None) if len(each.weights) == 1 else each.op
        module, line = (op.module, op.line) if op else (_common_module(each.weights), "")
        fields = {name: getattr(each, name) for name in ("kind", "mesh_dim", "bytes", "stage", "phase", "weights")}
        collectives += [CollectiveCall(**fields, module=module, line=line)] * each.calls
    return Plan(
        model=model,
        mesh=context.mesh,
        strategy=strategy,
        cluster=problem.cluster,
        cost=cost,
        runners_up=list(runners_up),
        fallbacks=sorted({op.name for op, rule in zip(graph.ops, context.rules) if rule is None}),
        repeated=tuple(repeated_work(context)),
        statistics=tuple(sorted({value.producer.where for value in context.state.statistics if value.producer})),
        padding=explain_padding(context, strategy.skip_padding),
        stages=_stages(context, problem.pins.aliases),
        tensors=tensors | {alias: tensors[name] for alias, name in problem.pins.aliases.items()},
        collectives=collectives,
        decisions=record(context),
    )


def _common_module(weights: Sequence[str]) -> str:
    shared = [set(enclosing(name.rpartition(".")[0])) for name in weights]
    return max(set.intersection(*shared), key=len, default="") if shared else ""


def _tensor_plan(context: DistributedContext, name: str, value: Value, notes: Notes | None) -> TensorPlan:
    attr, hint = context.tensor_attr(value), context.graph.hint
    storage = context.state.storage[name] if value.source is Source.PARAMETER else None
    return TensorPlan(
        shape=tuple(map(hint, value.shape)),
        process_mesh=attr.process_mesh,
        spec=attr.spec,
        storage_spec=spec_of(storage.dims, storage.layout, context.axes) if storage else (None,) * value.ndim,
        factors=tuple(tuple(hint(factor.size) for factor in factors) for factors in context.dims(value)),
        reasons={axis.name: why(context, index, value, notes) for index, axis in enumerate(context.axes[:-1])},
    )


def _stages(context: DistributedContext, aliases: Mapping[str, str]) -> dict[str, int]:
    """A module is where its first op runs. One without a staged op is with its parameters, or else with its users."""
    state, graph = context.state, context.graph
    found = [(op.module, state.stages[op.index]) for op in staged_ops(context)]
    for name in (*graph.parameters, *aliases):
        if (first := aliases.get(name, name)) in graph.parameters:
            used = context.stages_of(graph.parameters[first])
            stage = used[0] if used else state.stage_ranks.index(state.storage[first].holders[0])
            found.append((name.rpartition(".")[0], stage))
    needed: dict[int, int] = {}  # for an op that floats, the first stage that asks for it
    for op in reversed([op for op in graph.ops if not op.backward]):
        users = (needed[user.index] for result in op.results for user in result.users if user.index in needed)
        own = state.stages[op.index]
        needed[op.index] = own if own >= 0 else min(users, default=len(state.stage_ranks) - 1)
    found += [(graph.ops[index].module, stage) for index, stage in reversed(needed.items())]
    stages: dict[str, int] = {}
    for module, stage in found:
        if module not in stages:
            for name in enclosing(module):
                stages.setdefault(name, stage)
    return stages

"""Reads the user's pins into the context. One that matches nothing, conflicts or cannot hold is an error."""

import json
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from autopar.errors import PlanError, nearest
from autopar.ir.context import DistributedContext, Pin
from autopar.ir.factoring import balance
from autopar.ir.graph import Source, Value
from autopar.ir.layout import REPLICATED, Role
from autopar.ir.mesh import PIPELINE
from autopar.ops.library import pin as pin_op


def _matches(pattern: str, names: Collection[str]) -> list[str]:
    return [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]


def matching(pattern: str, names: Collection[str], what: str) -> list[str]:
    found = _matches(pattern, names)
    if not found:
        raise PlanError(f"{pattern!r} matches no {what}. Nearest: {nearest(pattern, names)}.")
    return found


def enclosing(module: str) -> list[str]:
    """The names of a module and of those around it, outermost first."""
    parts = module.split(".") if module else []
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def pin_shardings(
    context: DistributedContext, shardings: Mapping[str, Sequence[Any]], aliases: Mapping[str, str], strict: bool
) -> None:
    """`aliases` maps each further name of a tied tensor to its first. Unless `strict`, a pattern may match nothing."""
    graph = context.graph
    named = graph.parameters | graph.sources[Source.BUFFER] | graph.inputs
    named |= {alias: named[name] for alias, name in aliases.items()}
    for pattern, spec in shardings.items():
        if strict or _matches(pattern, named):
            for name in matching(pattern, named, "parameter, buffer or argument"):
                _pin(context, named[name], spec, f"{pattern!r}: {spec!r}")
    for op in graph.ops:
        if op.target is pin_op:
            spec = [... if entry == "..." else entry for entry in json.loads(op.args[1])]
            _pin(context, op.results[0], spec, f"{op.args[1]} in {op.where}")


def _pin(context: DistributedContext, value: Value, spec: Any, text: str) -> None:
    if not isinstance(spec, (tuple, list)) or len(spec) != value.ndim:
        raise PlanError(f"The pin {text} needs a tuple of one entry a dimension of {value.name!r}, {value.shape}.")
    mesh, sharded = context.mesh, dict[str, int]()
    valid = [name for name in mesh.dim_names if name != PIPELINE]
    for dim, entry in enumerate(spec):
        names = [] if entry is None or entry is ... else list(entry) if isinstance(entry, (tuple, list)) else [entry]
        for name in names:
            if name not in valid:
                raise PlanError(f"The pin {text} cannot shard by {name!r}. Nearest: {nearest(str(name), valid)}.")
            if name in sharded:
                raise PlanError(f"The pin {text} uses {name!r} twice. A mesh dimension shards a tensor once.")
            sharded[name] = dim
        if names != sorted(names, key=valid.index):
            raise PlanError(f"The pin {text} must list its names in the mesh's order, {tuple(valid)}.")
    for index, axis in enumerate(context.axes[:-1]):
        factors = context.factoring.factors(value)
        legal = [i for i, (_, factor) in enumerate(factors) if axis.may_shard_batch or not factor.batch]
        if axis.role is Role.CONTEXT and value in context.weights:
            if axis.name in sharded:
                raise PlanError(
                    f"The pin {text} shards the weight {value.name!r} by 'cp', which shards the sequence. Use 'tp' to "
                    "compute on shards of it, or zero=3 to store it sharded."
                )
            legal = []
        if axis.name not in sharded:
            allowed = {REPLICATED, *(i for i in legal if spec[factors[i][0]] is ...)}
        elif candidates := [i for i in legal if factors[i][0] == sharded[axis.name]]:
            allowed = {best_factor(context, value, index, candidates)}
        elif value.shape[sharded[axis.name]] == 1:
            allowed = {REPLICATED}
        else:
            what = "weights" if axis.role is Role.TENSOR else "the sequence"
            raise PlanError(
                f"The pin {text} shards the batch of {value.name!r} by {axis.name!r}, which shards {what}. Use 'dp'."
            )
        if earlier := context.pins[index].get(value):
            allowed &= earlier.allowed
            if not allowed:
                raise PlanError(f"The pins {earlier.text} and {text} conflict on {value.name!r}. Keep one of them.")
        context.pins[index][value] = Pin(frozenset(allowed), text)


def best_factor(context: DistributedContext, value: Value, axis: int, candidates: list[int]) -> int:
    """What the axis's name calls for; else the most even factor that every op can shard (heads, not their width)."""
    factoring, (_, size, role) = context.factoring, context.axes[axis]

    def merit(index: int) -> tuple[bool, bool, float]:
        factor, family = factoring.factors(value)[index][1], factoring.families[value.index][index]
        evenness = balance(context.graph.hint(factor.units), size)
        named = family in factoring.sequences if role is Role.CONTEXT else factor.batch and role is not Role.TENSOR
        return named, family not in factoring.blocked, evenness

    return max(candidates, key=merit)


def pin_stages(context: DistributedContext, stages: Mapping[str, int], stage_ranks: tuple[int, ...]) -> None:
    pinned: dict[str, tuple[frozenset[int], str]] = {}
    modules = dict.fromkeys(context.graph.modules)
    for pattern, stage in stages.items():
        text = f"{pattern!r}: {stage!r}"
        if not isinstance(stage, int) or not 0 <= stage < len(stage_ranks):
            raise PlanError(f"The stage pin {text} is out of range: the stages are 0 to {len(stage_ranks) - 1}.")
        for name in matching(pattern, modules, "module"):
            for other in (pinned[outer] for outer in enclosing(name) if outer in pinned):
                if other[0] != {stage}:
                    raise PlanError(f"The stage pins {other[1]} and {text} conflict on {name!r}. Keep one of them.")
            pinned[name] = frozenset({stage}), text
    by_module: dict[str, list[tuple[frozenset[int], str]]] = {}
    context.stage_pins = {}
    for op in context.graph.ops:
        if op.module not in by_module:
            by_module[op.module] = found = [pinned[name] for name in enclosing(op.module) if name in pinned]
            if found and found[0][0] != found[-1][0]:
                raise PlanError(f"The stage pins {found[0][1]} and {found[-1][1]} conflict. Keep one of them.")
        if by_module[op.module] and not op.backward:
            context.stage_pins[op] = by_module[op.module][0]
        if op.target is pin_op and op.args[3] and set(op.args[3]) != set(context.mesh.process_ids):
            ranks = [rank for rank, mesh in enumerate(context.meshes) if set(mesh.process_ids) == set(op.args[3])]
            if not ranks:
                raise PlanError(f"The mesh pinned in {op.where} is no pipeline stage. Use mesh.select(pp=...).")
            allowed = frozenset(stage for stage, rank in enumerate(stage_ranks) if rank == ranks[0])
            outer, text = context.stage_pins.get(op, (allowed, ""))
            if not allowed & outer:
                raise PlanError(f"The stage pins {text} and in {op.where} conflict. Keep one of them.")
            context.stage_pins[op] = allowed & outer, f"in {op.where}"

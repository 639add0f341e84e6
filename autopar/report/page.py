"""The visual report: one HTML file with its style, script and data inside, which opens offline.

The page's script gets everything as JSON and writes it to the document as text alone, so no name can become markup.
"""

import itertools
import json
import linecache
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from importlib import resources
from typing import Any

import torch

from autopar.completion.pins import enclosing
from autopar.ir.context import DistributedContext
from autopar.ir.graph import Graph, Source, Value
from autopar.ir.layout import EXPERTS, Dims, Layout, Role, factors_of
from autopar.ir.mesh import PIPELINE, Mesh
from autopar.planner.cost.step import PeakMemory
from autopar.planner.plan import CollectiveCall, Plan
from autopar.planner.plan.explain import describe_host, describe_rate, format_bytes, format_seconds, room_left, why
from autopar.planner.plan.places import without_folders
from autopar.report.listing import ListedTensor, Resharding, Row, label, pattern, spans
from autopar.report.summary import first_stages
from autopar.report.text import layout_of, remarks_of, statement, strategy_of, type_of
from autopar.report.trace import KINDS

_FOLDER = re.compile(r"(?:^|(?<=^hf:))(?:/|[A-Za-z]:\\).*[/\\](?=[^/\\])")  # of a model that was named by its full path
_SCRIPTS = ("page.js", "page_timeline.js", "page_search.js")
_MFU = "MFU is the model's matmul FLOPs / (step time × devices × a device's peak FLOP/s)."
_MEMORY = {
    "gathered": "weights that ZeRO has gathered, or that are cast for computing",
    "activations": "saved for the backward pass",
    "working": "temporary values and buffers",
}
_ROLES = {
    Role.DATA: "shards the batch",
    Role.CONTEXT: "shards the sequence",
    Role.TENSOR: "shards the weight matrices",
}
_MOST_RUNS = 1024  # drawn along one dimension of a tensor

Stored = Callable[[str], torch.dtype]  # the type in which a parameter is stored, by its name


def report_html(title: str, plan: Plan, context: DistributedContext, rows: Sequence[Row], dtype_of: Stored) -> str:
    sources = _Sources(context.graph)
    data = {
        "title": _FOLDER.sub("", title),
        "subtitle": f"{plan.mesh.size()} × {plan.cluster.name} as {plan.mesh}; {strategy_of(plan)}",
        "mesh": {"names": plan.mesh.dim_names, "shape": plan.mesh.shape, "pipeline": PIPELINE},
        "dims": _dims(plan, context),
        **_figures(plan),
        **_Modules(plan, context, sources, dtype_of).describe(rows),
        "stages": _stages(plan),
        "timeline": _timeline(plan),
        "memory": _memory(plan),
        "collectives": _collectives(plan, sources),
    }
    files = resources.files("autopar.report")
    parts = {name: (files / f"page.{name}").read_text("utf-8") for name in ("html", "css")}
    parts["js"] = "\n".join((files / name).read_text("utf-8") for name in _SCRIPTS)
    # Without "<", no text can close the script element or open a comment in it.
    parts["json"] = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return re.sub(r"/\* (css|js|json) \*/", lambda match: parts[match[1]], parts["html"])


def _dims(plan: Plan, context: DistributedContext) -> str:
    """What each mesh dimension does."""
    roles = {PIPELINE: "splits the layers into stages"}
    for index, axis in enumerate(context.axes[:-1]):
        free = _ROLES[Role.DATA] if index in context.state.batch_axes else "shards what the planner chose"
        roles[axis.name] = _ROLES.get(axis.role, free)
    roles[EXPERTS] = "shards the experts, and the batch outside them"
    return "; ".join(f"{name} {roles[name]}" for name in plan.mesh.dim_names if plan.mesh.size(name) > 1)


def _figures(plan: Plan) -> dict[str, Any]:
    cost = plan.cost
    figures = {
        "step time": format_seconds(cost.step_seconds),
        **({"a second for each device": rate} if (rate := describe_rate(cost)) else {}),
        "MFU": f"{cost.utilisation:.0%}",
        "pipeline bubble": f"{cost.bubble:.1%}",
        "exposed communication": format_seconds(cost.exposed_seconds),
        f"peak memory, of {format_bytes(cost.memory_limit)}": format_bytes(cost.peak_bytes),
    }
    basis = "rates measured on this cluster" if plan.cluster.measured else "estimated rates for this cluster"
    notes = [f"Times and memory are simulated, from {basis}.", _MFU]
    if cost.host_ratio > 1 and not plan.strategy.cuda_graphs:
        notes.append(describe_host(cost))
    if cost.peak_bytes > cost.memory_limit:
        notes.append("This plan does not fit in memory.")
    if plan.fallbacks:
        notes.append(f"These ops have no rule and run replicated: {', '.join(plan.fallbacks)}.")
    others = []
    for each in plan.runners_up:
        time, memory = format_seconds(each.step_seconds), format_bytes(each.peak_bytes)
        others.append([each.description, time, memory, "yes" if each.fits else "no"])
    return {"figures": figures, "note": " ".join(notes), "runnersUp": others}


class _Sources:
    """The code at source lines, which a plan names without their folders."""

    def __init__(self, graph: Graph) -> None:
        self._full = {without_folders(line): line for line in {op.line for op in graph.ops}}

    def at(self, line: str) -> list[str]:
        """A short place, the one within its package, and the code there."""
        file, _, number = self._full.get(line, line).rpartition(":")
        code = linecache.getline(file, int(number)).strip() if number.isdigit() and os.path.isabs(file) else ""
        return [os.path.basename(line), without_folders(line), code]


class _Modules:
    """The tree of modules with their rows, and how each row's tensors lie on the mesh."""

    def __init__(self, plan: Plan, context: DistributedContext, sources: _Sources, dtype_of: Stored) -> None:
        self.plan, self.context, self.grid, self.sources = plan, context, context.grid, sources
        self.dtype_of = dtype_of
        self._lists: dict[str, int] = {}  # as JSON; most tensors share theirs with others
        self.tensors: list[dict[str, Any]] = []
        self.splits: list[dict[str, Any]] = []
        self._known: dict[Any, int] = {}

    def describe(self, rows: Sequence[Row]) -> dict[str, Any]:
        members: dict[str, dict[str, None]] = defaultdict(dict, {"": {"": None}})
        ranks: dict[str, set[int]] = defaultdict(set)
        own: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for row in rows:
            if row.phase != "update":
                own[pattern(row.modules[0])].append(self._row(row))
                for name in (name for module in row.modules for name in enclosing(module)):
                    members[pattern(name)][name] = None
                    ranks[pattern(name)].update(row.ranks)
        nodes: dict[str, dict[str, Any]] = {}
        for key, names in members.items():
            nodes[key] = {
                "name": label(list(names)).rpartition(".")[2],
                "names": self._shared(list(names)),
                "count": len(names),
                "ranks": f"{PIPELINE}={spans(ranks[key])}" if ranks[key] and self.plan.mesh.size(PIPELINE) > 1 else "",
                "rows": own[key],
                "children": [],
            }
            if key:
                nodes[key.rpartition(".")[0]]["children"].append(nodes[key])
        lists = list(map(json.loads, self._lists))
        return {"tree": nodes[""], "tensors": self.tensors, "splits": self.splits, "lists": lists}

    def _shared(self, entries: Any) -> int:
        """Its index in `lists`."""
        return self._lists.setdefault(json.dumps(entries), len(self._lists))

    def _row(self, row: Row) -> dict[str, Any]:
        first = len(self.tensors)
        self.tensors += [self._tensor(row, index) for index in range(len(row.results))]
        source = any(value.source in (Source.PARAMETER, Source.BUFFER, Source.INPUT) for value in row.values)
        return {
            "phase": row.op if source else row.phase,
            "text": row.names[0].removeprefix(f"{row.modules[0]}.") if source else statement(row),
            "source": source,
            "remarks": remarks_of(row),
            "count": len(row.modules),
            "tensors": list(range(first, len(self.tensors))),
        }

    def _tensor(self, row: Row, index: int) -> dict[str, Any]:
        """Its modules, names, holders and reasons are lists, with an entry for each module that is folded into it."""
        context, tensor, value, members = self.context, row.results[index], row.values[index], row.members or (row,)
        views = {"while computing": self._view(tensor)}
        storage = context.state.storage.get(value.name) if value.source is Source.PARAMETER else None
        if storage and storage.layout != tensor.layout:
            spec = self.plan.tensors[value.name].storage_spec
            dtype = str(self.dtype_of(value.name)).removeprefix("torch.")
            views["as stored"] = self._view(ListedTensor(tensor.shape, dtype, spec, (), storage.dims, storage.layout))
            zero = f"so that each rank stores only its part, because of zero={self.plan.strategy.zero}"
            views["as stored"]["why"] = {
                axis.name: f"Dimension {factors_of(storage.dims)[stored][0]} is sharded {zero}."
                for axis, stored, used in zip(context.axes, storage.layout, tensor.layout)
                if stored != used
            }
        holders = [self._holders(each.values[index]) for each in members]
        if value.source and value.name in self.plan.tensors:  # These have the search's costs too.
            reasons = [self._reasons(self.plan.tensors[each.values[index].name].reasons) for each in members]
        else:
            first = {axis.name: why(context, i, value) for i, axis in enumerate(context.axes[:-1])}
            reasons = [self._reasons(first), *[self._reasons(first, row.modules[0])] * (len(members) - 1)]
        return {
            "modules": self._shared(row.modules),
            "names": self._shared([each.names[index] for each in members]),
            "holders": self._shared(holders),
            "why": self._shared(reasons),
            "alike": self._alike(row.modules, holders),
            "source": value.source is not None,
            "reshards": list(map(_resharding, row.reshardings)),
            "type": type_of(tensor),
            "shape": tensor.shape,
            "layout": layout_of(tensor),
            "kind": _kind(tensor, storage is not None, "as stored" in views),
            "weight": storage is not None,
            "partial": [name for name, _ in tensor.partial],
            "views": views,
            "line": self.sources.at(row.line),
        }

    def _holders(self, value: Value) -> Sequence[int]:
        state = self.context.state
        if value.source is Source.PARAMETER and value.name in state.storage:
            return state.storage[value.name].holders
        return sorted({state.stage_ranks[stage] for stage in self.context.stages_of(value)})

    def _reasons(self, reasons: Mapping[str, str], borrowed_from: str = "") -> int:
        """As sentences. An activation's are worked out for the first of its modules alone."""
        start = f"As in {borrowed_from}: " * bool(borrowed_from)
        texts = {axis: start + without_folders(reason) for axis, reason in reasons.items()}
        return self._shared({axis: f"{text[0].upper()}{text[1:]}." for axis, text in texts.items()})

    def _alike(self, modules: Sequence[str], holders: Sequence[Sequence[int]]) -> str:
        groups: dict[str, list[str]] = defaultdict(list)
        for module, ranks in zip(modules, holders) if len(modules) > 1 else ():
            groups[f" on {PIPELINE}={spans(ranks) or 'any'}" * (self.plan.mesh.size(PIPELINE) > 1)].append(module)
        return "; ".join(label(names) + where for where, names in groups.items())

    def _view(self, tensor: ListedTensor) -> dict[str, Any]:
        """Its splits are, per dimension, an index into `splits`. They show all micro-batches together."""
        dims, layout = tensor.dims, tensor.layout
        factors, view = factors_of(dims), []
        for dim in range(len(dims)):
            before = sum(map(len, dims[:dim]))
            own = (*(p - before if p >= 0 and factors[p][0] == dim else -1 for p in layout[:-1]), -1)
            if (dims[dim], own) not in self._known:
                self._known[dims[dim], own] = len(self.splits)
                self.splits.append(self._split((dims[dim],), own))
            view.append(self._known[dims[dim], own])
        return {"type": type_of(tensor), "layout": layout_of(tensor), "splits": view}

    def _split(self, dims: Dims, layout: Layout) -> dict[str, Any]:
        """The runs of indices along one dimension, for each place along the axes that shard it."""
        axes, grid = [axis for axis, placement in enumerate(layout) if placement >= 0], self.grid
        if any(not isinstance(factor.size, int) for factor in dims[0]):  # A size that depends on data.
            return {"axes": [], "parts": [{"runs": [[0, 1]], "length": "?", "more": 0}]}
        parts, places = [], list(itertools.product(*(range(grid.axes[axis].size) for axis in axes)))
        most = max(_MOST_RUNS // len(places), 1)
        for place in places:
            indices = dict(zip(axes, place))
            at = tuple(indices.get(axis, 0) for axis in range(len(layout)))
            (runs,) = grid.ranges(dims, layout, at)
            parts.append({"runs": runs[:most], "length": sum(b - a for a, b in runs), "more": len(runs[most:])})
        return {"axes": [grid.axes[axis].name for axis in axes], "parts": parts}


def _kind(tensor: ListedTensor, weight: bool, gathered: bool) -> str:
    """What a colour stands for. Activations have too many layouts to give each its own."""
    if weight and (any(tensor.spec) or gathered):
        return layout_of(tensor) if any(tensor.spec) else "sharded only as stored"
    names = [name for entry in tensor.spec if entry for name in ([entry] if isinstance(entry, str) else entry)]
    return "partial" if tensor.partial else f"sharded by {', '.join(sorted(names))}" if names else "replicated"


def _resharding(each: Resharding) -> str:
    kind, mesh_dim, size = each.move
    tensor, amount = f"{each.name} {type_of(each.before)}", "" if size is None else f", {format_bytes(size)}"
    if mesh_dim == PIPELINE:
        return f"{tensor} goes to another stage as {layout_of(each.before)}, by {kind}{amount}."
    return f"{tensor} goes from {layout_of(each.before)} to {layout_of(each.after)}, by {kind} over {mesh_dim}{amount}."


def _ranks_at(mesh: Mesh, index: int) -> str:
    return spans((mesh.select(pp=index) if PIPELINE in mesh.dim_names else mesh).process_ids)


def _stages(plan: Plan) -> list[dict[str, Any]]:
    """A module that holds others is left out, unless it is numbered."""
    first = first_stages(plan)
    parents = {parent for name in first for parent in enclosing(name) if parent != name}
    modules: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in (name for name in first if name not in parents):
        modules[first[name]][pattern(name)].append(name)
    texts = {stage: ", ".join(map(label, groups.values())) for stage, groups in modules.items()}
    return [
        {"stage": stage, "rank": rank, "ranks": _ranks_at(plan.mesh, rank), "modules": texts.get(str(stage), "")}
        for stage, rank in enumerate(plan.table().stage_ranks)
    ]


def _timeline(plan: Plan) -> dict[str, Any]:
    """After the schedule come the costs that the model counts once a step, for the slowest rank."""
    timeline, cost = plan.timeline(), plan.cost
    seconds = max(cost.step_seconds, timeline.seconds)
    scale, update = 1 / (seconds or 1), max(seconds - cost.update_seconds, timeline.seconds)
    ends = ("C", timeline.seconds, update), ("U", update, seconds)
    return {
        "kinds": KINDS | {"C": "gathers and reductions that nothing hides, and the loss", "U": "optimizer update"},
        "seconds": seconds,
        "ranks": plan.mesh.size(PIPELINE),
        "spans": [
            [rank, str(kind), stage, microbatch, round(start * scale, 6), round(end * scale, 6)]
            for rank, (stage, kind, microbatch), start, end in timeline.spans
        ],
        "ends": [[kind, start * scale, end * scale] for kind, start, end in ends if end > start],
    }


def _memory(plan: Plan) -> dict[str, Any]:
    limit = plan.cost.memory_limit
    rows = [
        {
            "name": f"{PIPELINE}={index}" if len(plan.cost.memory) > 1 else "each rank",
            "ranks": f"ranks {_ranks_at(plan.mesh, index)}",
            "parts": [[size, format_bytes(size)] for _, size in memory],
            "total": memory.total,
            "summary": f"{format_bytes(memory.total)}; {room_left(memory.total, limit)}",
        }
        for index, memory in enumerate(plan.cost.memory)
    ]
    kinds = list(PeakMemory.model_fields)
    return {"kinds": kinds, "meanings": _MEMORY, "limit": [limit, format_bytes(limit)], "rows": rows}


def _collectives(plan: Plan, sources: _Sources) -> list[dict[str, Any]]:
    """The calls that repeat over layers, stages and micro-batches are counted together. The most bytes come first."""
    groups: dict[Hashable, list[CollectiveCall]] = defaultdict(list)
    for _, run in itertools.groupby(plan.collectives, id):
        call, *others = run
        served = tuple(map(pattern, call.weights or (call.module,)))
        groups[call.kind, call.mesh_dim, call.phase, served, call.line, call.bytes] += [call, *others]
    rows = []
    for calls in sorted(groups.values(), key=lambda calls: -calls[0].bytes * len(calls)):
        first, count = calls[0], len(calls[0].weights)
        weights: dict[str, dict[str, None]] = defaultdict(dict)
        for name in (name for names in dict.fromkeys(call.weights for call in calls) for name in names):
            weights[pattern(name)][name] = None
        contents = [f"{label(list(names))} {list(plan.tensors[min(names)].shape)}" for names in weights.values()]
        owner = label(sorted({call.module for call in calls})) or "(the model)"
        rows.append(
            {
                "call": [str(first.kind), first.mesh_dim, first.phase],
                "owner": f"a bucket of {count} weights" if count > 1 else contents[0] if count else owner,
                "weights": contents * (count > 1),
                "stages": spans(call.stage for call in calls),
                "figures": [format_bytes(first.bytes), f"{len(calls):,}", format_bytes(first.bytes * len(calls))],
                "line": sources.at(first.line),
            }
        )
    return rows

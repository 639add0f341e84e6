"""The visual report: one HTML file with its style, script and data inside, which opens offline.

The page's script gets everything as JSON and writes it to the document as text alone, so no name can become markup.
"""

import itertools
import json
import linecache
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from importlib import resources
from typing import Any

from autopar.completion.pins import enclosing
from autopar.ir.context import DistributedContext
from autopar.ir.graph import Source
from autopar.ir.layout import Dims, Layout, factors_of
from autopar.ir.mesh import PIPELINE
from autopar.planner.cost.step import PeakMemory
from autopar.planner.plan import CollectiveCall, Plan
from autopar.planner.plan.explain import format_bytes, format_seconds, why
from autopar.report.listing import ListedTensor, Row, label, pattern, spans
from autopar.report.text import layout_of, mesh_of, remarks_of, statement, strategy_of, type_of
from autopar.report.trace import KINDS

_FOLDERS = re.compile(r"(?<= at )/\S*/(?=[^/\s]+:[0-9])")  # of a source line's path
_MFU = "MFU is the model's matmul FLOPs over what all devices could do in a step at their peak rate."
_MOST_RUNS = 1024  # drawn along one dimension of a tensor


def report_html(title: str, plan: Plan, context: DistributedContext, rows: Sequence[Row]) -> str:
    data = {
        "title": title,
        "subtitle": f"{plan.mesh.size()} × {plan.cluster.name} as {plan.mesh}; {strategy_of(plan)}",
        "mesh": {"names": plan.mesh.dim_names, "shape": plan.mesh.shape, "pipeline": PIPELINE},
        **_figures(plan),
        **_Modules(plan, context).describe(rows),
        "timeline": _timeline(plan),
        "memory": _memory(plan),
        "collectives": _collectives(plan),
    }
    files = resources.files("autopar.report")
    parts = {name: (files / f"page.{name}").read_text("utf-8") for name in ("html", "css", "js")}
    # Without "<", no text can close the script element or open a comment in it.
    parts["json"] = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return re.sub(r"/\* (css|js|json) \*/", lambda match: parts[match[1]], parts["html"])


def _figures(plan: Plan) -> dict[str, Any]:
    cost = plan.cost
    figures = {
        "step time": format_seconds(cost.step_seconds),
        "MFU": f"{cost.utilisation:.0%}",
        "pipeline bubble": f"{cost.bubble:.1%}",
        "exposed communication": format_seconds(cost.exposed_seconds),
        f"peak memory, of {format_bytes(cost.memory_limit)}": format_bytes(cost.peak_bytes),
    }
    basis = "rates measured on this cluster" if plan.cluster.measured else "the cluster's nominal rates"
    notes = [f"Times and memory are simulated, from {basis}.", _MFU]
    if cost.peak_bytes > cost.memory_limit:
        notes.append("This plan does not fit in memory.")
    if plan.fallbacks:
        notes.append(f"These ops have no rule and run replicated: {', '.join(plan.fallbacks)}.")
    others = []
    for each in plan.runners_up:
        time, memory = format_seconds(each.step_seconds), format_bytes(each.peak_bytes)
        others.append([each.description, time, memory, "yes" if each.fits else "no"])
    return {"figures": figures, "note": " ".join(notes), "runnersUp": others}


class _Modules:
    """The tree of modules with their rows, and how each row's tensors lie on the mesh."""

    def __init__(self, plan: Plan, context: DistributedContext) -> None:
        self.plan, self.context, self.grid = plan, context, context.grid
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
                "count": len(names),
                "ranks": f"{PIPELINE}={spans(ranks[key])}" if ranks[key] and self.plan.mesh.size(PIPELINE) > 1 else "",
                "rows": own[key],
                "children": [],
            }
            if key:
                nodes[key.rpartition(".")[0]]["children"].append(nodes[key])
        return {"tree": nodes[""], "tensors": self.tensors, "splits": self.splits}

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
        context, tensor, name = self.context, row.results[index], row.names[index]
        value = row.values[index]
        views = {"while computing": self._view(tensor)}
        storage = context.state.storage.get(value.name) if value.source is Source.PARAMETER else None
        if storage and storage.layout != tensor.layout:
            spec = self.plan.tensors[value.name].storage_spec
            dtype = str(self.plan.strategy.stored_dtype or tensor.dtype).removeprefix("torch.")
            views["as stored"] = self._view(ListedTensor(tensor.shape, dtype, spec, (), storage.dims, storage.layout))
        holders = storage.holders if storage else [context.state.stage_ranks[s] for s in context.stages_of(value)]
        reasons = {axis.name: why(context, i, value) for i, axis in enumerate(context.axes[:-1])}
        if value.source and value.name in self.plan.tensors:
            reasons = self.plan.tensors[value.name].reasons  # These have the search's costs too.
        return {
            "name": name,
            "module": row.modules[0],
            "alike": f"{label(row.modules)} ({mesh_of(row, self.plan.mesh)})" if len(row.modules) > 1 else "",
            "type": type_of(tensor),
            "shape": tensor.shape,
            "layout": layout_of(tensor),
            "kind": _kind(tensor, storage is not None, "as stored" in views),
            "weight": storage is not None,
            "partial": [name for name, _ in tensor.partial],
            "holders": holders,
            "views": views,
            "line": _source(row.line),
            "why": {axis: _FOLDERS.sub("", reason) for axis, reason in reasons.items()},
        }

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


def _source(line: str) -> list[str]:
    """A short place, the full one, and the code there."""
    file, _, number = line.rpartition(":")
    return [os.path.basename(line), line, linecache.getline(file, int(number)).strip() if number.isdigit() else ""]


def _timeline(plan: Plan) -> dict[str, Any]:
    timeline = plan.timeline()
    scale = 1 / (timeline.seconds or 1)
    return {
        "kinds": KINDS,
        "seconds": timeline.seconds,
        "ranks": plan.mesh.size(PIPELINE),
        "spans": [
            [rank, str(kind), stage, microbatch, round(start * scale, 6), round(end * scale, 6)]
            for rank, (stage, kind, microbatch), start, end in timeline.spans
        ],
    }


def _memory(plan: Plan) -> dict[str, Any]:
    mesh, rows = plan.mesh, []
    for index, memory in enumerate(plan.cost.memory):
        ranks = mesh.select(pp=index) if PIPELINE in mesh.dim_names else mesh
        rows.append(
            {
                "name": f"{PIPELINE}={index}" if len(plan.cost.memory) > 1 else "each rank",
                "ranks": f"ranks {spans(ranks.process_ids)}",
                "parts": [[size, format_bytes(size)] for _, size in memory],
                "total": [memory.total, format_bytes(memory.total)],
            }
        )
    limit = plan.cost.memory_limit
    return {"kinds": list(PeakMemory.model_fields), "limit": [limit, format_bytes(limit)], "rows": rows}


def _collectives(plan: Plan) -> list[dict[str, Any]]:
    """The calls that repeat over layers, stages and micro-batches are counted together. The most bytes come first."""
    groups: dict[tuple[str, str, str, str, str, int], list[CollectiveCall]] = defaultdict(list)
    for call in plan.collectives:
        groups[str(call.kind), call.mesh_dim, call.phase, pattern(call.module), call.line, call.bytes].append(call)
    rows = []
    for calls in sorted(groups.values(), key=lambda calls: -calls[0].bytes * len(calls)):
        first, module = calls[0], label(sorted({call.module for call in calls}))
        owner = "(a bucket of weights)" if first.phase in ("parameters", "gradients") else "(the model)"
        cells = [str(first.kind), first.mesh_dim, first.phase, module or owner, spans(call.stage for call in calls)]
        figures = [format_bytes(first.bytes), f"{len(calls):,}", format_bytes(first.bytes * len(calls))]
        rows.append({"cells": cells, "figures": figures, "line": _source(first.line)})
    return rows

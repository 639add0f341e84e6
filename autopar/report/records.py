"""The annotated graph and a rank's programs, as JSON."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from autopar.ir.context import dims_mapping
from autopar.ir.mesh import Mesh
from autopar.planner.plan import Plan
from autopar.planner.plan.places import without_folders
from autopar.report.listing import Row


def graph_json(plan: Plan, rows: Sequence[Row], seconds: Mapping[str, float] | None = None) -> str:
    """One node a line, so that two dumps can be compared and searched as text."""
    fields = {
        "version": 1,
        "mesh": dict(zip(plan.mesh.dim_names, plan.mesh.shape)),
        "strategy": plan.strategy.model_dump(mode="json"),
        "fallbacks": plan.fallbacks,
        **({"seconds": seconds} if seconds else {}),
    }
    head = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in fields.items())
    nodes = ",\n".join(f"    {json.dumps(_node(plan, row))}" for row in rows)
    return f'{{\n{head}  "nodes": [\n{nodes}\n  ]\n}}'


def programs_json(rank: int, mesh: Mesh, programs: Mapping[str, fx.GraphModule]) -> str:
    code = {name: module.code.strip() for name, module in programs.items()}
    return json.dumps({"version": 1, "rank": rank, "coordinates": mesh.coordinates(rank), "programs": code}, indent=2)


def _node(plan: Plan, row: Row) -> dict[str, Any]:
    results = [
        {
            "name": name,
            "shape": tensor.shape,
            "dtype": tensor.dtype,
            "spec": tensor.spec,
            "dims_mapping": dims_mapping(tensor.spec, plan.mesh),
            "partial": dict(tensor.partial),
        }
        for name, tensor in zip(row.names, row.results)
    ]
    return {
        "phase": row.phase,
        "op": row.op,
        "modules": row.modules,
        "line": without_folders(row.line),
        "operands": row.operands,
        "results": results,
        "pipeline_ranks": row.ranks,
        "reshards": [reshard._asdict() for reshard in row.reshards],
        "note": row.note,
    }

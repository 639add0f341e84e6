"""A plan's fields in their short form for the file, and back.

Process ids in order are left out, a tensor names its pipeline rank instead of its mesh, and a collective is one row
with its number of calls. The file also holds a digest of the decisions, so that a change to them shows.
"""

import hashlib
import json
import math
from itertools import groupby
from typing import Any

from autopar import schedules
from autopar.errors import PlanError, ScheduleError
from autopar.ir.mesh import MAX_RANKS, PIPELINE, Mesh
from autopar.schedules.table import MESSAGES, Schedule

_COLUMNS = ("kind", "mesh_dim", "bytes", "stage", "phase", "module", "line", "weights")  # the last only for a bucket
_MAX_CALLS = 1 << 26
DECIDING = ("model", "mesh", "strategy", "decisions")


def digest(fields: dict[str, Any]) -> str:
    text = json.dumps([fields[name] for name in DECIDING], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def pack_mesh(mesh: Mesh) -> dict[str, Any]:
    ordered = mesh.process_ids == tuple(range(mesh.size()))
    return {"dim_names": mesh.dim_names, "shape": mesh.shape} | ({} if ordered else {"process_ids": mesh.process_ids})


def unpack_mesh(fields: dict[str, Any]) -> Mesh:
    if not all(type(size) is int and size > 0 for size in fields["shape"]) or math.prod(fields["shape"]) > MAX_RANKS:
        raise ValueError(f"a mesh's shape is sizes of 1 or more, for at most {MAX_RANKS} ranks")
    ids = fields.get("process_ids", range(math.prod(fields["shape"])))
    try:
        return Mesh(tuple(fields["dim_names"]), tuple(fields["shape"]), tuple(ids))
    except PlanError as error:
        raise ValueError(str(error)) from None


def pack_collectives(collectives: list[Any]) -> list[list[Any]]:
    runs = (list(run) for _, run in groupby(collectives, id))
    return [[*(getattr(run[0], name) for name in _COLUMNS[: None if run[0].weights else -1]), len(run)] for run in runs]


def unpack_collectives(rows: list[Any], entry: Any) -> list[Any]:
    """`entry` makes one collective from its fields. The calls of a row share it."""
    if not all(type(row[-1]) is int and row[-1] > 0 for row in rows) or sum(row[-1] for row in rows) > _MAX_CALLS:
        raise ValueError(f"a collective is called once or more, and a step has at most {_MAX_CALLS} calls")
    filled = ((row + [()] * (len(row) == len(_COLUMNS) - 1), calls) for *row, calls in rows)
    return [call for row, calls in filled for call in [entry(**dict(zip(_COLUMNS, row, strict=True)))] * calls]


def pipeline_rank(mesh: Mesh, part: Mesh) -> int | None:
    return None if part.shape == mesh.shape else mesh.coordinates(part.process_ids[0])[PIPELINE]


def pipeline_meshes(mesh: Mesh) -> dict[int | None, Mesh]:
    ranks = range(mesh.size(PIPELINE)) if PIPELINE in mesh.dim_names else ()
    return {None: mesh} | {rank: mesh.select(pp=rank) for rank in ranks}  # type: ignore[operator]


def with_safe_messages(strategy: dict[str, Any]) -> dict[str, Any]:
    """Version 1 allowed a table of the user's to order its messages in ways that hang under NCCL. Those are dropped."""
    text = strategy["schedule"]
    if text is None or text in schedules.NAMES:
        return strategy
    table = Schedule.parse(text)
    try:
        schedules.check(table)
    except ScheduleError:
        table = Schedule([action for action in row if action.kind not in MESSAGES] for row in table.rows)
    return strategy | {"schedule": str(table)}

"""A plan's collectives, with the calls that repeat over layers, stages and micro-batches counted together."""

from collections import defaultdict
from typing import NamedTuple

from autopar.planner.plan import Collective, Plan
from autopar.report.listing import label, pattern


class Traffic(NamedTuple):
    kind: str
    mesh_dim: str
    phase: str
    module: str
    line: str
    bytes: int  # of one call
    calls: int  # in a step, over one rank of each stage
    stages: frozenset[int]


def traffic(plan: Plan) -> list[Traffic]:
    """The most bytes first."""
    groups: dict[tuple[str, str, str, str, str, int], list[Collective]] = defaultdict(list)
    for call in plan.collectives:
        groups[str(call.kind), call.mesh_dim, call.phase, pattern(call.module), call.line, call.bytes].append(call)
    found = []
    for (kind, mesh_dim, phase, _, line, size), calls in groups.items():
        module, stages = label(sorted({call.module for call in calls})), frozenset(call.stage for call in calls)
        found.append(Traffic(kind, mesh_dim, phase, module, line, size, len(calls), stages))
    return sorted(found, key=lambda each: -each.bytes * each.calls)

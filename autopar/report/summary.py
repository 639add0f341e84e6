"""A plan on one screen, and how two plans differ. Repeated layers fold to one line.

                        before.json        after.json
zero                    0                  3
blocks.{0-3}.up.weight  [256, 64] (tp, -)  [256, 64] (tp, -), stored (tp, dp)
"""

import itertools
import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence

from autopar.planner.plan import Plan
from autopar.planner.plan.explain import describe_rate, format_bytes, format_seconds
from autopar.report.listing import label, pattern
from autopar.report.spelling import in_spec, printable

_ABSENT = "absent"
_MOST_LINES = 10


def summary_text(plan: Plan) -> str:
    layouts = _layouts(plan)
    weights: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in sorted(plan.decisions.parameters):
        weights[pattern(name), layouts[name]].append(name)
    by_size = sorted(weights.values(), key=lambda names: -len(names) * math.prod(plan.tensors[names[0]].shape))
    shown = [(f"  {label(names)}", layouts[names[0]]) for names in by_size[:_MOST_LINES]]
    hidden = sum(map(len, by_size[_MOST_LINES:]))
    parts = [plan.explain(), "", "Largest weights:" if hidden else "Weights:", _table(shown)]
    if collectives := _collectives(plan):
        parts += ["Collectives in a step, over one rank of each stage:"]
        parts += [_table([(f"  {name}", figures) for name, figures in collectives.items()])]
    if len(starts := _starts(plan)) > 1:
        parts += textwrap.wrap(printable(f"Modules by stage: {'; '.join(starts)}"), 120, subsequent_indent="  ")
    return "\n".join(parts)


def _starts(plan: Plan) -> list[str]:
    """A name for each stage: the longest run of numbered modules that begin on it, or else of any like modules."""
    runs: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, stage in sorted(plan.stages.items()):
        if name:
            runs[stage][pattern(name)].append(name)

    def rank(names: list[str]) -> tuple[bool, int, int]:
        return not names[0][-1].isdigit(), -len(names), names[0].count(".")

    return [label(min(runs[stage].values(), key=rank)) for stage in sorted(runs)]


def diff_text(before: Plan, after: Plan, names: tuple[str, str]) -> str:
    table: list[Sequence[str]] = [("", *names)]
    for title, describe in (
        ("Decisions", _settings),
        ("Layouts", _layouts),
        ("Stages", first_stages),
        ("Collectives in a step", _collectives),
        ("Estimates", _estimates),
    ):
        old, new = describe(before), describe(after)
        changes: dict[tuple[str, str, str], list[str]] = defaultdict(list)
        for key in old | new:
            if old.get(key) != new.get(key):
                changes[pattern(key), old.get(key, _ABSENT), new.get(key, _ABSENT)].append(key)
        if changes:
            table += [(title, "", ""), *((f"  {label(keys)}", *sides) for (_, *sides), keys in changes.items())]
    if len(table) == 1:
        same = before.decisions == after.decisions
        return "The plans are the same." if same else "The plans differ only in how some ops are sharded or placed."
    return _table(table)


def _table(rows: Sequence[Sequence[str]]) -> str:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in cells)


def _settings(plan: Plan) -> dict[str, str]:
    fields = {"mesh": plan.mesh, "cluster": plan.cluster.name} | plan.strategy.model_dump(mode="json")
    if isinstance(names := plan.strategy.recompute, tuple):
        alike = itertools.groupby(sorted(names, key=pattern), pattern)
        fields["recompute"] = ", ".join(label(list(run)) for _, run in alike)
    return {name: " ".join(str(value).split()) for name, value in fields.items()}


def _layouts(plan: Plan) -> dict[str, str]:
    layouts = {}
    for name, tensor in plan.tensors.items():
        stored = name in plan.decisions.parameters and tensor.storage_spec != tensor.spec
        storage = f", stored {in_spec(tensor.storage_spec)}" if stored else ""
        layouts[name] = f"{list(tensor.shape)} {in_spec(tensor.spec)}{storage}"
    return layouts


def first_stages(plan: Plan) -> dict[str, str]:
    """Each module's first stage. Those inside a numbered module go with it, and are left out."""
    numbered = {name for name in plan.stages if name[-1:].isdigit()}
    inside = tuple(f"{name}." for name in numbered)
    return {name: str(stage) for name, stage in plan.stages.items() if name and not name.startswith(inside)}


def _collectives(plan: Plan) -> dict[str, str]:
    calls, sizes = Counter[str](), Counter[str]()
    for call in plan.collectives:
        key = f"{call.kind} over {call.mesh_dim}"
        calls[key] += 1
        sizes[key] += call.bytes
    return {key: f"{format_bytes(sizes[key])} in {count:,} call{'s' * (count > 1)}" for key, count in calls.items()}


def _estimates(plan: Plan) -> dict[str, str]:
    cost = plan.cost
    return {
        "step time": format_seconds(cost.step_seconds),
        "a second for each device": describe_rate(cost) or _ABSENT,
        "MFU": f"{cost.utilisation:.1%}",
        "bubble": f"{cost.bubble:.1%}",
        "exposed communication": format_seconds(cost.exposed_seconds),
        "peak memory": format_bytes(cost.peak_bytes),
    }

"""The annotated graph for Graphviz: a box a row, in a cluster a module. An op that communicates is orange."""

import itertools
from collections.abc import Sequence

from autopar.planner.plan import Plan
from autopar.report.listing import Row
from autopar.report.spelling import printable
from autopar.report.text import heading, layouts_of, mesh_of, remarks_of, statement, title_of, types_of


def graph_dot(plan: Plan, rows: Sequence[Row]) -> str:
    lines = [
        "digraph autopar {",
        f"  graph [label={_quoted(heading(plan))}, labelloc=t, fontname=Helvetica];",
        '  node [shape=box, style="rounded,filled", fontname=Helvetica, fontsize=10];',
    ]
    runs = itertools.groupby(enumerate(rows), lambda pair: (pair[1].phase, pair[1].modules))
    for number, ((phase, modules), group) in enumerate(runs):
        lines += [f"  subgraph cluster_{number} {{", f"    label={_quoted(f'{phase}: {title_of(modules)}')};"]
        for index, row in group:
            laid_out = f"{types_of(row)} {layouts_of(row)} {mesh_of(row, plan.mesh)}"
            text = _quoted(statement(row), laid_out, remarks_of(row))
            colour = "navajowhite" if row.reshards else "white" if row.operands else "lightblue"
            lines.append(f"    n{index} [label={text}, fillcolor={colour}];")
        lines.append("  }")
    makers = {name: index for index, row in enumerate(rows) for name in row.names}
    for index, row in enumerate(rows):
        lines += [f"  n{makers[name]} -> n{index};" for name in dict.fromkeys(row.operands) if name in makers]
    return "\n".join([*lines, "}"])


def _quoted(*lines: str) -> str:
    """Graphviz reads backslash codes and HTML entities inside a quoted label."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines if line) + '"'

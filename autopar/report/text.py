"""The annotated graph and a rank's programs, as text.

blocks.{0-3}.down  x4
  addmm_3 = addmm(.bias, view_9, t_3)    f32[256, 64]  (dp, -) partial tp  pp=0-1
"""

import itertools
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from torch import fx

from autopar.ir.mesh import PIPELINE, Mesh
from autopar.planner.plan import Plan
from autopar.planner.plan.explain import describe_strategy, format_bytes, format_seconds
from autopar.report.listing import ListedTensor, Move, Row, label, pattern, spans
from autopar.report.spelling import in_spec, printable

_WIDEST_COLUMN = 56


def graph_text(plan: Plan, rows: Sequence[Row]) -> str:
    cells = [(printable(statement(row)), types_of(row), layouts_of(row), mesh_of(row, plan.mesh)) for row in rows]
    # A few long cells must not push every line to the right.
    widths = [min(sorted(map(len, column))[len(cells) * 9 // 10], _WIDEST_COLUMN) for column in zip(*cells)]
    lines = [heading(plan)]
    for phase, in_phase in itertools.groupby(zip(rows, cells), lambda pair: pair[0].phase):
        lines += ["", f"== {phase} =="]
        for modules, group in itertools.groupby(in_phase, lambda pair: pair[0].modules):
            lines.append(printable(title_of(modules)))
            for row, texts in group:
                columns = "  ".join(text.ljust(width) for text, width in zip(texts, widths))
                lines.append(f"  {columns}  {remarks_of(row)}".rstrip())
    return "\n".join(lines)


def programs_text(rank: int, mesh: Mesh, programs: Mapping[str, fx.GraphModule]) -> str:
    """Python source. Each run of lines has a comment with the module and the line that it came from."""
    place = ", ".join(f"{name}={index}" for name, index in mesh.coordinates(rank).items())
    parts = [printable(f"# Rank {rank} ({place}) of the mesh {mesh}")]
    for name, module in programs.items():
        ops = {node.name: getattr(node.meta.get("instruction"), "op", None) for node in module.graph.nodes}
        lines, current = [], ""
        for line in module.code.strip().splitlines():
            op = ops.get(line.strip().partition(" ")[0])
            if op and (origin := f"{op.module or 'the model'}  {os.path.basename(op.line)}") != current:
                lines.append(f"    # {printable(origin)}".rstrip())
                current = origin
            # fx frees each value after its last use, which doubles the length of a line.
            lines.append(re.sub(r";  (\w+ = )+None$", "", line).replace("def forward(self, ", f"def {name}(", 1))
        parts.append("\n".join(lines).rstrip())
    return "\n\n\n".join(parts)


def timings_text(seconds: Mapping[str, float]) -> str:
    width = max(map(len, seconds))
    return "\n".join(f"{phase:{width}}  {format_seconds(time):>8}" for phase, time in seconds.items())


def heading(plan: Plan) -> str:
    return f"mesh {plan.mesh}; {strategy_of(plan)}"


def strategy_of(plan: Plan) -> str:
    return describe_strategy(plan.strategy, plan.mesh.size(PIPELINE) > 1)


def title_of(modules: Sequence[str]) -> str:
    return (label(modules) or "(the model)") + (f"  x{len(modules)}" if len(modules) > 1 else "")


def statement(row: Row) -> str:
    """Within a module, its own tensors go by their last names."""
    own = pattern if len(row.modules) > 1 else str

    def short(name: str) -> str:
        module, dot, last = name.rpartition(".")
        return dot + last if own(module) == own(row.modules[0]) else name

    names = [label(row.names)] if len(set(map(pattern, row.names))) == 1 else row.names
    results = f"{', '.join(map(short, names))} = " if names else ""
    return f"{results}{row.op}({', '.join(map(short, row.operands))})"


def types_of(row: Row) -> str:
    return _each([type_of(tensor) for tensor in row.results])


def _each(texts: Sequence[str]) -> str:
    """One for each result, or one for all."""
    return ", ".join(texts[:1] if len(set(texts)) == 1 else texts)


def type_of(tensor: ListedTensor) -> str:
    return re.sub(r"(loat|nt)(?=[0-9])", "", tensor.dtype) + str(list(tensor.shape))


def layout_of(tensor: ListedTensor) -> str:
    partial = (f" partial{'' if how == 'sum' else '-' + how} {name}" for name, how in tensor.partial)
    return in_spec(tensor.spec) + "".join(partial)


def layouts_of(row: Row) -> str:
    return _each([layout_of(tensor) for tensor in row.results])


def mesh_of(row: Row, mesh: Mesh) -> str:
    if mesh.size(PIPELINE) == 1:
        return "all"
    return f"{PIPELINE}={spans(row.ranks) or 'any'}"


def reshard_of(reshard: Move) -> str:
    return f"{reshard.kind}({reshard.mesh_dim}{'' if reshard.bytes is None else ', ' + format_bytes(reshard.bytes)})"


def remarks_of(row: Row) -> str:
    counts = Counter(map(reshard_of, row.reshards))
    moves = [text if count == 1 else f"{count} x {text}" for text, count in counts.items()]
    return "; ".join([*moves, *([row.note] if row.note else [])])

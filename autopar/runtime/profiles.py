"""While a profiler runs, a program opens a range for each module, and for each of the model's `record_function` blocks.

    autopar 0F0 > model > model.layers.0 > model.layers.0.mlp > aten::mm
    autopar 0B0 > model (backward) > model.layers.0 (backward) > ...

That form of the program is made at its first use. Without a profiler the plain one runs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx
from torch.profiler import record_function

from autopar.ir.graph import Op

_PROFILED = "profiled"


def with_ranges(program: fx.GraphModule) -> Callable[..., Any]:
    if _PROFILED not in program.meta:
        program.meta[_PROFILED] = partial(_run, _marked(program.graph).forward)
    return program.meta[_PROFILED]


def _run(forward: Callable[..., Any], rank: Any, sizes: Any) -> None:
    opened: list[record_function] = []
    try:
        forward(opened, rank, sizes)
    finally:
        _move(opened, ())


def _marked(source: fx.Graph) -> fx.GraphModule:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    opened, current = graph.placeholder("opened"), tuple[str, ...]()
    for node in source.nodes:
        op = getattr(node.meta.get("instruction"), "op", None) or node.meta.get("op")
        if op and (ranges := _ranges(op)) != current:
            graph.call_function(_move, (opened, current := ranges))
        copies[node] = graph.node_copy(node, copies.__getitem__)
    return fx.GraphModule({}, graph)


def _ranges(op: Op) -> tuple[str, ...]:
    return tuple(f"{name} (backward)" for name in op.ranges) if op.backward else op.ranges


def _move(opened: list[record_function], names: tuple[str, ...]) -> None:
    """Closes and opens ranges until those that are open are `names`."""
    while tuple(each.name for each in opened) != names[: len(opened)]:
        opened.pop().__exit__(None, None, None)
    opened += [record_function(name).__enter__() for name in names[len(opened) :]]

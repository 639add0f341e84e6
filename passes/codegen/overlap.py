"""Starts each collective as early as its program has it, and waits only where its result is first needed.

A weight's gradient is needed by nothing in its program, so it is put off to fill the next collective's wait:

    accumulate_matmul(w, g, x); dx = all_reduce(mm(g, w))
    ->  pending = start_all_reduce(mm(g, w)); accumulate_matmul(w, g, x); dx = pending()
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from autopar.ir.graph import DENSE_VIEWS
from autopar.ir.instructions import Accumulate, Collective, Reshard

_MOST_DELAYED = 3  # each keeps its operands alive


def overlap(source: fx.Graph) -> fx.Graph:
    """Returns a new graph, in which other passes may change what they like."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    started: dict[fx.Node, fx.Node] = {}
    delayed: list[fx.Node] = []
    remaining = sum(map(_is_collective, source.nodes))

    def copy(node: fx.Node) -> Any:
        if node not in copies:
            if node in started:
                copies[node] = graph.create_node("call_function", wait, (started.pop(node),), name=node.name)
                copies[node].meta["local"] = node.meta.get("local")
            else:
                copies[node] = graph.node_copy(node, copy)
        return copies[node]

    def awaits(node: fx.Node) -> bool:
        return node in started or (node not in copies and any(map(awaits, node.all_input_nodes)))

    for node in source.nodes:
        if _is_collective(node):
            start = graph.call_method(f"start_{node.target}", fx.node.map_arg(node.args, copy))  # type: ignore[arg-type]
            start.meta, started[node], remaining = node.meta, start, remaining - 1
            while delayed:
                copy(delayed.pop(0))
        elif isinstance(node.meta.get("instruction"), Accumulate) and remaining:
            delayed.append(node)
            if len(delayed) > _MOST_DELAYED:
                copy(delayed.pop(0))
        elif isinstance(node.meta.get("instruction"), Reshard):  # Other data ranks may count on the terms so far.
            while delayed:
                copy(delayed.pop(0))
            copy(node)
        elif node.op == "output":
            for unfinished in [*delayed, *started]:
                copy(unfinished)
            copy(node)
        elif not (node.target in DENSE_VIEWS and awaits(node)):
            copy(node)
    return graph


def wait(pending: Callable[[], torch.Tensor]) -> torch.Tensor:
    return pending()


def _is_collective(node: fx.Node) -> bool:
    return isinstance(node.meta.get("instruction"), Collective)

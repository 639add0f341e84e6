"""From an emitted program to the function that runs it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx

from autopar.passes.in_place import fuse_multiply_add, in_place, use_methods
from autopar.passes.overlap import overlap
from autopar.runtime.inductor import fuse
from autopar.runtime.kernels import product, product_with_bias

_KERNELS = {torch.ops.aten.mm.default: product, torch.ops.aten.addmm.default: product_with_bias}


def _build(module: fx.GraphModule, inductor: bool) -> Callable[..., Any]:
    graph = overlap(module.graph)
    if inductor:
        graph = fuse(graph)
    for node in graph.nodes:
        if node.target in _KERNELS and not node.kwargs:
            node.target = _KERNELS[node.target]
    fuse_multiply_add(graph)
    in_place(graph, fresh=tuple(_KERNELS.values()))
    use_methods(graph)
    return fx.GraphModule({}, graph, type(module).__name__).forward


BACKENDS: dict[str, Callable[[fx.GraphModule], Callable[..., Any]]] = {
    "eager": partial(_build, inductor=False),
    "inductor": partial(_build, inductor=True),
}

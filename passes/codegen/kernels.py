"""Has each matmul call the function that picks its kernel."""

import torch
from torch import fx

from autopar.ops.matmul import matmul, matmul_with_bias

KERNELS = {torch.ops.aten.mm.default: matmul, torch.ops.aten.addmm.default: matmul_with_bias}


def kernels(graph: fx.Graph) -> fx.Graph:
    for node in graph.nodes:
        if node.target in KERNELS and not node.kwargs:
            node.target = KERNELS[node.target]
    return graph

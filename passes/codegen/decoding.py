"""Two passes for the programs of `generate`, whose tensors are so small that each call costs more than its work."""

import math
import operator
from typing import Any

import torch
from torch import fx

from autopar.ir.instructions import Aliasing, Compute, ReadParameter
from autopar.passes.codegen.in_place import op_name

aten = torch.ops.aten
_SMALL = 1 << 16  # elements of a result that may be kept for a whole `generate`


def invariants(graph: fx.Graph) -> fx.Graph:
    """Moves what depends on the weights alone into a function that runs once: reading, transposing and casting them."""
    found: dict[fx.Node, None] = {}
    rank = next(iter(graph.nodes))
    for node in graph.nodes:
        instruction = node.meta.get("instruction")
        if isinstance(instruction, ReadParameter) or (
            isinstance(instruction, Compute) and all(x in found for x in node.all_input_nodes) and _is_kept(node)
        ):
            found[node] = None
    needed = [node for node in found if any(user not in found for user in node.users)]
    if not needed:
        return graph
    once = fx.Graph()
    copies = {rank: once.placeholder("rank")}
    for node in found:
        copies[node] = once.node_copy(node, copies.__getitem__)
    once.output([copies[node] for node in needed])
    compute = fx.GraphModule({}, once).forward

    def of_weights(rank: Any) -> list[torch.Tensor]:
        return rank.invariants.get(compute) or rank.invariants.setdefault(compute, compute(rank))

    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        values = graph.call_function(of_weights, (rank,))
    for index, node in enumerate(needed):
        node.op, node.target, node.args, node.kwargs = "call_function", operator.getitem, (values, index), {}
        del node.meta["instruction"]
    for node in reversed(found):
        if not node.users:
            graph.erase_node(node)
    return graph


def _is_kept(node: fx.Node) -> bool:
    instruction = node.meta["instruction"]
    if not op_name(node) or instruction.slots is not None or instruction.rule is None:
        return False
    size = math.prod(instruction.results[0].value.shape)
    return instruction.aliasing is Aliasing.OPERAND or (isinstance(size, int) and size <= _SMALL)


def fewer_calls(graph: fx.Graph) -> fx.Graph:
    return graph

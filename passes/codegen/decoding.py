"""Passes for the programs of `generate`, whose tensors are so small that each call costs more than its work."""

import math
import operator
from typing import Any, cast

import torch
from torch import fx

from autopar.ir.instructions import Aliasing, Compute, ReadParameter
from autopar.ops.masks import described_mask
from autopar.ops.matmul import LARGE_WEIGHT, STREAMED_WEIGHT, matmul, matmul_with_bias, prefers_onednn, weight_matmul
from autopar.passes.codegen.decoding_patterns import PATTERNS, WIDE, Calls
from autopar.passes.codegen.in_place import local_of, multiply_add, op_name

_REPLACED = {"reshape", "permute", "pow", "mean"}  # what the patterns may leave unused
_SMALL = 1 << 16  # elements of a result that may be kept for a whole `generate`
# These take their overloads' arguments as they stand.
_FUNCTIONS = {"cos", "sin", "silu", "gelu", "relu", "bmm", "embedding", "index_select", "native_layer_norm"}
_FUNCTIONS |= {"le", "lt", "ge", "gt", "eq", "ne", "bitwise_and", "bitwise_or", "where", "cumsum"}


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
    # A kernel of our own may add to a tensor of zeros in place.
    small = isinstance(size, int) and size <= _SMALL and all(map(op_name, node.users))
    return instruction.aliasing is Aliasing.OPERAND or small


def fewer_calls(graph: fx.Graph) -> fx.Graph:
    calls = Calls(graph)
    for node in list(graph.nodes):
        for pattern in PATTERNS if isinstance(node.meta.get("instruction"), Compute) else ():
            with graph.inserting_before(node):
                pattern(node, calls)
    for node in reversed(graph.nodes):
        if not node.users and (op_name(node) in _REPLACED or node.target in (operator.getitem, described_mask)):
            graph.erase_node(node)
    return multiply_add(graph, WIDE)


def direct_calls(graph: fx.Graph) -> fx.Graph:
    """torch's own functions and methods take half the time that their `torch.ops` overloads do."""
    for node in graph.nodes:
        name, args, local = op_name(node), cast(Any, node.args), local_of(node)
        if node.op == "call_method" and node.target == "reshape" and isinstance(args[1], (list, tuple)) and args[1]:
            node.args = (args[0], *args[1])
        elif node.target in (matmul, matmul_with_bias):
            _pick_kernel(node)
        elif name in ("cat", "arange"):
            node.target = getattr(torch, name)
        elif not (name and args and local and (first := local_of(args[0])) and first.dtype):
            continue
        elif name in _FUNCTIONS:
            node.target = getattr(torch, name, None) or getattr(torch.nn.functional, name)
        elif name == "_to_copy" and node.kwargs.keys() <= {"dtype", "device"} and local.dtype != first.dtype:
            node.op, node.target = "call_method", "to"
        elif name == "slice" and len(args) == 4 and type(args[2]) is int and args[2] >= 0:
            length = local.value.shape[args[1]]
            if type(length) is int and length and not local.is_sharded(args[1]):
                node.op, node.target, node.args = "call_method", "narrow", (*args[:3], length)
    return graph


def _pick_kernel(node: fx.Node) -> None:
    left, right = (x.value for x in node.meta["instruction"].operands[-2:])
    one_row, weights = left.shape[0] == 1, right.numel if isinstance(right.numel, int) else 0
    if prefers_onednn() and weights >= (STREAMED_WEIGHT if one_row else LARGE_WEIGHT):
        node.target, node.args = weight_matmul, (*node.args[-2:], *node.args[:-2])
    elif one_row or not prefers_onednn():
        node.target = torch.mm if node.target is matmul else torch.addmm

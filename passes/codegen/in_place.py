"""Lets an op overwrite an operand that nothing will read again, which saves its memory and stays in the cache.

Only memory that a known op of this program made is overwritten. Any other op is assumed to return views of its
operands, and whatever the rank is given is assumed to be kept.
"""

from typing import Any

import torch
from torch import fx

from autopar.ir.graph import DENSE_VIEWS
from autopar.ir.instructions import AllReduce
from autopar.ir.program import Local
from autopar.ops.experts import sorted_matmul
from autopar.passes.codegen.kernels import KERNELS
from autopar.torch_private import OpOverload

aten = torch.ops.aten

_WRITABLE = {"add", "sub", "mul", "div", "neg", "exp", "rsqrt", "addcmul", "scatter_add", "relu", "tanh", "sigmoid"}
_COMMUTING = (aten.add.Tensor, aten.mul.Tensor)
_FRESH = _WRITABLE | {"mm", "addmm", "bmm", "cat", "sum", "mean", "amax", "pow", "gather", "embedding", "where"}
_FRESH |= {"silu", "silu_backward", "gelu", "gelu_backward", "tanh_backward", "threshold_backward", "slice_backward"}
_WIDE_RANGE = (torch.bfloat16, torch.float32, torch.float64)


def op_name(node: fx.Node) -> str:
    is_aten = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
    return node.target.overloadpacket.__name__ if is_aten else ""  # type: ignore[union-attr]


def multiply_add(graph: fx.Graph, dtypes: tuple[torch.dtype, ...] = _WIDE_RANGE) -> fx.Graph:
    """`a + b * c` in one pass over memory."""
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        args: Any = node.args
        for total, term in (args, args[::-1]) if len(args) == 2 and not node.kwargs else ():
            is_product = isinstance(term, fx.Node) and term.target is aten.mul.Tensor
            if is_product and len(term.users) == 1 and total is not term:
                operands, dtype = [local_of(x) for x in (total, *term.args)], local_of(node).dtype
                # In float16 the product alone may overflow, which the fused op would hide.
                if dtype in dtypes and all(x and x.dtype == dtype for x in operands):
                    node.target, node.args = aten.addcmul.default, (total, *term.args)
                    graph.erase_node(term)
                    break
    return graph


def in_place(graph: fx.Graph) -> fx.Graph:
    roots: dict[fx.Node, frozenset[fx.Node]] = {}  # whose memory each node may share
    owner: dict[fx.Node, fx.Node] = {}  # for a node that covers one root's memory exactly once, that root
    last_use: dict[fx.Node, int] = {}
    kept: dict[fx.Node, int] = {}
    for index, node in enumerate(graph.nodes):
        shared = frozenset().union(*(roots[each] for each in node.all_input_nodes))
        last_use.update(dict.fromkeys(shared, index))
        if op_name(node) in _FRESH or node.target in (*KERNELS.values(), sorted_matmul):
            roots[node], owner[node] = frozenset({node}), node
        elif node.op == "call_method":
            roots[node] = frozenset()
            for root in shared if node.meta["instruction"].retains else ():
                kept.setdefault(root, index)
        else:
            roots[node] = shared
            if node.target in DENSE_VIEWS and node.args[0] in owner:
                owner[node] = owner[node.args[0]]  # type: ignore[index]
    for index, node in enumerate(graph.nodes):
        if isinstance(node.meta.get("instruction"), AllReduce):
            positions = [1]
        elif op_name(node) in _WRITABLE:
            positions = [0, 1] if node.target in _COMMUTING and len(node.args) == 2 and not node.kwargs else [0]
        else:
            continue
        for position in positions:
            operand: Any = node.args[position]
            if not isinstance(operand, fx.Node) or operand not in owner:
                continue
            root = owner[operand]
            if last_use[root] != index or kept.get(root, index) < index:
                continue
            if any(root in roots[other] for other in node.all_input_nodes if other is not operand):
                continue
            if node.op == "call_method":
                node.kwargs = {"in_place": True}
            elif _alike(local_of(operand), local_of(node)) and node.args.count(operand) == 1 and _plain_arguments(node):
                node.op, node.target = "call_method", f"{op_name(node)}_"
                node.args = node.args[::-1] if position else node.args
            else:
                continue
            break
    return graph


def _plain_arguments(node: fx.Node) -> bool:
    """A Tensor method takes `alpha` by name alone."""
    return isinstance(node.args[0], fx.Node) and (op_name(node) not in ("add", "sub") or len(node.args) == 2)


_METHODS = (_WRITABLE | {"reshape", "permute", "expand", "sum", "mean", "amax", "pow", "gather"}) - {"relu"}


def use_methods(graph: fx.Graph) -> fx.Graph:
    """A Tensor method is a microsecond or two quicker to call than its `torch.ops` overload."""
    for node in graph.nodes:
        if op_name(node) in _METHODS and _plain_arguments(node) and (x := local_of(node.args[0])) and x.dtype:
            node.op, node.target = "call_method", op_name(node)
    return graph


def local_of(node: Any) -> Any:
    return node.meta.get("local") if isinstance(node, fx.Node) else None


def _alike(first: Local | None, second: Local | None) -> bool:
    if first is None or second is None or first.dtype != second.dtype or first.dims != second.dims:
        return False
    return all(max(a, -1) == max(b, -1) for a, b in zip(first.layout, second.layout))

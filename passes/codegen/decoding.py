"""Passes for the programs of `generate`, whose tensors are so small that each call costs more than its work."""

import math
import operator
from typing import Any, cast

import torch
from torch import fx

from autopar.ir.graph import DENSE_VIEWS
from autopar.ir.instructions import Aliasing, Compute, ReadParameter
from autopar.ops.attention import attend
from autopar.ops.decoding import attend_one, bias_for_one
from autopar.ops.masked_attention import attend_masked
from autopar.ops.masks import described_mask
from autopar.ops.matmul import LARGE_WEIGHT, matmul, matmul_with_bias, prefers_onednn, weight_matmul
from autopar.passes.codegen.in_place import op_name

aten = torch.ops.aten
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
    return instruction.aliasing is Aliasing.OPERAND or (isinstance(size, int) and size <= _SMALL)


def fewer_calls(graph: fx.Graph) -> fx.Graph:
    """Joins views, does once what torch would do on every call, and spells common patterns with fewer ops."""
    shared: dict[Any, fx.Node] = {}
    for node in list(graph.nodes):
        if node.target in (attend, attend_masked):
            _for_one_token(graph, node, shared)
        elif isinstance(node.meta.get("instruction"), Compute) and "local" in node.meta and op_name(node):
            with graph.inserting_before(node):
                _scalar_as_tensor(graph, node, shared)
            _join_views(graph, node)
    for node in reversed(graph.nodes):
        if not node.users and node.target in (*DENSE_VIEWS, operator.getitem, described_mask):
            graph.erase_node(node)
    return graph


def _for_one_token(graph: fx.Graph, node: fx.Node, shared: dict[Any, fx.Node]) -> None:
    query, key, value, mask, *causal, scale = cast(Any, node.args)
    local, outputs = query.meta.get("local"), [user for user in node.users if user.users]
    one_token = local and local.value.shape[2] == 1 and not (any(causal) and mask is None)
    if not one_token or node.kwargs or [each.args[1] for each in outputs] != [0]:
        return
    if node.target is attend_masked:
        if mask.target is not described_mask or mask.kwargs:
            return
        if mask not in shared:
            with graph.inserting_before(node):
                shared[mask] = graph.call_function(bias_for_one, mask.args)
        mask = shared[mask]
    node.target, node.args = attend_one, (query, key, value, mask, scale)
    node.meta["local"] = outputs[0].meta.get("local")
    outputs[0].replace_all_uses_with(node)
    for user in list(node.users):
        if user.target is operator.getitem:
            graph.erase_node(user)


def _scalar_as_tensor(graph: fx.Graph, node: fx.Node, shared: dict[Any, fx.Node]) -> None:
    """torch would make that tensor on every call. A narrower type computes with the number in float32."""
    dtype, (x, number, *_) = node.meta["local"].dtype, (*node.args, None, None)
    own = _local(x)
    exact = own and own.dtype == dtype and dtype in (torch.float32, torch.float64) and type(number) in (int, float)
    if exact and node.target in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor):
        if (key := (repr(number), dtype)) not in shared:
            with torch.inference_mode(False):
                tensor = torch.tensor(number, dtype=dtype, device="cpu")

            def constant() -> torch.Tensor:
                return tensor

            constant.__name__ = f"constant_{len(shared)}"
            shared[key] = graph.call_function(constant)
        node.update_arg(1, shared[key])


def _is_reshape(node: Any) -> bool:
    """A permutation that moves only dimensions of size 1 is one too."""
    if not isinstance(node, fx.Node) or node.target not in DENSE_VIEWS or "local" not in node.meta:
        return False
    if node.target is aten.reshape.default:
        return True
    moved = [dim for dim, size in zip(cast(Any, node.args[1]), node.meta["local"].value.shape) if size != 1]
    return moved == sorted(moved)


def _join_views(graph: fx.Graph, node: fx.Node) -> None:
    if not _is_reshape(node):
        return
    local, source = node.meta["local"], cast(Any, node.args[0])
    while _is_reshape(source):
        source = source.args[0]
    before = source.meta.get("local")
    if before and (before.dims, before.layout) == (local.dims, local.layout):
        node.replace_all_uses_with(source)
        return
    sizes = [n if isinstance(n, int) and not local.is_sharded(dim) else -1 for dim, n in enumerate(local.value.shape)]
    written = sizes.count(-1) < 2 and 0 not in sizes
    if written or node.target is aten.reshape.default:
        node.target, node.args = aten.reshape.default, (source, sizes if written else node.args[1])


def _pick_kernel(node: fx.Node) -> None:
    left, right = (x.value for x in node.meta["instruction"].operands[-2:])
    if not isinstance(right.numel, int):
        return
    if right.numel >= LARGE_WEIGHT and prefers_onednn():
        node.target, node.args = weight_matmul, (*node.args[-2:], *node.args[:-2])
    elif left.shape[0] == 1:
        node.target = torch.mm if node.target is matmul else torch.addmm


def direct_calls(graph: fx.Graph) -> fx.Graph:
    """torch's own functions and methods take half the time that their `torch.ops` overloads do."""
    for node in graph.nodes:
        name, args = op_name(node), cast(Any, node.args)
        if node.op == "call_method" and node.target == "reshape" and isinstance(args[1], (list, tuple)) and args[1]:
            node.args = (args[0], *args[1])
        elif node.target in (matmul, matmul_with_bias):
            _pick_kernel(node)
        elif name in ("cat", "arange") or (name in _FUNCTIONS and getattr(_local(args[0]), "dtype", None)):
            node.target = getattr(torch, name, None) or getattr(torch.nn.functional, name)
        elif name == "slice" and len(args) == 4 and type(args[2]) is int and args[2] >= 0 and (local := _local(node)):
            length = local.value.shape[args[1]]
            if type(length) is int and length and not local.is_sharded(args[1]):
                node.op, node.target, node.args = "call_method", "narrow", (*args[:3], length)
    return graph


def _local(node: Any) -> Any:
    return node.meta.get("local") if isinstance(node, fx.Node) else None

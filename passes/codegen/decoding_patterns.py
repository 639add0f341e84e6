"""Patterns that the `fewer_calls` pass spells with fewer ops. Each function gets the node at which its pattern ends."""

import operator
from typing import Any

import torch
from torch import fx

from autopar.ir.graph import DENSE_VIEWS
from autopar.ops.attention import attend
from autopar.ops.decoding import attend_one, bias_for_one, scalar_on
from autopar.ops.masked_attention import attend_masked
from autopar.ops.masks import described_mask
from autopar.passes.codegen.in_place import local_of

aten = torch.ops.aten
WIDE = (torch.float32, torch.float64)  # In a narrower type, another rounding would soon change a token.


class Calls:
    """Adds calls to a graph, and makes equal ones just once."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self._made = graph, dict[Any, fx.Node]()

    def __call__(self, function: Any, *args: Any) -> fx.Node:
        if (key := (function, repr(args))) not in self._made:
            self._made[key] = self.graph.call_function(function, args)
        return self._made[key]

    def scalar(self, number: float, dtype: torch.dtype) -> fx.Node:
        return self(scalar_on, next(iter(self.graph.nodes)), number, dtype)


def _only_use(node: Any, target: Any) -> Any:
    """The arguments of `node`, if it is a call of `target` that nothing else reads."""
    suits = isinstance(node, fx.Node) and node.target is target and len(node.users) == 1 and not node.kwargs
    return node.args if suits else None


def _width(node: Any) -> int:
    """The size of the last dimension, if that is fixed and not sharded; else 0."""
    local = local_of(node)
    known = local and local.dims and not local.is_sharded(-1) and isinstance(local.value.shape[-1], int)
    return local.value.shape[-1] if local and known else 0


def one_query(node: Any, call: Calls) -> None:
    """Attention for a single query needs no tiles, and no log-sum-exp."""
    if node.target not in (attend, attend_masked):
        return
    query, key, value, mask, *causal, scale = node.args
    local, outputs = local_of(query), [user for user in node.users if user.users]
    one_token = local and local.value.shape[2] == 1 and not (any(causal) and mask is None)
    if not one_token or node.kwargs or [each.args[1] for each in outputs] != [0]:
        return
    if node.target is attend_masked:
        if mask.target is not described_mask or mask.kwargs:
            return
        mask = call(bias_for_one, *mask.args)
    node.target, node.args = attend_one, (query, key, value, mask, scale)
    node.meta["local"] = local_of(outputs[0])
    outputs[0].replace_all_uses_with(node)
    for user in [user for user in node.users if user.target is operator.getitem]:
        call.graph.erase_node(user)


def mean_square(node: Any, call: Calls) -> None:
    """mean(x ** 2, -1) + eps  ->  eps + norm(x) ** 2 / width"""
    if node.target is not aten.add.Tensor or node.kwargs or type(node.args[1]) is not float:
        return
    mean = _only_use(node.args[0], aten.mean.dim)
    power = mean and _only_use(mean[0], aten.pow.Tensor_Scalar)
    if not power or power[1] != 2 or mean[1:] != ([-1], True) or not (width := _width(x := power[0])):
        return
    if (dtype := x.meta["local"].dtype) in WIDE and x.target is not aten._to_copy.default:
        norm = call(torch.linalg.vector_norm, x, 2, -1, True)
        node.target, node.args = torch.addcmul, (call.scalar(node.args[1], dtype), norm, norm)
        node.kwargs = {"value": 1 / width}


def scalar_as_tensor(node: Any, call: Calls) -> None:
    """torch would make that tensor on every call."""
    if node.target in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor) and type(node.args[1]) in (int, float):
        x, result = local_of(node.args[0]), local_of(node)
        if x and result and x.dtype == result.dtype and x.dtype in WIDE and node.args[1] != 0:
            node.update_arg(1, call.scalar(node.args[1], x.dtype))


def _is_reshape(node: Any) -> bool:
    """A permutation that moves only dimensions of size 1 is one too."""
    if not (local := local_of(node)) or node.target not in DENSE_VIEWS or node.meta["instruction"].sized_by_data:
        return False
    if node.target is aten.reshape.default:
        return True
    moved = [dim for dim, size in zip(node.args[1], local.value.shape) if size != 1]
    return moved == sorted(moved)


def joined_views(node: Any, call: Calls) -> None:
    """reshape(reshape(x))  ->  reshape(x), or x"""
    if not _is_reshape(node):
        return
    local, source = node.meta["local"], node.args[0]
    while _is_reshape(source):
        source = source.args[0]
    if (before := local_of(source)) and (before.dims, before.layout) == (local.dims, local.layout):
        node.replace_all_uses_with(source)
        return
    sizes = [n if isinstance(n, int) and not local.is_sharded(dim) else -1 for dim, n in enumerate(local.value.shape)]
    written = sizes.count(-1) < 2 and 0 not in sizes
    if written or node.target is aten.reshape.default:
        node.target, node.args = aten.reshape.default, (source, sizes if written else node.args[1])


PATTERNS = (one_query, mean_square, scalar_as_tensor, joined_views)

"""A short cut through make_fx for calls that it has seen before.

A deep model makes the same few hundred calls over and over. The first of each goes through torch's proxy and fake
modes. If that gave one node, a repeat (same op, same sizes, strides and types, same numbers) gets a copy of the node
and new fake results with the same metadata, for a fraction of the cost.
"""

import operator
import types
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from autopar.capture.symbols import Symbols
from autopar.torch_private import fake_like, is_zero_tensor, proxy_slot, schema_of

_DEVICE = torch.ops.prim.device.default
_PLAIN = frozenset({int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format})
_KIND = "autopar_kind"


class _Unusual(Exception):
    """An argument that depends on data, or that torch tracks as a constant."""


class _Recipe(NamedTuple):
    example: Any  # the node's "val": a fake tensor or a sequence of them
    kinds: list[int]
    view: bool


class Recorder:
    """Takes over `mode`, the proxy mode of one trace."""

    def __init__(self, mode: Any, symbols: Symbols) -> None:
        self.mode, self.tracer, self.graph, self.symbols = mode, mode.tracer, mode.tracer.graph, symbols
        symbols.traced_by(self.tracer)
        self._slots = self.tracer.tensor_tracker
        self._recipes: dict[Hashable, _Recipe | None] = {}
        self._kinds: dict[Hashable, int] = {}
        self._original = mode.__torch_dispatch__
        mode.__torch_dispatch__ = types.MethodType(self._dispatch, mode)

    def _dispatch(self, mode: Any, op: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _DEVICE and hasattr(args[0], "fake_device"):
            return args[0].device
        kwargs = kwargs or {}
        try:
            key, node_args, node_kwargs = self._read(op, args, kwargs)
        except _Unusual:
            if op.namespace not in ("aten", "prim"):
                self._forget_values([*args, *kwargs.values()])
            return self._original(op, classes, args, kwargs)
        if recipe := self._recipes.get(key):
            return self._repeat(recipe, op, node_args, node_kwargs, args[0] if recipe.view else None)
        last = next(iter(reversed(self.graph.nodes)))
        result = self._original(op, classes, tuple(map(self.symbols.with_shared, args)), kwargs)
        if key not in self._recipes:
            self._recipes[key] = self._learn(op, last.next, node_args, result, args)
        return result

    def repeat(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The results of a call that is not a view, or None if it has to go through torch."""
        try:
            key, node_args, node_kwargs = self._read(op, args, kwargs)
        except _Unusual:
            return None
        recipe = self._recipes.get(key)
        return recipe and self._repeat(recipe, op, node_args, node_kwargs, None)

    def _forget_values(self, arguments: Any) -> None:
        """torch runs an op on the spot if it knows its operands, as in `torch.tensor(0)`. A custom op must not run."""
        for argument in arguments:
            if type(argument) is list:
                self._forget_values(argument)
            elif isinstance(argument, Tensor) and hasattr(argument, "constant") and argument in self._slots:
                argument.constant, self._slots[argument] = None, proxy_slot(self._slots[argument].proxy)

    def _read(self, op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Hashable, tuple[Any, ...], dict[str, Any]]:
        key: list[Any] = [op, torch.get_default_dtype(), *kwargs]
        node_args = tuple([self._argument(argument, key) for argument in args])
        node_kwargs = {name: self._argument(argument, key) for name, argument in kwargs.items()}
        return tuple(key), node_args, node_kwargs

    def _argument(self, argument: Any, key: list[Any]) -> Any:
        kind = type(argument)
        if kind in _PLAIN:
            key.append(argument)
        elif isinstance(argument, Tensor):
            slot = self._slots.get(argument)
            if slot is None or slot.constant is not None or getattr(argument, "constant", True) is not None:
                raise _Unusual
            node = slot.proxy.node
            if _KIND not in node.meta:
                node.meta[_KIND] = self._kind(argument)
            key.append((node.meta[_KIND],))
            return node
        elif kind is list:
            key.append((kind, len(argument)))
            return [self._argument(item, key) for item in argument]
        elif kind is float or kind is bool:
            key.append((kind, repr(argument)))  # 1, 1.0 and True are equal in Python, and so are 0.0 and -0.0.
        elif kind is torch.SymInt:
            key.append(size := self._size(argument))
            return size if type(size) is int else self.tracer.symnode_tracker[kind(size)].force().node
        else:
            raise _Unusual
        return argument

    def _kind(self, x: Any) -> int:
        """A number for everything about a fake tensor that an op's results can depend on."""
        if not hasattr(x, "fake_device") or x.layout is not torch.strided or x.is_conj() or x.is_neg():
            raise _Unusual
        if x.requires_grad or is_zero_tensor(x):
            raise _Unusual
        sizes = tuple([n if type(n) is int else self._size(n) for n in (*x.shape, *x.stride(), x.storage_offset())])
        return self._kinds.setdefault((sizes, x.dtype, x.fake_device), len(self._kinds))

    def _size(self, size: Any) -> Hashable:
        node = self.symbols.shared(size.node)
        if node is None:
            raise _Unusual
        return node if (number := node.maybe_as_int()) is None else number

    def _learn(self, op: Any, node: fx.Node, node_args: Any, result: Any, args: Any) -> _Recipe | None:
        """`node` is the first that the call made."""
        tensors = list(result) if isinstance(result, tuple | list) else [result]
        schema, view = schema_of(op), op.is_view
        if node.target is not op or schema.is_mutable or "val" not in node.meta or repr(node.args) != repr(node_args):
            return None  # With other arguments, the node is part of a decomposition.
        if not tensors or not all(isinstance(x, Tensor) and x in self._slots for x in tensors):
            return None
        made = [self._slots[x].proxy.node for x in tensors]
        if (made != [node]) if isinstance(result, Tensor) else any(each.args[:1] != (node,) for each in made):
            return None
        try:
            kinds = [self._kind(x) for x in tensors]
        except _Unusual:
            return None
        if not view and any(type(offset := x.storage_offset()) is not int or offset for x in tensors):
            return None
        return _Recipe(node.meta["val"], kinds, view)

    def _repeat(self, recipe: _Recipe, op: Any, args: Any, kwargs: dict[str, Any], base: Tensor | None) -> Any:
        node = self._node(op, args, kwargs, op.overloadpacket.__name__)
        if isinstance(recipe.example, Tensor):
            return self._result(node, recipe.example, recipe.kinds[0], base)
        node.meta["val"] = recipe.example
        return type(recipe.example)(
            self._result(self._node(operator.getitem, (node, index), {}, "getitem"), example, kind, base)
            for index, (example, kind) in enumerate(zip(recipe.example, recipe.kinds))
        )

    def _node(self, target: Any, args: Any, kwargs: dict[str, Any], name: str) -> fx.Node:
        node = self.graph.create_node("call_function", target, name=name)
        node.args = args  # Given to create_node, they would be searched for symbolic sizes first.
        if kwargs:
            node.kwargs = kwargs
        return node

    def _result(self, node: fx.Node, example: Tensor, kind: int, base: Tensor | None) -> Tensor:
        node.meta["val"], node.meta[_KIND] = example, kind
        fake = fake_like(example, base)
        self._slots[fake] = proxy_slot(fx.Proxy(node, self.tracer))
        return fake

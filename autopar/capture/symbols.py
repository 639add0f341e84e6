"""Symbolic sizes whose arithmetic is done once.

    x.shape[0] * x.shape[1]         # sympy sees the first such product in a trace; later ones are a dict lookup

torch multiplies and compares sizes some hundred times for each op, to find strides and contiguity, and each of those
goes through sympy and becomes a node of the graph. Here a trace has one `SymNode` for each expression, which remembers
its results. torch's own code computes each the first time, and records its guard then. Guards are never withdrawn, so a
repeat needs none. Floats, and numbers that depend on data, stay torch's.
"""

import itertools
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import sympy
from torch import SymInt, fx
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.sym_node import SymNode, wrap_node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from autopar.capture.rounding import as_multiple
from autopar.torch_private import Thunk, guards_suppressed

_CONSTANTS = ("maybe_as_int", "is_int", "is_bool", "is_constant", "is_nested_int", "has_hint")
_WRAPS = ("wrap_int", "wrap_bool")
_BINARY = ["add", "sub", "mul", "mod", "floordiv", "int_floordiv", "sym_min", "sym_max"]
_BINARY += ["eq", "ne", "gt", "lt", "le", "ge", "and_", "or_", "sym_and", "sym_or"]
_UNARY = ("neg", "sym_not")
_OF_LISTS = ["is_contiguous", "is_non_overlapping_and_dense"]
_OF_LISTS += [f"is_channels_last_{kind}_{rank}d" for kind in ("contiguous", "strides") for rank in (2, 3)]
_GUARDS = ("guard_int", "guard_bool", "guard_or_false", "guard_or_true", "expect_true", "statically_known_true")


def size() -> None:
    """The target of a node that stands for an expression of the inputs' sizes, which is its "val"."""


class Symbols(ShapeEnv):
    """The symbols of one trace."""

    def __init__(self, place: Callable[[], str] = str) -> None:
        """`place` says where the traced code now is."""
        super().__init__()
        self.guards = self._placed = _Guards(place)
        self.replacements = _Replacements(self._forget)
        self.nodes: dict[Any, SharedNode] = {}
        self.tracer: Any = None

    def shared(self, node: Any) -> Any:
        """The one node for `node`'s expression; None for a float or a number that depends on data."""
        if type(node) is SharedNode:
            return node if node.shape_env is self else None
        if not isinstance(node, SymNode) or node.shape_env is not self or node.is_float() or not node.has_hint():
            return None
        if (key := (node.expr, node.pytype, node.constant)) not in self.nodes:
            if any(map(self.is_unbacked_symint, node.expr.free_symbols)):
                return None
            simpler = as_multiple(node.expr), *key[1:]
            if simpler not in self.nodes:
                self.nodes[simpler] = SharedNode(simpler[0], self, node.pytype, node.hint, node.constant)
                self._track(self.nodes[simpler])
            self.nodes[key] = self.nodes[simpler]
        return self.nodes[key]

    def with_shared(self, argument: Any) -> Any:
        """An op's argument with shared sizes. One of torch's own, as from `math.ceil(n / 8)`, would spread."""
        if type(argument) is list:
            return [self.with_shared(item) for item in argument]
        node = self.shared(argument.node) if type(argument) is SymInt else None
        return SymInt(node) if node else argument

    def traced_by(self, tracer: Any) -> None:
        """From now on an expression that an op takes is one node of `tracer`'s graph, with no operands."""
        self.tracer = tracer
        for node in self.nodes.values():
            self._track(node)

    def end_trace(self) -> None:
        """A program keeps its guards, and must not keep the traced graph alive through them."""
        self.tracer, self._placed.place = None, str

    def _track(self, node: "SharedNode") -> None:
        if self.tracer and node.constant is None:
            self.tracer.symnode_tracker[wrap_node(node)] = Thunk(partial(self._proxy, node))

    def _proxy(self, node: "SharedNode") -> fx.Proxy:
        made = self.tracer.graph.create_node("call_function", size)
        made.meta["val"] = wrap_node(node)
        return fx.Proxy(made, self.tracer)

    def excluded_by(self, sizes: dict[Any, int]) -> str:
        """Where the first guard that fails for these values of the symbols was made."""
        values = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
        pairs = zip(self.guards, self._placed.places)
        return next((place for guard, place in pairs if guard.expr.xreplace(values) is sympy.false), "")

    def _forget(self) -> None:
        """What was remembered is still true, but may now be a plain number."""
        for node in self.nodes.values():
            for name in ("expr", "maybe_as_int", "answers"):
                vars(node).pop(name, None)

    def evaluate_sym_node(self, sym_node: Any, *options: Any, **named: Any) -> Any:
        """Its options differ between torch's versions."""
        if type(sym_node) is not SharedNode:
            return super().evaluate_sym_node(sym_node, *options, **named)
        if (key := (*options, *named.items())) in sym_node.answers:
            return sym_node.answers[key]
        return sym_node.remember(key, super().evaluate_sym_node(sym_node, *options, **named))


class _Guards(list[Any]):
    def __init__(self, place: Callable[[], str]) -> None:
        self.place, self.places = place, list[str]()

    def append(self, guard: Any) -> None:
        super().append(guard)
        self.places.append(self.place())


class _Replacements(dict[Any, Any]):
    """The symbols that turned out to equal something else."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self.changed = changed

    def __setitem__(self, symbol: Any, value: Any) -> None:
        is_new = self.get(symbol) != value
        super().__setitem__(symbol, value)
        if is_new:
            self.changed()


class _Results(dict[Any, Any]):
    """One method's results on one node, by its operand. A hit runs no Python code."""

    def __init__(self, node: "SharedNode", name: str) -> None:
        self.node, self.method, self.wraps = node, getattr(SymNode, name), name in _WRAPS

    def __missing__(self, other: Any) -> Any:
        if not self.wraps and self.node.shape_env.shared(other) is None:
            return self.method(self.node, other)
        self[other] = self.node.compute(self.method, other)
        return self[other]


class SharedNode(SymNode):
    shape_env: Symbols

    @cached_property
    def expr(self) -> Any:
        return super().expr

    @cached_property
    def answers(self) -> dict[Any, Any]:
        return {}

    def remember(self, key: Any, answer: Any) -> Any:
        if not guards_suppressed():  # An answer that left no guard has to be asked for again.
            self.answers[key] = answer
        return answer

    def sym_sum(self, args: list[Any]) -> Any:
        return self.compute(SymNode.sym_sum, args) if all(map(self.shape_env.shared, args)) else super().sym_sum(args)

    def compute(self, method: Callable[..., Any], *operands: Any) -> Any:
        with disable_proxy_modes_tracing():
            result = method(self, *operands)
        return self.shape_env.shared(result) or result


def _constant(name: str) -> Any:
    method = cached_property(lambda self: itertools.repeat(getattr(SymNode, name)(self)).__next__)
    method.__set_name__(SharedNode, name)
    return method


def _with_operand(name: str) -> Any:
    method = cached_property(lambda self: _Results(self, name).__getitem__)
    method.__set_name__(SharedNode, name)
    return method


def _unary(name: str) -> Any:
    def method(self: SharedNode) -> Any:
        return self.answers.get(name) or self.remember(name, self.compute(getattr(SymNode, name)))

    return method


def _of_lists(name: str) -> Any:
    def method(self: SharedNode, sizes: list[Any], strides: list[Any]) -> Any:
        if result := self.answers.get(key := (name, *sizes, *strides)):
            return result
        if not all(map(self.shape_env.shared, key[1:])):
            return getattr(SymNode, name)(self, sizes, strides)
        return self.remember(key, self.compute(getattr(SymNode, name), sizes, strides))

    return method


def _guard(name: str) -> Any:
    def method(self: SharedNode, file: str, line: int) -> Any:
        if name in self.answers:
            return self.answers[name]
        return self.remember(name, getattr(SymNode, name)(self, file, line))

    return method


for _make, _names in (
    (_constant, _CONSTANTS),
    (_with_operand, [*_WRAPS, *_BINARY]),
    (_unary, _UNARY),
    (_of_lists, _OF_LISTS),
    (_guard, _GUARDS),
):
    for _name in _names:
        setattr(SharedNode, _name, _make(_name))

"""Nested arguments and outputs as named tensors and a hashable template.

>>> tensors, template = flatten({"x": torch.ones(2), "pair": (torch.ones(3), "text")})
>>> list(tensors)
['x', 'pair.0']

Containers come apart as torch's pytree says, and other Python objects by their attributes. Anything else is a leaf,
which must be constant and hold no tensor. `unflatten` keeps order, types and which parts are one object.
"""

import collections
import enum
import functools
import gc
import logging
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autopar.capture.guards.tables import IMMUTABLE_TYPE, SYMBOLIC
from autopar.capture.refusals import check_traceable
from autopar.capture.rows import SymbolicRows, listed
from autopar.errors import CaptureError
from autopar.ir.graph import Source
from autopar.torch_private import pytree_node

_MAX_DEPTH = 32
_SCALARS = frozenset({type(None), bool, int, str, bytes, torch.dtype, torch.device})
_HANDLES = ("torch", "_thread")  # the packages of memory formats, process groups and locks
# These stand for themselves. The guards check what the forward reads of them.
_BY_IDENTITY = (
    *(type, enum.Enum, torch.nn.Module, logging.Logger, types.ModuleType),
    *(types.FunctionType, types.MethodType, type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor)),
)
# The built-in classes that can be made again, also as the base of a subclass, with their constructors' arguments.
_CONSTRUCTOR_ARGUMENTS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    object: lambda node: (),
    types.SimpleNamespace: lambda node: (),
    dict: lambda node: (dict(dict.items(node)),),
    collections.OrderedDict: lambda node: (dict(collections.OrderedDict.items(node)),),
    collections.defaultdict: lambda node: (node.default_factory, dict(dict.items(node))),
    collections.deque: lambda node: (list(collections.deque.__iter__(node)), node.maxlen),
    list: lambda node: (list(list.__iter__(node)),),
    tuple: lambda node: (list(tuple.__iter__(node)),),
    torch.Size: lambda node: (list(node),),
    set: lambda node: (list(node),),
    frozenset: lambda node: (list(node),),
    slice: lambda node: (node.start, node.stop, node.step),
    functools.partial: lambda node: (node.func, node.args, node.keywords),
}


class Template(NamedTuple):
    """The structure of a value, with names in place of its tensors."""

    kind: str
    type: Any
    keys: Any
    children: "tuple[Template, ...]" = ()


class _Original:
    """An object without tensors, which the forward gets as it is. Templates compare its attributes, not it."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Original)


class _Array(tuple[np.ndarray]):
    """A copy of an array, compared by its content. As a tuple it lets the tracer see a write to the array."""

    def _content(self) -> tuple[Any, ...]:
        return self[0].shape, self[0].dtype, self[0].tobytes()

    def __hash__(self) -> int:
        return hash(self._content())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Array) and self._content() == other._content()


def is_cache(value: Any) -> bool:
    """Whether `value` is a key-value cache: an object that the model updates in place, which a graph cannot do."""
    return hasattr(value, "get_seq_length") and hasattr(value, "update")


@functools.cache
def _built_in_base(cls: type) -> type:
    """The class that says what an instance holds besides its attributes."""
    return next(
        base
        for base in cls.__mro__
        if base.__flags__ & IMMUTABLE_TYPE or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


def _attributes(node: Any, base: type) -> dict[str, Any]:
    slots = [
        name
        for cls in type(node).__mro__[: type(node).__mro__.index(base)]
        for name, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType) and hasattr(node, name)
    ]
    return {name: getattr(node, name) for name in slots} | getattr(node, "__dict__", {})


def _hides_tensor(root: Any) -> bool:
    pending, seen = [root], set()
    while pending:
        value = pending.pop()
        if isinstance(value, Tensor):
            return True
        if id(value) not in seen and not isinstance(value, _BY_IDENTITY):
            seen.add(id(value))
            pending += gc.get_referents(value)
    return False


def _is_constant(value: Any) -> bool:
    """Whether an object written in C is hashed by its content, or is of a kind that has none to change."""
    try:
        by_content = hash(value) != object.__hash__(value)
    except (TypeError, ValueError):
        return False
    return by_content or callable(value) or value is ... or type(value).__module__.partition(".")[0] in _HANDLES


def _joined(path: str, key: Any) -> str:
    return f"{path}.{key}" if path and key != "" else path or str(key)


class _Flattener:
    def __init__(self, output: bool) -> None:
        self.output = output
        self.tensors: dict[str, Tensor] = {}
        self._first: dict[int, tuple[Any, int]] = {}  # by id, each object that was taken apart, with its number
        self._count = 0  # of the tensors met so far, repeats included

    def visit(self, node: Any, path: str, depth: int) -> Template:
        kind = type(node)
        if kind in _SCALARS:
            return Template("leaf", kind, node)
        if kind is float:
            return Template("float", None, node.hex())  # 0.0 equals -0.0, and NaN nothing
        if depth > _MAX_DEPTH:
            raise self._refusal(path, f"is nested over {_MAX_DEPTH} deep, or holds itself")
        if id(node) in self._first:
            # Pins may use any of an argument's names, so it is listed again. The forward gets the first alone.
            number = self._first[id(node)][1]
            return Template("same", None, number, () if self.output else (self._apart(node, path, depth),))
        template = self._apart(node, path, depth)
        if template.kind == "leaf" or kind is tuple:  # Python shares equal tuples, or not, as it likes.
            return template
        self._first[id(node)] = node, len(self._first)
        return Template("first", None, len(self._first) - 1, (template,))

    def _children(self, items: Iterable[tuple[Any, Any]], path: str, depth: int) -> tuple[Template, ...]:
        return tuple([self.visit(item, _joined(path, key), depth + 1) for key, item in items])

    def _apart(self, node: Any, path: str, depth: int) -> Template:
        kind = type(node)
        if isinstance(node, Tensor):
            return self._tensor(node, path, depth)
        if kind is dict and all(type(key) is str for key in node):
            return Template("dict", None, tuple(node), self._children(node.items(), path, depth))
        if issubclass(kind, _BY_IDENTITY):
            return Template("leaf", kind, node)
        if issubclass(kind, SYMBOLIC):
            raise self._refusal(path, "is a number that differs from call to call")
        if kind is SymbolicRows:
            return Template("pytree", listed, None, self._children([("", node.kind), ("", node.rows)], path, depth))
        if is_cache(node):
            if self.output:
                return Template("leaf", type(None), None)
            raise CaptureError(
                f"The argument {path!r} is a key-value cache, which the model would update in place. "
                "Pass None with the whole sequence, and use_cache=False."
            )
        base = _built_in_base(kind)  # type: ignore[arg-type]
        # Pytree would lose the attributes that were set on a container, and make a tuple of a size.
        lossy = base is torch.Size or (base is not object and getattr(node, "__dict__", None))
        if not lossy and (registered := pytree_node(node)):
            items, context = registered.flatten_fn(node)
            keys = node if isinstance(node, dict) else range(len(items)) if base is not object else None
            named = zip(keys, items) if keys is not None else self._named(registered, node, items)
            children = self._children([("", context), *named], path, depth)
            return Template("pytree", registered.unflatten_fn, None, children)
        if base in _CONSTRUCTOR_ARGUMENTS and not issubclass(kind, Iterator):
            return self._object(node, base, path, depth)
        return self._leaf(node, path)

    def _named(self, registered: Any, node: Any, items: list[Any]) -> Iterable[tuple[Any, Any]]:
        """The items of a class that the user has registered, by their attributes' names where it gives those."""
        if registered.flatten_with_keys_fn is None:
            return enumerate(items)
        keyed = registered.flatten_with_keys_fn(node)[0]
        return [(str(key).strip(".[]'"), item) for key, item in keyed]

    def _tensor(self, node: Tensor, path: str, depth: int) -> Template:
        if not self.output and (type(node) is not Tensor or node.layout is not torch.strided or node.is_nested):
            check_traceable(Source.INPUT, path, node)
        while self.tensors.setdefault(path, node) is not node:
            path += "'"
        self._count += 1
        # The attributes of traced and of sharded tensors are torch's and ours.
        own = {} if self.output or type(node).__module__.startswith("autopar.") else vars(node)
        return Template("tensor", tuple(own), path, self._children(own.items(), path, depth) if own else ())

    def _object(self, node: Any, base: type, path: str, depth: int) -> Template:
        kind, before = type(node), self._count
        arguments, attributes = _CONSTRUCTOR_ARGUMENTS[base](node), _attributes(node, base)
        children = self._children([*(("", each) for each in arguments), *attributes.items()], path, depth)
        if base in (set, frozenset) and self._count > before:
            raise self._refusal(path, "is a set that holds tensors, whose order differs from call to call")
        if not (arguments or attributes) and kind.__eq__ is object.__eq__:
            return Template("leaf", kind, node)  # a sentinel
        as_it_is = not (self.output or arguments or self._count > before)
        return Template("object", kind, (tuple(attributes), _Original(node) if as_it_is else None), children)

    def _leaf(self, node: Any, path: str) -> Template:
        kind = type(node)
        if kind is np.ndarray and not node.dtype.hasobject:
            return Template("array", None, _Array([node.copy()]))
        if issubclass(kind, Iterator):
            raise self._refusal(path, f"is an iterator ({kind.__name__}), which a compiled program cannot advance")
        if _hides_tensor(node):
            raise self._refusal(path, f"is a {kind.__name__}, which holds tensors where autopar cannot replace them")
        if not _is_constant(node):
            raise self._refusal(path, f"is a {kind.__name__}, in which autopar could not see a change")
        return Template("leaf", kind, node)

    def _refusal(self, path: str, why: str) -> CaptureError:
        what = f"The {'output' if self.output else 'argument'} {path[:60]!r}" if path else "The output"
        return CaptureError(
            f"{what} {why}. Use tensors and plain values in lists, tuples, dicts or dataclasses, or register the "
            "class with torch.utils._pytree.register_pytree_node."
        )


def flatten(tree: Any, *, output: bool = False) -> tuple[dict[str, Tensor], Template]:
    """In an `output`, a key-value cache becomes None, and a tensor that occurs twice is listed once."""
    flattener = _Flattener(output)
    return flattener.tensors, flattener.visit(tree, "", 0)


def reordered(template: Template, keys: tuple[str, ...]) -> Template:
    """The template of a dict with its keys in another order. Its tensors keep their names."""
    return Template("reordered", None, keys, (template,))


def unflatten(template: Template, tensors: Mapping[str, Any]) -> Any:
    built: dict[int, Any] = {}

    def build(template: Template) -> Any:
        kind, cls, keys, _ = template
        if kind == "leaf":
            return keys
        if kind == "same":
            return built[keys]
        children = [build(child) for child in template.children]
        if kind == "first":
            return built.setdefault(keys, children[0])
        if kind == "tensor":
            vars(tensors[keys]).update(zip(cls, children))
            return tensors[keys]
        if kind == "dict":
            return dict(zip(keys, children))
        if kind == "reordered":
            return {key: children[0][key] for key in keys}
        if kind == "pytree":
            return cls(children[1:], children[0])
        if kind == "object":
            return _rebuilt(cls, keys[0], keys[1], children)
        return float.fromhex(keys) if kind == "float" else keys[0]

    return build(template)


def _rebuilt(cls: type, names: tuple[str, ...], original: _Original | None, children: list[Any]) -> Any:
    """Runs none of a subclass's constructors, whose arguments are not known."""
    base: Any = _built_in_base(cls)
    arguments, values = children[: len(children) - len(names)], children[len(children) - len(names) :]
    if base is functools.partial:
        node: Any = base.__new__(cls, arguments[0], *arguments[1], **arguments[2])
    else:
        immutable = base in (tuple, frozenset, slice, torch.Size)
        node = base.__new__(cls, *arguments) if immutable else base.__new__(cls)
    for name, value in zip(names, values):
        object.__setattr__(node, name, value)
    if arguments and base.__init__ is not object.__init__:
        base.__init__(node, *arguments)
    # The original may have changed since, if this is for the backward pass of an earlier call.
    return original.value if original and flatten(original.value)[1] == flatten(node)[1] else node

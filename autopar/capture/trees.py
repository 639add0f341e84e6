"""Nested arguments and outputs as named tensors and a hashable template.

>>> tensors, template = flatten({"x": torch.ones(2), "pair": (torch.ones(3), "text")})
>>> list(tensors)
['x', 'pair.0']
"""

import dataclasses
import enum
import types
from collections.abc import Hashable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch

from autopar.capture.refusals import check_traceable
from autopar.errors import CaptureError
from autopar.ir.graph import Source

_MAX_DEPTH = 32
_SCALARS = (type(None), bool, int, float, str)
_OPAQUE = (type, enum.Enum, torch.nn.Module, types.FunctionType, types.MethodType, types.ModuleType)


class Template(NamedTuple):
    kind: str
    type: Any
    keys: Any
    children: "tuple[Template, ...]" = ()


class _Held:
    """A value that cannot be hashed, compared by its content if it is an array and by its text otherwise."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.key = (value.shape, value.dtype, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Held) and self.key == other.key


def is_cache(value: Any) -> bool:
    """Whether `value` is a key-value cache: an object that the model updates in place, which a graph cannot do."""
    return hasattr(value, "get_seq_length") and hasattr(value, "update")


def flatten(tree: Any, *, output: bool = False) -> tuple[dict[str, torch.Tensor], Template]:
    """In an `output`, a key-value cache becomes None."""
    tensors: dict[str, torch.Tensor] = {}

    def children(items: Any, path: str, depth: int) -> tuple[Template, ...]:
        if depth > _MAX_DEPTH:
            raise CaptureError(
                f"{path[:60]!r} is nested over {_MAX_DEPTH} deep, or holds itself. Pass tensors instead."
            )
        return tuple([visit(item, f"{path}.{key}" if path else str(key), depth + 1) for key, item in items])

    def visit(node: Any, path: str, depth: int) -> Template:
        kind = type(node)
        if isinstance(node, torch.Tensor):
            if not output and (kind is not torch.Tensor or node.layout is not torch.strided or node.is_nested):
                check_traceable(Source.INPUT, path, node)
            while path in tensors:
                path += "'"
            tensors[path] = node
            return Template("tensor", None, path)
        if kind in _SCALARS:
            return Template("leaf", kind, node)
        if kind is dict:
            return Template("dict", kind, tuple(node), children(node.items(), path, depth))
        if isinstance(node, (tuple, list)):
            return Template("sequence", kind, None, children(enumerate(node), path, depth))
        if is_cache(node):
            if output:
                return Template("leaf", type(None), None)
            raise CaptureError(
                f"The argument {path!r} is a key-value cache, which the model would update in place. "
                "Pass None with the whole sequence, and use_cache=False."
            )
        if isinstance(node, _OPAQUE) or not (hasattr(node, "__dict__") or dataclasses.is_dataclass(node)):
            return Template("leaf", kind, node if isinstance(node, Hashable) else _Held(node))
        items = dict(node) if isinstance(node, dict) else {}
        names = vars(node) if hasattr(node, "__dict__") else [field.name for field in dataclasses.fields(node)]
        fields = {name: getattr(node, name) for name in names}
        mirrored = tuple(name for name in fields if name in items and fields[name] is items[name])
        fields = {name: value for name, value in fields.items() if name not in mirrored}
        keys = (tuple(fields), tuple(items), mirrored)
        return Template("object", kind, keys, children([*fields.items(), *items.items()], path, depth))

    return tensors, visit(tree, "", 0)


def unflatten(template: Template, tensors: Mapping[str, Any]) -> Any:
    kind, cls, keys, _ = template
    if kind == "tensor":
        return tensors[keys]
    if kind == "leaf":
        return keys.value if isinstance(keys, _Held) else keys
    children = [unflatten(child, tensors) for child in template.children]
    if kind == "dict":
        return dict(zip(keys, children))
    if kind == "sequence":
        return cls._make(children) if hasattr(cls, "_make") else cls(children)
    fields, item_keys, mirrored = keys
    node: MutableMapping[Any, Any] = cls.__new__(cls)
    items = dict(zip(item_keys, children[len(fields) :]))
    for name, value in [*zip(fields, children), *((name, items[name]) for name in mirrored)]:
        object.__setattr__(node, name, value)
    for key, value in items.items():
        node[key] = value
    return node

"""Captured graphs as JSON. Reading one imports nothing and calls nothing that the file names."""

import dataclasses
import enum
import functools
import sys
from typing import Any

import torch

from autopar.capture.digest import Unkeyable
from autopar.capture.trees import Template
from autopar.ir.graph import Graph, Op, Source, Value
from autopar.torch_private import OpOverload

_NAMED = (torch.dtype, torch.layout, torch.memory_format)
_LINKS = ("producer", "users")  # rebuilt from the ops
_FIELDS: dict[type, list[str]] = {
    kind: [field.name for field in dataclasses.fields(kind) if field.name not in _LINKS] for kind in (Value, Op, Graph)
}
_AS_THEY_ARE = frozenset({int, str, bool, float, type(None)})


def encode(item: Any) -> Any:
    """Everything but a scalar becomes a list that begins with its kind."""
    kind = type(item)
    if kind in _AS_THEY_ARE:
        return item
    if kind is Value or kind is Op:
        if item.index < 0:
            raise Unkeyable(f"{item}, which is not in the graph")
        return ["v" if kind is Value else "o", item.index]
    if kind in (tuple, list, Template):
        return [kind.__name__, *map(encode, item)]
    if kind is dict:
        return ["dict", *map(encode, item.items())]
    if kind in _NAMED:
        return ["torch", str(item).removeprefix("torch.")]
    if kind is torch.device or kind is Source:
        return [kind.__name__, item.value if isinstance(item, enum.Enum) else str(item)]
    if kind is OpOverload:
        return ["op", str(item)]
    if kind is torch.Tensor and not item.is_complex() and not item.is_meta:
        return ["tensor", item.flatten().tolist(), list(item.shape), encode(item.dtype), str(item.device)]
    if isinstance(item, type) and _class(item.__module__, item.__qualname__) is item:
        return ["class", item.__module__, item.__qualname__]
    if item is type(None):
        return ["class", "types", "NoneType"]
    raise Unkeyable(f"a {kind.__qualname__} in the graph")


def _class(module: str, name: str) -> Any:
    found = functools.reduce(
        lambda owner, part: getattr(owner, "__dict__", {}).get(part), name.split("."), sys.modules.get(module)
    )
    return found if isinstance(found, type) else None


@functools.cache
def _op(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


def encode_graph(graph: Graph) -> dict[str, Any]:
    """Most fields repeat from layer to layer, so each distinct one is written once, and rows hold their numbers."""
    pool: dict[str, tuple[int, Any]] = {}

    def row(record: Any) -> list[int]:
        fields = (encode(getattr(record, name)) for name in _FIELDS[type(record)])
        return [pool.setdefault(repr(field), (len(pool), field))[0] for field in fields]

    rows = {"values": list(map(row, graph.values)), "ops": list(map(row, graph.ops)), "graph": row(graph)}
    return rows | {"fields": [field for _, field in pool.values()]}


class Decoder:
    def __init__(self, data: dict[str, Any]) -> None:
        self._values = [Value.__new__(Value) for _ in data["values"]]
        self._ops = [Op.__new__(Op) for _ in data["ops"]]
        self.graph = Graph.__new__(Graph)
        fields, decoded = data["fields"], [self.decode(field) for field in data["fields"]]
        records = [*zip(self._values, data["values"]), *zip(self._ops, data["ops"]), (self.graph, data["graph"])]
        for record, row in records:
            for name, number in zip(_FIELDS[type(record)], row, strict=True):
                field = decoded[number]
                setattr(record, name, self.decode(fields[number]) if type(field) in (list, dict) else field)
        for value in self._values:
            value.producer, value.users = None, []
        for op in self._ops:
            for value in op.results:
                value.producer = op
            for value in dict.fromkeys(op.dependencies):
                value.users.append(op)

    def decode(self, data: Any) -> Any:
        if type(data) is not list:
            return data
        kind = data[0]
        if kind == "v":
            return self._values[data[1]]
        if kind == "o":
            return self._ops[data[1]]
        if kind == "tensor":
            return torch.tensor(data[1], dtype=self.decode(data[3]), device=data[4]).reshape(data[2])
        items = [self.decode(item) for item in data[1:]]
        if kind == "tuple":
            return tuple(items)
        return items if kind == "list" else _MAKERS[kind](*items)


_MAKERS: dict[str, Any] = {
    "dict": lambda *items: dict(items),
    "Template": Template,
    "torch": lambda name: vars(torch)[name],
    "device": torch.device,
    "Source": Source,
    "op": _op,
    "class": lambda module, name: _class(module, name) or {}[name],
}

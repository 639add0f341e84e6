"""Python numbers among a call's arguments that change from call to call, such as a count of labels or a temperature.

A trace freezes them, so each value would need a program. Where the model does the same with a tensor in the number's
place, op for op, it is passed as one.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from autopar.capture import capture
from autopar.capture.request import Request
from autopar.capture.trees import flatten
from autopar.errors import Error
from autopar.ir.graph import Graph, Value, substitute

_TYPES = {int: torch.int64, float: torch.float64}


def numbers_in(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in named.items() if type(value) in _TYPES and abs(value) < 2**63}


def as_tensors(named: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    chosen = {name: value for name, value in numbers_in(named).items() if name in names}
    return {**named, **{name: torch.tensor(value, dtype=_TYPES[type(value)]) for name, value in chosen.items()}}


def may_be_tensors(module: nn.Module, request: Request, named: Mapping[str, Any], names: Collection[str]) -> bool:
    graphs = []
    for each in (named, as_tensors(named, names)):
        tensors, template = flatten(each)
        inputs = {name: request.inputs.get(name, tensor) for name, tensor in tensors.items()}
        try:
            graphs.append(capture(module, replace(request, inputs=inputs, template=template)))
        except Error:
            return False
    values = {name: named[name] for name in names}
    return graphs[0].template == graphs[1].template and _ops(graphs[0].graph, {}) == _ops(graphs[1].graph, values)


def _ops(graph: Graph, numbers: Mapping[str, Any]) -> list[Any]:
    """The ops in a form in which an input among `numbers` looks like its value."""
    spelled: dict[Value, Any] = {graph.inputs[name]: number for name, number in numbers.items()}
    spelled |= {result: f"%{op.index}.{slot}" for op in graph.ops for slot, result in enumerate(op.results)}
    return [
        (
            getattr(op.target, "overloadpacket", op.target),
            repr(substitute((op.args, op.kwargs), Value, lambda value: spelled.get(value, value.name))),
            [(result.shape, result.dtype) for result in op.results],
        )
        for op in graph.ops
    ]

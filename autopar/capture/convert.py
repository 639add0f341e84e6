"""From the traced fx graph to the joint graph."""

import operator
from collections import defaultdict
from typing import Any

import sympy
import torch
from torch import fx

from autopar.capture.builder import Builder
from autopar.capture.simplify import REWRITES, made_by
from autopar.capture.trace import Trace
from autopar.errors import CaptureError
from autopar.ir.graph import Graph, Op, Source, Value, where
from autopar.ir.sizes import plain

aten = torch.ops.aten
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _size(size: Any) -> Any:
    return size if isinstance(size, int) else plain(size.node.expr)


def _value(name: str, example: Any) -> Value:
    if not isinstance(example, torch.Tensor):
        return Value(name, (), None)
    shape = tuple([_size(size) for size in example.shape])
    contiguous = all(isinstance(size, int) for size in shape) and example.is_contiguous()
    return Value(name, shape, example.dtype, contiguous=contiguous)


class _Converter:
    def __init__(self, trace: Trace, device: torch.device) -> None:
        self.trace, self.builder = trace, Builder(device)
        self.converted: dict[fx.Node, Any] = {}
        self.sources: dict[Source, dict[str, Value]] = {source: {} for source in Source}
        self.constants: dict[str, torch.Tensor] = {}
        self.forward: dict[int | None, list[Op]] = defaultdict(list)  # by autograd sequence number
        self.places: dict[int | None, tuple[str, str]] = {}
        self.place = ("", "")

    def convert(self, node: fx.Node) -> Any:
        example = node.meta.get("val")
        if node in self.trace.sources:
            return self._source(*self.trace.sources[node], example)
        if node.op == "get_attr":
            return self._attribute(str(node.target))
        if isinstance(example, _SYMBOLIC) and example.node.expr.free_symbols <= self.trace.shapes.hints.keys():
            return _number(example)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.converted.__getitem__)
        if node.target is operator.getitem:
            return args[0][args[1]]
        if node.op != "call_function" or example is None:
            return None
        tag = self.trace.provenance.tags[node]
        if tag.backward:
            self.place = self.places.get(tag.sequence, self.place)
        else:
            self.place = (tag.module, tag.line)
            self.places.setdefault(tag.sequence, self.place)
        origins = tuple(self.forward[tag.sequence]) if tag.backward else ()
        self.builder.context = {"backward": tag.backward, "checkpoint": tag.checkpoint, "origins": origins}
        self.builder.context["module"], self.builder.context["line"] = self.place
        result = self._call(node, _thaw(args), {key: _thaw(value) for key, value in kwargs.items()}, example)
        first = result[0] if isinstance(result, list) and result else result
        if not tag.backward and isinstance(first, Value) and first.producer:
            self.forward[tag.sequence].append(first.producer)
        return result

    def _call(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any], example: Any) -> Any:
        if isinstance(example, (tuple, list)):
            slots = tuple(slot for slot, item in enumerate(example) if isinstance(item, (torch.Tensor, *_SYMBOLIC)))
            results = [_value(f"{node.name}_{slot}", example[slot]) for slot in slots]
            found = dict(zip(slots, self.builder.add(node.target, args, kwargs, results, slots)))
            return [found.get(slot, item) for slot, item in enumerate(example)]
        result = _value(node.name, example)
        known = all(
            isinstance(size, int) or size.free_symbols <= self.trace.shapes.hints.keys() for size in result.shape
        )
        rewritten = known and node.target in REWRITES and REWRITES[node.target](self.builder, result, *args, **kwargs)
        return rewritten or self.builder.add(node.target, args, kwargs, [result])[0]

    def _source(self, source: Source, name: str, example: torch.Tensor) -> Value:
        value = self.sources[source].setdefault(name, _value(name or source.value, example))
        value.source = source
        return value

    def _attribute(self, name: str) -> Any:
        attribute = operator.attrgetter(name)(self.trace.module)
        if not isinstance(attribute, torch.Tensor):
            return attribute
        if attribute.requires_grad and self.trace.differentiated:
            raise CaptureError(
                f"{where(*self.place)} uses a trainable tensor of shape {tuple(attribute.shape)} that is not one of "
                "the model's parameters, and would get no gradient. Register it on the model, or detach it."
            )
        self.constants[name] = attribute
        return self._source(Source.CONSTANT, name, attribute)

    def gradient_links(self) -> dict[Value, Value]:
        links = {}
        for sequence, nodes in self.trace.given.items():
            results = [result for op in self.forward[sequence] for result in op.results]
            for gradient in map(self.converted.__getitem__, nodes):
                if forward := next((result for result in results if result.shape == gradient.shape), None):
                    results.remove(forward)
                    links[gradient] = forward
        return links


def _number(example: Any) -> Any:
    expression = example.node.expr
    if expression.free_symbols:
        return plain(expression) if isinstance(example, torch.SymInt) else expression
    return bool(expression) if isinstance(example, torch.SymBool) else example.node.pytype(sympy.sympify(expression))


def _thaw(argument: Any) -> Any:
    """An argument with fx's immutable lists made plain."""
    if isinstance(argument, (list, tuple)):
        items = [_thaw(item) for item in argument]
        return items if isinstance(argument, list) else tuple(items)
    return _number(argument) if isinstance(argument, _SYMBOLIC) else argument


def _terms(gradient: Value) -> list[Value]:
    """A gradient as the terms of its sum. Each is accumulated where it is made, so tied weights send nothing."""
    terms, pending = [], [gradient]
    while pending:
        term = pending.pop()
        op = made_by(term, aten.add.Tensor)
        alike = op and [(value.shape, value.dtype) for value in op.operands] == [(term.shape, term.dtype)] * 2
        if op and alike and op.backward and not op.kwargs:
            pending += reversed(op.operands)
        else:
            terms.append(term)
    return terms


def convert(trace: Trace, device: torch.device) -> Graph:
    converter = _Converter(trace, device)
    for node in trace.module.graph.nodes:
        converter.converted[node] = converter.convert(node)
    found = {key: converter.converted[node] for key, node in trace.outputs.items()}
    outputs = {key: value for key, value in found.items() if key[0] != "gradient"}
    gradients = {name: _terms(value) for (kind, name), value in found.items() if kind == "gradient"}
    sources = [value for named in converter.sources.values() for value in named.values()]
    ops, values = converter.builder.finish(sources, [*outputs.values(), *(t for ts in gradients.values() for t in ts)])
    links = converter.gradient_links()
    links |= {term: converter.sources[Source.PARAMETER][name] for name, terms in gradients.items() for term in terms}
    links = {gradient: value for gradient, value in links.items() if gradient.index >= 0 and value.index >= 0}
    modules = tuple(trace.provenance.names.values())
    return Graph(
        ops,
        values,
        converter.sources,
        outputs,
        gradients,
        links,
        converter.constants,
        trace.shapes.hints,
        modules,
        device,
    )

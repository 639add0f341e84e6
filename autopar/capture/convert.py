"""From the traced fx graph to the joint graph."""

import operator
from collections import defaultdict
from functools import partial
from typing import Any

import sympy
import torch
from torch import fx

from autopar.capture.builder import Builder
from autopar.capture.control_flow.assertions import ASSERTIONS
from autopar.capture.control_flow.scopes import Loop, Scope, scope_of_result, scopes_of
from autopar.capture.guards.tables import SYMBOLIC
from autopar.capture.simplify import SIMPLIFIERS
from autopar.capture.trace import Trace
from autopar.capture.watching import WATCHED
from autopar.errors import CaptureError
from autopar.ir.graph import Graph, Op, Source, Value, ancestors, made_by, where
from autopar.ir.sizes import plain
from autopar.rules.control_flow import MARKS, carried, carry, total

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_SEED_STEP = 0x2545F4914F6CDD1D  # added to the seed on each trip of a loop, times an odd number a loop
_SEED_SLOT = 1 << 30  # after all that the user's loop carries


def _value(name: str, example: Any) -> Value:
    if not isinstance(example, torch.Tensor):
        return Value(name, (), None)
    shape = tuple([size if isinstance(size, int) else plain(size.node.expr) for size in example.shape])
    contiguous = all(isinstance(size, int) for size in shape) and example.is_contiguous()
    return Value(name, shape, example.dtype, contiguous=contiguous)


class _Converter:
    def __init__(self, trace: Trace, device: torch.device) -> None:
        self.trace, self.builder = trace, Builder(device)
        self.converted: dict[fx.Node, Any] = {}
        self.sources: dict[Source, dict[str, Value]] = {source: {} for source in Source}
        self.constants: dict[str, torch.Tensor] = {}
        self.forward: dict[int | None, list[Op]] = defaultdict(list)  # by autograd sequence number
        self.places: dict[int | None, tuple[str, str, tuple[str, ...]]] = {}  # a module, a line and ranges
        self.latest: tuple[str, str, tuple[str, ...]] = ("", "", ())
        self.place = ("", "")
        self.scopes = scopes_of(trace.tracer.graph)
        self.checks: dict[tuple[str, str], Value] = {}
        self._seeds: dict[int, Value] = {}  # by loop

    def convert(self, node: fx.Node) -> Any:
        example: Any = node.meta.get("val")
        if node in self.trace.sources:
            return self._source(*self.trace.sources[node], example)
        if node.op == "get_attr":
            return self._attribute(str(node.target))
        if isinstance(example, SYMBOLIC) and example.node.expr.free_symbols <= self.trace.shapes.hints.keys():
            return _number(example)
        if node.target is operator.getitem:
            return self.converted[node.args[0]][node.args[1]]  # type: ignore[index]
        if node.op != "call_function" or (example is None and node.target not in ASSERTIONS):
            return None
        tag = self.trace.provenance.tags[node]
        if tag.backward:  # A hook or an autograd.Function has a line of its own.
            self.latest = self.places.get(tag.sequence, self.latest)
            module, line, ranges = self.places.get(tag.hooked, self.latest)
            self.place, ranges = (module, tag.line or line), ranges + tag.ranges
        else:
            self.latest = tag.module, tag.line, (ranges := tag.ranges)
            self.place = self.latest[:2]
            self.places.setdefault(tag.sequence, self.latest)
        origins = tuple(self.forward[tag.sequence]) if tag.backward else ()
        self.builder.context = {"backward": tag.backward, "checkpoint": tag.checkpoint, "origins": origins}
        self.builder.context |= {"module": self.place[0], "line": self.place[1], "ranges": ranges}
        look_up: Any = self.converted.__getitem__
        if self.scopes:
            scope = self.scopes.get(node, ())
            look_up = partial(self.seen_from, scope)
            self._enter(scope)
            if node.target in MARKS and node.args[-2] and not tag.backward:
                raise CaptureError(
                    f"{where(*self.place)} takes a gradient through a while_loop or scan during the forward pass. "
                    "Take it inside the body, or write the loop in Python."
                )
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), look_up)
        if node.target in ASSERTIONS:
            return self._check(*_thaw(args))
        result = self._call(node, _thaw(args), {key: _thaw(value) for key, value in kwargs.items()}, example)
        first = result[0] if isinstance(result, list) and result else result
        if not tag.backward and isinstance(first, Value) and first.producer:
            self.forward[tag.sequence].append(first.producer)
        return result

    def _enter(self, scope: Scope) -> None:
        branches = [region for region in scope if isinstance(region, fx.Node)]
        self.builder.context["guard"] = self.converted[branches[-1]] if branches else None
        self.builder.context["loops"] = _numbers(scope)

    def seen_from(self, scope: Scope, node: fx.Node) -> Any:
        """A node's value in another scope: a gradient leaves a loop as its total, and a seed changes on each trip."""
        value, made = self.converted[node], scope_of_result(node, self.scopes)
        if not isinstance(value, Value):
            return value
        context = self.builder.context
        for depth, loop in reversed(list(enumerate(made, 1))):
            if isinstance(loop, Loop) and loop not in scope:
                place = {"module": value.producer.module, "line": value.producer.line} if value.producer else {}
                self.builder.context = place | {"backward": True, "loops": _numbers(made[:depth])}
                value = self.builder.call(total, value, value, loop.number, True, _thaw(loop.trips))
        for depth, loop in enumerate(scope if value.source is Source.SEED else (), 1):
            if isinstance(loop, Loop):
                self.builder.context = context | {"guard": None, "loops": _numbers(scope[:depth])}
                value = self._seeds.get(loop.number) or self._seeds.setdefault(loop.number, self._seed(value, loop))
        self.builder.context = context
        return value

    def _seed(self, outer: Value, loop: Loop) -> Value:
        call, marks = self.builder.call, (loop.number, False, _thaw(loop.trips))
        seed = call(carry, outer, outer, _SEED_SLOT, *marks)
        step = _SEED_STEP * (2 * loop.number + 1) % 2**63
        call(carried, seed, call(aten.add.Tensor, seed, seed, step), seed, *marks)
        return seed

    def _check(self, holds: Value, message: str = "an assertion") -> None:
        """An assertion becomes an output that says whether it failed, so that every rank can raise."""
        if not self.builder.context.get("loops"):
            failed = self.builder.call(aten.logical_not.default, Value("failed", holds.shape, torch.bool), holds)
            self.checks["check", f"Check {len(self.checks) + 1} failed in {where(*self.place)}: {message}"] = failed

    def _call(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any], example: Any) -> Any:
        if isinstance(example, (tuple, list)):
            slots = tuple(slot for slot, item in enumerate(example) if isinstance(item, (torch.Tensor, *SYMBOLIC)))
            results = [_value(f"{node.name}_{slot}", example[slot]) for slot in slots]
            found = dict(zip(slots, self.builder.add(node.target, args, kwargs, results, slots)))
            return [found.get(slot, item) for slot, item in enumerate(example)]
        result = _value(node.name, example)
        hints = self.trace.shapes.hints
        known = all(isinstance(size, int) or size.free_symbols <= hints.keys() for size in result.shape)
        simplify = SIMPLIFIERS.get(node.target) if known else None
        target = aten.reshape.default if node.target in _VIEWS else node.target  # strides need not be the traced ones
        simpler = simplify and simplify(self.builder, result, *args, **kwargs)
        return simpler or self.builder.add(target, args, kwargs, [result])[0]

    def _source(self, source: Source, name: str, example: torch.Tensor) -> Value:
        value = self.sources[source].setdefault(name, _value(name or source.value, example))
        value.source = source
        return value

    def _attribute(self, name: str) -> Any:
        attribute = operator.attrgetter(name)(self.trace.tracer.root)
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


def _numbers(scope: Scope) -> tuple[int, ...]:
    return tuple(region.number for region in scope if isinstance(region, Loop))


def _is_predicate(start: Op) -> bool:
    _, slot, _, reverse, trips = start.args
    return (slot, reverse, trips) == (0, False, -1)


def _with_loops(ops: list[Op], outputs: list[Value]) -> list[Value]:
    """The outputs, and what the loops that they need must carry to their next trip."""
    unused = [op for op in ops if op.target is carried]
    while unused:
        needed = ancestors(outputs)
        loops = {loop for op in needed for loop in op.loops}
        starts = ((op, op.args[1].producer) for op in unused)
        more = [op for op, start in starts if start in needed or (_is_predicate(start) and op.args[2] in loops)]
        if not more:
            break
        outputs, unused = [*outputs, *(op.results[0] for op in more)], [op for op in unused if op not in more]
    return outputs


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
    return _number(argument) if isinstance(argument, SYMBOLIC) else argument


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
    for node in trace.tracer.graph.nodes:
        converter.converted[node] = converter.convert(node)
    for (kind, name), node in trace.outputs.items():
        if scope_of_result(node, converter.scopes) and not kind.endswith("gradient"):
            tag = trace.provenance.tags[node]
            if kind == WATCHED:
                raise CaptureError(
                    f"The output of the module {name.partition(':')[0]!r} cannot be read: it runs inside a branch or a "
                    "loop, and so has no one value. Name a module around that."
                )
            raise CaptureError(
                f"{where(tag.module, tag.line)} changes the {kind} {name!r} inside a branch or a loop. "
                "Return the new value from it, and assign that outside."
            )
    found = {key: converter.seen_from((), node) for key, node in trace.outputs.items()}
    outputs = {key: value for key, value in found.items() if key[0] != "gradient"} | converter.checks
    gradients = {name: _terms(value) for (kind, name), value in found.items() if kind == "gradient"}
    sources = [value for named in converter.sources.values() for value in named.values()]
    wanted = [*outputs.values(), *(term for terms in gradients.values() for term in terms)]
    ops, values = converter.builder.finish(sources, _with_loops(converter.builder.ops, wanted))
    links = converter.gradient_links()
    links |= {term: converter.sources[Source.PARAMETER][name] for name, terms in gradients.items() for term in terms}
    links = {gradient: value for gradient, value in links.items() if gradient.index >= 0 and value.index >= 0}
    modules, hints = tuple(trace.provenance.names.values()), trace.shapes.hints
    return Graph(ops, values, converter.sources, outputs, gradients, links, converter.constants, hints, modules, device)

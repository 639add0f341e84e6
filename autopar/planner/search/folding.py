"""The graph as the search sees it: the forward ops that depend on parameters, with their repeats folded.

Blocks that hash alike are one class, and are solved once. Each forward op stands also for its backward ops, which
mirror its sharding, and for what it is the first to need of the inputs alone, such as a dropout mask.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

from autopar.completion.experts import expert_families, expert_placement
from autopar.completion.layouts import complete_axis
from autopar.completion.stages import block_of
from autopar.ir.context import DistributedContext
from autopar.ir.factoring import Choice
from autopar.ir.graph import Op, Value, is_view
from autopar.ir.layout import Layout
from autopar.passes.gathered_gradients import pays
from autopar.planner.cost.ops import flops

Decision = Op | Value  # where a layout is decided: an op, or a parameter


class Use(NamedTuple):
    """A representative value, and the representative op and operand that take it."""

    value: Value
    op: Op
    position: int


class FoldedGraph:
    def __init__(self, context: DistributedContext, trainable: Collection[str]) -> None:
        self.context, self.graph = context, context.graph
        graph, known = context.graph, context.input_only
        self.ops = [op for op in graph.ops if not op.backward and op.results and op.results[0] not in known]
        self.flops = [flops(graph, op, rule) for op, rule in zip(graph.ops, context.rules)]
        self.views = {op for op in graph.ops if op.operands and op.results and is_view(op)}
        self.differentiable = {graph.parameters[name] for name in graph.gradients if name in trainable}
        for op in self.ops:
            if not self.differentiable.isdisjoint(op.operands):
                self.differentiable.update(v for v in op.results if v.dtype and v.dtype.is_floating_point)
        self.experts = expert_families(context)
        self._twins: dict[Hashable, Op] = {}
        self._batches: dict[Value, int] = {}
        self._mirrors: dict[Hashable, tuple[Choice, ...]] = {}
        self.lowered: dict[Hashable, Any] = {}  # instructions for ops and blocks, which serve many meshes
        self._along_context: tuple[list[Choice], list[int]] | None = None
        self.alike: dict[Hashable, Any] = {}  # for `Programs`
        self.backward, self.helpers = self._backward(), self._helpers()
        self.deferrable, self.saved = self._deferrable(), self._saved()
        self.thin = self._thin()
        self.like = self._fold()
        sites: list[Decision] = [*graph.parameters.values(), *self.ops]
        self.copies = Counter(self.like[site] for site in sites)
        results = (result for op in self.ops for result in op.results)
        self.values = Counter(map(self.value_like, (*graph.parameters.values(), *results)))
        self.uses = Counter(
            Use(self.value_like(value), self.like[op], position)  # type: ignore[arg-type]
            for op in self.ops
            for position, value in enumerate(op.operands)
            if value.producer in self.like or value in self.like
        )
        self.outputs = Counter(self.value_like(v) for v in graph.outputs.values() if v.producer in self.like)

    def value_like(self, value: Value) -> Value:
        if value.producer is None:
            return self.like[value]  # type: ignore[return-value]
        return self.like[value.producer].results[value.producer.results.index(value)]  # type: ignore[union-attr]

    def twin(self, op: Op) -> Op:
        """The first op that was asked for of those that cost the same as this one, in any layout."""
        if op not in self._twins:
            context, values = self.context, (*op.operands, *op.results)
            tensors = [(context.dims(x), self.with_batch(x, ()), x in context.input_only) for x in values]
            key = context.rules[op.index], op.signature, op.backward, op in self.deferrable, *tensors
            self._twins[op] = self._twins.setdefault(key, op)
        return self._twins[op]

    def mirror(self, op: Op, choices: tuple[Choice, ...], other: Op) -> tuple[Choice, ...]:
        """How a backward op or a helper runs when `op` runs as `choices`, one an axis."""
        key = (op, other, *[(choice.slot, choice.paired) for choice in choices])
        if key not in self._mirrors:
            family, options = self.context.factoring.family, self.context.factoring.choices[other.index]

            def mirrored(choice: Choice) -> Choice:
                alike = [each for each in options if family(other, each) == family(op, choice)] or [options[0]]
                return next((each for each in alike if each.paired == choice.paired), alike[0])

            self._mirrors[key] = tuple(map(mirrored, choices))
        return self._mirrors[key]

    def completed_along(self, context: DistributedContext, axis: int) -> tuple[list[Choice], list[int]]:
        """Each op's choice and each value's placement along `cp`. The Completer makes those, alike for every mesh."""
        if self._along_context is None:
            context.backup()
            context.state.batch_axes |= {axis}
            complete_axis(context, axis)
            self._along_context = context.state.choices[axis], context.state.placements[axis]
            context.restore()
        return self._along_context

    def _backward(self) -> dict[Op, list[Op]]:
        own, owners, found = set(self.ops), dict[Op, Op](), defaultdict(list)
        for op in self.graph.ops if self.ops else ():
            if op.backward:
                origins = [origin for origin in op.origins if origin in own]
                fed = (owners[value.producer] for value in op.operands if value.producer in owners)
                owners[op] = max(origins, key=self._weight) if origins else next(fed, self.ops[-1])
                found[owners[op]].append(op)
        return found

    def _weight(self, op: Op) -> tuple[float, int]:
        return self.flops[op.index], max(map(self.graph.nbytes, (*op.operands, *op.results)))

    def _helpers(self) -> dict[Op, list[Op]]:
        seen, found = set(self.ops), defaultdict(list)
        for op in self.ops:
            pending = [value.producer for value in op.operands]
            while pending:
                if (helper := pending.pop()) is not None and helper not in seen:
                    seen.add(helper)
                    found[op].append(helper)
                    pending += [value.producer for value in helper.operands]
            found[op].sort(key=lambda helper: helper.index)
        return found

    def _deferrable(self) -> set[Op]:
        """The backward ops that serve one term of one parameter's gradient, and so can wait."""
        serves: dict[Value, Value | None] = {term: term for term in self.graph.gradient_terms}
        found = set()
        for op in reversed(self.graph.ops):
            if op.backward:
                served = {serves.get(result) for result in op.results if result in serves or result.users}
                term = served.pop() if len(served) == 1 else None
                if term is not None:
                    found.add(op)
                for value in op.operands:
                    serves[value] = term if serves.get(value, term) is term else None
        return found

    def _thin(self) -> dict[Value, list[Op]]:
        """The parameters whose gradients are made from gathered operands instead of being reduced, with those ops."""
        found = {}
        for name, terms in self.graph.gradients.items():
            makers = [term.producer for term in terms]
            makers = [op.operands[0].producer if op in self.views else op for op in makers]  # type: ignore[union-attr]
            if all(op and pays(self.context, op) for op in makers):
                found[self.graph.parameters[name]] = makers
        return found  # type: ignore[return-value]

    def with_batch(self, value: Value, layout: Layout) -> Layout:
        """With one more entry, which shards the value's batch if it has one, and else its experts."""
        if value not in self._batches:
            batch = self.context.factoring.batch_placement(value)
            self._batches[value] = batch if batch >= 0 else self.expert_placement(value)
        return (*layout, self._batches[value])

    def expert_placement(self, value: Value) -> int:
        return expert_placement(self.context, self.experts, value)

    def _saved(self) -> set[Value]:
        """The forward values that the backward pass reads, itself or through a view."""
        saved = {value for op in self.graph.ops if op.backward for value in op.operands}
        for op in reversed(self.ops):
            if op in self.views and op.results[0] in saved:
                saved.add(op.operands[0])
        return saved

    def _fold(self) -> dict[Decision, Decision]:
        """Maps each op and parameter to its twin in the last block of its class: earlier blocks pay for the helpers."""
        blocks: dict[str, list[Op]] = defaultdict(list)
        names = {module: block_of(module) for module in {op.module for op in self.ops}}
        for op in self.ops:
            blocks[names[op.module]].append(op)
        like: dict[Decision, Decision] = {}
        classes: dict[Hashable, list[Decision]] = {}
        for ops in reversed(blocks.values()):
            numbers: dict[Decision, int] = {}
            key: list[Hashable] = []
            for op in ops:
                for value in op.operands:
                    if value in self.context.weights and not value.producer and value not in numbers:
                        # A parameter that another block has claimed is decided there.
                        key.append((self._describe(value), value if value in like else None))
                        numbers[value] = len(numbers)
                inputs = [(numbers.get(v.producer or v), v in self.differentiable, v.dtype) for v in op.operands]
                dims = tuple(map(self.context.dims, op.operands))
                results = tuple(map(self._describe, op.results))
                choices = self.context.factoring.choices[op.index]
                key.append((op.target, choices, tuple(inputs), dims, results, bool(op.checkpoint), op in self.views))
                numbers[op] = len(numbers)
            for site, representative in zip(numbers, classes.setdefault(tuple(key), list(numbers))):
                like.setdefault(site, representative)
        return {value: value for value in self.graph.parameters.values()} | like

    def _describe(self, value: Value) -> Hashable:
        pins = tuple([pins[value].allowed if value in pins else None for pins in self.context.pins])
        return self.context.dims(value), value.dtype, value in self.differentiable, pins

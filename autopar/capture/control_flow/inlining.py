"""Traces `cond`, `while_loop` and `scan` inline: each body once, under plain autograd, with its nodes' scope recorded.

Both branches of a `cond` are traced and merged by `where`; the one not taken is skipped when it runs, and gives zeros.
A loop's body lies between the marks of `rules.control_flow`, whose gradients mark the backward loop.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from autopar.capture.control_flow.assertions import ASSERTIONS
from autopar.capture.control_flow.scopes import Loop, Scopes
from autopar.capture.patches import patched
from autopar.capture.provenance import Provenance
from autopar.ir.graph import where
from autopar.rules.control_flow import carried, carry, element, stacked
from autopar.torch_private import (
    control_flow_op,
    generic_associative_scan,
    is_folded,
    tensor_of,
    tree_flatten,
    tree_leaves,
)

aten = torch.ops.aten
Function = Callable[..., Any]


@dataclass
class _Trip:
    """What the two ends of one loop share."""

    loop: int
    trips: Any
    carries: int
    gradients: list[Any] = field(default_factory=list)  # those that the backward loop carries

    def marks(self, reverse: bool) -> tuple[int, bool, Any]:
        return self.loop, reverse, self.trips


def _differentiable(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


class _Enter(torch.autograd.Function):
    """A carried value may come to depend on a weight only after a trip; `anchor` makes autograd follow it even so."""

    @staticmethod
    def forward(ctx: Any, trip: _Trip, anchor: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
        ctx.trip, count, marks = trip, trip.carries, trip.marks(False)
        inside = [carry(x, slot, *marks) if slot < count else element(x, *marks) for slot, x in enumerate(values)]
        ctx.wanted = [_differentiable(x) if slot < count else x.requires_grad for slot, x in enumerate(values)]
        ctx.mark_non_differentiable(*(x for x, wanted in zip(inside, ctx.wanted) if not wanted))
        return tuple(inside)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        trip, marks = ctx.trip, ctx.trip.marks(True)

        def leave(slot: int, gradient: Tensor) -> Tensor:
            return carried(gradient, trip.gradients[slot], *marks) if slot < trip.carries else stacked(gradient, *marks)

        return None, None, *(leave(slot, g) if ctx.wanted[slot] else None for slot, g in enumerate(gradients))


class _Leave(torch.autograd.Function):
    """Takes the carried values as the trip found them, then as it leaves them, then what is stacked."""

    @staticmethod
    def forward(ctx: Any, trip: _Trip, *values: Tensor) -> tuple[Tensor, ...]:
        ctx.trip, count, marks = trip, trip.carries, trip.marks(False)
        given = list(enumerate(values[count:]))
        results = [carried(x, values[slot], *marks) if slot < count else stacked(x, *marks) for slot, x in given]
        ctx.wanted = [_differentiable(x) if slot < count else x.requires_grad for slot, x in given]
        ctx.mark_non_differentiable(*(x for x, wanted in zip(results, ctx.wanted) if not wanted))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        trip, marks = ctx.trip, ctx.trip.marks(True)

        def enter(slot: int, gradient: Tensor) -> Tensor:
            return carry(gradient, slot, *marks) if slot < trip.carries else element(gradient, *marks)

        trip.gradients = [enter(slot, g) if ctx.wanted[slot] else None for slot, g in enumerate(gradients)]
        return None, *[None] * trip.carries, *trip.gradients


class _Inliner:
    def __init__(self, provenance: Provenance) -> None:
        self.scopes, self.numbers, self.provenance = Scopes(), itertools.count(1), provenance
        self._taken: set[fx.Node] = set()  # the assertions that have been handed to an outer scope
        self.anchor: Tensor | None = None
        self._grad = torch.autograd.grad

    def grad(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Asks for the anchor's gradient too, or autograd would skip the start of a loop that begins from constants."""
        if self.anchor is None or not kwargs.get("allow_unused") or not isinstance(inputs, (list, tuple)):
            return self._grad(outputs, inputs, *args, **kwargs)
        return self._grad(outputs, [*inputs, self.anchor], *args, **kwargs)[:-1]

    def cond(self, predicate: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
        if not isinstance(predicate, Tensor):
            if predicate.node.has_hint():
                return (if_true if predicate else if_false)(*operands)
            predicate = torch.scalar_tensor(predicate, dtype=torch.bool)
        predicate, branches, checks = predicate.detach().reshape(()), [], []
        for test, function in ((torch.ne, if_true), (torch.eq, if_false)):
            taken = test(predicate, 0)
            with self.scopes.inside(start := self.scopes.latest()) as results:
                leaves, tree = tree_flatten(function(*operands))
                results += [leaf for leaf in leaves if isinstance(leaf, Tensor)]
                if any(isinstance(region, Loop) for region in self.scopes.current):
                    checks += [(taken, *check) for check in self._checks_since(start)]
            branches.append((taken, leaves, tree))
        (taken, firsts, tree), (_, seconds, other_tree) = branches
        if tree != other_tree or _kinds(firsts) != _kinds(seconds):
            raise ValueError(
                f"the branches of torch.cond must return alike, not {_kinds(firsts)} and {_kinds(seconds)}. "
                "Pad or cast one of them."
            )
        merged = [torch.where(taken, a, b) if isinstance(a, Tensor) else a for a, b in zip(firsts, seconds)]
        failures = [(taken & failed, message) for taken, failed, message in checks]
        self.scopes.label(merge=True)
        for failed, message in failures:
            aten._assert_async.msg(~failed, message)
        return tree.unflatten(merged)

    def while_loop(self, test: Function, body: Function, initial: Sequence[Any], extra: Sequence[Any]) -> Any:
        device = next((x.device for x in initial if isinstance(x, Tensor)), None)

        def tensor(x: Any) -> Tensor:
            return x if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=torch.int64, device=device)

        def tested(given: Sequence[Any]) -> list[Tensor]:
            values = list(map(tensor, given))
            return [tensor(test(*values, *extra)).reshape(()) != 0, *values]

        def trip(_: Tensor, *values: Tensor) -> list[Tensor]:
            returned.append(tree_flatten(body(*values, *extra)))
            return tested(returned[0][0])

        returned: list[Any] = []
        results = self._loop(trip, tested(initial), [], -1)[1:]
        return returned[0][1].unflatten([x if isinstance(y, Tensor) else x.item() for x, y in zip(results, initial)])

    def scan(self, step: Function, initial: Any, sequences: Any, additional_inputs: Sequence[Any] = ()) -> Any:
        def trip(*values: Tensor) -> list[Tensor]:
            returned.append(tree_flatten(step(*values, *additional_inputs)))
            return [leaf for leaf in returned[0][0] if leaf is not None]

        returned: list[Any] = []
        results = iter(self._loop(trip, tree_leaves(initial), sequences, sequences[0].shape[0]))
        return returned[0][1].unflatten([None if leaf is None else next(results) for leaf in returned[0][0]])

    def _loop(self, body: Function, initial: list[Tensor], sequences: Sequence[Tensor], trips: Any) -> list[Tensor]:
        """The loop also carries the number of an assertion that has failed, or 0. Unused, that is pruned."""
        count, device = len(initial), [*initial, *sequences][0].device
        trip = _Trip(next(self.numbers), trips, count + 1)
        if self.anchor is None:
            self.anchor = torch.zeros((), device=device, requires_grad=True)
        self.scopes.renew([*initial, *sequences])
        failure = torch.zeros((), dtype=torch.int64, device=device)
        initial = [torch.where(failure == 0, x, x) if is_folded(x) else x for x in initial]
        with self.scopes.inside(Loop(trip.loop, trips)) as results:
            inside = _Enter.apply(trip, self.anchor, *initial, failure, *sequences)
            start, failure = self.scopes.latest(), inside[count]
            given = body(*inside[:count], *inside[count + 1 :])
            if _kinds(given[:count]) != _kinds(initial):
                raise ValueError(
                    f"a loop must carry values of one shape and type, but {_kinds(initial)} become "
                    f"{_kinds(given[:count])}."
                )
            checks = self._checks_since(start)
            for number, (failed, _) in enumerate(checks, 1):
                failure = torch.where((failure == 0) & failed, number, failure)
            if checks and trips == -1:  # An assertion may be all that ends a while_loop.
                given[0] = given[0] & (failure == 0)
            results += _Leave.apply(trip, *inside[: count + 1], *given[:count], failure, *given[count:])
        for number, (_, message) in enumerate(checks, 1):
            aten._assert_async.msg(results[count] != number, message)
        return [*results[:count], *results[count + 1 :]]

    def _checks_since(self, start: fx.Node) -> list[tuple[Tensor, str]]:
        """For each assertion after `start`, whether it failed and its message. A program checks none inside a loop."""
        newer = itertools.takewhile(lambda node: node is not start, reversed(self.scopes.graph.nodes))
        nodes = sorted(node for node in newer if node.target in ASSERTIONS and node not in self._taken)
        self._taken.update(nodes)
        checks = []
        for node in nodes:
            tag, holds = self.provenance.tags[node], tensor_of(node.all_input_nodes[0])
            message = str(node.args[1]) if node.args[1:] else f"an assertion in {where(tag.module, tag.line)}"
            checks.append(((holds == 0).reshape(()), message))
        return checks


def _kinds(values: Sequence[Any]) -> list[Any]:
    return [(x.dtype, tuple(x.shape)) if isinstance(x, Tensor) else x for x in values]


def _uncompiled(function: Any = None, **_: Any) -> Any:
    return _uncompiled if function is None else function


@contextmanager
def control_flow(provenance: Provenance) -> Iterator[None]:
    inliner = _Inliner(provenance)
    with ExitStack() as stack:
        # torch hands each body to Dynamo, which would hide its modules, lines and pins.
        stack.enter_context(patched(torch, "compile", _uncompiled))
        stack.enter_context(patched(torch.autograd, "grad", inliner.grad))
        for name in ("cond", "while_loop", "scan"):
            stack.enter_context(patched(*control_flow_op(name), getattr(inliner, name)))
        # Its "pointwise" mode, which models pick on a GPU, is traced as the plain ops of its generic one.
        stack.enter_context(patched(*control_flow_op("associative_scan"), generic_associative_scan))
        yield

"""Traces `cond`, `while_loop` and `scan` inline: each body once, under plain autograd, with its nodes' scope noted.

Both branches of a `cond` are traced and merged by `where`; the one not taken is skipped when it runs, and gives zeros.
A loop's body lies between the marks of `rules.control_flow`, whose gradients mark the backward loop.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from autopar.capture.scopes import Loop, Scopes
from autopar.rules.control_flow import carried, carry, element, stacked
from autopar.torch_private import replace_control_flow, tree_flatten, tree_leaves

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
    def __init__(self) -> None:
        self.scopes, self.numbers = Scopes(), itertools.count(1)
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
        predicate, branches = predicate.detach().reshape(()), []
        for test, function in ((torch.ne, if_true), (torch.eq, if_false)):
            taken = test(predicate, 0)
            with self.scopes.inside(self.scopes.latest()) as results:
                leaves, tree = tree_flatten(function(*operands))
                results += [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            branches.append((taken, leaves, tree))
        (taken, firsts, tree), (_, seconds, other_tree) = branches
        if tree != other_tree or _kinds(firsts) != _kinds(seconds):
            raise ValueError(
                f"the branches of torch.cond must return alike, not {_kinds(firsts)} and {_kinds(seconds)}. "
                "Pad or cast one of them."
            )
        merged = [torch.where(taken, a, b) if isinstance(a, Tensor) else a for a, b in zip(firsts, seconds)]
        self.scopes.label(merge=True)
        return tree.unflatten(merged)

    def while_loop(self, test: Function, body: Function, initial: Sequence[Any], extra: Sequence[Any]) -> Any:
        device = next((x.device for x in initial if isinstance(x, Tensor)), None)

        def tensors(values: Any) -> list[Tensor]:
            return [
                x if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=torch.int64, device=device) for x in values
            ]

        def tested(values: list[Tensor]) -> list[Tensor]:
            return [tensors([test(*values, *extra)])[0].reshape(()) != 0, *values]

        def trip(_: Tensor, *values: Tensor) -> list[Tensor]:
            returned.append(tree_flatten(body(*values, *extra)))
            return tested(tensors(returned[0][0]))

        returned: list[Any] = []
        results = self._loop(trip, tested(tensors(initial)), [], -1)[1:]
        return returned[0][1].unflatten([x if isinstance(y, Tensor) else x.item() for x, y in zip(results, initial)])

    def scan(self, step: Function, initial: Any, sequences: Any, additional_inputs: Sequence[Any] = ()) -> Any:
        def trip(*values: Tensor) -> list[Tensor]:
            returned.append(tree_flatten(step(*values, *additional_inputs)))
            return [leaf for leaf in returned[0][0] if leaf is not None]

        returned: list[Any] = []
        results = iter(self._loop(trip, tree_leaves(initial), sequences, sequences[0].shape[0]))
        return returned[0][1].unflatten([None if leaf is None else next(results) for leaf in returned[0][0]])

    def _loop(self, body: Function, initial: list[Tensor], sequences: Sequence[Tensor], trips: Any) -> list[Tensor]:
        trip = _Trip(next(self.numbers), trips, len(initial))
        if self.anchor is None:
            self.anchor = torch.zeros((), device=initial[0].device, requires_grad=True)
        self.scopes.renew([*initial, *sequences])
        with self.scopes.inside(Loop(trip.loop, trips)) as results:
            inside = _Enter.apply(trip, self.anchor, *initial, *sequences)
            given = body(*inside)
            if _kinds(given[: trip.carries]) != _kinds(initial):
                raise ValueError(
                    f"a loop must carry values of one shape and type, but {_kinds(initial)} become "
                    f"{_kinds(given[: trip.carries])}."
                )
            results += _Leave.apply(trip, *inside[: trip.carries], *given)
        return results


def _kinds(values: Sequence[Any]) -> list[Any]:
    return [(x.dtype, tuple(x.shape)) if isinstance(x, Tensor) else x for x in values]


def _uncompiled(function: Any = None, **_: Any) -> Any:
    return _uncompiled if function is None else function


@contextmanager
def control_flow() -> Iterator[None]:
    inliner = _Inliner()
    with ExitStack() as stack:
        # torch hands each body to Dynamo, which would hide its modules, lines and pins.
        stack.enter_context(mock.patch.object(torch, "compile", _uncompiled))
        stack.enter_context(mock.patch.object(torch.autograd, "grad", inliner.grad))
        for name in ("cond", "while_loop", "scan"):
            stack.enter_context(replace_control_flow(name, getattr(inliner, name)))
        yield

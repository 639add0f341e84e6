"""One op's instructions, given the layouts of its tensors: the op itself, its rule's local form, or an algorithm.

The partitioner and the search both lower ops here, so they price the same instructions.
"""

from collections import ChainMap
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from autopar.ir.graph import Op, Value, aliased, is_view, substitute
from autopar.ir.instructions import Aliasing, Compute, Instruction
from autopar.ir.layout import Axis, Layout
from autopar.ir.program import Call, Local, Place, Section
from autopar.passes.partition.reshard import moves
from autopar.rules.rule import Rule, Site

Price = Callable[[Sequence[Instruction]], float]


class Lowering:
    """The instructions of one way to run an op, and its results. `shared` holds what earlier ops offer to reuse."""

    def __init__(self, op: Op, rule: Rule | None, place: Place, axes: tuple[Axis, ...], shared: dict[Any, Local]):
        self.op, self.rule, self.place, self.axes = op, rule, place, axes
        self._shared = ChainMap[Any, Local]({}, shared)  # its own offers count only if it is chosen
        self.instructions, self.results = list[Instruction](), list[Local]()
        self.common: list[Instruction] = []  # those that later ops may use too, whichever branch they are in

    def add(self, call: Call, results: list[Local], **details: Any) -> list[Local]:
        args, kwargs = substitute((call.args, call.kwargs or {}), Call, self._inner)
        self.instructions.append(Compute(call.target, args, kwargs, **details).at(self.place, self.op, results))
        return results

    def _inner(self, call: Call) -> Local:
        if (key := (call.target, call.args, self.place)) not in self._shared:
            like = next(argument for argument in call.args if isinstance(argument, Local))
            aliasing = Aliasing.OPERAND if call.target is torch.Tensor.contiguous else Aliasing.FRESH
            (self._shared[key],) = self.add(call, [_temporary(call, like)], aliasing=aliasing)
            self.common.append(self.instructions[-1])
        return self._shared[key]

    def compute(
        self, call: Call, *like: Local, kernel: Any = None, arithmetic: float = 0.0, inner: Any = None
    ) -> list[Local]:
        details = {
            "slots": tuple(range(len(like))) if len(like) > 1 else None,
            "arithmetic": arithmetic,
            "inner": inner,
        }
        aliasing = Aliasing.OPERAND if aliased(call.target) else Aliasing.FRESH
        results = [_temporary(call, each) for each in like]
        return self.add(call, results, kernel=kernel or call.target, rule=self.rule, aliasing=aliasing, **details)

    def reshard(self, local: Local, layout: Layout) -> Local:
        for move in moves(local, layout, self.axes, self.place, self.op):
            self.instructions.append(move)
            (local,) = move.results
        return local

    def once(self, key: Hashable, make: Callable[[], Local]) -> Local:
        forward = Place(Section.FORWARD, self.place.stage) if self.place.section is Section.BACKWARD else self.place
        if (key, forward) in self._shared:
            return self._shared[key, forward]
        if (key, self.place) not in self._shared:
            self._shared[key, self.place] = make()
        return self._shared[key, self.place]

    def chosen(self) -> "Lowering":
        own, shared = self._shared.maps
        shared.update(own)
        return self


def _temporary(call: Call, like: Local) -> Local:
    name = call.target.__name__.partition(".")[0]
    return Local(Value(name, like.value.shape, like.dtype), like.dims, like.layout, like.dtype)


def lowerings(
    op: Op,
    rule: Rule | None,
    operands: list[Local],
    results: list[Local],
    place: Place,
    axes: tuple[Axis, ...],
    shared: dict[Any, Local],
) -> list[Lowering]:
    """Each way to run the op. Its results are `results`, or stand for them."""
    found, given = [], iter(operands)
    custom = rule and (rule.local or rule.algorithms)
    arguments = substitute(op.arguments, Value, lambda _: next(given)) if custom else {}
    for algorithm in rule.algorithms if rule else ():
        lowering = Lowering(op, rule, place, axes, {} if op.guard or op.loops else shared)
        if made := algorithm(Site(op, arguments, operands, results, lowering)):
            for local, result in zip(made, results, strict=True):
                assert (local.dims, local.layout) == (result.dims, result.layout), f"{algorithm} gave {local}"
                local.value = result.value
            lowering.results = list(made)
            found.append(lowering)
    if found:
        return found
    lowering = Lowering(op, rule, place, axes, shared)
    if rule and rule.local:
        call = rule.local(Site(op, arguments, operands, results, lowering))
    else:
        # An op that we know nothing of may count on the strides that it was traced with.
        dense = (
            Call(torch.Tensor.contiguous, (x,)) if not rule and x.dtype and x.value.contiguous else x for x in operands
        )
        call = Call(op.target, *substitute((op.args, op.kwargs), Value, lambda _: next(dense)))
    aliasing = Aliasing.OPERAND if operands and results and is_view(op) else Aliasing.FRESH
    details = {"slots": op.slots, "rule": rule, "kernel": op.target, "arithmetic": 1.0, "aliasing": aliasing}
    lowering.results = lowering.add(call, results, **details)
    return [lowering]


def cheapest(options: list[Lowering], price: Price) -> Lowering:
    return (options[0] if len(options) == 1 else min(options, key=lambda option: price(option.instructions))).chosen()

"""The ops that mark where values enter and leave a loop. Its body lies between them, in the flat graph.

    h = carry(h0)               x = element(xs)
    h1 = tanh(h @ w + x)
    last = carried(h1, h)       ys = stacked(h1)

The backward loop is marked alike, with `reverse` set; `total` sums a captured value's gradient over its trips. Their
rules tie each value's factors inside and outside, so the Completer treats a body as it does any other ops.
`trips` is -1 where the value carried in slot 0 says whether to go on.
"""

from typing import Any

import torch

from autopar.ops.library import define
from autopar.rules.registry import rule
from autopar.rules.rule import describe

_LOOP = "int loop, bool reverse, SymInt trips"


def _unrunnable(*_: Any) -> None:
    raise NotImplementedError("The marks of a loop exist only in traced graphs.")


def _mark(head: str, labels: str, shape: Any = lambda x, *_: x.shape, **options: Any) -> Any:
    def fake(x: torch.Tensor, *rest: Any) -> torch.Tensor:
        return x.new_empty(shape(x, *rest))

    op = define(f"{head}, {_LOOP}) -> Tensor", _unrunnable, fake)
    rule(op)(lambda call: describe(call, labels, **options))
    return op


carry = _mark("carry(Tensor initial, int slot", "... -> ...")
carried = _mark("carried(Tensor following, Tensor carry", "..., ... -> ...")
element = _mark("element(Tensor self", "_ ... -> ...", lambda x, *_: x.shape[1:], linear=[[0]])
stacked = _mark("stacked(Tensor self", "... -> _ ...", lambda x, *rest: (rest[-1], *x.shape), linear=[[0]])
total = _mark("total(Tensor self", "... -> ...", linear=[[0]])

ENTRIES, EXITS = (carry, element), (carried, stacked, total)
MARKS = frozenset((*ENTRIES, *EXITS))

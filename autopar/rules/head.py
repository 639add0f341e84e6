"""The rules of the head and its loss as one op. Either the tokens or the classes may be sharded.

A token's slopes need its softmax over all classes. So on sharded classes the op runs in a few rounds, each with one
chunk of the tokens and one all-reduce:

    totals, chunk = start_chunk(...);  spread = all_reduce(spread_totals(totals));  finish_chunk(chunk, spread)
"""

import math
from functools import partial
from typing import Any

from autopar.ir.graph import Op
from autopar.ir.instructions import Bytes, Usage
from autopar.ir.layout import PARTIAL, Factor
from autopar.ir.program import Call, Local, index_along
from autopar.ops import head
from autopar.ops.head import linear_log_prob, linear_log_prob_backward, scaled_slope
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, Site, batched, describe

_SLOPES = ("tokens width", "classes width", "classes")
_LABELS = {"x": "tokens width", "weight": "classes width", "bias": "classes", "totals": "tokens _"}


class _Steps:
    """Emits the instructions of one op, each with its arithmetic and with the chunk's traffic and buffers."""

    def __init__(self, site: Site) -> None:
        self.site, self.emit, self.named = site, site.emit, site.arguments
        self.x, self.weight, self.wanted = (self.named[name] for name in ("x", "weight", "wanted"))
        self.arguments = (*list(self.named.values())[:-1], self.weight.start(0), self.weight.value.shape[0])
        self.slopes = site.results[len(site.results) - sum(self.wanted) :]
        self.matmuls = _matmuls(site.op)

    def sweep(self, totals: Local, given: Local | None = None) -> list[Local]:
        call = Call(head.sweep, (self.arguments, given)) if self.slopes else Call(head.totals_of, (self.arguments,))
        return self.emit.compute(call, totals, *self.slopes, arithmetic=1.0, inner=self.usage)

    def rounds(self, totals: Local) -> tuple[list[Local], list[Local]]:
        """The sums of each round's spread totals, and the slopes."""
        count, sums, slopes = self.named["rounds"], [], list[Local]()
        for number in range(count):
            call, share = Call(head.start_chunk, (self.arguments, number, count)), 1 / self.matmuls
            # The chunk's own bytes count as the staging of the two instructions between which it lives.
            usage = partial(self.usage, rounds=count, finishes=False)
            own, chunk = self.emit.compute(call, totals, totals, arithmetic=share / count, inner=usage)
            sums.append(self.summed(own))
            call = Call(head.finish_chunk, (self.arguments, chunk, sums[-1], slopes))
            usage = partial(self.usage, rounds=count, starts=False, overwritten=slopes)
            _, *slopes = self.emit.compute(call, totals, *self.slopes, arithmetic=(1 - share) / count, inner=usage)
        return sums, slopes

    def summed(self, totals: Local) -> Local:
        layout = self.weight.instead(0, PARTIAL, totals.layout)
        axes = [axis for axis, placement in enumerate(layout) if placement == PARTIAL]
        sizes = [self.emit.axes[axis].size for axis in axes]
        like = Local(totals.value, (totals.dims[0], (Factor(head.TOTALS * math.prod(sizes)),)), layout, totals.dtype)
        (spread,) = self.emit.compute(Call(head.spread_totals, (totals, list(map(index_along, axes)), sizes)), like)
        return self.emit.reshard(spread, totals.layout)

    def usage(
        self, nbytes: Bytes, rounds: int = 0, starts: bool = True, finishes: bool = True, overwritten: Any = ()
    ) -> Usage:
        """What the kernel moves, and holds beside its operands and results: for all chunks, or for one of `rounds`."""
        width, narrow, wide = self.x.value.shape[1], self.x.dtype.itemsize, self.named["dtype"].itemsize
        tokens, classes = (nbytes(each) // (width * narrow) for each in (self.x, self.weight))
        chunks = rounds or max(-(-tokens // head.chunk_length(classes, width)), 1)
        length, finishes = -(-tokens // chunks), finishes and any(self.wanted)
        casts, capped = narrow != wide, bool(self.named["cap"])
        # Bytes a logit: the matmul, the maximum, the shift, exp and the sum; then the scaling and the other matmuls.
        moved = starts * (3 * narrow + (4 + 12 * capped) * wide + (casts and bool(rounds)) * (wide + narrow))
        moved += finishes * ((narrow if rounds else wide) + narrow * (1 + sum(self.wanted)))
        # Bytes a weight: each chunk's matmuls read it, and add to its slope.
        summing = head.sum_dtype(self.x.dtype).itemsize
        again = narrow * (starts + finishes * self.wanted[0])
        again += finishes * self.wanted[1] * 2 * (summing + (narrow if narrow != summing else 0))
        traffic = (moved * length + again * width) * classes * (1 if rounds else chunks)
        block = starts * min(head.block_length(classes, width), length) * classes * wide * (casts + capped)
        tile = finishes * self.wanted[1] * (narrow != summing) * classes * width * narrow // head.BLOCKS
        held = length * (classes + 2 * width) * narrow + max(block, tile)
        held += bool(head.padding_of(classes, self.x.dtype)) * classes * width * narrow
        return Usage(read=traffic, staging=held - sum(map(nbytes, overwritten)))


def _forward(site: Site) -> list[Local]:
    steps, (log_prob, totals) = _Steps(site), site.results[:2]
    if not steps.weight.is_sharded(0):
        totals, *slopes = steps.sweep(totals)
    else:
        sums, slopes = steps.rounds(totals) if steps.slopes else ([steps.summed(*steps.sweep(totals))], [])
        (totals,) = site.emit.compute(Call(head.merge_totals, tuple(sums)), totals)
    return [*site.emit.compute(Call(head.log_prob_of, (totals, site.arguments["counted"])), log_prob), totals, *slopes]


def _backward(site: Site) -> list[Local]:
    return _Steps(site).sweep(site.arguments["totals"], given=site.arguments["totals"])[1:]


def _matmuls(op: Op) -> int:
    return 1 + sum(op.arguments["wanted"][:2])


@rule(linear_log_prob, linear_log_prob_backward)
def _linear_log_prob(op: Op) -> Rule:
    (x, weight), arguments, forward = op.operands[:2], op.arguments, op.target is linear_log_prob
    operands = [_LABELS.get(name, "tokens") for name, value in arguments.items() if value in op.operands]
    results = ["tokens", "tokens _"] * forward + [each for each, on in zip(_SLOPES, arguments["wanted"]) if on]
    return describe(
        op,
        f"{', '.join(operands)} -> {', '.join(results)}",
        whole="width",
        contiguous=["classes"],
        reduced=[0, 1] if forward else [],
        algorithms=[_forward if forward else _backward],
        flops=2 * x.numel * weight.shape[0] * _matmuls(op),
    )


@rule(scaled_slope)
def _scaled_slope(op: Op) -> Rule:
    return batched(op, 0, linear=[[0]])

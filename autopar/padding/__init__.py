"""Skips dead tokens: those, such as padding, that can reach no loss, output, buffer or gradient.

    padding = analyse(context)              which ops treat tokens alike, and formulas for the tokens that they need
    Packer(padding.liveness, ...).run()     a second graph with the same plan, in which those ops run on packed tokens
    LiveTokens(padding.liveness, ...)       for each call, the formulas evaluated on its inputs

`liveness.py` has the proof's backward half and `zeros.py` its forward half. Nothing rests on what an input is called.
"""

from collections import Counter
from typing import NamedTuple

from autopar.ir.context import DistributedContext
from autopar.ir.graph import Op
from autopar.ir.layout import Size
from autopar.padding.liveness import Liveness
from autopar.padding.tokens import TokenMap

_LEAST_SHARE = 1 / 4  # of the matmuls' operations. If fewer are packed, looking for dead tokens does not pay.
FEWEST_FLOPS = {"cpu": 2**28}  # of a rank's step
_FEWEST_ON_A_GPU = 2**41


class Padding(NamedTuple):
    explanation: str
    liveness: Liveness | None = None  # None if dead tokens are not skipped
    flops: dict[int, Size] = {}  # of the packed ops, by sequence  # noqa: RUF012
    total: Size = 0


def total_flops(context: DistributedContext) -> Size:
    return sum(count * flops for flops, count in Counter(rule.flops for rule in context.rules if rule).items())


def is_large(context: DistributedContext, flops: int) -> bool:
    """Whether a step of so many operations takes much longer than looking for its dead tokens."""
    return flops >= context.mesh.size() * FEWEST_FLOPS.get(context.graph.device.type, _FEWEST_ON_A_GPU)


def analyse(context: DistributedContext) -> Padding:
    """The context must have been lowered, since a pass may change its layouts."""
    if "padding" not in vars(context):
        vars(context)["padding"] = _analyse(context)
    return vars(context)["padding"]


def _analyse(context: DistributedContext) -> Padding:
    graph, tokens = context.graph, TokenMap(context)
    if not tokens.sequences:
        return Padding("")
    if context.context_axes:
        return Padding("Padding is computed: cp shards each sample's positions.")
    if nested := next((op for op in graph.ops if op.guard or op.loops), None):
        return Padding(f"Padding is computed: {_named(nested)} is in a branch or a loop.")
    liveness, total = Liveness(tokens), total_flops(context)
    flops, blamed = liveness.flops(), Counter[Op | str]()
    for op, rule in zip(graph.ops, context.rules):
        if (
            rule
            and rule.flops != 0
            and not op.backward
            and op not in liveness.packed
            and op.results[0] in liveness.causes
        ):
            blamed[liveness.causes[op.results[0]]] += graph.hint(rule.flops)
    share = graph.hint(sum(flops.values())) / max(graph.hint(total), 1)
    causes = [_needs_all(cause) for cause, _ in blamed.most_common(1)]
    if share < _LEAST_SHARE:
        return Padding(f"Padding is computed: {''.join(causes) or 'few matmuls treat the tokens alike'}.")
    text = f"Padding is skipped in {share:.0%} of the matmul FLOPs{''.join(f'; {each}' for each in causes)}."
    return Padding(text, liveness, flops, total)


def _named(op: Op) -> str:
    return f"{op.name} in {op.where}"


def _needs_all(cause: Op | str) -> str:
    return f"{cause} holds every token" if isinstance(cause, str) else f"{_named(cause)} reads every token"

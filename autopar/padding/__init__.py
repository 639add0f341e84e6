"""Skips dead tokens: those, such as padding, that can reach no loss, output, buffer or gradient.

    padding = analyse(context)              which ops treat tokens alike, and formulas for the tokens that they need
    Packer(padding.liveness, ...).run()     a second graph with the same plan, in which those ops run on packed tokens
    LiveTokens(padding.liveness, ...)       for each call, the formulas evaluated on its inputs

`liveness.py` has the proof's backward half and `zeros.py` its forward half. Nothing rests on what an input is called.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from autopar.ir.context import DistributedContext
from autopar.ir.graph import Op
from autopar.ir.layout import Size
from autopar.padding.experts import with_whole_experts
from autopar.padding.liveness import Liveness
from autopar.padding.tokens import TokenMap

_LEAST_SHARE = 1 / 4  # of the matmuls' operations. If fewer are packed, looking for dead tokens does not pay.
FEWEST_FLOPS = {"cpu": 2**28}  # of a rank's step
_FEWEST_ON_A_GPU = 2**41


class Padding(NamedTuple):
    """What the analysis has found."""

    obstacle: str = ""  # what keeps the most ops dense
    liveness: Liveness | None = None  # None if no matmul is packed
    flops: Mapping[int, Size] = {}  # of the packed ops, by sequence
    share: float = 0.0  # of those among all

    def applies(self, always: bool) -> bool:
        return self.liveness is not None and (always or self.share >= _LEAST_SHARE)


def total_flops(context: DistributedContext) -> Size:
    return sum(count * flops for flops, count in Counter(rule.flops for rule in context.rules if rule).items())


def is_large(context: DistributedContext, flops: int) -> bool:
    """Whether a step of so many operations takes much longer than looking for its dead tokens."""
    return flops >= context.mesh.size() * FEWEST_FLOPS.get(context.graph.device.type, _FEWEST_ON_A_GPU)


def analyse(context: DistributedContext, always: bool) -> Padding:
    """The context must have been lowered, since a pass may change its layouts. It keeps the result."""
    if "padding" not in vars(context):
        try:
            vars(context)["padding"] = _analyse(context)
        except Exception as error:  # Unless it was asked for, a shortcut must not fail a model that compiles.
            if always:
                raise
            vars(context)["padding"] = Padding(f"the search for dead tokens failed with {error!r}")
    return vars(context)["padding"]


def _analyse(context: DistributedContext) -> Padding:
    graph, tokens = context.graph, TokenMap(context)
    if context.context_axes:
        return Padding("cp shards each sample's positions")
    if not tokens.sequences:
        return Padding(f"{_named(op)} puts the positions in blocks" if (op := tokens.splitter()) else "")
    for op in graph.ops:
        if op.guard or op.loops:
            return Padding(f"{_named(op)} is in a branch or a loop")
        if not context.state.statistics.isdisjoint(op.results):
            return Padding(f"{_named(op)} takes an extra forward pass")
    liveness, blamed = with_whole_experts(tokens), Counter[Op | str]()
    for op, rule in zip(graph.ops, context.rules):
        if rule and rule.flops != 0 and not op.backward and op.results[0] in liveness.causes:
            blamed[liveness.causes[op.results[0]]] += 0 if op in liveness.packed else graph.hint(rule.flops)
    # An op that reads every token also gives each a gradient, for which the backward ops before it are not to blame.
    causes = sorted((cause for cause, _ in (+blamed).most_common()), key=lambda x: isinstance(x, Op) and x.backward)
    obstacle = "".join(map(_needs_all, causes[:1]))
    share = graph.hint(sum((flops := liveness.flops()).values())) / max(graph.hint(total_flops(context)), 1)
    if share < _LEAST_SHARE:
        obstacle = obstacle or "few matmuls treat all tokens alike"
    return Padding(obstacle, liveness if share else None, flops, share)


def explain_padding(context: DistributedContext, wanted: bool | None) -> str:
    """A line for the plan, given `Strategy.skip_padding`. Empty for a model that has no sequence of tokens."""
    found = Padding() if wanted is False else analyse(context, bool(wanted))
    if not found.applies(bool(wanted)):
        return found.obstacle and f"Padding is computed, because {found.obstacle}."
    where = f"{found.share:.0%} of the matmul FLOPs{f'; {found.obstacle}' * bool(found.obstacle)}"
    if wanted or is_large(context, context.graph.hint(total_flops(context))):
        return f"Padding is skipped in {where}."
    return f"Padding is computed, because the step is small. A larger one skips it in {where}."


def _named(op: Op) -> str:
    return f"{op.name} in {op.where}"


def _needs_all(cause: Op | str) -> str:
    if isinstance(cause, str):
        return f"{cause} holds every token"
    return f"{_named(cause)} reads every token{' in the backward pass' * cause.backward}"

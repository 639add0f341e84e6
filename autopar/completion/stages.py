"""Completes the process meshes: every op gets a stage.

The forward ops fall into segments at the boundaries of the model's blocks, and the stages share them as evenly
as the pins allow. A backward op goes where its forward op is. What depends on the inputs alone, and a view of
a parameter, floats: each stage that needs it computes it.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import pairwise

import numpy as np

from autopar.completion.pins import enclosing, matching
from autopar.errors import PlanError
from autopar.ir.context import FLOATING, DistributedContext
from autopar.ir.graph import Op
from autopar.ops.head import linear_log_prob

Limits = Sequence[tuple[int, int]]  # each segment's earliest and latest stage
Cut = tuple[int, ...]  # each stage's first segment, and then the number of segments

_UNEVEN = 2  # times its share of the work that a stage may get, where memory calls for that
_FLOPS_A_BYTE = 20  # how much arithmetic takes as long as moving a byte, roughly


@cache
def numbered_block(module: str) -> str:
    """A module's name up to its first index, as `model.layers.3`; empty if it has none."""
    return next((name for name in enclosing(module) if name.rpartition(".")[2].isdigit()), "")


def block_of(module: str) -> str:
    return numbered_block(module) or module


def rough_work(context: DistributedContext, op: Op) -> float:
    graph, rule = context.graph, context.rules[op.index]
    # Other ops have about twice their own work still to come in the backward pass. A fused head does that at once.
    flops = (graph.hint(rule.flops) if rule else 0) / (3 if op.target is linear_log_prob else 1)
    return flops + _FLOPS_A_BYTE * sum(map(graph.nbytes, op.results))


def staged_ops(context: DistributedContext) -> list[Op]:
    """The forward ops that run on one stage."""
    return [op for op in context.graph.ops if not (op.backward or context.floats(op) or op in context.state.late)]


def segments(
    context: DistributedContext, stages: int, work: Callable[[Op], float], split_points: Sequence[str] = ()
) -> list[list[Op]]:
    """The runs of forward ops between which a cut may fall. A block that is over a stage's share is opened up."""
    ops = staged_ops(context)
    if split_points:
        named = {name for glob in split_points for name in matching(glob, context.graph.modules, "module")}
        return _joined(context, _runs(ops, lambda module: max(named.intersection(enclosing(module)), default="")))
    share, pending, found = sum(map(work, ops)) / stages, [(run, 1) for run in _runs(ops, block_of)][::-1], []
    while pending:
        run, depth = pending.pop()
        pins = {context.stage_pins[op][0] for op in run if op in context.stage_pins}
        if (sum(map(work, run)) > share or len(pins) > 1) and any(op.module.count(".") + 1 >= depth for op in run):
            inner = _runs(run, lambda module: ".".join(module.split(".")[:depth]))  # noqa: B023
            pending += [(part, depth + 1) for part in reversed(inner)]
        else:
            found.append(run)
    if len(found) < stages:
        found = _runs(ops, None)
    return _joined(context, found)


def _runs(ops: list[Op], name_of: Callable[[str], str] | None) -> list[list[Op]]:
    """Ops of the modules around a run stay with it. Without `name_of`, each op is a run."""
    runs: list[list[Op]] = []
    current = None
    for op in ops:
        name = name_of(op.module) if name_of else str(op.index)
        if current is None or (name != current and name not in enclosing(current)):
            runs.append([])
            current = name
        runs[-1].append(op)
    return runs


def _joined(context: DistributedContext, runs: list[list[Op]]) -> list[list[Op]]:
    """No cut falls in a loop, or where a value is alive whose size the receiver could not know."""
    ends = {number: ops[-1].index for number, ops in _loops(context).items()}
    joined: list[list[Op]] = []
    alive = -1
    for run in runs:
        if run[0].index > alive:
            joined.append([])
        joined[-1] += run
        sized = (result for op in run for result in op.results if context.graph.data_sized(result))
        alive = max([alive, *(user.index for result in sized for user in result.users if not user.backward)])
        alive = max([alive, *(ends[op.loops[0]] for op in run if op.loops)])
    return joined


def bounds(context: DistributedContext, stages: int) -> tuple[dict[Op, int], dict[Op, int]]:
    """Each forward op's earliest and latest stage, given the pins upstream and downstream of it."""
    ops, pins = staged_ops(context), context.stage_pins
    earliest: dict[Op, int] = {}
    latest: dict[Op, int] = {}
    for op in ops:
        earliest[op] = max([0, *(earliest.get(value.producer, 0) for value in op.dependencies if value.producer)])
        if op in pins:
            if earliest[op] > max(pins[op][0]):
                raise PlanError(
                    f"The stage pin {pins[op][1]} cannot hold: {op.where} needs a value from stage {earliest[op]}. "
                    "Stages must not decrease along the forward pass."
                )
            earliest[op] = min(stage for stage in pins[op][0] if stage >= earliest[op])
    for op in reversed(ops):
        latest[op] = earliest[op] if op in pins else latest.get(op, stages - 1)
        for producer in (value.producer for value in op.dependencies if value.producer in earliest):
            latest[producer] = min(latest.get(producer, stages - 1), latest[op])  # type: ignore[index, arg-type]
    return earliest, latest


def _loops(context: DistributedContext) -> dict[int, list[Op]]:
    """The forward ops of each outermost loop."""
    loops: dict[int, list[Op]] = {}
    for op in context.graph.ops:
        if op.loops and not (op.backward or context.floats(op)):
            loops.setdefault(op.loops[0], []).append(op)
    return loops


def stage_limits(context: DistributedContext, runs: list[list[Op]], stages: int) -> Limits:
    if not (context.stage_pins and runs):
        return [(0, stages)] * max(len(runs), 1)
    earliest, latest = bounds(context, stages)
    return [(max(map(earliest.__getitem__, run)), min(map(latest.__getitem__, run))) for run in runs]


def spans(values: np.ndarray, longest: int | None = None) -> np.ndarray:
    """At [j, n], the sum of the n values before j, for n up to `longest`."""
    totals = np.concatenate([[0.0], np.cumsum(values)])
    return totals[:, None] - totals[_starts(len(totals), len(totals) if longest is None else longest + 1).clip(0)]


@lru_cache(maxsize=16)
def _starts(ends: int, lengths: int) -> np.ndarray:
    return np.arange(ends)[:, None] - np.arange(lengths)


def longest_stage(work: np.ndarray, limits: Limits, stages: int) -> int:
    """The most segments that a stage of a good cut can have. It keeps a cut's cost linear in their number."""
    if any(first > 0 or last < stages - 1 for first, last in limits):
        return len(work)
    totals = np.concatenate([[0.0], np.cumsum(work)])
    starts = np.searchsorted(totals, totals - _UNEVEN * totals[-1] / stages - work.max())
    return int((np.arange(len(totals)) - starts).max())


def cheapest_cut(loads: Callable[[int], np.ndarray], limits: Limits, stages: int, empty: float = 1e30) -> Cut | None:
    """The cut with the least sum of fourth powers, given each stage's loads as `spans`. None if the limits clash.

    The slowest stage sets the pace, but the others count too: they fill and drain the pipeline, and share its ranks.
    `empty` is the cost of an empty stage, which must exceed that of any imbalance.
    """
    count, (earliest, latest) = len(limits) + 1, np.array(limits).T
    ends, starts = np.arange(count), _starts(*loads(0).shape)
    barrier = np.where(starts < 0, np.inf, np.where(starts == ends[:, None], empty, 0.0))
    best, chosen, starts = np.where(ends == 0, 0.0, np.inf), [], starts.clip(0)
    for stage in range(stages):
        options = best[starts] + np.square(np.square(loads(stage))) + barrier
        if (barred := (stage < earliest) | (stage > latest)).any():
            options[spans(barred, starts.shape[1] - 1) > 0] = np.inf
        lengths = -1 - options[:, ::-1].argmin(1)  # a tie goes to the earlier start
        chosen.append(starts[ends, lengths])
        best = options[ends, lengths]
    if not np.isfinite(best[-1]):
        return None
    cut = [count - 1]
    for start in reversed(chosen):
        cut.append(int(start[cut[-1]]))
    return tuple(cut[::-1])


def balanced(context: DistributedContext, stages: int, split_points: Sequence[str] = ()) -> dict[Op, int]:
    """Each segment's first op with its stage, such that the stages' work is as even as the pins allow."""
    work = partial(rough_work, context)
    runs = segments(context, stages, work, split_points)
    totals = [sum(map(work, run)) for run in runs]
    loads = spans(np.array(totals or [0]) / (sum(totals) or 1))
    # As the loads add up to 1, an empty stage can cost little enough that the others still balance beside it.
    solve = partial(cheapest_cut, lambda stage: loads, stages=stages, empty=1.0)
    cut = solve(stage_limits(context, runs, stages)) or solve([(0, stages)] * len(runs)) or ()
    return {run[0]: stage for stage, (start, stop) in enumerate(pairwise(cut)) for run in runs[start:stop]}


def complete_stages(context: DistributedContext, stage_ranks: tuple[int, ...], wanted: Mapping[Op, int]) -> None:
    """An op goes to the stage `wanted` for it, or for the last op before it, as far as pins and its operands allow."""
    last, stages = len(stage_ranks) - 1, [FLOATING] * len(context.graph.ops)
    earliest, latest = bounds(context, last + 1)
    current, loops = 0, _loops(context)
    for op in context.graph.ops:
        if stages[op.index] != FLOATING or context.floats(op) or op in context.state.late:
            continue
        producers = (value.producer for value in op.dependencies if value.producer)
        before = [(each.backward, stages[each.index]) for each in producers if stages[each.index] != FLOATING]
        if op.loops and op.backward and op.loops[0] in loops:
            stages[op.index] = stages[loops[op.loops[0]][0].index]
        elif op.loops and not op.backward:
            body = loops[op.loops[0]]
            current, highest = wanted.get(op, current), min(latest[each] for each in body)
            needed = [stages[p.index] for each in body for v in each.dependencies if (p := v.producer)]
            stage = max([min(current, highest), *needed, *(earliest[each] for each in body)])
            if stage > highest:
                raise PlanError(f"The stage pins cut the loop in {op.where}. Pin its body to one stage.")
            for each in body:
                stages[each.index], current = stage, wanted.get(each, current)
        elif op.backward:
            own = [stages[origin.index] for origin in op.origins if stages[origin.index] != FLOATING][:1]
            gradients = [stage for backward, stage in before if backward]
            stages[op.index] = min(own + gradients, default=max((stage for _, stage in before), default=last))
        else:
            current = wanted.get(op, current)
            stages[op.index] = max([min(current, latest[op]), earliest[op], *(stage for _, stage in before)])
    context.state.stages, context.state.stage_ranks = stages, stage_ranks

"""Finds the work that a plan does again on several ranks, or in several micro-batches, and says why."""

import math
import re
from collections import defaultdict
from collections.abc import Callable

from autopar.completion.stages import rough_work
from autopar.ir.context import DistributedContext
from autopar.ir.graph import Op, Value, is_view
from autopar.ir.layout import Role
from autopar.planner.cost.step import Frozen
from autopar.planner.plan.places import Portable

_LARGE_SHARE = 0.2  # of a rank's work; less than that is not reported
_LISTED = 4


class RepeatedWork(Frozen):
    """`share` is the part of a rank's work that sharding these ops along `mesh_dim` would save."""

    ops: tuple[str, ...]
    modules: tuple[str, ...]
    mesh_dim: str
    share: float
    reason: Portable


def repeated_work(context: DistributedContext) -> list[RepeatedWork]:
    """The largest causes, or nothing if little is repeated. Work is matmul operations, plus bytes written."""
    axes = [(index, axis) for index, axis in enumerate(context.axes) if axis.size > 1]
    total, repeats = 0.0, list[tuple[Op, int, float]]()
    for op in context.graph.ops if axes else ():
        if context.floats(op) or op in context.state.late or (op.operands and is_view(op)):
            continue
        whole = [(index, axis.size) for index, axis in axes if context.state.choices[index][op.index].slot is None]
        copies = math.prod(size for _, size in whole)
        work = rough_work(context, op) * copies
        total += work
        repeats += [(op, index, work * (1 - 1 / copies) * math.log(size, copies)) for index, size in whole]
    if sum(work for *_, work in repeats) < _LARGE_SHARE * total or not total:
        return []
    causes: dict[tuple[int, str], dict[Op, float]] = defaultdict(lambda: defaultdict(float))
    reasons = _Reasons(context)
    for op, index, work in repeats:
        forward = op.origins[0] if op.origins and op.origins[0].index >= 0 else op
        causes[index, reasons.of(forward, index)][forward] += work / total
    found = [
        RepeatedWork(
            ops=_heaviest(ops, lambda op: op.name),
            modules=_heaviest(ops, lambda op: _starred(op.module) or "the model"),
            mesh_dim=context.axes[index].name,
            share=sum(ops.values()),
            reason=reason,
        )
        for (index, reason), ops in causes.items()
    ]
    found.sort(key=lambda each: -each.share)
    return [each for each in found[:_LISTED] if each.share >= found[0].share / 10]


def _starred(module: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", module)


def _heaviest(ops: dict[Op, float], name: Callable[[Op], str]) -> tuple[str, ...]:
    totals: dict[str, float] = defaultdict(float)
    for op, work in ops.items():
        totals[name(op)] += work
    names = sorted(totals, key=lambda each: -totals[each])[:3]
    return tuple(each for each in names if totals[each] >= totals[names[0]] / 10)


class _Reasons:
    def __init__(self, context: DistributedContext) -> None:
        self.context, self._blockers = context, dict[bool, dict[Op, Op]]()

    def of(self, op: Op, axis: int) -> str:
        context, role = self.context, self.context.axes[axis].role
        reason = context.state.reasons[axis][op.results[0].index]
        if context.rules[op.index] is None:
            return "there is no sharding rule for that (see autopar.register_rule)"
        if reason.kind == "pin":
            return f"of the pin {reason.detail}"
        if role is Role.TIME or axis in context.state.batch_axes:
            return self._unsharded(op, role is Role.CONTEXT)
        if not any(choice.slot and not choice.batch for choice in context.factoring.choices[op.index]):
            return "only the samples can be sharded there"
        if reason.kind == "planner":
            return "sharding there would not repay its transfers"
        return "no pin or sharding reaches there"

    def _unsharded(self, op: Op, sequence: bool) -> str:
        if sequence and not self.context.factoring.sequences:
            return "the model has no sequence to shard"
        if not sequence and self.context.batch_size == 1:
            return "the batch has one sample"
        if (blocker := self.blockers(sequence).get(op)) is None:
            return f"no {'sequence' if sequence else 'samples'} can be sharded there"
        place = f"{blocker.name} in {_starred(blocker.module) or 'the model'}" + f" at {blocker.line}" * bool(
            blocker.line
        )
        if self.context.rules[blocker.index] is None:
            return f"{place} has no sharding rule"
        return f"{place} needs all {'tokens' if sequence else 'samples'} at once"

    def blockers(self, sequence: bool) -> dict[Op, Op]:
        """For each op that cannot shard the samples or the sequence, the op at which that was lost."""
        if sequence not in self._blockers:
            factoring, found = self.context.factoring, self._blockers.setdefault(sequence, {})

            def has(value: Value) -> bool:
                own = factoring.families[value.index]
                return not factoring.sequences.isdisjoint(own) if sequence else factoring.has_batch(value)

            for op in self.context.graph.ops:
                choices = factoring.choices[op.index]
                if not any(factoring.shards_sequence(op, each) if sequence else each.batch for each in choices):
                    earlier = (found[value.producer] for value in op.operands if value.producer in found)
                    if blocker := next(earlier, op if any(map(has, op.operands)) else None):
                        found[op] = blocker
        return self._blockers[sequence]

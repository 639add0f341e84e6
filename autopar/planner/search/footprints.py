"""What a pipeline rank's parameters take in memory, and in seconds to gather and reduce, from segments' summaries."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from autopar import schedules
from autopar.ir.layout import EXPERTS, Axis
from autopar.ir.mesh import PIPELINE
from autopar.passes.lowered import GATHERS_IN_FLIGHT, batched
from autopar.planner.cost.ops import OpCostModel
from autopar.planner.cost.step import ParameterFootprint, StepCostModel
from autopar.planner.search.segments import SegmentWeights
from autopar.planner.search.space import PipelineConfig
from autopar.schedules import Schedule
from autopar.schedules.lowering import RESIDENT_STAGES, gather_counts


@dataclass(frozen=True)
class Footprints:
    """For one candidate mesh."""

    op_costs: OpCostModel
    batch_axes: Sequence[Axis]  # over which gradients are summed
    zero_axes: Sequence[Axis]
    ranks: int  # of the pipeline
    data_ranks: int

    def of(
        self, held: tuple[SegmentWeights, ...], config: PipelineConfig, step_costs: StepCostModel, stages: int
    ) -> ParameterFootprint:
        """`held` are the parameters that `ep` does not shard, and then any that it does."""
        measure = partial(self._measure, config, step_costs, stages)
        found = measure(held[0], "")
        for experts in (measure(each, EXPERTS) for each in held[1:] if each.stored):
            largest = {name: max(getattr(found, name), getattr(experts, name)) for name in ("largest", "bucket")}
            found = ParameterFootprint._make(map(sum, zip(found, experts)))._replace(**largest)
        return found

    def _measure(
        self, config: PipelineConfig, step_costs: StepCostModel, stages: int, weights: SegmentWeights, sharded_by: str
    ) -> ParameterFootprint:
        batch = [axis for axis in self.batch_axes if axis.name != sharded_by]
        sharding = [axis for axis in self.zero_axes if config.zero and axis in batch]
        parts = math.prod(axis.size for axis in sharding)

        def run(total: float) -> float:
            return max(total / _runs(int(total), int(weights.tensors)), weights.largest * total / (weights.stored or 1))

        def calls(total: float, kind: str, others: str, rounds: int = 1) -> float:
            count = _runs(int(total), int(weights.tensors)) if total else 0
            seconds, size = 0.0, total / max(count, 1)
            for axis in sharding:
                seconds, size = seconds + self.op_costs.collective(kind, size, axis.name), size / axis.size
            rest = (axis for axis in batch if others and axis not in sharding)
            return count * (rounds * seconds + sum(self.op_costs.collective(others, size, axis.name) for axis in rest))

        copies, gathers = weights.used if sharding else weights.cast, 1.0
        group = run(copies)
        if config.zero == 3 and stages == 1:
            copies, gathers = min(copies, GATHERS_IN_FLIGHT * group), 2 * config.microbatches
        elif step_costs.regathers and (chunks := stages / self.ranks) > RESIDENT_STAGES:
            copies *= RESIDENT_STAGES / chunks
            gathers = _gathers(config.schedule, self.ranks, config.chunks, config.microbatches)
        copies += min(group, copies / GATHERS_IN_FLIGHT) if sharding else 0
        shared = weights.shared and self.op_costs.collective("send", weights.shared / parts, PIPELINE)
        reducing = calls(weights.gradients - weights.thin, "reduce_scatter", "all_reduce", step_costs.rounds)
        size = weights.thin_operands / max(weights.thin_gathers, 1)
        for axis in self.batch_axes if weights.thin else ():
            size *= axis.size
            reducing += (
                config.microbatches * weights.thin_gathers * self.op_costs.collective("all_gather", size, axis.name)
            )
        if not sharding or len(self.batch_axes) > 1:
            reducing += config.microbatches * weights.thin_seconds * (self.data_ranks - 1)
        return ParameterFootprint(
            stored=weights.stored / parts,
            trained=weights.trained / parts,
            trained_elements=weights.trained_elements / parts,
            tensors=weights.tensors,
            largest=weights.largest / parts,
            copies=copies,
            gradients=weights.gradients - weights.thin * (1 - 1 / parts),
            bucket=run(weights.gradients - weights.thin) if sharding else 0.0,
            gather_seconds=gathers * calls(weights.used, "all_gather", ""),
            reduce_seconds=reducing + weights.reduce_seconds + shared,
        )


@lru_cache(maxsize=1024)
def _runs(total: int, tensors: int) -> int:
    """Into how many buckets or groups the passes would put that many equal tensors."""
    return len(batched(dict.fromkeys(map(str, range(tensors)), total // max(tensors, 1)), total)) or 1


@lru_cache(maxsize=1024)
def _gathers(schedule: str | Schedule, ranks: int, chunks: int, microbatches: int) -> float:
    """How often ZeRO-3 gathers a stage, on average. A named schedule's count is scaled up from a few rounds."""
    if isinstance(schedule, Schedule):
        return statistics.mean(gather_counts(schedule))
    short = min(microbatches, 4 * ranks)
    return statistics.mean(gather_counts(schedules.build(schedule, ranks, chunks, short))) * microbatches / short

"""What a step costs, from the work of each stage and the parameters of each pipeline rank.

The search gets those from summaries of the model's blocks, and a plan from its real programs; both add them up here.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from autopar.ir.mesh import PIPELINE
from autopar.passes.lowered import KEEPS_BUCKETS, REDUCTIONS_IN_FLIGHT, SENDS_IN_FLIGHT
from autopar.planner.cost.ops import OpCostModel
from autopar.planner.strategy import MAX_MICROBATCHES, Strategy
from autopar.schedules import Costs
from autopar.schedules.zero_bubble import memory_limits

# How many times a fused update reads or writes a tensor of the parameter's size.
_SGD_PASSES, _ADAMW_PASSES = 3, 7
_UPDATE_OPS = 12  # a tensor: to hand it its gradient, to count its steps, and to take the gradient away
_PACKING_OPS = 4
_WEIGHT_LAUNCHES = 2  # a GPU's host casts each tensor, and hands it its gradient
_USUAL_RECEIVES = 2  # posted ahead, until the lowered table says


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class PeakMemory(Frozen):
    """The bytes of one rank at its peak."""

    parameters: int
    gradients: int
    optimizer: int
    gathered: int  # copies of parameters, gathered under ZeRO or cast for computing
    activations: int  # saved for the backward pass
    working: int  # temporary values

    @property
    def total(self) -> int:
        return self.parameters + self.gradients + self.optimizer + self.gathered + self.activations + self.working


class Cost(Frozen):
    """A prediction for one step with its update. Bytes and seconds are those of the worst rank."""

    step_seconds: float
    bubble: float
    peak_bytes: int
    param_bytes: int
    comm_bytes: int  # sent by a rank, under ring algorithms
    compute_seconds: float
    communication_seconds: float
    exposed_seconds: float  # the communication that hides behind nothing
    update_seconds: float
    utilisation: float  # MFU: the model's matmul FLOPs / (step_seconds * devices * a device's peak FLOP/s)
    memory_limit: int
    memory: tuple[PeakMemory, ...]  # by pipeline rank
    microbatches: int = Field(ge=1, le=MAX_MICROBATCHES)
    stages: Costs
    # On a GPU, for the busiest stage's programs: the host's time to launch them over the device's to run them.
    host_ratio: float = 0.0
    samples_per_second: float = 0.0  # for each device
    tokens_per_second: float = 0.0  # likewise, padding included; 0 for a model that embeds no tokens


class Work(NamedTuple):
    """One micro-batch on one stage, in seconds and bytes."""

    forward: float
    input_gradient: float
    weight_gradient: float
    communication: float  # the part of those three spent in collectives
    activations: float
    deferred: float  # held for a weight gradient that runs later
    working: float  # the most that is alive beside the activations
    message: float  # sent to the next stage

    @property
    def seconds(self) -> float:
        return self.forward + self.input_gradient + self.weight_gradient


class ParameterFootprint(NamedTuple):
    """One rank's parameters, in bytes, and the seconds a step that they take to gather and to reduce."""

    stored: float
    trained: float  # the stored bytes that have gradients
    trained_elements: float
    tensors: float
    largest: float
    copies: float  # the most that is gathered or cast at once, with the flat buffer that is being unpacked
    gradients: float  # before ZeRO shards them
    bucket: float
    gather_seconds: float
    reduce_seconds: float
    waiting: float = 0.0  # the full gradients that cannot be reduced for each micro-batch


class StepCostModel:
    """The sums that hold for one mesh and one set of decided `zero`, `reduce_every` and `microbatches`."""

    def __init__(self, op_costs: OpCostModel, strategy: Strategy, zero: int, microbatches: int, stages: int) -> None:
        self.op_costs, self.optimizer, self.zero, self.microbatches = op_costs, strategy.optimizer, zero, microbatches
        self.cast_size = strategy.param_dtype.itemsize if strategy.param_dtype else 0
        self.rounds = microbatches if zero and strategy.reduce_every == "microbatch" else 1  # of reduce-scatters
        self.layerwise, self.regathers = zero == 3 and stages == 1, zero == 3
        # Whether gradients take the place of freed activations. A second micro-batch would find them all there.
        self.late_gradients = microbatches == stages == 1 and not zero
        self.late_gradients &= op_costs.cluster.device_type not in KEEPS_BUCKETS

    def memory(
        self, held: ParameterFootprint, activations: float, working: float, to_come: float = 0.0
    ) -> tuple[float, ...]:
        """The fields of a `PeakMemory`: at the step's peak, or in the update if that is higher.

        `to_come` are the bytes of gradients that are allocated only after that peak.
        """
        stored, gradients, state, copies = self.resident(held)
        gradients -= to_come
        if self.zero:
            # By the time that more buckets are in flight, the backward pass has freed some of its own memory.
            gradients += max(0.0, REDUCTIONS_IN_FLIGHT * held.bucket - working - activations / 2)
        # On a GPU the stock optimizers work on all tensors at once, with one temporary each.
        scratch = 2 * held.largest if self.op_costs.cluster.device_type == "cpu" else held.trained
        update = (stored, held.trained, state, 0.0, 0.0, scratch if state else 0.0)
        if self.op_costs.replays:  # a CUDA graph keeps its memory through the update
            return stored, gradients + to_come, state, copies, activations, max(working - to_come, 0.0) + update[-1]
        return max((stored, gradients, state, copies, activations, working), update, key=sum)

    def resident(self, held: ParameterFootprint) -> tuple[float, float, float, float]:
        """The parameters, gradients, optimizer state and gathered copies that a step holds beside its activations."""
        state = self.optimizer * held.trained_elements if not isinstance(self.optimizer, str) else 0.0
        state = 2 * held.trained if self.optimizer == "adamw" else state
        gradients = max(held.gradients, held.trained)
        if self.zero:
            # Buckets are filled and reduced one at a time, unless they must wait for later micro-batches.
            waiting = held.waiting * (self.microbatches > 1)
            gradients = (held.trained + waiting if self.rounds == self.microbatches else gradients) + held.bucket
        return held.stored, gradients, state, held.copies

    def exposed(self, held: ParameterFootprint, work: Work) -> float:
        """The seconds of gathers and reductions that do not hide. `work` is one micro-batch on the rank's stages."""
        overlap, backward = self.op_costs.cluster.overlap, work.input_gradient + work.weight_gradient
        # The next forward pass waits for a micro-batch's last bucket.
        waited = min(held.bucket / (held.gradients or 1), 1) * (1 - 1 / self.rounds)
        hidden = min(overlap * held.reduce_seconds * (1 - waited), self.rounds * backward)
        cover = self.microbatches * work.seconds - hidden if self.regathers else work.forward
        hidden += min(overlap * held.gather_seconds, cover)
        cluster, passes = self.op_costs.cluster, self.rounds + (2 * self.microbatches if self.layerwise else 1)
        # Where the host is the device, it also pays for packing and unpacking each tensor.
        packing = passes * _PACKING_OPS * held.tensors if self.zero and cluster.device_type == "cpu" else 0
        return held.gather_seconds + held.reduce_seconds - hidden + packing * cluster.op_overhead_seconds

    def update(self, held: ParameterFootprint) -> float:
        """A fused optimizer's step, and the cast of the new weights."""
        cluster, passes = self.op_costs.cluster, _SGD_PASSES if self.optimizer in ("sgd", 0) else _ADAMW_PASSES
        bandwidth = cluster.update_rate * 4 * _ADAMW_PASSES if cluster.update_rate else cluster.memory_bandwidth
        launches = _UPDATE_OPS * (held.tensors if cluster.device_type == "cpu" else bool(held.tensors))
        casting = held.stored * (1 + self.cast_size / 4) / cluster.memory_bandwidth if self.cast_size else 0.0
        seconds = launches * cluster.op_overhead_seconds + passes * held.trained / bandwidth + casting
        return max(seconds, _WEIGHT_LAUNCHES * held.tensors * cluster.launch_seconds)

    def costs(self, works: Sequence[Work], stage_ranks: Sequence[int], room: Sequence[float]) -> Costs:
        """The simulator's input, given each rank's `room` for activations. A sender pays what does not overlap."""
        op_costs = self.op_costs
        sends = [work.message and op_costs.collective("send", work.message, PIPELINE) for work in works[:-1]]
        paid = [(1 - op_costs.cluster.overlap) * seconds for seconds in (0.0, *sends, 0.0)]
        costs = Costs(
            tuple(work.forward + cost for work, cost in zip(works, paid[1:])),
            tuple(work.input_gradient + cost for work, cost in zip(works, paid)),
            tuple(work.weight_gradient for work in works),
            op_costs.cluster.overlap * max(sends, default=0.0),
            tuple(work.activations for work in works),
            tuple(work.deferred for work in works),
        )
        usual = memory_limits(tuple(stage_ranks), self.microbatches, costs)
        return replace(costs, memory_limit=tuple(min(most, max(free, 0.0)) for most, free in zip(usual, room)))


def forward_seconds(seconds: Sequence[float], stage_ranks: Sequence[int], microbatches: int) -> float:
    """A pass of all micro-batches through stages that take these `seconds`, with no backward pass."""
    loads = (sum(each for each, owner in zip(seconds, stage_ranks) if owner == rank) for rank in set(stage_ranks))
    return sum(seconds) + (microbatches - 1) * max(loads)


def by_rank(
    works: Sequence[Work], stage_ranks: Sequence[int], microbatches: int, receives: Sequence[int] = ()
) -> list[Work]:
    """Each pipeline rank's stages together, with the messages that it has on their way in and out."""
    ranks = range(max(stage_ranks) + 1)
    message = max(work.message for work in works[:-1]) if len(ranks) > 1 else 0.0
    totals = (combined([work for work, owner in zip(works, stage_ranks) if owner == rank]) for rank in ranks)
    return [
        # A micro-batch is in one place at a time.
        total._replace(working=total.working + message * min(posted + SENDS_IN_FLIGHT, microbatches))
        for total, posted in zip(totals, receives or [_USUAL_RECEIVES] * len(ranks))
    ]


def combined(works: Sequence[Work]) -> Work:
    """Stages or segments, run one after the other."""
    columns = list(zip(*works)) or [(0.0,)] * len(Work._fields)
    return Work._make([*map(sum, columns[:-2]), max(columns[-2]), columns[-1][-1]])

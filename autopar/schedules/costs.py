"""What each stage costs in time and memory: the input of the simulator and of the zero-bubble schedules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autopar.errors import ScheduleError

_PER_STAGE = ("forward", "input_gradient", "weight_gradient", "activation_bytes", "weight_gradient_bytes")


@dataclass(frozen=True)
class Costs:
    """Seconds and bytes for one micro-batch, by stage. A full backward takes the time of both gradients.

    `transfer` is the latency of one message between ranks. `activation_bytes` are held from F to B or I, and
    `weight_gradient_bytes` from I to W. `memory_limit` bounds their sum, by rank.
    """

    forward: tuple[float, ...]
    input_gradient: tuple[float, ...]
    weight_gradient: tuple[float, ...]
    transfer: float
    activation_bytes: tuple[float, ...]
    weight_gradient_bytes: tuple[float, ...]
    memory_limit: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        for name in _PER_STAGE:
            values = tuple(getattr(self, name))
            object.__setattr__(self, name, values)
            if len(values) != len(self.forward) or not all(0 <= value < math.inf for value in values):
                raise ScheduleError(
                    f"Costs.{name} is {values}. Give one finite, non-negative number for each of the "
                    f"{len(self.forward)} stages."
                )
        if not 0 <= self.transfer < math.inf:
            raise ScheduleError(f"Costs.transfer is {self.transfer}. Give a finite, non-negative number of seconds.")
        if self.memory_limit is not None:
            object.__setattr__(self, "memory_limit", tuple(self.memory_limit))

    @classmethod
    def uniform(
        cls,
        stages: int,
        forward: float = 1.0,
        input_gradient: float = 1.0,
        weight_gradient: float = 1.0,
        transfer: float = 0.0,
        activation_bytes: float = 1,
        weight_gradient_bytes: float | None = None,
        memory_limit: Sequence[float] | None = None,
    ) -> "Costs":
        """Equal stages. Unless told otherwise, a deferred W holds as much as the activations did."""
        deferred = activation_bytes if weight_gradient_bytes is None else weight_gradient_bytes
        return cls(
            (forward,) * stages,
            (input_gradient,) * stages,
            (weight_gradient,) * stages,
            transfer,
            (activation_bytes,) * stages,
            (deferred,) * stages,
            None if memory_limit is None else tuple(memory_limit),
        )

    def require(self, stages: int, ranks: int) -> None:
        """Refuses costs that were made for another pipeline."""
        if len(self.forward) != stages:
            raise ScheduleError(
                f"The costs describe {len(self.forward)} stages but the schedule has {stages}. Give one entry a stage."
            )
        if self.memory_limit is not None and len(self.memory_limit) != ranks:
            raise ScheduleError(
                f"Costs.memory_limit has {len(self.memory_limit)} entries but the schedule has {ranks} ranks. "
                "Give one limit a rank."
            )

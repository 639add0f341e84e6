"""What the user decides about a plan, and what is left to the planner."""

from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, PlainValidator, ValidationError

from autopar import schedules
from autopar.errors import PlanError, nearest
from autopar.passes.lowered import CHEAP_OPS
from autopar.planner.cost.cluster import Cluster, parse_bytes
from autopar.schedules import Schedule

MAX_MICROBATCHES = 4096
MAX_SEARCH_BUDGET = 1_000_000


def _dtype(value: Any) -> torch.dtype:
    dtype = getattr(torch, value.strip().lower().removeprefix("torch."), None) if isinstance(value, str) else value
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f"{value!r} is no floating-point type, such as torch.bfloat16")
    return dtype


def _schedule(value: Any) -> str | Schedule:
    if isinstance(value, Schedule):
        return value
    name = _word(value)
    if name in schedules.NAMES:
        return str(name)
    if not isinstance(value, str) or len(value.split()) < 2:
        raise ValueError(f"{value!r} is no schedule. Nearest: {nearest(str(name), schedules.NAMES)}")
    return Schedule.parse(value)


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _globs(value: Any) -> Any:
    return (value,) if isinstance(value, str) else value


Dtype = Annotated[
    torch.dtype, PlainValidator(_dtype), PlainSerializer(lambda d: str(d).removeprefix("torch."), when_used="json")
]
_Word = BeforeValidator(_word)


class Strategy(BaseModel):
    """The fields from `microbatches` to `recompute` are the planner's to choose when left at None."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    microbatches: int | None = Field(None, ge=1, le=MAX_MICROBATCHES)
    chunks: int | None = Field(None, ge=1, le=64)
    schedule: Annotated[str | Schedule, PlainValidator(_schedule), PlainSerializer(str, when_used="json")] | None = None
    zero: int | None = Field(None, ge=0, le=3)
    # Under ZeRO 2 or 3, "microbatch" reduce-scatters that often, so that a rank holds no full gradients in between.
    reduce_every: Annotated[Literal["step", "microbatch"] | None, _Word] = None
    # True for every block; or globs over modules, among which ".ops" stands for the cheap ops everywhere.
    recompute: Annotated[bool | tuple[str, ...] | None, BeforeValidator(_globs)] = None

    search: Annotated[Literal["exact", "mcmc", "none"], _Word] = "exact"
    search_seed: int = 0  # of "mcmc", which leaves the global generators alone
    # The steps of each of its chains; by default, in step with their size.
    search_budget: int | None = Field(None, ge=1, le=MAX_SEARCH_BUDGET)
    param_dtype: Dtype | None = None
    master_dtype: Dtype | None = None
    reduce_dtype: Dtype | None = None
    optimizer: Annotated[Literal["adamw", "sgd"] | Annotated[float, Field(ge=0)], _Word] = "adamw"
    memory_limit: Annotated[int, BeforeValidator(parse_bytes), Field(gt=0)] | None = None
    backend: Annotated[Literal["auto", "eager", "inductor"], _Word] = "auto"
    inputs: Annotated[Literal["global", "local", "per_rank"], _Word] = "global"
    cuda_graphs: bool | None = None  # whether `step` is captured and replayed
    skip_padding: bool | None = None  # whether dead tokens are skipped; None is wherever that pays
    split_points: Annotated[tuple[str, ...], BeforeValidator(_globs)] = ()  # modules before which a stage may begin

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            hint = "" if name in type(self).model_fields else f" Nearest: {nearest(name, type(self).model_fields)}."
            raise StrategyError(
                f"Strategy({name}={fields.get(name)!r}) is not valid: {problem['msg']}.{hint}"
            ) from None
        if self.reduce_every == "microbatch" and self.zero in (0, 1):
            raise StrategyError(
                f"Strategy(reduce_every='microbatch', zero={self.zero}) is not valid: it saves memory by sharding "
                "gradients, which that stage does not do. Set zero to 2 or 3, or leave it to the planner."
            )

    @property
    def demands_microbatches(self) -> bool:
        return self.demanded_microbatches > 0

    @property
    def demanded_microbatches(self) -> int:
        """The count that the user has fixed, in this field or by a table; 0 if it is open."""
        return self.microbatches or (self.schedule.microbatches if isinstance(self.schedule, Schedule) else 0)

    def on(self, device_type: str) -> "Strategy":
        """This strategy with `backend="auto"` decided: Inductor on a GPU, and eager on a CPU."""
        backend = "inductor" if device_type == "cuda" else "eager"
        return self.model_copy(update={"backend": backend}) if self.backend == "auto" else self

    @property
    def fuses(self) -> bool:
        return self.backend == "inductor"

    def least_recompute(self, cluster: Cluster) -> bool | tuple[str, ...]:
        """What is recomputed even with memory to spare. On a GPU, cheap ops are nearly free once they are fused."""
        if self.recompute is not None:
            return self.recompute or False
        return (CHEAP_OPS,) if self.fuses and cluster.device_type == "cuda" else False

    @property
    def stored_dtype(self) -> torch.dtype | None:
        return self.master_dtype or (torch.float32 if self.param_dtype else None)

    @property
    def gradient_dtype(self) -> torch.dtype | None:
        return self.reduce_dtype or (torch.float32 if self.param_dtype else None)


class StrategyError(PlanError, ValueError):
    """A field of a `Strategy` is not valid."""

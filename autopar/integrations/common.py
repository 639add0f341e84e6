"""What the integrations share: their arguments, the data ranks, and optimizers that were made for a plain model."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from autopar import api
from autopar.checkpoint.extra import random_state, restore_random_state
from autopar.distributed.mesh import ProcessMesh
from autopar.distributed.peers import peers
from autopar.errors import PlanError, nearest
from autopar.frontend.batch_split import data_group, data_ranks
from autopar.ir.mesh import Mesh
from autopar.parameters.sharded import ShardedTensor
from autopar.planner.strategy import Strategy

T = TypeVar("T")
OPTIONS = tuple(inspect.signature(api.compile).parameters)[2:]


def per_rank_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """`compile`'s options, with the only meaning of inputs that these libraries have."""
    for name in options.keys() - set(OPTIONS):
        raise PlanError(f"{name}= is no option of autopar.compile. Nearest: {nearest(name, OPTIONS)}.")
    strategy = options.get("strategy") or Strategy()
    if not isinstance(strategy, Strategy):
        raise PlanError(f"strategy= takes an autopar.Strategy, not {strategy!r}.")
    if "inputs" in strategy.model_fields_set and strategy.inputs != "per_rank":
        raise PlanError(
            f"Strategy(inputs={strategy.inputs!r}) cannot work here: the library gives each data rank a batch and a "
            "loss of its own. Leave inputs out."
        )
    return {**options, "strategy": strategy.model_copy(update={"inputs": "per_rank"})}


@dataclass(frozen=True)
class DataRanks:
    """A mesh as a library is to see it: one process for each data rank. On a fake mesh there is just this one."""

    mesh: Mesh

    @staticmethod
    def of(mesh: Any, timeout: float | None) -> "DataRanks":
        """A bare count is that many data ranks, since the loaders are made before any plan."""
        mesh = {"dp": mesh} if isinstance(mesh, int) else mesh
        if isinstance(mesh, Mapping):
            mesh = ProcessMesh(timeout=timeout, **mesh)
        mesh = api.mesh_of(mesh, timeout)
        if isinstance(mesh, ProcessMesh):
            peers(mesh.timeout)
        return DataRanks(mesh)

    @cached_property
    def _of_process(self) -> list[int]:
        return data_ranks(self.mesh) if isinstance(self.mesh, ProcessMesh) else [0]

    @cached_property
    def leaders(self) -> list[int]:
        """The first process of each data rank."""
        return [self._of_process.index(index) for index in range(max(self._of_process) + 1)]

    @property
    def processes(self) -> int:
        return len(self._of_process)

    @property
    def size(self) -> int:
        return len(self.leaders)

    @property
    def process(self) -> int:
        return peers().rank if self.processes > 1 else 0

    @property
    def rank(self) -> int:
        return self._of_process[self.process]

    @property
    def are_the_processes(self) -> bool:
        return self.leaders == list(range(self.processes))

    @property
    def group(self) -> Any:
        return None if self.are_the_processes else data_group(self.mesh, peers())

    def objects(self, mine: T) -> list[T]:
        """Each data rank's value."""
        if self.processes == 1:
            return [mine]
        everyones: list[Any] = peers().objects(mine if self.process in self.leaders else None)
        return [everyones[leader] for leader in self.leaders]

    def share_generators(self) -> None:
        """The processes of one data rank stand for one, so they must shuffle, add noise and sample alike."""
        if self.size < self.processes:
            restore_random_state(self.objects(random_state())[self.rank])


def follow_parameters(optimizer: Optimizer) -> None:
    """Points an optimizer to the parameters that `compile` put in place of its own, and shards its state like them."""
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            new = group["params"][index] = getattr(old, "successor", old)
            if old in optimizer.state:
                optimizer.state[new] = {name: _like(new, value) for name, value in optimizer.state.pop(old).items()}


def _like(parameter: Tensor, value: Any) -> Any:
    full = type(value) is Tensor and value.ndim and value.shape == parameter.shape
    if not (full and isinstance(parameter, ShardedTensor)):
        return value
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value.to(parameter.device))


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)

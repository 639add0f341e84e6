"""`RankContext` is the argument `rank` of a generated program, through which that reads, writes and communicates."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.capture.request import Key
from autopar.distributed.communicator import REDUCERS, Communicator, Pending
from autopar.distributed.resharding import Packing, exchange, gather, scatter
from autopar.ir.geometry import Split
from autopar.ir.mesh import PIPELINE
from autopar.ops.routing import Dispatch, Route
from autopar.runtime import tokens
from autopar.runtime.gathering import Parameters
from autopar.runtime.gradients import GradientAccumulator


class RankContext:
    def __init__(
        self,
        communicator: Communicator,
        coordinates: Mapping[str, int],
        pipelined: bool,
        device: torch.device,
        sources: dict[Key, Tensor],
        parameters: Parameters,
        gradients: GradientAccumulator,
    ) -> None:
        self.communicator, self.coordinates, self.pipelined, self.device = communicator, coordinates, pipelined, device
        self.sources, self.outputs = sources, dict[Key, Tensor]()
        self.attach(parameters, gradients)
        self.before_exchange: Callable[[], None] = lambda: None  # of tokens along `ep`
        self.downloads: dict[Key, Pending[Tensor]] = {}
        # While generating: the key-value cache, and what the programs have computed from the weights alone.
        self.read_cache: Any = None
        self.write_cache: Any = None
        self.invariants: dict[Any, Any] = {}
        self.inspector: Any = None  # runs the programs under `detect_anomaly`
        self._kept: dict[str, Any] = {}
        # The executor sets these for each action.
        self.microbatch = 0
        self.frame: dict[str, Any] = {}
        self.inbox: list[Any] = []
        self.outbox: Sequence[Tensor] = ()

    def attach(self, parameters: Parameters, gradients: GradientAccumulator) -> None:
        self.parameter, self.unshard, self.reshard = parameters.get, parameters.unshard, parameters.reshard
        self.accumulate, self.accumulate_matmul = gradients.add, gradients.add_matmul
        self.accumulate_rows, self.accumulate_scaled = gradients.add_rows, gradients.add_scaled
        self.accumulate_experts = gradients.add_experts

    def read(self, source: str, name: str) -> Tensor:
        return self.sources[source, name]

    def read_on_host(self, source: str, name: str) -> Tensor:
        return self.downloads[source, name]()

    def give(self, kind: str, name: str, tensor: Tensor) -> None:
        self.outputs[kind, name] = tensor

    def stash(self, key: str, tensor: Tensor) -> None:
        self.frame[key] = tensor

    def restore(self, key: str, last: bool) -> Tensor:
        return self.frame.pop(key) if last else self.frame[key]

    def received(self, index: int) -> Tensor:
        tensor, self.inbox[index] = self.inbox[index], None
        return tensor

    def send(self, tensors: Sequence[Tensor]) -> None:
        self.outbox = tensors

    def keep(self, key: str, tensor: Tensor, how: str) -> None:
        """Holds a value past its program: the "same" one each time, a "list", or a reduction over the micro-batches."""
        if how == "list":
            self._kept.setdefault(key, {})[self.microbatch] = tensor
        else:
            self._kept[key] = REDUCERS[how](self._kept[key], tensor) if how != "same" and key in self._kept else tensor

    def kept(self, key: str) -> Tensor:
        return self._kept[key]

    def collect(self, key: str, owner: int, shape: Sequence[int], dtype: torch.dtype, split: Split | None) -> Tensor:
        """What the pipeline rank `owner` kept over the micro-batches, on every pipeline rank."""
        if self.coordinates.get(PIPELINE, 0) == owner:
            tensor = self._kept.pop(key)
            if isinstance(tensor, dict):
                parts = [tensor[index] for index in sorted(tensor)]
                tensor = split.join(parts) if split else torch.stack(parts).reshape(shape)
        else:
            tensor = torch.empty(shape, dtype=dtype, device=self.device)
        return self.communicator.broadcast(tensor.contiguous(), PIPELINE, owner)() if self.pipelined else tensor

    def nested(self, program: Any, operands: Sequence[Any]) -> Any:
        """Runs a branch or a loop."""
        return program(self, *operands)

    def slice(self, full: Tensor, split: Split, member: int) -> Tensor:
        return split.take(full, member).contiguous()

    def count_once(self, tensor: Tensor, member: int) -> Tensor:
        """A replicated value as a partial sum."""
        return torch.zeros_like(tensor) if member else tensor

    def all_reduce(self, tensor: Tensor, dim: str, reduction: str) -> Tensor:
        return self.start_all_reduce(tensor, dim, reduction)()

    def all_gather(self, part: Tensor, dim: str, split: Split) -> Tensor:
        return self.start_all_gather(part, dim, split)()

    def reduce_scatter(self, tensor: Tensor, dim: str, split: Split) -> Tensor:
        return self.start_reduce_scatter(tensor, dim, split)()

    def all_to_all(self, tensor: Tensor, dim: str, before: Split, after: Split) -> Tensor:
        return self.start_all_to_all(tensor, dim, before, after)()

    def plan_dispatch(self, experts: Tensor, dim: str, split: Split) -> tuple[Route, Dispatch]:
        self.before_exchange()
        return tokens.plan_dispatch(self.communicator, dim, self.coordinates[dim], experts, split)

    def send_tokens(self, rows: Tensor, dim: str, dispatch: Dispatch, back: bool) -> Tensor:
        return self.start_send_tokens(rows, dim, dispatch, back)()

    def start_send_tokens(self, rows: Tensor, dim: str, dispatch: Dispatch, back: bool) -> Pending[Tensor]:
        self.before_exchange()
        return tokens.send_tokens(self.communicator, dim, rows, dispatch, back)

    def start_all_reduce(self, tensor: Tensor, dim: str, reduction: str, in_place: bool = False) -> Pending[Tensor]:
        own = tensor.contiguous() if in_place else tensor.clone(memory_format=torch.contiguous_format)
        return self.communicator.all_reduce(own, dim, reduction)

    def start_all_gather(self, part: Tensor, dim: str, split: Split) -> Pending[Tensor]:
        packing = Packing([split], [part.shape], self.coordinates[dim])
        pending = gather(self.communicator, dim, packing, [part], part.dtype)
        return lambda: pending()[0]

    def start_reduce_scatter(self, tensor: Tensor, dim: str, split: Split) -> Pending[Tensor]:
        packing = Packing([split], [tensor.shape], self.coordinates[dim])
        pending = scatter(self.communicator, dim, packing, [tensor], tensor.new_empty(packing.width))
        return lambda: pending()[0]

    def start_all_to_all(self, tensor: Tensor, dim: str, before: Split, after: Split) -> Pending[Tensor]:
        return exchange(self.communicator, dim, self.coordinates[dim], before, after, tensor)

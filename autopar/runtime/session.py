"""Runs an executable on the ranks that this process has, and brings back what they made."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopar.capture.request import Key
from autopar.ir.graph import Source
from autopar.ir.mesh import DEFAULT_TIMEOUT, FakeMesh
from autopar.runtime.calls import Arguments, Bound
from autopar.runtime.compiler import Compiler
from autopar.runtime.executor import Run
from autopar.runtime.fake_world import FakeWorld
from autopar.runtime.process_world import ProcessWorld, process_world
from autopar.runtime.weights import check_agreement

Sources = dict[Key, Tensor]


class Session:
    def __init__(self, compiler: Compiler) -> None:
        self.compiler, self.weights = compiler, compiler.weights

    @cached_property
    def world(self) -> FakeWorld | ProcessWorld:
        given, plan = self.compiler.mesh, self.compiler.plan
        assert plan is not None
        if isinstance(given, FakeMesh):
            return FakeWorld(plan.mesh)
        return process_world(plan.mesh, getattr(given, "timeout", DEFAULT_TIMEOUT), dist.group.WORLD)

    def sources(self, bound: Bound, arguments: Arguments) -> Sources:
        """Everything that programs read, but for the parameters and the cotangents."""
        weights, graph = self.weights, bound.executable.graph
        weights.materialize()
        sources = {("input", name): tensor.detach().to(weights.device) for name, tensor in arguments.tensors.items()}
        sources |= {("buffer", name): weights.get(name) for name in weights.buffer_names}
        sources |= {("constant", name): tensor.detach() for name, tensor in graph.constants.items()}
        if graph.sources[Source.SEED][""].users:
            sources["seed", "seed"] = self._seed()
        return sources

    def _seed(self) -> Tensor:
        seed = torch.randint(1 << 62, (), device="cpu").to(self.weights.device)
        if isinstance(self.world, ProcessWorld):
            dist.broadcast(seed, 0)
        return seed

    def start(self, bound: Bound, sources: Sources) -> dict[int, Run]:
        return {
            rank: Run(bound.executable.for_rank(rank), bound.grid, communicator, self.weights.shards(rank), sources)
            for rank, communicator in self.world.communicators.items()
        }

    def forward(self, runs: dict[int, Run]) -> dict[Key, Tensor]:
        return _agreed(self.world.run(lambda rank: runs[rank].forward()))

    def complete(self, runs: dict[int, Run], part: Callable[[Run], Any]) -> tuple[dict[Key, Tensor], dict[str, Tensor]]:
        """The outputs and the parameters' gradients, from `Run.whole` or `Run.backward`."""
        outputs, gradients = zip(*self.world.run(lambda rank: part(runs[rank])))
        names = next(iter(runs.values())).executable.graph.gradients
        return _agreed(outputs), self.weights.gradients(names, gradients)

    def write_back(self, outputs: dict[Key, Tensor], arguments: Arguments) -> None:
        """Updates the buffers and arguments that the forward changed."""
        changed = {key: tensor.clone() for key, tensor in outputs.items() if key[0] in ("buffer", "input")}
        with torch.no_grad():
            for (kind, name), tensor in changed.items():
                (self.weights.get(name) if kind == "buffer" else arguments.tensors[name]).copy_(tensor)


def _agreed(outputs: Sequence[dict[Key, Tensor]]) -> dict[Key, Tensor]:
    for other in outputs[1:]:
        for (kind, name), tensor in outputs[0].items():
            check_agreement(f"the {kind} {name!r}", tensor, other[kind, name])
    return outputs[0]

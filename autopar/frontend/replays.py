"""Decides which calls run as CUDA graphs, by `Strategy.cuda_graphs`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from autopar.capture.request import LOSS
from autopar.compiler import Compiler
from autopar.frontend.dispatch import BoundCall
from autopar.ops.host import untried
from autopar.runtime.cuda_graphs import RECORDERS, StepGraphs, obstacle, refusal
from autopar.runtime.executable import Executable
from autopar.runtime.executor import StepExecutor

Part = Callable[[StepExecutor], Any]


class Replays:
    def __init__(self, compiler: Compiler) -> None:
        self.compiler = compiler
        self.graphs: StepGraphs | None = None
        self._world: Any = None
        self._obstacles: WeakKeyDictionary[Executable, str | None] = WeakKeyDictionary()

    def instead_of(self, part: Part, call: BoundCall, world: Any) -> Part:
        """What to run for `part` of a call. Only `step` is captured: the other calls return to the user in between."""
        wanted, executable = self.compiler.strategy.cuda_graphs, call.bound.executable
        if part is not StepExecutor.step or executable.captured.differentiated != (LOSS,):
            return part
        if not (self._is_worth_it() if wanted is None else wanted):
            return part
        if executable not in self._obstacles:
            self._obstacles[executable] = self._obstacle(call)
        if reason := self._obstacles[executable]:
            if wanted:
                if call.exchange:
                    call.exchange.check()
                raise refusal(reason)
            return part
        if self.graphs is None or world is not self._world:  # a graph holds on to its communicators
            self.graphs, self._world = StepGraphs(self.compiler.weights.device, bool(wanted)), world
        return partial(self.graphs.step, everyones=partial(_everyones, call))

    def _is_worth_it(self) -> bool:
        plan = self.compiler.plan
        return untried("graphs") and plan is not None and plan.cost.host_ratio > 1

    def _obstacle(self, call: BoundCall) -> str | None:
        device, executable = self.compiler.weights.device, call.bound.executable
        if call.joints:
            return 'with inputs="per_rank" the order of its collectives depends on what the other data ranks run'
        if device.type not in RECORDERS:
            return f"the model is on the {device.type}, not on a GPU"
        if call.exchange is None and executable.context.mesh.size() > 1:
            return "the ranks of a FakeMesh are threads that wait for each other"
        return obstacle(executable.lowered)


def _everyones(call: BoundCall, mine: Sequence[int]) -> Sequence[Sequence[int]]:
    if call.exchange is None:
        return [mine]
    call.exchange.check()
    return call.exchange.peers.post(mine)().tolist()

"""From one way of calling the model to what runs it: the whole chain, one line a phase."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import nn

from autopar.capture import capture
from autopar.capture.request import Request
from autopar.completion import Pins
from autopar.completion.decisions import record
from autopar.errors import PlanError
from autopar.ir.graph import Graph
from autopar.ir.mesh import Mesh
from autopar.passes.chain import lower
from autopar.passes.lowered import Lowered
from autopar.planner.cluster import Cluster
from autopar.planner.plan import Plan, make_plan
from autopar.planner.problem import Problem, repeat, settings, table
from autopar.planner.search import search
from autopar.planner.strategy import Strategy
from autopar.runtime.executable import Executable
from autopar.runtime.weights import Weights
from autopar.schedules import Schedule


class Compiler:
    """The first trace is planned; later ones repeat its decisions, so the stored layouts never change."""

    def __init__(
        self,
        module: nn.Module,
        weights: Weights,
        mesh: Mesh,
        pins: Pins,
        strategy: Strategy,
        cluster: Cluster,
        plan: Plan | None,
    ) -> None:
        self.module, self.weights, self.mesh, self.pins = module, weights, mesh, pins
        self.strategy, self.cluster, self.plan = strategy, cluster, plan
        self.compiles = 0
        self.seconds: dict[str, float] = {}  # of each phase of the latest compile
        self.after_pass: Callable[[str, Lowered], None] | None = None

    def compile(self, request: Request) -> Executable:
        with self._timed("capture"):
            captured = capture(self.module, request)
        problem, trains = self._problem(captured.graph), request.loss and bool(captured.differentiated)
        with self._timed("plan"):
            if self.plan is None:
                context, strategy = search(problem)
                if not request.loss:
                    context = repeat(replace(problem, mesh=context.mesh, strategy=strategy), record(context), 1, False)
            else:
                strategy = self.plan.strategy
                demanded = self.strategy.microbatches is not None or isinstance(self.strategy.schedule, Schedule)
                count = strategy.microbatches if request.loss else 1
                problem = replace(problem, mesh=self.plan.mesh, strategy=strategy)
                _check_fits(self.plan, captured.graph)
                context = repeat(problem, self.plan.decisions, count or 1, strict=trains and demanded)
        with self._timed("passes"):
            schedule = table(strategy, context)
            lowered = lower(context, settings(strategy, schedule), self.after_pass)
        if self.plan is None:
            self.plan = make_plan(lowered, strategy, self.weights.aliases)
        if not self.weights.storage:
            self.weights.lay_out(context.state.storage)
        self.compiles += 1
        return Executable(captured, lowered, schedule, strategy.backend)

    def _problem(self, graph: Graph) -> Problem:
        stored = {name: self.weights.dtype_of(name).itemsize for name in graph.parameters}
        trainable = frozenset(name for name in graph.parameters if self.weights.get(name).requires_grad)
        return Problem(graph, self.mesh, self.pins, self.strategy, self.cluster, stored, trainable)

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] = time.perf_counter() - start


def _check_fits(plan: Plan, graph: Graph) -> None:
    planned = {name: plan.tensors[name].shape for name in plan.decisions.parameters}
    found = {name: value.shape for name, value in graph.parameters.items()}
    for name in sorted(planned.keys() | found.keys()):
        if planned.get(name) != found.get(name):
            raise PlanError(
                f"The plan was made for another model: there {name!r} is {planned.get(name, 'absent')}, and here it is "
                f"{found.get(name, 'absent')}. Make all changes to the model before compiling, and plan it anew."
            )

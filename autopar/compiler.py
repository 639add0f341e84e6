"""From one way of calling the model to what runs it: the whole chain, one line a phase."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from torch import nn

from autopar.capture import Captured, capture, without_collection
from autopar.capture.request import LOSS, Request
from autopar.completion import Pins
from autopar.distributed.mesh import ProcessMesh
from autopar.distributed.peers import peers
from autopar.errors import CaptureError
from autopar.ir.graph import Graph
from autopar.ir.mesh import FakeMesh, Mesh
from autopar.parameters.store import Weights
from autopar.passes.chain import lower
from autopar.passes.lowered import Lowered
from autopar.planner.cost.cluster import Cluster
from autopar.planner.plan import ModelIdentity, Plan
from autopar.planner.plan.validation import check_decisions, check_model, check_parameters
from autopar.planner.problem import Problem, repeat, settings, table
from autopar.planner.search import search
from autopar.planner.strategy import Strategy
from autopar.rewrites import rewrite
from autopar.runtime.executable import Executable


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
        self.strategy, self.cluster, self.plan = strategy, _agreed(cluster, mesh), plan
        self.compiles = 0
        self.seconds: dict[str, float] = {}  # of each phase of the latest compile
        self.after_pass: Callable[[str, Lowered], None] | None = None
        if plan is not None:
            check_model(plan, ModelIdentity.of(module, weights.aliases))
            check_decisions(plan)

    @without_collection()
    def compile(self, request: Request) -> Executable:
        self.seconds = {}
        with self._timed("capture"):
            captured = capture(self.module, request)
        with self._timed("rewrite"):
            rewrite(captured.graph)
        trains = request.loss and bool(captured.differentiated)
        lowered = self._plan(request, captured, trains) if self.plan is None else None
        assert self.plan is not None
        strategy = self.plan.strategy
        if lowered is None:
            with self._timed("plan"):
                check_parameters(self.plan, captured.graph)
                problem = replace(self._problem(captured.graph, trains), mesh=self.plan.mesh, strategy=strategy)
                count = (strategy.microbatches or 1) if request.loss else 1
                context = repeat(problem, self.plan.decisions, count, trains and self.strategy.demands_microbatches)
            with self._timed("passes"):
                schedule = table(strategy, context.mesh, context.state.microbatches, self.plan.cost.stages)
                lowered = lower(context, settings(problem, strategy, context, schedule), self.after_pass)
        else:
            schedule = self.plan.table()
        lowered.context.validate()
        if not self.weights.storage:
            self.weights.lay_out(lowered.context.state.storage)
        self.compiles += 1
        return Executable(captured, lowered, schedule, self.plan.cost.stages, strategy.backend)

    def _plan(self, request: Request, captured: Captured, trains: bool) -> Lowered | None:
        """Makes the plan, for training even if this call does not train. Returns its programs if they serve it."""
        planned, problem = captured, self._problem(captured.graph, trains)
        if problem.trainable and not captured.differentiated:
            training = replace(request, differentiate=(LOSS,) if request.loss else None, grad_enabled=True)
            # A model that has no gradient can still be evaluated.
            with self._timed("capture"), suppress(CaptureError):
                planned = capture(self.module, training)
                rewrite(planned.graph)
        model = ModelIdentity.of(self.module, self.weights.aliases)
        with self._timed("plan"):
            self.plan, lowered = search(replace(problem, graph=planned.graph), model, self._timed)
        self.seconds["plan"] -= self.seconds["passes"]
        if planned is not captured or not request.loss:
            return None
        return lower(lowered.context, lowered.settings, self.after_pass) if self.after_pass else lowered

    def _problem(self, graph: Graph, trains: bool) -> Problem:
        stored = {name: self.weights.dtype_of(name).itemsize for name in graph.parameters}
        trainable = frozenset(name for name in graph.parameters if self.weights.get(name).requires_grad)
        # A fake mesh stands for devices that are not there, so this machine's memory is no limit for it.
        nominal = isinstance(self.mesh, FakeMesh) and self.cluster == Cluster.resolve(None)
        bounded = self.strategy.memory_limit is not None or not (nominal or self.strategy.search == "none")
        return Problem(graph, self.mesh, self.pins, self.strategy, self.cluster, stored, trainable, trains, bounded)

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - start


def _agreed(cluster: Cluster, mesh: Mesh) -> Cluster:
    """Hosts differ a little in what they report, and all ranks must plan from the same figures: rank 0's."""
    if not isinstance(mesh, ProcessMesh):
        return cluster
    return Cluster.model_validate_json(peers().objects(cluster.model_dump_json())[0])

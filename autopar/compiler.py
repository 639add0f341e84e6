"""Compiles one way of calling the model into its programs. `Compiler.compile` has one line for each phase:

model -capture-> joint graph -rewrites-> -planner, Completer-> DistributedContext -passes-> programs
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from torch import nn

from autopar.capture import Captured, capture, without_collection
from autopar.capture.request import LOSS, Request
from autopar.completion import Pins
from autopar.distributed.mesh import ProcessMesh
from autopar.distributed.peers import peers
from autopar.errors import CaptureError
from autopar.ir.context import DistributedContext
from autopar.ir.graph import Graph
from autopar.ir.mesh import PIPELINE, FakeMesh, Mesh
from autopar.parameters.store import Weights
from autopar.passes.chain import lower
from autopar.passes.lowered import Lowered
from autopar.planner.cost.cluster import Cluster
from autopar.planner.generation import for_generation
from autopar.planner.plan import ModelIdentity, Plan
from autopar.planner.plan.validation import check_decisions, check_model, check_parameters
from autopar.planner.problem import Problem, repeat, settings, table
from autopar.planner.search import search
from autopar.planner.search.progress import show
from autopar.planner.strategy import Strategy
from autopar.rewrites import rewrite
from autopar.runtime.executable import Executable

T = TypeVar("T")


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
        self.provisional = False  # whether the plan was made for a batch of one sample
        self.seconds: dict[str, float] = {}  # of each phase of the latest compile
        self.after_pass: Callable[[str, Lowered], None] | None = None
        if plan is not None:
            check_model(plan, ModelIdentity.of(module, weights.aliases))
            check_decisions(plan)

    @without_collection()
    def compile(self, request: Request) -> Executable:
        self.seconds.clear()
        captured = self._timed("capture", capture, self.module, request)
        self._timed("rewrite", rewrite, captured.graph, self._batch_parts())
        searched = self._timed("plan", self._search, request, captured)
        context = searched.context if searched else self._timed("plan", self._complete, request, captured)
        return self._timed("passes", self._lower, captured, context, searched, request.generates)

    def _batch_parts(self) -> int:
        """A guess, made before the plan, of the data ranks times the micro-batches."""
        stages = self.mesh.size(PIPELINE)
        microbatches = self.strategy.microbatches or (4 * stages if stages > 1 else 1)
        return self.mesh.size() // (stages * self.mesh.size("tp")) * microbatches

    def _search(self, request: Request, captured: Captured) -> Lowered | None:
        """Makes the plan, for training even if this call does not train. Returns its programs if they serve it."""
        if self.plan is not None:
            return None
        planned, problem = captured, self._problem(captured.graph, request.loss and bool(captured.differentiated))
        usual = replace(request, watched=())  # A look at some modules' outputs must not shape the plan.
        wanted = [usual] if request.watched else []
        if problem.trainable and not captured.differentiated:
            wanted.insert(0, replace(usual, differentiate=(LOSS,) if request.loss else None, grad_enabled=True))
        for each in wanted:
            with suppress(CaptureError):  # A model that has no gradient can still be evaluated.
                planned = self._timed("capture", capture, self.module, each)
                rewrite(planned.graph, self._batch_parts())
                break
        model = ModelIdentity.of(self.module, self.weights.aliases)
        self.plan, lowered = search(replace(problem, graph=planned.graph), model, partial(self._timed, "passes", lower))
        return lowered if planned is captured and request.loss else None

    def _complete(self, request: Request, captured: Captured) -> DistributedContext:
        """Completes a new trace with the plan's decisions."""
        plan = self.plan
        assert plan is not None
        check_parameters(plan, captured.graph)
        trains = request.loss and bool(captured.differentiated)
        problem = replace(self._problem(captured.graph, trains), mesh=plan.mesh, strategy=plan.strategy)
        count = (plan.strategy.microbatches or 1) if request.loss else 1
        return repeat(problem, plan.decisions, count, trains and self.strategy.demands_microbatches, request.generates)

    def _lower(
        self, captured: Captured, context: DistributedContext, lowered: Lowered | None, generates: bool
    ) -> Executable:
        plan = self.plan
        assert plan is not None
        context.validate()
        schedule = table(plan.strategy, context.mesh, context.state.microbatches, plan.cost.stages)
        if lowered is None or self.after_pass:
            chosen = lowered.settings if lowered else settings(plan.cluster, plan.strategy, context, schedule)
            lowered = lower(
                context, for_generation(chosen, context, plan.cost) if generates else chosen, self.after_pass
            )
        if not self.weights.storage:
            self.weights.lay_out(context.state.storage)
        self.compiles += 1
        return Executable(captured, lowered, schedule, plan.cost.stages, plan.strategy.backend)

    def _problem(self, graph: Graph, trains: bool) -> Problem:
        stored = {name: self.weights.dtype_of(name).itemsize for name in graph.parameters}
        trainable = frozenset(name for name in graph.parameters if self.weights.get(name).requires_grad)
        # A fake mesh stands for devices that are not there, so this machine's memory is no limit for it.
        nominal = isinstance(self.mesh, FakeMesh) and self.cluster == Cluster.resolve(None)
        bounded = self.strategy.memory_limit is not None or not (nominal or self.strategy.search == "none")
        return Problem(graph, self.mesh, self.pins, self.strategy, self.cluster, stored, trainable, trains, bounded)

    def _timed(self, phase: str, run: Callable[..., T], *args: Any) -> T:
        """A phase within another counts for itself alone."""
        show(phase)
        start = time.perf_counter() - sum(self.seconds.values())
        result = run(*args)
        self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - sum(self.seconds.values()) - start
        return result


def _agreed(cluster: Cluster, mesh: Mesh) -> Cluster:
    """Hosts differ a little in what they report, and all ranks must plan from the same figures: rank 0's."""
    if not isinstance(mesh, ProcessMesh):
        return cluster
    return Cluster.model_validate_json(peers().objects(cluster.model_dump_json())[0])

"""The few layouts that are worth trying on one mesh. Each minimises one objective: time, traffic or memory."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from autopar.ir.graph import Op, Value
from autopar.ir.layout import REPLICATED, Role
from autopar.ir.mesh import PIPELINE
from autopar.planner.cost.ops import OpCostModel
from autopar.planner.plan.explain import Notes, format_seconds
from autopar.planner.search.folding import Decision, FoldedGraph
from autopar.planner.search.pipelines import PipelineSearch
from autopar.planner.search.searchers import Searcher
from autopar.planner.search.sizes import Sizes
from autopar.planner.search.space import MeshCandidate, SearchSpace
from autopar.planner.search.tables import BREACH, CALLS, MEMORY, SECONDS, SENT, FanoutNode, JointChoice, LayoutTables

_JOINT = 2  # axes that are solved together, beside those of the batch; any further ones follow, two at a time
_DOMINANT = 1e3  # the weight of a term that comes before all others
_MORE_TRAFFIC = 1.02  # what `tp` may send for a faster layout, over the least that it could
# A latency is the least certain of the figures, so a layout with more calls must gain many times theirs, or clearly.
_CALL_DOUBT, _CLEAR_GAIN = 20, 0.08

Assignment = dict[Decision | FanoutNode, JointChoice]


class Layouts:
    def __init__(self, search_space: SearchSpace, mesh_candidate: MeshCandidate, searcher: Searcher) -> None:
        self.search_space, self.mesh_candidate, self.searcher = search_space, mesh_candidate, searcher
        context, axes = mesh_candidate.context, mesh_candidate.model_axes
        self.op_costs = OpCostModel(search_space.problem.cluster, context.mesh, search_space.problem.strategy)
        # Blocks that are pinned differently are of different classes.
        repinned = context is not search_space.base and any(context.pins)
        self.folded = FoldedGraph(context, search_space.problem.trainable) if repinned else search_space.folded
        self.tensor = any(context.axes[axis].role is Role.TENSOR for axis in axes)
        ranks, demanded = context.mesh.size(PIPELINE), search_space.problem.strategy.demanded_microbatches
        counts = search_space.microbatch_counts(mesh_candidate) if ranks > 1 else [demanded or 1]
        self.microbatches = max((count for count in counts if count <= 4 * ranks), default=counts[0])
        self.space = self._space(axes[:_JOINT], None) if axes else None

    def _space(self, axes: Sequence[int], settled: Assignment | None) -> LayoutTables:
        context, parts = self.mesh_candidate.context, (self.mesh_candidate.data_ranks, self.microbatches)
        sizes = Sizes(self.folded, self.op_costs, [context.axes[axis] for axis in axes], *parts)
        return LayoutTables(self.folded, context, sizes, axes, self.microbatches, settled)

    def _solve(self, weights: dict[int, float]) -> tuple[Assignment, np.ndarray]:
        """The layout, and its totals of SECONDS, SENT and so on."""
        space, axes = self.space, self.mesh_candidate.model_axes
        assert space is not None
        vector = np.array([weights.get(channel, 0.0) for channel in range(BREACH + 1)])
        tables = [*space.tables.singles, *space.tables.pairs.values()]
        vector[BREACH] = _DOMINANT * sum(float((t.reshape(len(vector), -1).max(1) * vector).sum()) for t in tables) or 1
        while True:
            states = self.searcher.layout(space.weighed(vector.tolist()))
            if len(space.axes) == len(axes):
                return space.chosen(states), np.zeros(len(vector)) + space.tables.cost(states)
            space = self._space(axes[: len(space.axes) + _JOINT], space.chosen(states))

    def _pipelines(self, layout: Assignment, name: str) -> PipelineSearch:
        like, known = self.folded.like, self.search_space.folded.like
        sites: Assignment = {site: layout.get(like[site], ()) for site in known}
        return PipelineSearch(self.search_space, self.mesh_candidate, self.op_costs, sites, name)

    @cached_property
    def _fastest(self) -> tuple[Assignment, np.ndarray]:
        return self._solve({SECONDS: 1.0})

    @cached_property
    def usual(self) -> list[PipelineSearch]:
        """The fastest layout; but along `tp`, one that sends hardly more than it must."""
        if self.space is None:
            return [self._pipelines({}, "")]
        fastest, totals = self._fastest
        if not self.tensor or not totals[CALLS]:
            return [self._pipelines(fastest, "")]
        # A call counts as a quarter of a usual one's bytes, so that none is added to save a few.
        seconds, call = 1e-3 * totals[SENT] / totals[SECONDS], totals[SENT] / totals[CALLS] / 4
        frugal, least = self._solve({SENT: 1.0, CALLS: call, SECONDS: seconds})
        if totals[SENT] > _MORE_TRAFFIC * least[SENT]:
            fastest, totals = self._solve({SENT: 1.0, SECONDS: 1e2 * seconds})
        added = max(totals[CALLS] - least[CALLS], 0) * self.op_costs.collective("all_gather", 0, "tp")
        doubt = min(_CLEAR_GAIN * least[SECONDS], _CALL_DOUBT * added)
        if totals[SENT] > _MORE_TRAFFIC * least[SENT] or totals[SECONDS] >= least[SECONDS] - doubt:
            return [self._pipelines(frugal, "")]
        return [self._pipelines(fastest, ""), self._pipelines(frugal, "fewest transfers")]

    @cached_property
    def small(self) -> list[PipelineSearch]:
        """For when memory is short: layouts that give up a share of the time for a like share of it, or any time."""
        if self.space is None:
            return []
        found, known, totals = [], [pipelines.layout for pipelines in self.usual], self._fastest[1]
        for name, weight in {"less memory": 1.0, "least memory": 30.0}.items():
            layout, _ = self._solve({SECONDS: 1.0, MEMORY: weight * totals[SECONDS] / (totals[MEMORY] or 1)})
            if (pipelines := self._pipelines(layout, name)).layout not in known:
                known.append(pipelines.layout)
                found.append(pipelines)
        return found

    def notes(self, pipelines: PipelineSearch) -> Notes:
        """For each parameter, what its costliest op takes with its backward, and would take if it were replicated."""
        axes, folded, notes = self.mesh_candidate.model_axes, self.folded, dict[tuple[int, Value], str]()
        sizes = Sizes(folded, self.op_costs, pipelines.axes, self.mesh_candidate.data_ranks)
        users: dict[str, Op] = {}
        for op in folded.ops if axes else ():
            for name in (folded.context.weights[v] for v in op.operands if v in folded.context.weights):
                if op.results[0] not in folded.context.weights:
                    users[name] = max(users.get(name, op), op, key=lambda each: folded.flops[each.index])
        known: dict[tuple[Decision, int], tuple[float, float]] = {}
        for name, op in users.items():
            value, choices = folded.graph.parameters[name], tuple(option.choice for option in pipelines.layout[op])
            for column, axis in enumerate(axes):
                if (key := (folded.like[op], column)) not in known:
                    other = (*choices[:column], folded.context.factoring.choices[op.index][0], *choices[column + 1 :])
                    known[key] = sizes.with_backward(op, choices), sizes.with_backward(op, other)
                now, replicated = map(format_seconds, known[key])
                gain = f"against {replicated} replicated"
                verdict = gain if choices[column].slot else "and sharding it would not repay its transfers"
                text = f"{op.name} in {op.where} computes for {now} a step, {verdict}"
                sharded = pipelines.layout[value][column].gives[0][0] != REPLICATED
                tensor = pipelines.axes[column].role is Role.TENSOR and sharded and value.ndim > 1
                notes[axis, value] = text + ("; 'tp' shards every matrix, the way that sends least" if tensor else "")
        return notes

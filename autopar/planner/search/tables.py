"""The layouts on one mesh, as a sum of tables over single variables and pairs of them.

A variable is a class of forward ops or of parameters, and its states are its rule's choices along all of the searched
axes at once. A value passes between two variables as a pair of placements an axis: its own, and its gradient's.

    column-parallel matmul    takes x as (replicated, partial)     gives y as (sharded, sharded)
    row-parallel matmul       takes y as (sharded, sharded)        gives z as (partial, replicated)

A value with several users has a variable of its own, so that the queries, keys and values pay for one collective.
"""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autopar.completion.layouts import allowed_choices, collective_between
from autopar.ir.context import DistributedContext
from autopar.ir.factoring import Choice
from autopar.ir.graph import Op, Value
from autopar.ir.layout import PARTIAL, REPLICATED, Role
from autopar.planner.cost.cluster import collective_traffic
from autopar.planner.search.blocks import layouts_of
from autopar.planner.search.folding import Decision, FoldedGraph
from autopar.planner.search.sizes import Sizes

# What each table holds, for one micro-batch. BREACH counts the matrices that `tp` replicates or gathers.
SECONDS, SENT, CALLS, MEMORY, BREACH = range(5)
_KINDS = ("", "all_gather", "all_reduce", "reduce_scatter", "all_to_all")
_PLACEMENTS = (PARTIAL, REPLICATED, 0)  # 0 stands for any sharded one
_MOVES = np.array([[_KINDS.index(collective_between(have, need)) for need in _PLACEMENTS] for have in _PLACEMENTS])
_STATE_COPIES = 4  # a trained weight, its gradient and two moments

Flow = tuple[int, int]  # the placements of a value and of its gradient
_UNMOVED = (REPLICATED, REPLICATED)


class Option(NamedTuple):
    """One way to run an op, or to lay out a parameter, along one axis."""

    choice: Choice
    takes: tuple[Flow, ...]
    gives: tuple[Flow, ...]


JointChoice = tuple[Option, ...]  # one option an axis


@dataclass
class Pairwise:
    """A cost to minimise: one state for each variable, and a table for each variable and each linked pair."""

    singles: list[np.ndarray]
    pairs: dict[tuple[int, int], np.ndarray]  # the lower index first

    def cost(self, states: Sequence[int]) -> float:
        singles = sum(table[..., state] for table, state in zip(self.singles, states))
        return singles + sum(table[..., states[a], states[b]] for (a, b), table in self.pairs.items())  # type: ignore[return-value]


class FanoutNode(NamedTuple):
    value: Value


Variable = Decision | FanoutNode


class LayoutTables:
    """`axes` are searched, except that the first of them keep the options in `settled`, if there are any."""

    def __init__(
        self,
        folded: FoldedGraph,
        context: DistributedContext,
        sizes: Sizes,
        axes: Sequence[int],
        microbatches: int,
        settled: Mapping[Variable, JointChoice] | None = None,
    ) -> None:
        self.folded, self.context, self.sizes, self.microbatches = folded, context, sizes, microbatches
        self.indices, self.axes = axes, [context.axes[axis] for axis in axes]
        self._moved: dict[object, np.ndarray] = {}
        takers: Counter[Value] = Counter()
        for use, count in folded.uses.items():
            takers[use.value] += count
        fanouts = [FanoutNode(value) for value, count in takers.items() if count > folded.values[value]]
        self.sites: list[Variable] = [*folded.copies, *fanouts]
        self.number = {site: index for index, site in enumerate(self.sites)}
        self.states: list[list[JointChoice]] = []
        for site in self.sites:
            kept = settled[site] if settled else ()
            options = (self._options(site, axis) for axis in axes[len(kept) :])
            self.states.append([kept + rest for rest in itertools.product(*options)])
        self.tables = Pairwise([self._single(site, states) for site, states in zip(self.sites, self.states)], {})
        for fanout in fanouts:
            self._link(fanout.value, fanout.value.producer or fanout.value, fanout, 0, folded.values[fanout.value])
        for (value, op, position), count in folded.uses.items():
            source = FanoutNode(value) if FanoutNode(value) in self.number else value.producer or value
            self._link(value, source, op, position, count)
        for value, count in folded.outputs.items():
            assert value.producer is not None
            given = self._flows(value.producer, value)[..., 0]
            moves = self._moves(value, given, np.full((1, len(axes)), REPLICATED))[..., 0]
            self.tables.singles[self.number[value.producer]] += count * moves

    def weighed(self, weights: Sequence[float]) -> Pairwise:
        """The tables of one objective, which has a weight for SECONDS, SENT and so on."""

        def weigh(table: np.ndarray) -> np.ndarray:
            # Not a matmul, whose rounding may differ between the hosts of one job.
            return sum(weight * channel for weight, channel in zip(weights, table) if weight)  # type: ignore[return-value]

        tables = self.tables
        return Pairwise(list(map(weigh, tables.singles)), {pair: weigh(table) for pair, table in tables.pairs.items()})

    def chosen(self, states: Sequence[int]) -> dict[Variable, JointChoice]:
        return {site: options[state] for site, options, state in zip(self.sites, self.states, states)}

    def _options(self, site: Variable, axis: int) -> list[Option]:
        context, role = self.context, self.context.axes[axis].role
        if role is Role.CONTEXT:
            return [_along_context(site, *self.folded.completed_along(context, axis))]
        if isinstance(site, Op):
            choices = allowed_choices(context, axis, role, site)
            options = list(map(_option, choices))
            passes = site in self.folded.views or site.results[0] in context.weights
            if passes and choices[0] is context.factoring.choices[site.index][0]:
                flow = ((REPLICATED, PARTIAL),)
                options.append(Option(choices[0], flow * len(site.operands), flow * len(site.results)))
            return options
        value = site.value if isinstance(site, FanoutNode) else site
        tensor = role is Role.TENSOR
        legal = [i for i, (_, factor) in enumerate(context.factoring.factors(value)) if not (tensor and factor.batch)]
        flows = [(REPLICATED, REPLICATED), (REPLICATED, PARTIAL), *((index, index) for index in legal)]
        if not isinstance(site, FanoutNode) and value in context.pins[axis]:
            flows = [flow for flow in flows if flow[0] in context.pins[axis][value].allowed]
        return [Option(Choice((), (flow[0],)), (flow,), (flow,)) for flow in flows]

    def _single(self, site: Variable, states: list[JointChoice]) -> np.ndarray:
        table = np.zeros((5, len(states)))
        if isinstance(site, Value):
            self._parameter(site, states, table)
        elif isinstance(site, Op):
            folded, sizes, known = self.folded, self.sizes, dict[tuple[Choice, ...], tuple[float, float]]()
            for index, state in enumerate(states):
                picked = tuple([option.choice for option in state])
                if picked not in known:
                    tensors = zip((*site.operands, *site.results), layouts_of(folded, site, picked))
                    saved = ((v, at) for v, at in tensors if v in folded.saved and v not in self.context.weights)
                    kept = itertools.starmap(sizes.nbytes, saved)
                    known[picked] = sizes.with_backward(site, picked), 0.0 if site in folded.views else sum(kept) / 2
                table[[SECONDS, MEMORY], index] = known[picked]
        return table if isinstance(site, FanoutNode) else table * self.folded.copies[site]

    def _parameter(self, value: Value, states: list[JointChoice], table: np.ndarray) -> None:
        flows, trained = self._flows(value, value), value in self.folded.differentiable
        sizes = np.array([self.sizes.nbytes(value, tuple(layout)) for layout in flows[..., 0].tolist()])
        table[MEMORY] = sizes * (_STATE_COPIES if trained else 1)
        if trained:
            # Once a step: the gradient's reduction, and the update's passes over the weight and its state.
            once = np.diagonal(self._moves(value, flows[..., 1], flows[..., 0]), axis1=1, axis2=2).copy()
            once[SECONDS] += 2 * _STATE_COPIES * sizes / self.sizes.op_costs.cluster.memory_bandwidth
            once[BREACH] = 0
            table += once / self.microbatches
        units = np.array([*self.sizes.units(value), 1])
        for column, axis in enumerate(self.axes):
            if axis.role is Role.TENSOR and _is_matrix(value):
                placements = flows[:, column, 0]
                idle = 2 * units[placements] <= axis.size
                table[BREACH] += np.where(placements < 0, 8.0, 0.25 * idle)

    def _flows(self, site: Variable, value: Value) -> np.ndarray:
        """By state and axis, the flow in which `site` gives `value`."""
        position = site.results.index(value) if isinstance(site, Op) else 0
        return np.array([[option.gives[position] for option in state] for state in self.states[self.number[site]]])

    def _link(self, value: Value, source: Variable, target: Variable, position: int, count: int) -> None:
        first, second = self.number[source], self.number[target]
        given = self._flows(source, value)
        taken = np.array([[option.takes[position] for option in state] for state in self.states[second]])
        table = self._moves(value, given[..., 0], taken[..., 0]) * count
        if value in self.folded.differentiable:
            back = self._moves(value, taken[..., 1], given[..., 1]).transpose(0, 2, 1) * count
            table[:BREACH] += back[:BREACH]
        if first == second:
            self.tables.singles[first] += np.diagonal(table, axis1=1, axis2=2)
        else:
            pair, table = ((first, second), table) if first < second else ((second, first), table.transpose(0, 2, 1))
            self.tables.pairs[pair] = self.tables.pairs.get(pair, 0) + table

    def _moves(self, value: Value, have: np.ndarray, need: np.ndarray) -> np.ndarray:
        """The table for resharding `value` from each layout in `have` to each in `need`."""
        weight = self.context.weights.get(value)
        matrix = weight is not None and _is_matrix(self.context.graph.parameters[weight])
        key = (self.context.dims(value), value.dtype, matrix, have.tobytes(), need.tobytes())
        if key not in self._moved:
            self._moved[key] = self._priced(value, have[:, None], need[None], matrix)
        return self._moved[key]

    def _priced(self, value: Value, have: np.ndarray, need: np.ndarray, matrix: bool) -> np.ndarray:
        op_costs, nbytes = self.sizes.op_costs, max(self.sizes.nbytes(value), 1.0)
        dims = np.array([*(dim for dim, _ in self.context.factoring.factors(value)), -1])
        units = np.array([*(max(count, 1) for count in self.sizes.units(value)), 1])
        sizes = np.array([axis.size for axis in self.axes])
        had, needed = np.maximum(have, REPLICATED), np.maximum(need, REPLICATED)
        # An axis that shards the value before or after moves first or last, so that the others move less.
        shares = np.minimum(np.ceil(units[had] / sizes) / units[had], np.ceil(units[needed] / sizes) / units[needed])
        kinds = np.where(have == need, 0, _MOVES[np.clip(have, PARTIAL, 0) + 2, np.clip(need, PARTIAL, 0) + 2])
        kinds[(kinds == 4) & (dims[had] == dims[needed])] = 1
        for coarse, fine in itertools.combinations(range(len(self.axes)), 2):
            # Of two axes on one factor, the finer must make way for the coarser.
            moving = (have[..., coarse] != need[..., coarse]) & (have[..., fine] >= 0)
            nested = (have[..., fine] == have[..., coarse]) | (have[..., fine] == need[..., coarse])
            kinds[..., fine][moving & nested & (kinds[..., fine] == 0)] = 1
            shares[..., fine][moving & nested] = 1.0
        table = np.zeros((5, *kinds.shape[:2]))
        for column, axis in enumerate(self.axes):
            kind, size = kinds[..., column], shares.prod(-1) / shares[..., column]
            size = np.where(kind == 4, size * shares[..., column], size)
            fixed = np.array([(name and op_costs.collective(name, 0, axis.name)) or 0.0 for name in _KINDS])
            full = np.array([(name and op_costs.collective(name, nbytes, axis.name)) or 0.0 for name in _KINDS])
            sent = np.array([(name and collective_traffic(name, nbytes, axis.size)[1]) or 0.0 for name in _KINDS])
            changes = have[..., column] != need[..., column]
            copied = op_costs.kernel(None, None, 0.0, 2 * nbytes / axis.size, 0.0) * (changes & (kind == 0))
            table[SECONDS] += fixed[kind] + (full - fixed)[kind] * size + copied * size
            table[SENT] += sent[kind] * size
            table[CALLS] += kind > 0
            if matrix and axis.role is Role.TENSOR:
                table[BREACH] += kind > 0
        return table


def _option(choice: Choice) -> Option:
    """A replicated operand of a sharded op, or one that multiplies a partial sum, gets a partial gradient."""
    gradient = PARTIAL if choice.slot or PARTIAL in choice.needs else REPLICATED
    takes = tuple((need, gradient if need == REPLICATED else max(need, REPLICATED)) for need in choice.needs)
    return Option(choice, takes, tuple((give, max(give, REPLICATED)) for give in choice.gives))


def _along_context(site: Variable, choices: list[Choice], placements: list[int]) -> Option:
    """`cp` leaves nothing to search. As along a data axis, the buckets reduce the weights' partial gradients."""
    if not isinstance(site, Op):
        placement = placements[(site.value if isinstance(site, FanoutNode) else site).index]
        flow = ((placement, max(placement, REPLICATED)),)
        return Option(Choice((), (placement,)), flow, flow)
    option = _option(choices[site.index])
    pairs = zip(site.operands, option.takes)
    return option._replace(takes=tuple(flow if placements[x.index] != REPLICATED else _UNMOVED for x, flow in pairs))


def _is_matrix(parameter: Value) -> bool:
    return sum(size > 1 for size in parameter.shape) > 1

"""Completes the layouts along one mesh dimension.

1. Shardings spread over the forward ops from the pins, forward and then backward, until nothing changes. An op is
   decided at most once, and only then are its neighbours looked at again, so the work is linear in the edges.
   Where neighbours disagree, the op takes the choice that moves the fewest bytes.
2. One sweep settles the rest. A backward op is sharded as its forward op is; a partial sum stays while that is free.
   A data axis shards each op's batch, and `cp` its sequence.
3. One sweep back shards the replicated ops whose users all take the same slice, and lets views share a gather.
"""

import heapq
from collections.abc import Mapping, Sequence
from functools import cache, partial

from autopar.completion.experts import expert_layouts
from autopar.completion.linearity import is_zero
from autopar.ir.context import DistributedContext, Reason
from autopar.ir.factoring import Choice, balance
from autopar.ir.graph import DENSE_VIEWS, Op, Source, Value
from autopar.ir.layout import EXPERTS, PARTIAL, REPLICATED, Role
from autopar.ops.library import pin

_SLICE = 1e-3  # a slice moves nothing, but what it drops was computed in vain
_WEIGHT = 1e6  # a weight's layout is for computing in: everything else moves first


def collective_between(have: int, need: int) -> str:
    """The collective that changes one placement into another; "" if a rank can do that alone."""
    if have == REPLICATED:
        return ""
    if have >= 0:
        return "all_to_all" if need >= 0 else "all_gather"
    return "reduce_scatter" if need >= 0 else "all_reduce"


@cache
def reshard_cost(have: int, need: int, ranks: int) -> float:
    """Bytes that a rank sends to change a placement, as a share of the tensor's."""
    share = (ranks - 1) / ranks
    sent = {"": _SLICE, "all_to_all": share / ranks, "all_reduce": 2 * share}
    return 0.0 if have == need else sent.get(collective_between(have, need), share)


def passes_partial(choice: Choice, placements: list[int]) -> bool:
    """Whether `choice` takes all of these operands that are partial as they are, and some are."""
    pairs = list(zip(placements, choice.needs))
    return (PARTIAL, PARTIAL) in pairs and all(have in (need, REPLICATED) for have, need in pairs)


def allowed_choices(context: DistributedContext, axis: int, role: Role, op: Op) -> Sequence[Choice]:
    """The op's choices that the axis's role and the pins leave."""
    choices: Sequence[Choice] = context.factoring.choices[op.index]
    if choices[-1].routed and (context.axes[axis].name != EXPERTS or op.guard or op.loops):
        choices = [choice for choice in choices if not choice.routed]
    if role is Role.CONTEXT:
        choices = [choice for choice in choices if not (choice.batch or _shards_weight(context, op, choice))]
    elif choices[-1].paired:
        choices = [choice for choice in choices if not choice.paired]
    if role is Role.TENSOR:
        choices = [choice for choice in choices if not choice.batch]
    if op.target is pin:
        choices = [choice for choice in choices if choice.gives[0] in context.pins[axis][op.results[0]].allowed]
    return choices


def _shards_weight(context: DistributedContext, op: Op, choice: Choice) -> bool:
    """A table of positions does not count: a rank has all of it, and reads the rows of its own tokens."""
    if choice.slot is None or op.target is pin or context.weights.keys().isdisjoint(op.operands):
        return False
    if op.results[0] in context.weights:
        return True
    needed = any(need >= 0 and value in context.weights for value, need in zip(op.operands, choice.needs))
    return needed and not context.factoring.shards_sequence(op, choice)


def complete_axis(
    context: DistributedContext, axis: int, fixed: Mapping[Op | Value, Choice | int] | None = None
) -> None:
    """`fixed` holds the planner's decisions: a choice for an op, a placement for a parameter."""
    completer = _Completer(context, axis)
    completer.seed(expert_layouts(context, axis, fixed or {}) if context.axes[axis].name == EXPERTS else fixed or {})
    completer.spread()
    completer.settle()
    completer.narrow()


class _Completer:
    def __init__(self, context: DistributedContext, axis: int) -> None:
        self.context, self.axis, self.graph = context, axis, context.graph
        _, self.ranks, self.role = context.axes[axis]
        self.shards_batch = axis in context.state.batch_axes
        self.pins, self.allowed = context.pins[axis], partial(allowed_choices, context, axis, self.role)
        self.choices, self.placements = context.state.choices[axis], context.state.placements[axis]
        self.known: set[Value] = set()
        self.decided: set[Op] = set()
        self.forward: list[int] = []  # heaps of ops to look at
        self.backward: list[int] = []
        self.held: set[Op] = set()

    def place(self, value: Value, placement: int, reason: Reason) -> None:
        self.placements[value.index], self.context.state.reasons[self.axis][value.index] = placement, reason
        self.announce(value)

    def announce(self, value: Value) -> None:
        self.known.add(value)
        if self.placements[value.index] >= 0:
            for user in value.users:
                if not user.backward:
                    heapq.heappush(self.forward, user.index)

    def decide(self, op: Op, choice: Choice, reason: Reason) -> None:
        self.decided.add(op)
        self.context.choose(self.axis, op, choice, reason)
        for result in op.results:
            self.announce(result)
        if op.target is pin and op.args[2]:
            return
        for operand, need in zip(op.operands, choice.needs):
            if need < 0 or operand in self.known or (operand in self.context.input_only and op.target is not pin):
                continue
            if operand.producer:
                heapq.heappush(self.backward, -operand.producer.index)
            elif not self.shards_batch and (operand not in self.pins or need in self.pins[operand].allowed):
                self.place(operand, need, Reason("consumer", op))

    def seed(self, fixed: Mapping[Op | Value, Choice | int]) -> None:
        context, graph = self.context, self.graph
        for value in (value for value in graph.values if value.producer is None):
            self.placements[value.index], context.state.reasons[self.axis][value.index] = REPLICATED, Reason("default")
            pinned, wanted = self.pins.get(value), fixed.get(value)
            if self.shards_batch and self.role is not Role.CONTEXT and value.source is Source.INPUT and wanted is None:
                wanted = context.factoring.batch_placement(value) if context.factoring.has_batch(value) else None
            if pinned and len(pinned.allowed) == 1:
                self.place(value, min(pinned.allowed), Reason("pin", pinned.text))
            elif isinstance(wanted, int) and (not pinned or wanted in pinned.allowed):
                self.place(value, wanted, Reason("planner" if value in fixed else "batch"))
        held: dict[Op, tuple[Choice, Reason]] = {}
        if self.shards_batch and not (context.local_inputs and self.role is Role.DATA):
            # Every rank has the full batch, so reductions over the inputs need no collective.
            held = {op: (context.factoring.choices[op.index][0], Reason("default")) for op in context.state.early}
        held |= {op: (choice, Reason("planner")) for op, choice in fixed.items() if isinstance(op, Op)}  # type: ignore[misc]
        held = {op: decision for op, decision in held.items() if decision[0] in self.allowed(op)}
        for value, pinned in self.pins.items():
            if value.producer and len(pinned.allowed) == 1:
                held[value.producer] = self.allowed(value.producer)[0], Reason("pin", pinned.text)
        self.held = set(held)
        self.decided |= self.held
        self.known.update(result for op in held for result in op.results)
        for op in sorted(held, key=lambda op: op.index):
            self.decide(op, *held[op])

    def cost(self, value: Value, have: int, need: int) -> float:
        if have == need:
            return 0.0
        heavy = have >= 0 and not self.shards_batch and value in self.context.weights
        return reshard_cost(have, need, self.ranks) * self.graph.nbytes(value) * (_WEIGHT if heavy else 1)

    def operand_cost(self, op: Op, choice: Choice) -> float:
        pairs = zip(op.operands, choice.needs)
        return sum(self.cost(v, self.placements[v.index], need) for v, need in pairs if v in self.known)

    def wanted(self, value: Value) -> dict[int, Op]:
        """The placements that decided users need of a value, each with one such user."""
        users = (u for u in value.users if u in self.decided and not (u.target is pin and u.args[2]))
        return {need: u for u in users for v, need in zip(u.operands, self.choices[u.index].needs) if v is value}

    def spread(self) -> None:
        while self.forward or self.backward:
            for heap in (self.forward, self.backward):
                while heap:
                    entry = heapq.heappop(heap)
                    op = self.graph.ops[abs(entry)]
                    if op not in self.decided and not (heap and heap[0] == entry):
                        self.follow_neighbours(op)

    def follow_neighbours(self, op: Op) -> None:
        wanted = [self.wanted(result) for result in op.results]
        best: tuple[float, Choice, Reason] | None = None
        for choice in self.allowed(op):
            suited = (v for v, need in zip(op.operands, choice.needs) if self.placements[v.index] == need >= 0)
            consumers = (users[give] for users, give in zip(wanted, choice.gives) if 0 <= give in users)
            reasons = [Reason("operand", value) for value in suited if value in self.known]
            reasons += [Reason("consumer", user) for user in consumers]
            if reasons:
                results = zip(op.results, choice.gives, wanted)
                cost = self.operand_cost(op, choice) + sum(self.cost(v, give, n) for v, give, ns in results for n in ns)
                if best is None or cost < best[0]:
                    best = cost, choice, reasons[0]
        if best:
            self.decide(op, best[1], best[2])

    def settle(self) -> None:
        self.known.update(self.graph.values)
        for op in self.graph.ops:
            if op not in self.decided:
                self.context.choose(self.axis, op, *self.settled(op))

    def settled(self, op: Op) -> tuple[Choice, Reason]:
        choices, factoring = list(self.allowed(op)), self.context.factoring
        placements = [self.placements[value.index] for value in op.operands]
        mirrored = {factoring.family(origin, self.choices[origin.index]) for origin in op.origins}
        if mirrored - {None}:
            following = [choice for choice in choices if choice.slot and factoring.family(op, choice) in mirrored]
            if following:
                return self.cheapest(op, following), Reason("forward", op.origins[0])
        if self.shards_batch and mirrored != {None} and (batch := [choice for choice in choices if choice.batch]):
            return self.cheapest(op, batch), Reason("batch")
        if self.role is Role.CONTEXT and mirrored != {None} and (found := self.along_sequence(op, choices)):
            return found
        if PARTIAL in placements:
            for choice in choices:
                if choice.slot is None and passes_partial(choice, placements) and self.stays_cheap(op, choice):
                    return choice, Reason("operand", op.operands[placements.index(PARTIAL)])
        sharded = next((value for value, placement in zip(op.operands, placements) if placement >= 0), None)
        if op.backward and sharded and (mirrored != {None} or op.results[0] not in self.graph.gradient_of):
            choice = self.cheapest(op, [choices[0], *(choice for choice in choices if choice.slot)])
            return choice, Reason("operand", sharded)
        return choices[0], Reason("default")

    def along_sequence(self, op: Op, choices: list[Choice]) -> tuple[Choice, Reason] | None:
        """Shards the op's sequence. One that works across it, as a shift does, takes another dimension meanwhile."""
        context, factoring = self.context, self.context.factoring
        if op.results[0] in context.input_only:
            return None  # Every rank has all of the inputs. The last sweep shards what is only needed in part.
        if found := [choice for choice in choices if factoring.shards_sequence(op, choice)]:
            if context.rules[op.index].contraction and not op.backward:
                # Scores have two sequences. A softmax follows along the second, so the first is sharded.
                first = min((choice.gives[0] for choice in found if choice.gives[0] >= 0), default=None)
                found = [choice for choice in found if first in (None, choice.gives[0])]
            return self.cheapest(op, found), Reason("batch")
        sharded = next((value for value in op.operands if self.placements[value.index] >= 0), None)
        if sharded is None:
            return None

        def evenness(choice: Choice) -> float:
            position, index = choice.slot  # type: ignore[misc]
            units = factoring.factors((*op.operands, *op.results)[position])[index][1].units
            return balance(self.graph.hint(units), self.ranks)

        others = sorted((choice for choice in choices if choice.slot), key=evenness, reverse=True)
        return self.cheapest(op, [choices[0], *others]), Reason("operand", sharded)

    def stays_cheap(self, op: Op, choice: Choice) -> bool:
        """Whether reducing after `op` costs no more than before it. Gradient buckets reduce the batch anyway."""
        if self.shards_batch:
            return True
        passed = [value for value, need in zip(op.operands, choice.needs) if need == PARTIAL and not is_zero(value)]
        alone = all(len(value.users) == 1 and self.placements[value.index] == PARTIAL for value in passed)
        return alone and sum(map(self.graph.nbytes, op.results)) <= sum(map(self.graph.nbytes, passed))

    def cheapest(self, op: Op, choices: list[Choice]) -> Choice:
        def cost(choice: Choice) -> float:
            total = self.operand_cost(op, choice)
            for result, give in zip(op.results, choice.gives):
                forward = self.graph.gradient_of.get(result)
                if forward and self.context.dims(forward) == self.context.dims(result):
                    total += self.cost(result, give, max(self.placements[forward.index], REPLICATED))
                elif give <= PARTIAL:
                    total += self.cost(result, give, REPLICATED)
            return total

        return choices[0] if len(choices) == 1 else min(choices, key=cost)

    def narrow(self) -> None:
        self.decided.update(self.graph.ops)
        final = {*self.graph.outputs.values(), *self.graph.gradient_terms}
        for op in reversed(self.graph.ops):
            choices = self.context.factoring.choices[op.index]
            if len(op.results) != 1 or op in self.held:
                continue
            if self.choices[op.index] is not choices[0]:
                if op.target in DENSE_VIEWS and self.shares_a_gather(op):
                    self.context.choose(self.axis, op, choices[0], Reason("consumer", op.results[0].users[0]))
                continue
            wanted = self.wanted(op.results[0])
            if len(wanted) != 1 or min(wanted) < 0 or op.results[0] in final or op in self.context.state.early:
                continue
            choice = next((choice for choice in self.allowed(op) if choice.gives == tuple(wanted)), None)
            slices = _SLICE * sum(map(self.graph.nbytes, op.operands)) * 1.001 if choice else 0.0
            if choice and self.operand_cost(op, choice) <= self.operand_cost(op, choices[0]) + slices:
                self.context.choose(self.axis, op, choice, Reason("consumer", wanted[choice.gives[0]]))
        # Every rank has all of an argument, so this only records which part of it the model reads.
        for value in self.graph.inputs.values() if self.role is Role.CONTEXT else ():
            families = self.context.factoring.families[value.index]
            needs = [x for x in self.wanted(value) if x >= 0 and families[x] in self.context.factoring.sequences]
            if needs and value not in self.pins:
                self.place(value, min(needs), Reason("batch"))

    def shares_a_gather(self, view: Op) -> bool:
        """Whether the view is only needed replicated, and so is something that it is a view of."""
        if self.choices[view.index].slot is None or self.wanted(view.results[0]).keys() != {REPLICATED}:
            return False
        op: Op | None = view
        while op and op.target in DENSE_VIEWS and op not in self.held:
            if REPLICATED in self.wanted(op.operands[0]):
                return True
            op = op.operands[0].producer
        return False

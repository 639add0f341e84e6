"""The cost of a step, from its real programs: each instruction's price, and each tensor's lifetime."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import accumulate

from autopar.ir.graph import Source
from autopar.ir.layout import Dims, Layout, factors_of
from autopar.ir.mesh import PIPELINE
from autopar.ir.program import EVERYWHERE, LOOP, Instruction, Local, Place
from autopar.passes.collectives import Transfer, instruction_transfers
from autopar.passes.lowered import Lowered
from autopar.planner.cluster import collective_traffic
from autopar.planner.cost import Accounts, Cost, Holdings, Memory, Work, by_rank
from autopar.planner.prices import Prices, accumulated, aliased, flops, is_view, together, touched
from autopar.planner.problem import Problem, table
from autopar.planner.strategy import Strategy
from autopar.schedules import lower, simulate
from autopar.schedules.lowering import RESIDENT_STAGES, receive_buffers

# Methods of the running rank that hand over a tensor which exists already.
_HANDING = frozenset({"parameter", "read", "kept", "restore", "stash", "keep", "give", "send", "unshard", "reshard"})
_CALLING_OPS = 10  # what it costs the executor to call a program


def estimate(problem: Problem, strategy: Strategy, lowered: Lowered, transfers: Sequence[Transfer]) -> Cost:
    """`strategy` is the decided one, and `transfers` are those of `lowered`."""
    context, state, limit = lowered.context, lowered.context.state, problem.memory_limit
    meter, programs, count = _Meter(problem, lowered), lowered.programs(), state.microbatches
    ranks = range(context.mesh.size(PIPELINE))
    zero = lowered.settings.zero if any(group.gathered for gs in lowered.groups.values() for group in gs) else 0
    accounts = Accounts(meter.prices, strategy, zero, count, len(state.stage_ranks))
    works = [meter.work([programs.get(Place(s, stage), []) for s in LOOP]) for stage in range(len(state.stage_ranks))]
    own = by_rank(works, state.stage_ranks, state.microbatches)
    moved = [[each for each in transfers if state.stage_ranks[each.stage] == rank] for rank in ranks]
    held = [meter.holdings(rank, moved[rank]) for rank in ranks]
    room = [limit - sum(accounts.resident(holdings)) - work.working for holdings, work in zip(held, own)]
    costs = accounts.costs(works, state.stage_ranks, room)
    schedule = table(strategy, context.mesh, count, costs)
    timeline = simulate(schedule, costs)
    if len(ranks) > 1:
        own = by_rank(works, state.stage_ranks, count, receive_buffers(lower(schedule, costs=costs)))
    standing = [meter.standing(rank) for rank in ranks]
    memory = tuple(
        Memory(**dict(zip(Memory.model_fields, map(round, accounts.memory(holdings, peak, work.working + extra)))))
        for holdings, peak, work, extra in zip(held, timeline.peak_bytes, own, standing)
    )
    outside = sum(
        sum(meter.seconds(instruction))
        for (section, where), program in programs.items()
        if section not in LOOP and where in (EVERYWHERE, state.stage_ranks[-1])
        for instruction in program
    )
    exposed, updates = list(map(accounts.exposed, held, own)), list(map(accounts.update, held))
    seconds = timeline.seconds + outside + max(map(sum, zip(exposed, updates)))
    blocking = [count * work.communication for work in own]
    ideal = sum(
        n / problem.cluster.compute_rate(op.operands[0].dtype) for op, n in zip(context.graph.ops, meter.flops) if n
    )
    return Cost(
        step_seconds=seconds,
        bubble=timeline.bubble,
        peak_bytes=max(each.total for each in memory),
        param_bytes=max(each.parameters for each in memory),
        comm_bytes=round(max(sum(map(meter.sent, each)) for each in moved)),
        compute_seconds=max(count * (work.seconds - work.communication) for work in own),
        communication_seconds=max(b + h.gather_seconds + h.reduce_seconds for b, h in zip(blocking, held)),
        exposed_seconds=max(map(sum, zip(blocking, exposed))),
        update_seconds=max(updates),
        utilisation=ideal / (seconds * context.mesh.size()) if seconds else 0.0,
        memory_limit=limit,
        memory=memory,
        microbatches=count,
        stages=costs,
    )


class _Meter:
    def __init__(self, problem: Problem, lowered: Lowered) -> None:
        self.problem, self.lowered, self.context, self.graph = problem, lowered, lowered.context, lowered.context.graph
        self.prices, self.sizes = Prices(problem.cluster, self.context.mesh), [a.size for a in self.context.axes]
        self.flops = [flops(self.graph, op, rule) for op, rule in zip(self.graph.ops, self.context.rules)]
        self._elements: dict[tuple[Dims, Layout], int] = {}

    def elements(self, dims: Dims, layout: Layout) -> int:
        """Of the largest rank's part."""
        if (found := self._elements.get((dims, layout))) is None:
            found = 1
            for index, (_, factor) in enumerate(factors_of(dims)):
                parts = math.prod(size for size, placement in zip(self.sizes, layout) if placement == index)
                found *= -(-self.graph.hint(factor.units) // parts) * self.graph.hint(sum(factor.widths))
            self._elements[dims, layout] = found
        return found

    def nbytes(self, local: Local) -> int:
        return self.elements(local.dims, local.layout) * local.dtype.itemsize if local.dtype else 0

    def share(self, tensors: Sequence[Local]) -> float:
        """The part of an op's arithmetic that falls to a rank."""
        parts: dict[tuple[Local, int], int] = defaultdict(lambda: 1)
        for axis, size in enumerate(self.sizes):
            if local := next((local for local in tensors if local.layout[axis] >= 0), None):
                parts[local, local.layout[axis]] *= size
        units = ((self.graph.hint(factors_of(x.dims)[i][1].units), count) for (x, i), count in parts.items())
        return math.prod(-(-total // count) / max(total, 1) for total, count in units)

    def sent(self, transfer: Transfer) -> float:
        ranks = self.context.mesh.size(transfer.mesh_dim)
        return transfer.calls * collective_traffic(transfer.kind.value, transfer.bytes, ranks)[1]

    def call(self, transfer: Transfer) -> float:
        return self.prices.collective(transfer.kind.value, transfer.bytes, transfer.mesh_dim)

    def seconds(self, instruction: Instruction) -> tuple[float, float]:
        """In computing, and in collectives."""
        target, op, results = instruction.target, instruction.op, instruction.results
        named = isinstance(target, str)
        if named and (target in _HANDING or target == "received"):
            return 0.0, 0.0
        if named and (calls := list(instruction_transfers(self.lowered, instruction))):
            return 0.0, sum(map(self.call, calls))
        if _views(instruction):
            return 0.0, 0.0
        read, written = ([float(self.nbytes(x)) for x in tensors] for tensors in (instruction.operands, results))
        if named and target.startswith("accumulate"):
            size, count = self.nbytes(self._parameter(instruction.args[0])), self.sizes[-1]
            written = [size / count if target == "accumulate_rows" else accumulated(size, sum(read), count)]
            op = op if op is None or self.flops[op.index] or not op.operands else op.operands[0].producer
            op = op if target == "accumulate_product" else None
        elif not (results and results[0].value.producer is op) or named:
            op = None
        operations = (
            op and self.flops[op.index] and self.flops[op.index] * self.share([*instruction.operands, *results])
        )
        return self.prices.op(op, operations or 0.0, touched(op, read, written), sum(written)), 0.0

    def _parameter(self, name: str) -> Local:
        value = self.graph.parameters[name]
        return Local(value, self.context.dims(value), self.context.layout(value), value.dtype)

    def work(self, programs: list[list[Instruction]]) -> Work:
        """A stage's forward, backward and weight programs, read as one."""
        seconds = [[self.seconds(instruction) for instruction in program] for program in programs]
        calling = _CALLING_OPS * self.problem.cluster.op_overhead_seconds
        forward, backward, weight = (sum(map(sum, each)) + calling * bool(each) for each in seconds)
        levels = self.levels([instruction for program in programs for instruction in program])
        first, second = 2 * len(programs[0]), 2 * (len(programs[0]) + len(programs[1]))
        sent = [x for each in programs[0] if each.target == "send" for x in each.operands]
        return Work(
            forward,
            backward,
            weight,
            sum(waiting for each in seconds for _, waiting in each),
            levels[first],
            levels[second],
            max(levels) - levels[first],
            sum(map(self.nbytes, sent)),
        )

    def levels(self, instructions: list[Instruction]) -> list[int]:
        """The bytes alive before the first instruction, and then during and after each."""
        owners: dict[Local, Local | None] = {}  # the tensor whose memory each uses; None if that outlives the stage
        stashed: dict[str, Local | None] = {}
        changes, last = [0] * (2 * len(instructions) + 1), dict[Local | None, int]()
        for index, instruction in enumerate(instructions):
            target, operands = instruction.target, instruction.operands
            for operand in operands:
                last[owners.get(operand)] = index
            if target == "stash":
                stashed[instruction.args[0]] = owners.get(operands[0])
            for result in instruction.results:
                if isinstance(target, str) and target in _HANDING:
                    owners[result] = stashed.get(instruction.args[0]) if target == "restore" else None
                elif operands and (_views(instruction) or _in_place(target)):
                    owners[result] = owners.get(operands[0])
                else:
                    owners[result], last[result] = result, index
                    changes[2 * index + 1] += self.nbytes(result)
            if staging := self.staging(instruction):
                changes[2 * index + 1] += staging
                changes[2 * index + 2] -= staging
        for owner, index in last.items():
            if owner is not None:
                changes[2 * index + 2] -= self.nbytes(owner)
        return list(accumulate(changes))

    def staging(self, instruction: Instruction) -> int:
        """The flat buffers of a reshard. It needs none where the shards lie end to end in the full tensor."""
        if instruction.target not in ("all_gather", "reduce_scatter", "all_to_all"):
            return 0
        ends = instruction.operands[0], instruction.results[0]
        moved = [max(pair) for pair in zip(ends[0].layout, ends[1].layout) if pair[0] != pair[1]]
        if instruction.target == "all_to_all":
            return sum(map(self.nbytes, ends))
        return max(map(self.nbytes, ends)) if any(moved) else 0

    def standing(self, rank: int) -> float:
        """What a rank holds through the step beside its weights: the call's tensors, results, and waiting operands."""
        sources = (
            value
            for source, values in self.graph.sources.items()
            if source is not Source.PARAMETER
            for value in values.values()
        )
        total, count, ranks = (
            float(sum(map(self.graph.nbytes, sources))),
            self.sizes[-1],
            self.context.state.stage_ranks,
        )
        for instruction in self.lowered.instructions:
            section, stage = instruction.place
            if not isinstance(instruction.target, str) or section not in LOOP or ranks[stage] != rank:
                continue
            if instruction.target == "keep":
                total += self.nbytes(instruction.operands[0]) * (count if instruction.args[2] == "list" else 1)
            elif instruction.target == "accumulate_product":
                operands, size = (
                    sum(map(self.nbytes, instruction.operands)),
                    self.nbytes(self._parameter(instruction.args[0])),
                )
                total += operands * (min(together(size, operands), count) - 1)
        return total

    def copies(self, rank: int) -> int:
        """The most bytes of parameters that are gathered or cast at once, with the flat buffer of one gather."""
        lowered, groups = self.lowered, self.lowered.groups.get(rank, [])
        sizes = [
            self.size(group.names, group.dtype.itemsize)
            * bool(group.gathered or group.dtype.itemsize != self.problem.itemsize(group.names[0]))
            for group in groups
        ]

        def held(indices: Collection[int]) -> int:
            packed = (sizes[index] for index in indices if groups[index].gathered and len(groups[index].names) > 1)
            return sum(sizes[index] for index in indices) + max(packed, default=0)

        if lowered.gathers_in_programs:
            live, peak = set[int](), 0
            for instruction in (each for each in lowered.instructions if each.target in ("unshard", "reshard")):
                live ^= {instruction.args[0]}
                peak = max(peak, held(live))
            return peak
        stages: dict[int, list[int]] = defaultdict(list)
        for index, group in enumerate(groups):
            stages[group.stage].append(index)
        largest = sorted(stages.values(), key=held, reverse=True)[
            : RESIDENT_STAGES if lowered.gathers_by_stage else None
        ]
        return held([index for indices in largest for index in indices])

    def size(self, names: Sequence[str], itemsize: int) -> int:
        return itemsize * sum(self.elements(x.dims, x.layout) for x in map(self._parameter, names))

    def holdings(self, rank: int, transfers: Sequence[Transfer]) -> Holdings:
        problem, lowered = self.problem, self.lowered
        elements = {
            name: self.elements(storage.dims, storage.layout)
            for name, storage in self.context.state.storage.items()
            if rank in storage.holders
        }
        stored = {name: count * problem.itemsize(name) for name, count in elements.items()}
        trained = [name for name in elements if name in problem.trainable]
        buckets = lowered.buckets.get(rank, [])
        whole = [self.size(bucket.names, bucket.dtype.itemsize) for bucket in buckets if bucket.scattered]
        kept = sum(b.dtype.itemsize * elements.get(name, 0) for b in buckets if not b.scattered for name in b.names)
        once = [each for each in transfers if each.op is None]
        return Holdings(
            stored=sum(stored.values()),
            trained=sum(stored[name] for name in trained),
            trained_elements=sum(elements[name] for name in trained),
            tensors=len(trained),
            largest=max((stored[name] for name in trained), default=0),
            copies=self.copies(rank),
            gradients=sum(whole) + kept,
            bucket=max(whole, default=0),
            gather_seconds=sum(t.calls * self.call(t) for t in once if t.kind == "all_gather"),
            reduce_seconds=sum(t.calls * self.call(t) for t in once if t.phase == "gradients"),
        )


def _views(instruction: Instruction) -> bool:
    op, results = instruction.op, instruction.results
    if isinstance(instruction.target, str) or not results:
        return False
    if op is not None and results[0].value.producer is op:
        return is_view(op)
    return aliased(instruction.target) and not _in_place(instruction.target)


def _in_place(target: object) -> bool:
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    return name.partition(".")[0].endswith("_") and not name.endswith("__")

"""One trace, compiled: its programs and its table, and each rank's share of them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import sympy
import torch
from torch import fx

from autopar import schedules
from autopar.capture import Captured, without_collection
from autopar.distributed.agreement import digest
from autopar.distributed.checksums import checksum
from autopar.ir.geometry import Grid
from autopar.ir.graph import Source, Value
from autopar.ir.instructions import Instruction, ReadOnHost
from autopar.ir.layout import placed
from autopar.ir.mesh import PIPELINE
from autopar.ir.program import EVERYWHERE, LOOP, Place, Section
from autopar.ir.storage import Storage, locate
from autopar.passes.chain import generate
from autopar.passes.codegen.emit import Program
from autopar.passes.collectives import CollectiveKind, transfers
from autopar.passes.lowered import Bucket, Group, Lowered
from autopar.passes.variable_length import VariableLength
from autopar.runtime.gathering import Gatherer
from autopar.runtime.gradients import Buckets
from autopar.schedules import Costs, Schedule
from autopar.schedules.lowering import RESIDENT_STAGES

_REMEMBERED_SHAPES = 256
EMITTED = "emitted"  # in the `meta` of a module that runs: the one that it was made from

Loans = list[tuple[str, int, int]]
SharedGradients = dict[str, tuple[Any, list[int], tuple[int, ...]]]


class Executable:
    def __init__(self, captured: Captured, lowered: Lowered, table: Schedule, costs: Costs, backend: str) -> None:
        self.captured, self.lowered, self.context, self.table = captured, lowered, lowered.context, table
        self.graph, self.backend = captured.graph, backend
        self.grid, self.costs = self.context.grid, costs
        self.random = bool(self.graph.sources[Source.SEED][""].users)
        self.written_inputs = {key: value for key, value in self.graph.outputs.items() if key[0] == "input"}
        self.variable_length: VariableLength | None = None  # if data ranks may run it at lengths of their own
        self._programs: dict[Place, Program] = {}
        self._ranks: dict[int, RankProgram] = {}
        self._runners: dict[fx.GraphModule, Callable[..., Any]] = {}

    @cached_property
    def _instructions(self) -> dict[Place, list[Instruction]]:
        return self.lowered.programs()

    @cached_property
    def preview(self) -> "Executable | None":
        """The forward pass that comes first, if the micro-batches need statistics of the whole batch."""
        lowered, captured = self.lowered.preview, replace(self.captured, differentiated=())
        return Executable(captured, lowered, self.table, self.costs, self.backend) if lowered else None

    @cached_property
    def digest(self) -> int:
        """A checksum that is the same in every process that has made this program."""
        state, ops = self.context.state, self.graph.ops
        spelled = [(op.name, _spelled((op.args, op.kwargs)), [x.dtype for x in op.results]) for op in ops]
        decided = state.placements, state.stages, state.microbatches, list(self.graph.gradients), str(self.schedule)
        return digest(spelled, decided, checksum(self.graph.constants.values()))

    @cached_property
    def sharded_inputs(self) -> dict[str, int]:
        """The inputs of which each data rank brings its own samples, with the dimension."""
        indices = {name: max(self.context.input_layout(value)) for name, value in self.graph.inputs.items()}
        factors = self.context.factoring.factors
        return {name: factors(self.graph.inputs[name])[index][0] for name, index in indices.items() if index >= 0}

    @cached_property
    def schedule(self) -> Schedule:
        """The table with its communication, proved sound."""
        trains = bool(self.captured.differentiated)
        # With no backward pass to hold it back, a quick stage would run ever further ahead, and fill the next one's
        # memory with messages. Lowered for equal stages, it waits.
        table, costs = (self.table, self.costs) if trains else (schedules.forward_only(self.table), None)
        lowered = schedules.lower(table, self.lowered.gathers_by_stage, RESIDENT_STAGES, costs)
        schedules.check(lowered)
        return lowered

    @cached_property
    def connections(self) -> tuple[list[str], list[tuple[int, int]]]:
        """The mesh dimensions that collectives run along, and the (sender, receiver) pairs of pipeline ranks."""
        dims = {each.mesh_dim for each in transfers(self.lowered) if each.kind is not CollectiveKind.SEND}
        firsts, pairs = [mesh.process_ids[0] for mesh in self.context.meshes], {loan[1:] for loan in self.loans}
        for here, rank in enumerate(firsts):
            before, after = self.context.peers(rank)
            pairs.update((here, firsts.index(peer)) for peer in (*after, *(before if self.schedule.trains else ())))
        for _, makers, holders in self.shared_gradients.values():
            pairs.update((maker, holder) for maker in makers for holder in holders if maker != holder)
        return sorted(dims), sorted(pairs)

    @cached_property
    def loans(self) -> Loans:
        """The parameters that a pipeline rank reads but does not store, each with a holder and that rank."""
        return loans_of(self.lowered.groups, self.context.state.storage)

    @cached_property
    def shared_gradients(self) -> SharedGradients:
        """The gradients that pipeline ranks must exchange: their type, who makes a part, and who stores the sum."""
        return shared_gradients_of(self.lowered.buckets, self.context.state.storage)

    def program(self, place: Place) -> Program | None:
        if place not in self._programs:
            shared = place.section in (Section.COLLECT, Section.FINISH)
            instructions = self._instructions.get(Place(place.section, EVERYWHERE), []) if shared else []
            instructions = [*instructions, *self._instructions.get(place, [])]
            if not instructions:
                return None
            name = place.section.name.lower() + (f"_{place.stage}" if place.section in LOOP else "")
            self._programs[place] = Program(name, instructions, self.graph.device)
        return self._programs[place]

    def runner(self, module: fx.GraphModule) -> Callable[..., Any]:
        if module not in self._runners:
            with without_collection():
                *_, (_, graph) = generate(module, self.backend, self.lowered.settings)
                final = fx.GraphModule({}, graph, type(module).__name__)
                self._runners[module], final.meta[EMITTED] = final.forward, module
        return self._runners[module]

    def for_rank(self, rank: int) -> "RankProgram":
        return self._ranks.get(rank) or self._ranks.setdefault(rank, RankProgram(self, rank))

    def bound(self, symbols: dict[Any, int], batch_sizes: tuple[int, ...] | None = None) -> Grid:
        return replace(self.grid, symbols=symbols, batch_sizes=batch_sizes) if symbols or batch_sizes else self.grid


def loans_of(groups: Mapping[int, list[Group]], storage: Mapping[str, Storage]) -> Loans:
    reads = ((name, rank) for rank in groups for group in groups[rank] for name in group.names)
    return [(name, storage[name].holders[0], rank) for name, rank in reads if rank not in storage[name].holders]


def shared_gradients_of(buckets: Mapping[int, list[Bucket]], storage: Mapping[str, Storage]) -> SharedGradients:
    found: SharedGradients = {}
    for rank in sorted(buckets):
        for name, dtype in ((name, bucket.dtype) for bucket in buckets[rank] for name in bucket.names):
            found.setdefault(name, (dtype, [], storage[name].holders))[1].append(rank)
    return {name: entry for name, entry in found.items() if len({*entry[1], *entry[2]}) > 1}


def _spelled(argument: Any) -> Any:
    """An op's argument without what differs between processes: addresses, and a device's number."""
    if isinstance(argument, dict):
        argument = list(argument.items())
    if isinstance(argument, (tuple, list)):
        return [_spelled(item) for item in argument]
    if isinstance(argument, Value):
        return f"%{argument.index}"
    return argument if isinstance(argument, (int, float, str, torch.dtype, sympy.Basic)) else type(argument).__name__


class RankProgram:
    """One rank's share of an executable."""

    def __init__(self, executable: Executable, rank: int) -> None:
        self.executable, self.rank = executable, rank
        context, lowered = executable.context, executable.lowered
        self.coordinates, self.at = context.mesh.coordinates(rank), locate(context.mesh, rank)
        self.position = here = self.coordinates.get(PIPELINE, 0)
        self.stages = [stage for stage, owner in enumerate(context.state.stage_ranks) if owner == here]
        self.places = [
            Place(section, stage) for section in Section for stage in (self.stages if section in LOOP else [here])
        ]
        self._sized: dict[Any, SizedPrograms] = {}
        self._where = context.state.storage, self.at, [axis.name for axis in context.axes]
        self._groups, self._buckets = lowered.groups.get(here, []), lowered.buckets.get(here, [])

    @cached_property
    def read_on_host(self) -> set[tuple[str, str]]:
        """The sources of which its programs read a copy in the host's memory."""
        reads = (each for each in self.executable.lowered.instructions if isinstance(each, ReadOnHost))
        return {(each.source, each.name) for each in reads if each.place in self.places}

    @cached_property
    def gatherer(self) -> Gatherer:
        return Gatherer(self._groups, *self._where)

    @cached_property
    def buckets(self) -> Buckets:
        return Buckets(self._buckets, *self._where, self.executable.graph.device)

    @without_collection()
    def modules(self, grid: Grid) -> dict[Place, list[tuple[fx.GraphModule, list[Any]]]]:
        count = self.executable.context.state.microbatches
        programs = {place: program for place in self.places if (program := self.executable.program(place))}
        return {
            p: program.specialise(grid, self.at, count if p.section in LOOP else 1) for p, program in programs.items()
        }

    def sized(self, grid: Grid) -> "SizedPrograms":
        key = (tuple(grid.symbols.values()), grid.batch_sizes)
        if key not in self._sized:
            if len(self._sized) == _REMEMBERED_SHAPES:
                del self._sized[next(iter(self._sized))]
            self._sized[key] = SizedPrograms(self, grid)
        return self._sized[key]


class SizedPrograms:
    """A rank's programs at one set of input sizes: per place and micro-batch, what to call and what will arrive."""

    def __init__(self, program: RankProgram, grid: Grid) -> None:
        executable = program.executable
        self.calls = {
            place: [(executable.runner(module), sizes) for module, sizes in variants]
            for place, variants in program.modules(grid).items()
        }
        points = [placed(program.at, len(program.at) - 1, index) for index in range(grid.axes[-1].size)]
        self.arrivals = {
            place: [[(local.shape.answer(grid, point), local.dtype) for local in message] for point in points]
            for place, message in executable.lowered.messages.items()
            if place.stage in program.stages
        }

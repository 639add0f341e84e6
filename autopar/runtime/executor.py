"""The executor: plays one rank's row of a schedule's table, on real and fake meshes alike."""

import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor

from autopar.capture.request import Key
from autopar.distributed.communicator import Communicator, Pending
from autopar.errors import Error, ExecutionError
from autopar.ir.geometry import Grid
from autopar.ir.mesh import PIPELINE
from autopar.ir.program import Place, Section
from autopar.ir.storage import Storage, locate
from autopar.ops.host import download
from autopar.passes.lowered import SENDS_IN_FLIGHT
from autopar.runtime.executable import EMITTED, Loans, RankProgram
from autopar.runtime.gathering import Parameters
from autopar.runtime.gradients import GradientAccumulator, Kept
from autopar.runtime.profiles import with_ranges
from autopar.runtime.rank_context import RankContext
from autopar.schedules import Action, Kind
from autopar.torch_private import profiling

F, B, W = Section.FORWARD, Section.BACKWARD, Section.WEIGHT
COMPUTE = {Kind.F: (F,), Kind.B: (B, W), Kind.I: (B,), Kind.W: (W,)}
_SENDS, _RECEIVES = {Kind.SEND_F: F, Kind.SEND_B: B}, {Kind.RECV_F: F, Kind.RECV_B: B}
_ONWARD = {F: 1, B: -1}
_FORWARD_KINDS = (Kind.F, Kind.SEND_F, Kind.RECV_F)


class StepExecutor:
    """One call of the compiled model, on one rank."""

    def __init__(
        self,
        program: RankProgram,
        grid: Grid,
        communicator: Communicator,
        stored: dict[str, Tensor],
        sources: dict[Key, Tensor],
        kept: Kept,
    ) -> None:
        self.program, self.communicator, self.executable, self.grid = program, communicator, program.executable, grid
        self.sized, self.device = program.sized(grid), self.executable.graph.device
        self.stage_ranks = self.executable.context.state.stage_ranks
        self.row = self.executable.schedule.rows[program.position]
        self.parameters = Parameters(program.gatherer, stored, communicator)
        self.gradients = GradientAccumulator(program.buckets, communicator, kept)
        self.stored, self.pipelined = stored, self.executable.context.mesh.size(PIPELINE) > 1
        self.rank = RankContext(
            communicator, program.coordinates, self.pipelined, self.device, sources, self.parameters, self.gradients
        )
        self.shared_gradients = self.executable.shared_gradients
        self._frames: dict[Any, dict[str, Any]] = defaultdict(dict)
        self._inboxes: dict[tuple[Place, int], list[Pending[Tensor]]] = {}
        self._outboxes: dict[tuple[Place, int], Any] = {}
        self._sending: deque[list[Pending[object]]] = deque()
        self._doing: object = "its start"

    def step(self) -> tuple[dict[Key, Tensor], dict[str, Tensor]]:
        """Runs the step. Gives the outputs, and the gradients of the parameters that this rank holds."""
        if preview := self.executable.preview:
            statistics, _ = self._preview(preview.for_rank(self.program.rank)).step()
            self.rank.sources = self.rank.sources | statistics
        with self._running():
            self._start()
            self._play(self.row)
            self._once(Section.COLLECT)
            return self._finish()

    def forward(self) -> dict[Key, Tensor]:
        """The first half of `step`, for a table with one micro-batch."""
        with self._running():
            self._start()
            self._play(self.row[: self._turn()])
            self._once(Section.COLLECT)
            self.parameters.release()
            outputs, self.rank.outputs = self.rank.outputs, {}
            return outputs

    def backward(self) -> tuple[dict[Key, Tensor], dict[str, Tensor]]:
        with self._running():
            self._play(self.row[self._turn() :])
            return self._finish()

    def _preview(self, program: RankProgram) -> Self:
        return type(self)(program, self.grid, self.communicator, self.stored, self.rank.sources, {})

    def _turn(self) -> int:
        return 1 + max(index for index, action in enumerate(self.row) if action.kind in _FORWARD_KINDS)

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                yield
        except Exception as error:
            action = self._doing
            during = f"action {action} (micro-batch {action.microbatch})" if isinstance(action, Action) else action
            cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            raise ExecutionError(f"Rank {self.program.rank} failed in {during}: {cause}") from error

    def finish_downloads(self) -> None:
        """Has the host's copies of the sources ready before the step starts."""
        self._start_downloads()
        for arrival in self.rank.downloads.values():
            arrival()

    def _start_downloads(self) -> None:
        if not self.rank.downloads:
            self.rank.downloads = {key: download(self.rank.sources[key]) for key in self.program.read_on_host}

    def _start(self) -> None:
        self._start_downloads()
        self._start_gathers()
        self._once(Section.BEFORE)

    def _start_gathers(self) -> None:
        if self.pipelined:
            lend_parameters(
                self.executable.loans, self.executable.context.state.storage, self.stored, self.communicator
            )
        if self.executable.lowered.settings.zero < 3:
            for index in range(len(self.program.gatherer.groups)):
                self.parameters.unshard(index)

    def _once(self, section: Section) -> None:
        self._doing = f"its program {section.name.lower()!r}"
        self.rank.frame = self._frames[None]
        self._call(Place(section, self.program.position), 0)

    def _call(self, place: Place, microbatch: int) -> None:
        if calls := self.sized.calls.get(place):
            run, sizes = calls[microbatch]
            if self.rank.inspector:
                run = functools.partial(self.rank.inspector.run, run.__self__.meta[EMITTED])  # type: ignore[attr-defined]
            elif profiling():
                run = with_ranges(run.__self__)  # type: ignore[attr-defined]
            run(self.rank, sizes)

    def _play(self, actions: Iterable[Action]) -> None:
        profiled = profiling()
        for action in actions:
            self._doing, (stage, kind, microbatch) = action, (action.stage, action.kind, action.microbatch or 0)
            with torch.profiler.record_function(f"autopar {action}") if profiled else nullcontext():
                if kind in COMPUTE:
                    for section in COMPUTE[kind]:
                        self._compute(Place(section, stage), microbatch)
                elif kind in _SENDS:
                    self._send(Place(_SENDS[kind], stage), microbatch)
                elif kind in _RECEIVES:
                    self._receive(Place(_RECEIVES[kind], stage), microbatch)
                else:
                    change = self.parameters.unshard if kind is Kind.UNSHARD else self.parameters.reshard
                    for index, group in enumerate(self.program.gatherer.groups):
                        if group.stage == stage:
                            change(index)
        self._finish_sends(0)

    def _compute(self, place: Place, microbatch: int) -> None:
        rank = self.rank
        rank.microbatch, rank.frame, rank.outbox = microbatch, self._frames[place.stage, microbatch], ()
        rank.inbox = [arrival() for arrival in self._inboxes.pop((place, microbatch), ())]
        if place.section is F:
            self.gradients.free_full_gradients()
        self._call(place, microbatch)
        if rank.outbox:
            following = Place(place.section, place.stage + _ONWARD[place.section])
            if self.stage_ranks[following.stage] == self.program.position:
                self._inboxes[following, microbatch] = [functools.partial(_same, tensor) for tensor in rank.outbox]
            else:
                self._outboxes[place, microbatch] = rank.outbox
            rank.outbox = ()

    def _send(self, place: Place, microbatch: int) -> None:
        peer = self.stage_ranks[place.stage + _ONWARD[place.section]]
        tensors = [tensor.contiguous() for tensor in self._outboxes.pop((place, microbatch), ()) if tensor.numel()]
        self._finish_sends(SENDS_IN_FLIGHT - 1)
        self._sending.append([self.communicator.send(tensor, peer) for tensor in tensors])

    def _receive(self, place: Place, microbatch: int) -> None:
        peer = self.stage_ranks[place.stage - _ONWARD[place.section]]
        arrivals = self.sized.arrivals[place][microbatch]
        buffers = [torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in arrivals]
        self._inboxes[place, microbatch] = [
            self.communicator.receive(buffer, peer) if buffer.numel() else functools.partial(_same, buffer)
            for buffer in buffers
        ]

    def _finish_sends(self, left: int) -> None:
        """Frees what was sent, but for the latest `left` messages."""
        while len(self._sending) > left:
            for wait in self._sending.popleft():
                wait()

    def _finish(self) -> tuple[dict[Key, Tensor], dict[str, Tensor]]:
        self._once(Section.FINISH)
        self._doing = "the reduction of its gradients"
        self.parameters.release()
        gradients = self.gradients.finish()
        return self.rank.outputs, self._share_gradients(gradients) if self.pipelined else gradients

    def _share_gradients(self, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        """Every holder of a tied weight gets each stage's part, and adds them in one order.

        All ranks go through the same list of messages, and each posts its own ends as it meets them.
        """
        here = self.program.position
        for name, (dtype, makers, holders) in self.shared_gradients.items():
            own: Any = gradients.pop(name, None)
            sends, parts = [], list[Pending[Tensor]]()
            for maker, holder in itertools.product(makers, holders):
                if here == holder == maker:
                    parts.append(functools.partial(_same, own))
                elif here == holder:
                    shape = self.executable.context.state.storage[name].local_shape(self.program.rank)
                    parts.append(self.communicator.receive(torch.empty(shape, dtype=dtype, device=self.device), maker))
                elif here == maker:
                    sends.append(self.communicator.send(own, holder))
            for wait in sends:
                wait()
            if parts:
                # Into the first part, which is this rank's own or a buffer of its own, and so needs no more memory.
                gradients[name] = functools.reduce(Tensor.add_, [wait() for wait in parts])
        return gradients


def lend_parameters(
    loans: Loans, storage: Mapping[str, Storage], stored: dict[str, Tensor], communicator: Communicator
) -> None:
    """Sends a parameter to the ranks where a later trace uses it, though the first plan did not store it there."""
    waits = []
    for name, holder, borrower in loans:
        mesh, dims, layout = storage[name].mesh, storage[name].dims, storage[name].layout
        here = mesh.coordinates(communicator.rank)[PIPELINE]
        if here == holder:
            waits.append(communicator.send(stored[name].contiguous(), borrower))
        elif here == borrower:
            shape = storage[name].grid.local_shape(dims, layout, locate(mesh, communicator.rank))
            stored[name] = stored[name].new_empty(shape)
            waits.append(communicator.receive(stored[name], holder))
    for wait in waits:
        wait()


def _same(tensor: Any) -> Any:
    return tensor

"""The executor: plays one rank's row of a schedule's table, on real and fake meshes alike."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from autopar.errors import Error, ExecutionError
from autopar.ir.geometry import Grid
from autopar.ir.mesh import PIPELINE
from autopar.ir.program import Place, Section
from autopar.runtime.communicator import Communicator, Pending
from autopar.runtime.executable import RankProgram
from autopar.runtime.gathering import Parameters
from autopar.runtime.gradients import Gradients
from autopar.runtime.rank import Key, Rank
from autopar.schedules import Action, Kind
from autopar.schedules.receipts import receipts
from autopar.torch_private import profiling

F, B, W = Section.FORWARD, Section.BACKWARD, Section.WEIGHT
_COMPUTE = {Kind.F: (F,), Kind.B: (B, W), Kind.I: (B,), Kind.W: (W,)}
_SENDS, _RECEIVES = {Kind.SEND_F: F, Kind.SEND_B: B}, {Kind.RECV_F: F, Kind.RECV_B: B}
_RECEIVED = {section: kind for kind, section in _RECEIVES.items()}
_ONWARD = {F: 1, B: -1}
_receipts = functools.lru_cache(maxsize=1024)(receipts)
_FORWARD_KINDS = (Kind.F, Kind.SEND_F, Kind.RECV_F)


class Run:
    """One call of the compiled model, on one rank."""

    def __init__(
        self,
        program: RankProgram,
        grid: Grid,
        communicator: Communicator,
        stored: dict[str, Tensor],
        sources: dict[Key, Tensor],
    ) -> None:
        self.program, self.communicator, self.executable = program, communicator, program.executable
        self.sized, self.device = program.sized(grid), self.executable.graph.device
        self.stage_ranks = self.executable.context.state.stage_ranks
        self.row = self.executable.schedule.rows[program.position]
        self.parameters = Parameters(program.gatherer, stored, communicator)
        self.gradients = Gradients(program.buckets, communicator)
        self.stored, self.pipelined = stored, self.executable.context.mesh.size(PIPELINE) > 1
        self.rank = Rank(
            communicator, program.coordinates, self.pipelined, self.device, sources, self.parameters, self.gradients
        )
        self._frames: dict[Any, dict[str, Any]] = defaultdict(dict)
        self._inboxes: dict[tuple[Place, int], list[Pending[Tensor]]] = {}
        self._outboxes: dict[tuple[Place, int], Any] = {}
        self._sending: dict[Action, list[Pending[object]]] = {}
        self._receipts = _receipts(self.executable.schedule, program.position) if self.pipelined else {}
        self._expected: set[Action] = set()  # sends whose receives are known to be posted
        self._doing: object = "its start"

    def whole(self) -> tuple[dict[Key, Tensor], dict[str, Tensor]]:
        """The outputs, and the gradients of the parameters that this rank holds."""
        with self._running():
            self._start()
            self._play(self.row)
            self._once(Section.COLLECT)
            return self._finish()

    def forward(self) -> dict[Key, Tensor]:
        """The first half of `whole`, for a table with one micro-batch."""
        with self._running():
            self._start()
            self._play(action for action in self.row if action.kind in _FORWARD_KINDS)
            self._once(Section.COLLECT)
            self.parameters.release()
            outputs, self.rank.outputs = self.rank.outputs, {}
            return outputs

    def backward(self) -> tuple[dict[Key, Tensor], dict[str, Tensor]]:
        with self._running():
            self._play(action for action in self.row if action.kind not in _FORWARD_KINDS)
            return self._finish()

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

    def _start(self) -> None:
        if self.pipelined:
            self._lend_parameters()
        if self.executable.lowered.settings.zero < 3:
            for index in range(len(self.program.gatherer.groups)):
                self.parameters.unshard(index)
        self._once(Section.BEFORE)

    def _once(self, section: Section) -> None:
        self._doing = f"its program {section.name.lower()!r}"
        self.rank.frame = self._frames[None]
        self._call(Place(section, self.program.position), 0)

    def _call(self, place: Place, microbatch: int) -> None:
        if calls := self.sized.calls.get(place):
            run, sizes = calls[microbatch]
            run(self.rank, sizes)

    def _play(self, actions: Iterable[Action]) -> None:
        profiled = profiling()
        for action in actions:
            self._doing, (stage, kind, microbatch) = action, (action.stage, action.kind, action.microbatch or 0)
            with torch.profiler.record_function(f"autopar {action}") if profiled else nullcontext():
                if kind in _COMPUTE:
                    for section in _COMPUTE[kind]:
                        self._compute(Place(section, stage), microbatch)
                elif kind in _SENDS:
                    self._send(action, Place(_SENDS[kind], stage), microbatch)
                elif kind in _RECEIVES:
                    self._receive(Place(_RECEIVES[kind], stage), microbatch)
                else:
                    change = self.parameters.unshard if kind is Kind.UNSHARD else self.parameters.reshard
                    for index, group in enumerate(self.program.gatherer.groups):
                        if group.stage == stage:
                            change(index)
        self._release(list(self._sending))

    def _compute(self, place: Place, microbatch: int) -> None:
        rank = self.rank
        rank.microbatch, rank.frame, rank.outbox = microbatch, self._frames[place.stage, microbatch], ()
        rank.inbox = [arrival() for arrival in self._inboxes.pop((place, microbatch), ())]
        if any(map(Tensor.numel, rank.inbox)):
            self._expected.update(self._receipts.get(Action(place.stage, _RECEIVED[place.section], microbatch), ()))
            # The latest may still be on its way.
            self._release([send for send in list(self._sending)[:-1] if send in self._expected])
        self._call(place, microbatch)
        if rank.outbox:
            following = Place(place.section, place.stage + _ONWARD[place.section])
            if self.stage_ranks[following.stage] == self.program.position:
                self._inboxes[following, microbatch] = [functools.partial(_same, tensor) for tensor in rank.outbox]
            else:
                self._outboxes[place, microbatch] = rank.outbox
            rank.outbox = ()

    def _send(self, action: Action, place: Place, microbatch: int) -> None:
        peer = self.stage_ranks[place.stage + _ONWARD[place.section]]
        tensors = [tensor.contiguous() for tensor in self._outboxes.pop((place, microbatch), ()) if tensor.numel()]
        self._sending[action] = [self.communicator.send(tensor, peer) for tensor in tensors]

    def _receive(self, place: Place, microbatch: int) -> None:
        peer = self.stage_ranks[place.stage - _ONWARD[place.section]]
        buffers = [
            torch.empty(s, dtype=dtype, device=self.device) for s, dtype in self.sized.arrivals[place][microbatch]
        ]
        self._inboxes[place, microbatch] = [
            self.communicator.receive(buffer, peer) if buffer.numel() else functools.partial(_same, buffer)
            for buffer in buffers
        ]

    def _release(self, sends: Iterable[Action]) -> None:
        for action in sends:
            for wait in self._sending.pop(action, ()):
                wait()

    def _finish(self) -> tuple[dict[Key, Tensor], dict[str, Tensor]]:
        self._once(Section.FINISH)
        self._doing = "the reduction of its gradients"
        self.parameters.release()
        gradients = self.gradients.finish()
        return self.rank.outputs, self._share_gradients(gradients) if self.pipelined else gradients

    def _lend_parameters(self) -> None:
        """A later trace may use a parameter on a rank that the first plan did not store it on."""
        here, waits = self.program.position, []
        for name, holder, borrower in self.executable.loans:
            if here == holder:
                waits.append(self.communicator.send(self.stored[name].contiguous(), borrower))
            elif here == borrower:
                self.stored[name] = self._shard_like(name, self.stored[name].dtype)
                waits.append(self.communicator.receive(self.stored[name], holder))
        for wait in waits:
            wait()

    def _shard_like(self, name: str, dtype: torch.dtype) -> Tensor:
        storage = self.executable.context.state.storage[name]
        shape = storage.grid.local_shape(storage.dims, storage.layout, self.program.at)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _share_gradients(self, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        """Every holder of a tied weight gets each stage's part, and adds them in one order."""
        here, sends, parts = self.program.position, [], {}
        for name, (dtype, makers, holders) in self.executable.shared_gradients.items():
            own = gradients.pop(name, None)
            if own is not None:
                sends += [self.communicator.send(own, holder) for holder in holders if holder != here]
            if here in holders:
                parts[name] = [
                    functools.partial(_same, own)
                    if maker == here
                    else self.communicator.receive(self._shard_like(name, dtype), maker)
                    for maker in makers
                ]
        for name, pending in parts.items():
            gradients[name] = functools.reduce(torch.add, [wait() for wait in pending])
        for wait in sends:
            wait()
        return gradients


def _same(tensor: Any) -> Any:
    return tensor

"""Calls under `inputs="per_rank"`, where each data rank finds, or compiles, a program for its own arguments.

Only then do the ranks meet. Each says whether it has a program, and gives a checksum of that program's `Agenda`; from
those they all work out one order for their collectives (`runtime/joint_order.py`). On a fake mesh every data rank makes
the one call that this process makes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor

from autopar.capture.request import Request
from autopar.distributed.agreement import CallDetail, CallHeader, Exchange, digest
from autopar.distributed.peers import peers
from autopar.errors import Error, ExecutionError
from autopar.frontend.announcement import check_later, describe_call
from autopar.frontend.arguments import CallArguments, Mode
from autopar.frontend.batch_split import BatchSplit, data_ranks
from autopar.frontend.dispatch import BoundCall, Dispatcher
from autopar.frontend.launcher import Launcher
from autopar.frontend.replicas import Replicas
from autopar.frontend.shape_variants import ShapeVariants
from autopar.ir.mesh import PIPELINE
from autopar.planner.plan import Plan
from autopar.runtime.anomalies import detecting_anomalies
from autopar.runtime.executable import Executable
from autopar.runtime.joint_order import Agenda, agenda_of
from autopar.runtime.per_rank import Follower, Joint, PerRankExecutor

T = TypeVar("T")
_REMEMBERED = 256
_WITHOUT_GRADIENTS = "a call without gradients"
_FAILED, _IDLE = -1, -2  # in place of an agenda's checksum


class _Stated(NamedTuple):
    agenda: Agenda
    checksum: int


class PerRankDispatcher(Dispatcher):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        mesh = self.compiler.mesh
        self._alike = [self.leaders[index] for index in data_ranks(mesh)] if self.real else None
        self.seed_rank = self.leaders[self.data_rank]
        self.replicas = Replicas(self.compiler.weights, mesh) if self.real else None
        self._stated: WeakKeyDictionary[Executable, dict[tuple[bool, bool], _Stated]] = WeakKeyDictionary()
        self._agendas: dict[int, Agenda] = {}  # by checksum. Ranks learn them together, so all have the same.
        self._joints: dict[tuple[frozenset[int], int], dict[int, Joint]] = {}
        self._failures = 0
        self.held: set[tuple[int, str, Any]] = set()  # during a `generate`, the weights that it has gathered for good

    def open(
        self, what: str, arguments: CallArguments, mode: Mode, factors: Sequence[Tensor] = (), checked: bool = False
    ) -> BoundCall:
        if checked:  # the same call, with some numbers as tensors
            return super().open(what, arguments, mode, factors, checked)
        try:
            call = super().open(what, arguments, mode, factors, checked)
        except Exception as error:
            with suppress(ExecutionError):
                self._report(_kind(what, mode), error)
            raise
        return self._meet(what, call, mode, factors, forward=True, backward=what != "forward")

    def confirm(self, call: BoundCall, mode: Mode, cotangents: Sequence[Tensor]) -> BoundCall:
        return self._meet("backward", call, mode, cotangents, forward=False, backward=True)

    def confirm_repeat(self, call: BoundCall, mode: Mode) -> BoundCall:
        return self._meet("generate", call, mode, (), forward=True, backward=False)

    def _outgrows_plan(self, what: str, batch_split: BatchSplit) -> bool:
        """All ranks would have to make a new plan together, and no rank knows the others' batches."""
        return False

    def _announce(self, *args: Any) -> None:
        """Says nothing yet: what this rank needs of the others depends on its program."""

    def _meet(
        self, what: str, call: BoundCall, mode: Mode, factors: Sequence[Tensor], forward: bool, backward: bool
    ) -> BoundCall:
        executable = call.bound.executable
        stated = self._stated.setdefault(executable, {})
        if (forward, backward) not in stated:
            agenda = agenda_of(executable, forward, backward)
            stated[forward, backward] = _Stated(agenda, digest(agenda))
        own = stated[forward, backward]
        if what == "generate" and executable.lowered.settings.zero < 3:
            own = self._unless_held(own)
        if not self.real:
            self._agendas[own.checksum] = own.agenda
            call = call._replace(detects_anomalies=detecting_anomalies())
            return call._replace(joints=self._joined(frozenset([own.checksum]), own.checksum))
        header, details = CallHeader(0), None
        if self.data_size < peers().size:  # The processes of one data rank must make the very same call.
            training = self.compiler.module.training
            header, details, _ = describe_call(
                what, call.arguments, mode, training, factors, executable.digest, self._alike
            )
        exchange = self._post(_kind(what, mode), own.checksum, digest(header), call.seed, details)
        if details:
            check_later(call.arguments, self._alike)
        joints = self._joined(self._learn(exchange, own), own.checksum)
        if self.replicas and what not in ("prepare", "backward"):
            self.replicas.before_forward(mode.grad_enabled)
        # Without gradients a rank may be idle, and could not pool its findings with the others.
        return call._replace(
            exchange=exchange, joints=joints, detects_anomalies=mode.grad_enabled and detecting_anomalies()
        )

    def _unless_held(self, own: _Stated) -> _Stated:
        """The agenda without its gathers, if an earlier call of this `generate` has made them all."""
        groups = own.agenda.groups
        needed = {
            (rank, name, group.dtype) for rank, each in enumerate(groups) for group in each for name in group.names
        }
        if needed <= self.held:
            agenda = Agenda.idle(len(groups))._replace(pairs=own.agenda.pairs)
            return _Stated(agenda, digest(agenda))
        self.held |= needed
        return own

    def idle(self) -> tuple[Exchange, Joint] | None:
        """Meets the ranks that still make calls without gradients. None if no rank does."""
        exchange = self._post(_WITHOUT_GRADIENTS, _IDLE)
        if (checksums := self._learn(exchange, None)) == {_IDLE}:
            return None
        assert self.replicas is not None
        self.replicas.before_forward(False)
        return exchange, self._joined(checksums, _IDLE)[self.rank]

    def _post(
        self,
        kind: str,
        checksum: int,
        own: int = 0,
        seed: int = 0,
        more: Callable[[], Iterable[CallDetail]] | None = None,
    ) -> Exchange:
        assert self.replicas is not None
        state = self.replicas.state()

        def details() -> Iterator[CallDetail]:
            yield CallDetail("the call", kind)
            yield from self.replicas.details() if self.replicas else ()
            for detail in more() if more else ():
                yield detail._replace(subject=f"{detail.subject}, within one data rank", leaders=self._alike)

        return Exchange(peers(), CallHeader(digest(kind), 0, state, own, seed), details, self._alike, [checksum])

    def _report(self, kind: str, error: Exception) -> None:
        if self.real:
            self._post(kind, _FAILED).check()
            peers().objects(_text(error))

    def _learn(self, exchange: Exchange, own: _Stated | None) -> frozenset[int]:
        """The checksums of this call's agendas. One that is new is sent, by the first rank that has it."""
        everyones = [sizes[0] for sizes in exchange.sizes()]
        if _FAILED in everyones:
            _raise_first(peers().objects(None))
        if self._failures != peers().failures or len(self._agendas) > _REMEMBERED:
            self._failures = peers().failures
            self._agendas.clear()
        checksums, self._agendas[_IDLE] = frozenset(everyones), Agenda.idle(self.compiler.mesh.size(PIPELINE))
        if not checksums <= self._agendas.keys():
            sends = own and own.checksum not in self._agendas and everyones.index(own.checksum) == self.rank
            self._agendas |= {each.checksum: each.agenda for each in peers().objects(own if sends else None) if each}
        return checksums

    def _joined(self, checksums: frozenset[int], own: int) -> dict[int, Joint]:
        """For each rank of this process. The agenda with the most parameters goes first, and so keeps its buckets."""
        if (checksums, own) not in self._joints:
            compiler, weights = self.compiler, self.compiler.weights
            assert compiler.plan is not None
            mesh, order = compiler.plan.mesh, sorted(checksums, key=lambda each: (-self._agendas[each].size, each))
            agendas, index = [self._agendas[each] for each in order], order.index(own)
            if len(self._joints) == _REMEMBERED:
                del self._joints[next(iter(self._joints))]
            self._joints[checksums, own] = {
                rank: Joint(agendas, index, mesh, weights.storage, rank, weights.device)
                for rank in ([self.rank] if self.real else mesh.process_ids)
            }
        return self._joints[checksums, own]

    def _agreed_program(
        self, variants: ShapeVariants, request: Request, batch_split: BatchSplit
    ) -> tuple[Executable, Request]:
        """At the first call all ranks plan, and then take the plan of the rank that has the most to do."""
        compiler, weights = self.compiler, self.compiler.weights

        def compile() -> tuple[Executable, Request]:
            return variants.compile(compiler, request, batch_split, self.rank)

        if weights.storage or not self.real:
            return compile()
        compiles, (executable, general) = compiler.compiles, _on_all_ranks(compile)
        assert compiler.plan is not None
        used = sum(bool(value.users) for value in executable.graph.parameters.values())
        loads = peers().objects((used, compiler.plan.cost.compute_seconds))
        busiest = loads.index(max(loads))
        text = peers().objects(compiler.plan.model_dump_json() if self.rank == busiest else "")[busiest]
        plan = Plan.model_validate_json(text)
        same, compiler.plan = plan.digest() == compiler.plan.digest(), plan
        if not same:
            weights.storage, compiler.compiles = {}, compiles
        return _on_all_ranks((lambda: (executable, general)) if same else compile)


def _kind(what: str, mode: Mode) -> str:
    return what + " under detect_anomaly" * detecting_anomalies() if mode.grad_enabled else _WITHOUT_GRADIENTS


def _text(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else repr(error)


def _raise_first(errors: Sequence[str | None]) -> None:
    for rank, error in enumerate(errors):
        if error is not None:
            raise ExecutionError(f"Rank {rank} failed to compile the model: {error}")


def _on_all_ranks(work: Callable[[], T]) -> T:
    try:
        result = work()
    except Exception as error:
        peers().objects(_text(error))
        raise
    _raise_first(peers().objects(None))
    return result


class PerRankLauncher(Launcher):
    dispatcher: PerRankDispatcher
    executor = PerRankExecutor

    def _connect(self, call: BoundCall) -> None:
        self._connect_joint(call.joints[self.dispatcher.rank])

    def _connect_joint(self, joint: Joint) -> None:
        with peers().waiting():
            self._world.communicator.connect(*joint.connections)

    def _play(self, call: BoundCall, runs: dict[int, Any], part: Callable[[Any], T]) -> list[T]:
        self.world(call)  # A backward pass may join other programs than its forward pass did.

        def work(rank: int) -> T:
            runs[rank].follow(call.joints[rank], self._buckets[rank])
            return part(runs[rank])

        return self.run(call, work)

    def _gradient_names(self, call: BoundCall) -> list[str]:
        return call.joints[self.dispatcher.rank].gradients

    def serve_others(self) -> None:
        """A rank that has made its last call goes on gathering parameters for the others, until they have too."""
        while self.dispatcher.real and (met := self.dispatcher.idle()):
            exchange, joint = met
            self._connect_joint(joint)
            follower = Follower(joint, self.weights.shards(joint.rank), self._world.communicator, {})
            self.run_checked(exchange, lambda _, follower=follower: (follower.start(), follower.release()))  # type: ignore[misc]

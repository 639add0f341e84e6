"""The executor for `inputs="per_rank"`: it runs this data rank's program, and follows the `JointOrder` meanwhile.

Every rank makes the same calls of `Parameters` and `GradientAccumulator`, in the same order. A program decides only how
far its rank has got: reading a parameter moves it on to that gather, and a bucket's last term to that reduction.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from autopar.distributed.communicator import Communicator
from autopar.ir.layout import Role, axes_of
from autopar.ir.mesh import PIPELINE, Mesh
from autopar.ir.storage import Storage, locate
from autopar.passes.lowered import Group
from autopar.runtime.executable import RankProgram, loans_of, shared_gradients_of
from autopar.runtime.executor import StepExecutor, lend_parameters
from autopar.runtime.gathering import Gatherer, Parameters
from autopar.runtime.gradients import Buckets, GradientAccumulator, Kept
from autopar.runtime.joint_order import Agenda, Exchange, Gather, Reduce, merge


class Joint:
    """The merged agendas of one call, for one rank. `own` is the position of that rank's among them."""

    def __init__(
        self,
        agendas: Sequence[Agenda],
        own: int,
        mesh: Mesh,
        storage: Mapping[str, Storage],
        rank: int,
        device: torch.device,
    ) -> None:
        axes, self.position = axes_of(mesh), mesh.coordinates(rank).get(PIPELINE, 0)
        groups, buckets, self.steps = merge(agendas, self.position)
        self.own, self.rank, self.storage, self.pipelined = own, rank, storage, mesh.size(PIPELINE) > 1
        self.data_ranks = math.prod(axis.size for axis in axes if axis.role is Role.DATA)
        where = storage, locate(mesh, rank), [axis.name for axis in axes]
        self.gatherer = Gatherer(groups[self.position], *where)
        self.buckets = Buckets(buckets[self.position], *where, device)
        self.gradients = [*dict.fromkeys(name for each in buckets for bucket in each for name in bucket.names)]
        self.loans = loans_of(dict(enumerate(groups)), storage)
        self.shared_gradients = shared_gradients_of(dict(enumerate(buckets)), storage)
        pairs = {pair for agenda in agendas for pair in agenda.pairs} | {loan[1:] for loan in self.loans}
        for _, makers, holders in self.shared_gradients.values():
            pairs.update((maker, holder) for maker in makers for holder in holders if maker != holder)
        self.connections = [name for name in mesh.dim_names if mesh.size(name) > 1], sorted(pairs)
        self.gathers = [step.group for step in self.steps if isinstance(step, Gather)]
        self.reductions = [step for step in self.steps if isinstance(step, Reduce)]


class Follower(GradientAccumulator):
    """Plays a joint order. To a program it is both the `Parameters` and the `GradientAccumulator`.

    `layers` are the program's own groups, if it drops each after its use.
    """

    def __init__(
        self,
        joint: Joint,
        stored: dict[str, Tensor],
        communicator: Communicator,
        kept: Kept,
        layers: Sequence[Group] | None = None,
    ) -> None:
        super().__init__(joint.buckets, communicator, kept)
        self.joint, self.stored, self.layers = joint, stored, layers
        self._parameters = Parameters(joint.gatherer, stored, communicator)
        self._steps, self._gathers, self._reductions = deque(joint.steps), deque(joint.gathers), deque(joint.reductions)
        self._copies: dict[str, deque[Tensor]] = defaultdict(deque)
        self._terms = Counter[int]()

    def start(self) -> None:
        joint = self.joint
        if joint.pipelined:
            lend_parameters(joint.loans, joint.storage, self.stored, self.communicator)
        while joint.pipelined and self._gathers:
            self._advance()

    def get(self, name: str) -> Tensor:
        while not self._copies[name]:
            self._advance()
        return self._copies[name][0]

    def unshard(self, index: int) -> None:
        """Does nothing: each gather of the joint order starts the next."""

    def reshard(self, index: int) -> None:
        assert self.layers is not None
        self.drop(self.layers[index].names)

    def drop(self, names: Sequence[str]) -> None:
        for name in names:
            self.get(name)
            self._copies[name].popleft()

    def before_exchange(self) -> None:
        if not self.joint.pipelined:
            while not isinstance(self._steps[0], Exchange):
                self._advance()
            self._steps.popleft()

    def release(self) -> None:
        """The program has ended, but other ranks' may not have."""
        self._copies.clear()
        while self._steps:
            self._advance()

    def finish(self) -> dict[str, Tensor]:
        return {name: total.div_(self.joint.data_ranks) for name, total in super().finish().items()}

    def free_full_gradients(self) -> None:
        # A reduction along several axes starts its later ones when it is waited for, which ranks must do in step.
        if all(len(bucket.scattered + bucket.reduced) <= 1 for bucket in self.fixed.buckets):
            super().free_full_gradients()

    def _arrived(self, name: str) -> None:
        self._terms[self.fixed.bucket_of[name]] += 1
        while not self.joint.pipelined and self._reductions and self._is_complete(self._reductions[0]):
            # Gathering ahead would take the memory that ZeRO-3 is to save.
            if isinstance(self._steps[0], (Exchange, Gather) if self.layers else Exchange):
                break
            self._advance()

    def _is_complete(self, step: Reduce) -> bool:
        return self._terms[step.bucket] >= step.terms[self.joint.own]

    def _advance(self) -> None:
        step, parameters = self._steps.popleft(), self._parameters
        if isinstance(step, Reduce):
            complete = self._is_complete(self._reductions.popleft())
            assert complete, "the program does not keep to its agenda"
            bucket = self.fixed.buckets[step.bucket]
            return self.reduce(step.bucket, step.last) if bucket.scattered or bucket.reduced else None
        assert isinstance(step, Gather), "the program does not keep to its agenda"
        parameters.unshard(self._gathers.popleft())
        if self._gathers:
            parameters.unshard(self._gathers[0])
        parameters.get(self.joint.gatherer.groups[step.group].names[0])
        for name in step.wanted[self.joint.own]:
            self._copies[name].append(parameters.get(name))
        parameters.reshard(step.group)
        if self._gathers:  # in case it is the same group again
            parameters.unshard(self._gathers[0])


class _Previewing:
    """Stands for the follower in the extra forward pass of a step, which has its own groups and ends nothing."""

    def __init__(self, follower: Follower, layers: Sequence[Group]) -> None:
        self._follower, self._layers = follower, layers

    def reshard(self, index: int) -> None:
        self._follower.drop(self._layers[index].names)

    def release(self) -> None:
        """The step itself needs the parameters next."""

    def finish(self) -> dict[str, Tensor]:
        return {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._follower, name)


class PerRankExecutor(StepExecutor):
    """`follow` comes before each of `step`, `forward` and `backward`."""

    def follow(self, joint: Joint, kept: Kept) -> None:
        layers = self.program.gatherer.groups if self.executable.lowered.gathers_in_programs else None
        self._follower = Follower(joint, self.stored, self.communicator, kept, layers)
        self.shared_gradients = joint.shared_gradients
        self._attach(self._follower)
        with self._running():
            self._follower.start()

    def _attach(self, follower: Any) -> None:
        self.parameters = self.gradients = follower
        self.rank.attach(follower, follower)
        self.rank.before_exchange = follower.before_exchange

    def _preview(self, program: RankProgram) -> Self:
        executor = super()._preview(program)
        executor._attach(_Previewing(self._follower, program.gatherer.groups))
        return executor

    def _start_gathers(self) -> None:
        """The joint order has them."""

"""Runs the programs of one `generate` on the ranks that this process has."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from autopar.capture.request import Key
from autopar.distributed.agreement import meet
from autopar.distributed.communicator import Communicator
from autopar.distributed.peers import peers
from autopar.frontend.dispatch import BoundCall
from autopar.frontend.launcher import Launcher, agreed
from autopar.ir.geometry import Grid
from autopar.ir.mesh import Mesh
from autopar.ops.host import upload
from autopar.runtime.cache import ShardedCache
from autopar.runtime.decoder import Decoder
from autopar.runtime.executable import Executable


class Ranks:
    """Each rank has a `Decoder` for each program. They share the weights that any of them has gathered."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._dispatcher = launcher, launcher.dispatcher
        self._several = launcher.dispatcher.real and peers().size > 1
        self._call: Any = None  # the latest
        self._world: Any = None
        self._decoders: dict[Executable, dict[int, Decoder]] = {}
        self._stored: dict[int, dict[str, Tensor]] = {}
        self._held: dict[int, dict[str, Tensor]] = defaultdict(dict)

    def mesh(self) -> Mesh:
        return self._world.mesh

    @property
    def own(self) -> Iterable[int]:
        return self._world.communicators.keys()

    def connect(self, call: BoundCall) -> None:
        """Before a call runs. The cache may have to be gathered along a dimension that no program communicates on."""
        first, self._call, self._world = self._world is None, call, self._launcher.world(call)
        if call.exchange:
            call.exchange.check()
            if first:
                with peers().waiting():
                    self._world.communicator.connect([d for d in self.mesh().dim_names if self.mesh().size(d) > 1], [])

    def run(self, work: Callable[[int, Communicator], Any]) -> list[Any]:
        return self._launcher.run(self._call, lambda rank: work(rank, self._world.communicators[rank]))

    def forward(
        self, call: BoundCall, grid: Grid, sources: dict[Key, Tensor], cache: ShardedCache | None
    ) -> dict[Key, Tensor]:
        executable = call.bound.executable
        if (decoders := self._decoders.get(executable)) is None:
            self._stored = self._stored or {rank: self._launcher.weights.shards(rank) for rank in self.own}
            decoders = self._decoders[executable] = {
                rank: Decoder(executable.for_rank(rank), grid, communicator, self._stored[rank], self._held[rank])
                for rank, communicator in self._world.communicators.items()
            }
        return agreed(
            self._launcher.run(call, lambda rank: decoders[rank].run(grid, sources, cache and cache.of(rank)))
        )

    def repeat(
        self, call: BoundCall, grid: Grid, tensors: dict[str, Tensor], sources: dict[Key, Tensor], cache: ShardedCache
    ) -> dict[Key, Tensor]:
        """`call` again, with these of its tensors replaced."""
        device = self._launcher.weights.device
        for name, tensor in tensors.items():
            sources["input", name] = tensor if tensor.device == device else upload(tensor, device)
        if self._several:
            self._dispatcher.confirm_repeat(call, tensors)
        return self.forward(call, grid, sources, cache)

    def meet(self) -> None:
        """Ranks that have sampled different tokens may stop at different lengths. Then all raise here."""
        if self._several:
            meet(peers(), "the end of generate")

    def release(self) -> None:
        for table in (self._decoders, self._stored, self._held):
            table.clear()  # type: ignore[attr-defined]

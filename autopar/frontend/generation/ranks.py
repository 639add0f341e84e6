"""Runs the programs of one `generate` on the ranks that this process has."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from autopar.capture.request import Key
from autopar.distributed.agreement import meet
from autopar.distributed.communicator import Communicator
from autopar.distributed.peers import peers
from autopar.errors import ExecutionError
from autopar.frontend.arguments import Mode
from autopar.frontend.dispatch import BoundCall
from autopar.frontend.launcher import Launcher, agreed
from autopar.frontend.per_rank import PerRankDispatcher, PerRankLauncher
from autopar.ir.mesh import Mesh
from autopar.ops.host import upload
from autopar.parameters.store import lasting
from autopar.runtime.cache import ShardedCache
from autopar.runtime.decoder import Decoder, PerRankDecoder
from autopar.runtime.executable import Executable

GENERATING = Mode(loss=False, output=True, differentiate=(), grad_enabled=False, generates=True)


class Ranks:
    """Each rank has a `Decoder` for each program. They share the weights that any of them has gathered."""

    decoder = Decoder

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._dispatcher = launcher, launcher.dispatcher
        if self._dispatcher.local:
            raise ExecutionError(
                'generate() cannot be used with inputs="local", where a call returns the logits of all data ranks\' '
                'samples. To give each data rank its own prompts, compile with Strategy(inputs="per_rank").'
            )
        self._call: Any = None  # the latest
        self._world: Any = None
        self._decoders: dict[Executable, dict[int, Decoder]] = {}
        self._sources: dict[Executable, dict[Key, Tensor]] = {}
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
        work = lasting()(work)  # The caller's inference mode would hold for only one of the fake ranks' threads.
        return self._launcher.run(self._call, lambda rank: work(rank, self._world.communicators[rank]))

    def confirmed(self, call: BoundCall) -> BoundCall:
        """A call that did not come through the dispatcher, once the other ranks are known to make it too."""
        call = self._dispatcher.confirm_repeat(call, GENERATING)
        if call.exchange:
            call.exchange.check()
        return call

    def forward(self, call: BoundCall, cache: ShardedCache | None, again: bool = False) -> dict[Key, Tensor]:
        """With `again`, the program has run in this `generate`, and nothing but the arguments has changed since."""
        (executable, grid), launcher = call.bound, self._launcher
        if again and executable in self._sources:
            sources, device = self._sources[executable], launcher.weights.device
            for name, x in call.arguments.tensors.items():
                sources["input", name] = x if x.device == device else upload(x, device)
        else:
            sources = self._sources[executable] = launcher.sources(call)
        if (decoders := self._decoders.get(executable)) is None:
            self._stored = self._stored or {rank: launcher.weights.shards(rank) for rank in self.own}
            decoders = self._decoders[executable] = {
                rank: self.decoder(executable.for_rank(rank), grid, communicator, self._stored[rank], self._held[rank])
                for rank, communicator in self._world.communicators.items()
            }

        def work(rank: int) -> dict[Key, Tensor]:
            self._before_run(call, decoders[rank], rank)
            return decoders[rank].run(
                grid, launcher.own_sources(call, sources, rank), cache.of(rank) if cache else None
            )

        return agreed(launcher.run(call, work))

    def _before_run(self, call: BoundCall, decoder: Any, rank: int) -> None:
        pass

    def finish(self) -> None:
        """Ranks that have sampled different tokens may stop at different lengths. Then all raise here."""
        if self._dispatcher.real and peers().size > 1:
            meet(peers(), "the end of generate")

    def release(self) -> None:
        for table in (self._decoders, self._sources, self._stored, self._held):
            table.clear()  # type: ignore[attr-defined]


class SeparateRanks(Ranks):
    """Under `inputs="per_rank"`. Data ranks meet before each call, whatever its sizes, until the last has finished."""

    decoder = PerRankDecoder
    _launcher: PerRankLauncher
    _dispatcher: PerRankDispatcher

    def _before_run(self, call: BoundCall, decoder: Any, rank: int) -> None:
        decoder.follow(call.joints[rank], {})

    def confirmed(self, call: BoundCall) -> BoundCall:
        call = super().confirmed(call)
        self._launcher.world(call)  # Another data rank's program may need new connections.
        return call

    def finish(self) -> None:
        self._launcher.serve_others()

    def release(self) -> None:
        super().release()
        self._dispatcher.held.clear()


def ranks_of(launcher: Launcher) -> Ranks:
    return SeparateRanks(launcher) if isinstance(launcher, PerRankLauncher) else Ranks(launcher)

"""The executor of `generate`: it runs one rank's forward programs again and again, with the weights kept at hand."""

from typing import Any

from torch import Tensor

from autopar.capture.request import Key
from autopar.distributed.communicator import Communicator
from autopar.ir.geometry import Grid
from autopar.ir.program import Section
from autopar.runtime.cache import RankCache
from autopar.runtime.executable import RankProgram
from autopar.runtime.executor import StepExecutor
from autopar.torch_private import below_autograd


class Decoder(StepExecutor):
    """It lasts for one `generate`. `held` has the weights that this and the other programs have gathered or cast."""

    def __init__(
        self,
        program: RankProgram,
        grid: Grid,
        communicator: Communicator,
        stored: dict[str, Tensor],
        held: dict[str, Tensor],
    ) -> None:
        super().__init__(program, grid, communicator, stored, {}, {})
        self._holds, self._started = self.executable.lowered.settings.zero < 3, False
        if self._holds:
            self.parameters.ready = held
            for group in program.gatherer.groups:  # Under autocast, programs may want a weight in different types.
                for name in (name for name in group.names if name in held and held[name].dtype != group.dtype):
                    del held[name]

    def run(self, grid: Grid, sources: dict[Key, Tensor], cache: RankCache | None) -> dict[Key, Any]:
        rank = self.rank
        self.sized, rank.sources, rank.outputs = self.program.sized(grid), sources, {}
        if cache is not None:
            rank.write_cache, rank.read_cache = cache.write, cache.read
        with self._running(), below_autograd():
            if self._started:
                self._once(Section.BEFORE)
            else:
                self._start()
                self._started = True
            self._play(self.row)
            self._once(Section.COLLECT)
            if not self._holds:
                self.parameters.release()
        self._frames.clear()
        return rank.outputs

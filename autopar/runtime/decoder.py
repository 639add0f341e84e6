"""The executor of `generate`: it runs one rank's forward programs again and again, with the weights kept at hand."""

from typing import Any

import torch
from torch import Tensor

from autopar.capture.request import Key
from autopar.distributed.communicator import Communicator
from autopar.ir.geometry import Grid
from autopar.ir.program import Section
from autopar.runtime.cache import RankCache
from autopar.runtime.executable import RankProgram
from autopar.runtime.executor import StepExecutor
from autopar.runtime.gradients import Kept
from autopar.runtime.growing import growing
from autopar.runtime.joint_order import Gather
from autopar.runtime.per_rank import Follower, Joint, PerRankExecutor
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
        self._growing = growing(program, grid)
        super().__init__(program, self._growing.first, communicator, stored, {}, {})
        self._holds, self._started = self.executable.lowered.settings.zero < 3, False
        self._on = self.device.type
        if self._holds:
            self.parameters.ready = held
            for group in program.gatherer.groups:  # Under autocast, programs may want a weight in different types.
                for name in (name for name in group.names if name in held and held[name].dtype != group.dtype):
                    del held[name]

    def run(self, grid: Grid, sources: dict[Key, Tensor], cache: RankCache | None) -> dict[Key, Any]:
        rank = self.rank
        rank.sources, rank.outputs = sources, {}
        while not (sized := self._growing.sized(grid)):
            self._growing = growing(self.program, grid)
        self.sized = sized
        if cache is not None:
            rank.write_cache, rank.read_cache = cache.write, cache.read
        # Entering the modes would take a tenth of a small model's time, and `generate` has mostly set them already.
        if torch.is_grad_enabled() or torch.is_inference_mode_enabled() or torch.is_autocast_enabled(self._on):
            with self._running():
                self._forward()
        else:
            try:
                self._forward()
            except Exception:
                with self._running():  # which says where
                    raise
        self._frames.clear()
        return rank.outputs

    def _forward(self) -> None:
        with below_autograd():
            if self._started:
                self._once(Section.BEFORE)
            else:
                self._start()
                self._started = True
            self._play(self.row)
            self._once(Section.COLLECT)
            if not self._holds:
                self.parameters.release()


class PerRankDecoder(Decoder, PerRankExecutor):
    """Under `inputs="per_rank"`, where `follow` comes before each run: all gathers keep to the joint order."""

    def follow(self, joint: Joint, kept: Kept) -> None:
        if not self._holds:
            super().follow(joint, kept)
        elif joint.steps:
            follower = Follower(joint, self.stored, self.communicator, kept)
            wanted = (name for step in joint.steps if isinstance(step, Gather) for name in step.wanted[joint.own])
            with self._running():
                follower.start()
                self.parameters.ready.update({name: follower.get(name) for name in wanted})
                follower.release()

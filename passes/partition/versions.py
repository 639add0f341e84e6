"""Keeps track of the layouts in which each value is at hand, and makes the one that is asked for.

A version made for one consumer serves the others on its stage.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from autopar.ir.graph import Op, Value
from autopar.ir.instructions import Compute, Instruction
from autopar.ir.layout import REPLICATED, Layout
from autopar.ir.program import LOOP, Call, Local, Place
from autopar.passes.lowered import Lowered
from autopar.passes.partition.reshard import moves, route


class Versions:
    def __init__(self, lowered: Lowered, obtain: Callable[[Value, Layout, Place, Op | None], Local]) -> None:
        self.lowered, self.context, self.axes = lowered, lowered.context, lowered.context.axes
        self.obtain = obtain  # gives a first version, where a place has none
        self._pools: dict[Any, list[tuple[Local, Place]]] = defaultdict(list)
        self.guards: dict[Instruction, Local] = {}  # of the instructions in branches

    def _pool(self, value: Value, place: Place) -> list[tuple[Local, Place]]:
        # The backward pass reads a weight again instead of saving it, so that ZeRO can drop the gathered copy.
        if value in self.context.weights:
            cast = value.producer is not None and value.producer.target is torch.ops.aten._to_copy.default
            if not cast or self.lowered.settings.zero == 3:
                return self._pools[value, place]
        return self._pools[value, place.stage, place.section in LOOP]

    def at_hand(self, value: Value, place: Place) -> list[Local]:
        return [local for local, made in self._pool(value, place) if made.section <= place.section]

    def offer(self, local: Local, place: Place) -> Local:
        self._pool(local.value, place).append((local, place))
        return local

    def fetch(self, value: Value, layout: Layout, place: Place, op: Op | None) -> Local:
        found = self.at_hand(value, place) or [self.offer(self.obtain(value, layout, place, op), place)]
        for local in found:
            if local.layout == layout:
                return local
        nearest = min(found, key=lambda local: route(local.dims, local.layout, layout, self.axes)[0])
        return self.reshard(nearest, layout, place, op, share=True)

    def reshard(self, local: Local, layout: Layout, place: Place, op: Op | None, share: bool = False) -> Local:
        for move in moves(local, layout, self.axes, place, op):
            self.lowered.instructions.append(move)
            if local.producer in self.guards and local.producer.place == place:
                self.guards[move] = self.guards[local.producer]
            local = self.offer(move.results[0], place) if share else move.results[0]
        return local

    def new(self, value: Value, layout: Layout | None = None) -> Local:
        return Local(value, self.context.dims(value), layout or (REPLICATED,) * len(self.axes), value.dtype)

    def emit(self, instruction: Instruction | Call, results: list[Local], place: Place, op: Op | None) -> list[Local]:
        if isinstance(instruction, Call):
            instruction = Compute(instruction.target, instruction.args, instruction.kwargs or {})
        self.lowered.instructions.append(instruction.at(place, op, results))
        return results

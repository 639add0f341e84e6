"""One call's live tokens, and the tables and sizes that the packed programs get. All of it runs on the host.

The live tokens are the least set that holds all that the analysis needs: first the labelled tokens, then the keys that
those see, and so on until nothing is added. A *cell* is the samples of one data rank in one micro-batch.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.ir.geometry import Coordinates, Grid
from autopar.ir.layout import Role
from autopar.ops.token_attention import Form
from autopar.padding.attention import Sight
from autopar.padding.dealing import deal
from autopar.padding.liveness import Liveness
from autopar.padding.packing import ORDER, MaskKey, length_symbol, slots_name
from autopar.padding.patterns import Evaluation, Unfit

# A packed length is one of this many, up to the full one. On a GPU each may take a CUDA graph of its own.
LENGTHS = {"cpu": 64}
_OTHER_LENGTHS = 32
_MOST_ROUNDS = 256  # Under a sliding window, each adds one window's keys.


class LiveTokens:
    """`costs` has each sequence's share of the step. `at` is this rank, if the inputs hold its own samples alone."""

    def __init__(
        self, liveness: Liveness, call: Evaluation, grid: Grid, costs: Mapping[int, float], at: Coordinates | None
    ) -> None:
        self.liveness, self.call, self.grid, self.costs = liveness, call, grid, costs
        self.batch, self.lengths = liveness.tokens.batch, liveness.tokens.sequences
        data = tuple(index for index, axis in enumerate(grid.axes) if at and axis.role is Role.DATA)
        held = self._cell(at or (), data)
        self.first, self.samples = held.start, len(held)
        self.order: Tensor | None = None
        for sequence, length in self.lengths.items():
            call.live[sequence] = torch.zeros(self.samples, grid.evaluate(length), dtype=torch.bool, device="cpu")

    def _cell(self, at: Coordinates, axes: tuple[int, ...] | None = None) -> range:
        runs = (
            self.grid.runs(self.batch, self.grid.batch_axes if axes is None else axes, at) if self.batch else ((0, 1),)
        )
        return range(*runs[0]) if runs else range(0)

    def counts(self) -> list[list[int]]:
        """By sequence and sample."""
        return [live.sum(1).tolist() for live in self.call.live.values()]

    def any(self) -> bool:
        return any(bool(live.any()) for live in self.call.live.values())

    def saving(self) -> float:
        """The share of the step that the dead tokens would take."""
        live = self.call.live
        return sum(cost * (1 - int(live[each].sum()) / max(live[each].numel(), 1)) for each, cost in self.costs.items())

    def grow(self, least_saving: float = -1.0) -> bool:
        """Adds the tokens that are needed. It stops, and returns False, once no more than that saving is left."""
        call, opened = self.call, self.liveness.patterns.open
        given, following = ([x for x in self.liveness.needed if (x[1] in opened) is on] for on in (False, True))
        for number in range(_MOST_ROUNDS if self.samples else 0):
            before = dict(call.live)
            for sequence, found in [(sequence, call[node]) for sequence, node in (following if number else given)]:
                call.live[sequence] = call.live[sequence] | found
            if number and all(map(torch.equal, before.values(), call.live.values())):
                return True
            call.forget_live()
            if self.saving() <= least_saving:
                return False
        if self.samples:
            raise Unfit
        return True

    def deal(self) -> None:
        axes, live = [axis for axis in self.grid.batch_axes if self.grid.axes[axis].size > 1], self.call.live
        cells, microbatches = [], self.grid.axes[-1].size
        for indices in itertools.product(*(range(self.grid.axes[axis].size) for axis in axes)):
            where = dict(zip(axes, indices))
            cells.append(len(self._cell(tuple(where.get(axis, 0) for axis in range(len(self.grid.axes))))))
        costs: Any = sum(live[each].sum(1).double() * cost / live[each].shape[1] for each, cost in self.costs.items())
        counts = [cells[start : start + microbatches] for start in range(0, len(cells), microbatches)]
        self.order = torch.tensor(deal(costs.tolist(), counts), device="cpu")

    def _dealt(self, x: Tensor) -> Tensor:
        x = x.expand(self.samples, -1)
        return x if self.order is None else x[self.order]

    def tables(
        self, masks: Iterable[MaskKey], points: Iterable[Coordinates]
    ) -> tuple[dict[str, Tensor], dict[Any, Any]]:
        """The new inputs, by name; and the new symbols' values at each of the `points` that this process runs."""
        held = {at: self._cell(at) or range(self.first, self.first) for at in points}
        cells = {at: slice(each.start - self.first, each.stop - self.first) for at, each in held.items()}
        parts = list({(cell.start, cell.stop): cell for cell in cells.values()}.values())
        self._give_each_a_token(parts)
        tables, forms, lengths = {} if self.order is None else {ORDER: self.order}, {}, {}
        for key in masks:
            *found, forms[key.form] = self._ranges(key)
            tables.update(zip(key.names, map(self._dealt, found)))
        for sequence in self.costs:
            live = self._dealt(self.call.live[sequence])
            table = tables[slots_name(sequence)] = torch.zeros_like(
                live, dtype=torch.int64, memory_format=torch.contiguous_format
            )
            for cell in parts:
                lengths[cell.start, cell.stop, sequence] = self._fill(table[cell], live[cell])
        return tables, {
            at: {length_symbol(each): lengths[cell.start, cell.stop, each] for each in self.costs} | forms
            for at, cell in cells.items()
        }

    def _give_each_a_token(self, cells: list[slice]) -> None:
        """Fillers need a token to repeat, also where no sample of a cell has a label."""
        for sequence in self.costs:
            used = self._dealt(self.call.live[sequence]).any(1).tolist()
            if empty := [cell.start for cell in cells if cell.start < cell.stop and not any(used[cell])]:
                self.call.live[sequence][empty if self.order is None else self.order[empty], 0] = True
                self.call.forget_live()
                self.grow()

    def _fill(self, table: Tensor, live: Tensor) -> int:
        """Writes a cell's slots, and returns their number for each sample."""
        (samples, length), index = live.shape, live.flatten().nonzero()[:, 0]
        step = -(-length // LENGTHS.get(self.liveness.graph.device.type, _OTHER_LENGTHS))
        if samples:
            table.fill_(~int(index[-1])).view(-1)[: len(index)] = index
        # A compiled kernel for any length takes 2 and more.
        return min(max(-(-len(index) // (max(samples, 1) * step)) * step, 2), length)

    def _ranges(self, key: MaskKey) -> tuple[Tensor, Tensor, Tensor, int]:
        """Each query's start and stop among its sample's live keys, which keys are shown, and the mask's form."""
        queries, keys = self.call.live[key.queries], self.call.live[key.keys]
        if not self.samples:
            return queries.long(), queries.long(), keys, Form.RANGES.value
        sight: Sight = self.call[key.sight]

        def counted(chosen: Tensor) -> list[Tensor]:
            before = F.pad(chosen.cumsum(1), (1, 0))
            return [before.gather(1, end.expand_as(queries)) for end in (sight.start, sight.stop)]

        def always(condition: Tensor) -> bool:
            return bool((condition | ~queries).all())

        if not always(sight.exact):
            raise Unfit
        (start, stop), form = counted(keys), Form.RANGES
        blind = (start == stop) & queries
        if not always(torch.eq(*counted(keys & ~sight.shown))):
            form = Form.HOLES
        elif always((start == 0) & (stop == keys.sum(1, keepdim=True))):
            form = Form.FULL
        elif key.queries == key.keys and always(
            blind | ((start == blind.sum(1, keepdim=True)) & (stop == keys.cumsum(1)))
        ):
            form = Form.CAUSAL
        return start.masked_fill(blind, 0), stop.masked_fill(blind, 0), keys & sight.shown, form.value

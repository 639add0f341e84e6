"""Chooses for each call between its program and the packed form of that, which skips dead tokens (`autopar.padding`).

The packed form is lowered once, for the first batch that has enough of them. It takes tables and lengths from the host,
and each micro-batch of each data rank runs it at a length of its own.
"""

import warnings
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, fx

from autopar.capture import without_collection
from autopar.capture.request import Key
from autopar.distributed.agreement import digest
from autopar.errors import PlanError
from autopar.frontend.batch_split import data_ranks
from autopar.frontend.dispatch import BoundCall
from autopar.frontend.shape_variants import Bound
from autopar.ir.geometry import Coordinates, Grid
from autopar.ir.layout import placed
from autopar.ir.program import Place
from autopar.ir.storage import locate
from autopar.ops.host import download, upload
from autopar.padding import analyse, is_large, total_flops
from autopar.padding.batches import LiveTokens
from autopar.padding.dealing import sample_sources
from autopar.padding.packing import MaskKey, Packer
from autopar.padding.patterns import Evaluation, Unfit
from autopar.passes.chain import lower
from autopar.planner.strategy import Strategy
from autopar.runtime.executable import Executable, RankProgram, SizedPrograms
from autopar.runtime.joint_order import agenda_of

Sources = dict[Key, Tensor]
_LEAST_SAVING = 1 / 16  # of a step; packing and its tables take a few hundredths
_REMEMBERED = 4096
_SKIPPERS: "WeakKeyDictionary[Executable, _Skipper]" = WeakKeyDictionary()


@dataclass(frozen=True)
class CellGrid(Grid):
    """With further symbols for each rank and micro-batch."""

    cells: Mapping[Coordinates, Mapping[Any, int]] = field(default_factory=dict)

    def of(self, at: Coordinates) -> "CellGrid":
        """One cell's. Another process's rank, whose programs are only shown, gets the lengths of one here."""
        own = self.cells[at] if at in self.cells else next(iter(self.cells.values()))
        return replace(self, symbols={**self.symbols, **own}, cells={at: {}})


class _PackedExecutable(Executable):
    def for_rank(self, rank: int) -> RankProgram:
        return self._ranks.get(rank) or self._ranks.setdefault(rank, _PackedProgram(self, rank))


class _PackedProgram(RankProgram):
    """Its sizes are remembered by micro-batch, since few batches have the same lengths in all."""

    def modules(self, grid: Grid) -> dict[Place, list[tuple[fx.GraphModule, list[Any]]]]:
        """For one micro-batch: the first of this rank's that the grid has a cell for."""
        assert isinstance(grid, CellGrid)
        at = next((each for each in grid.cells if each[:-1] == self.at[:-1]), self.at)
        programs = {place: program for place in self.places if (program := self.executable.program(place))}
        return {place: program.specialise(grid.of(at), at, 1) for place, program in programs.items()}

    def sized(self, grid: Grid) -> SizedPrograms:
        assert isinstance(grid, CellGrid)
        points = [placed(self.at, len(self.at) - 1, index) for index in range(grid.axes[-1].size)]
        keys = tuple([(at, *grid.symbols.values(), *grid.cells[at].values(), grid.batch_sizes) for at in points])
        if len(self._sized) > _REMEMBERED:
            self._sized.clear()
        if keys not in self._sized:
            for at, key in zip(points, keys):
                if key not in self._sized:
                    self._sized[key] = SizedPrograms(self, grid.of(at))
            parts = [self._sized[key] for key in keys]
            joined = self._sized[keys] = copy(parts[0])
            joined.calls = {place: [part.calls[place][0] for part in parts] for place in joined.calls}
            joined.arrivals = {place: [x.arrivals[place][i] for i, x in enumerate(parts)] for place in joined.arrivals}
        return self._sized[keys]


def skip_padding(
    call: BoundCall, sources: Sources, strategy: Strategy, deals: bool = True
) -> tuple[BoundCall, Sources]:
    """The call and its sources for the packed form, or as they are. With `deals`, samples may change places."""
    executable, wanted = call.bound.executable, strategy.skip_padding
    if wanted is False:
        return call, sources
    if executable not in _SKIPPERS:
        _SKIPPERS[executable] = _Skipper(executable, bool(wanted))
    return _SKIPPERS[executable].skip(call, sources, deals)


class _Skipper:
    """For one executable. With `always`, they are skipped however few they are, and however small the step."""

    def __init__(self, executable: Executable, always: bool) -> None:
        self.context, self.flops, self.always = executable.context, total_flops(executable.context), always
        self._packed: dict[bool, Executable | None] = {}

    @cached_property
    def _padding(self) -> Any:
        return analyse(self.context, self.always)

    @cached_property
    def _reordered(self) -> set[Any]:
        return sample_sources(self._padding.liveness.tokens) if self._padding.liveness.batch_axes else set()

    @cached_property
    def _masks(self) -> list[MaskKey]:
        found = (each.attention for each in self._padding.liveness.packed.values())
        return list(dict.fromkeys(MaskKey.of(attention) for attention in found if attention))

    def skip(self, call: BoundCall, sources: Sources, deals: bool) -> tuple[BoundCall, Sources]:
        dense, grid = call.bound
        if not (self.always or self._is_large(call)) or not self._padding.applies(self.always):
            return call, sources
        # These ranks do not vote, and their inputs on a GPU are compared too late to keep unlike lengths apart.
        if self.context.per_rank and call.exchange and call.exchange.peers.late:
            return call, sources
        deals = deals and bool(self._reordered)
        found = self._find(call, sources, deals)
        if found and deals not in self._packed:
            self._packed[deals] = self._packed_form(dense, deals)
        if found is None or (executable := self._packed[deals]) is None:
            return call, sources
        tables = {("input", name): upload(x, executable.graph.device) for name, x in found[0].items()}
        given = {each.name: getattr(grid, each.name) for each in fields(grid) if each.init}
        return call._replace(bound=Bound(executable, CellGrid(**given, cells=found[1]))), sources | tables

    def _is_large(self, call: BoundCall) -> bool:
        """Ranks with lengths of their own must agree on it, so there the longest count."""
        dense, grid = call.bound
        if not call.batch_split.variable_length:
            return is_large(self.context, grid.evaluate(self.flops))
        return is_large(
            self.context, dense.graph.hint(self.flops, dense.captured.shapes.bind(call.batch_split.longest))
        )

    def _find(self, call: BoundCall, sources: Sources, deals: bool) -> tuple[dict[str, Tensor], Any] | None:
        """The tables and the cells' symbols, if all ranks are to run the packed form."""
        (_, liveness, flops, _), grid, mesh = self._padding, call.bound.grid, self.context.mesh
        ranks = [call.exchange.peers.rank] if call.exchange else mesh.process_ids
        places = list(dict.fromkeys(locate(mesh, rank) for rank in ranks))
        points = [placed(at, len(at) - 1, index) for at in places for index in range(grid.axes[-1].size)]
        own = places[0] if call.batch_split.counts is not None and liveness.tokens.batch else None
        read = liveness.known.reader(lambda *key: _on_host(sources[key]), grid, own)
        costs = {sequence: grid.evaluate(each) / max(grid.evaluate(self.flops), 1) for sequence, each in flops.items()}
        live = LiveTokens(liveness, Evaluation(liveness.patterns, read, grid.evaluate), grid, costs, own)
        least = 0.0 if self.always else _LEAST_SAVING

        def tables() -> Any:
            if deals:
                live.deal()
            return live.tables(self._masks, points)

        # With no live token a mean is 0 / 0, and the dense program gives that as eager mode does.
        pays = bool(_if_fit(lambda: live.grow(least) and live.any()))
        found = _if_fit(tables) if pays else None
        if call.exchange is None or self.context.per_rank:
            return found
        # The two forms may order their collectives differently, so all ranks run the same.
        ready = self._agreed(call, live if found else None, own is not None)
        if any(ready) and not all(ready):
            found = found or (None if pays else _if_fit(lambda: live.grow() and tables()))
            ready = self._agreed(call, live if found else None, own is not None)
        return found if all(ready) else None

    def _agreed(self, call: BoundCall, live: LiveTokens | None, own_samples: bool) -> list[bool]:
        """Which ranks have their tables. None has if they differ where they should not: the call's check says why."""
        assert call.exchange is not None
        call.exchange.check()
        votes = call.exchange.peers.post([live is not None, digest(live and live.counts())])().tolist()
        groups, firsts = self._data_ranks if own_samples else [0] * len(votes), dict[int, Any]()
        alike = all(firsts.setdefault(group, vote) == vote for group, vote in zip(groups, votes))
        return [alike and bool(ready) for ready, _ in votes]

    @cached_property
    def _data_ranks(self) -> list[int]:
        return data_ranks(self.context.mesh)

    @without_collection()
    def _packed_form(self, dense: Executable, deals: bool) -> Executable | None:
        """None if it cannot be made, which all ranks find alike."""
        try:
            context = Packer(self._padding.liveness, self._reordered if deals else set()).run()
            lowered = lower(context, replace(dense.lowered.settings, moves_tokens=False))
            captured = replace(dense.captured, graph=context.graph)
            packed = _PackedExecutable(captured, lowered, dense.table, dense.costs, dense.backend)
            packed.variable_length = dense.variable_length and dense.variable_length.again(lowered)
        except Exception as error:  # The dense program is right, and is there already.
            if self.always and not isinstance(error, PlanError):
                raise
            warnings.warn(f"Padding is computed, because its packed form failed to compile: {error}", stacklevel=2)
            return None
        # A data rank that makes calls of its own has told the others what the dense program needs of them.
        passes = [(True, True), (True, False), (False, True)] * self.context.per_rank
        return packed if all(agenda_of(packed, *each) == agenda_of(dense, *each) for each in passes) else None


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.is_cpu else download(tensor)()


def _if_fit(work: Any) -> Any:
    """An input that makes an op fail here, such as an index out of range, is for the dense program to report."""
    try:
        return work()
    except (Unfit, RuntimeError, IndexError):
        return None

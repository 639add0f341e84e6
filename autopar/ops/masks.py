"""An attention mask that is described and not built, and the tiles of the score matrix that cover what it shows.

A query sees a key if `key position - query position` lies in a band and every condition on per-token vectors holds:

    causal, with a window of 4      band (-3, 0)
    causal and padded               band (None, 0), Condition("eq", valid, True)
    packed documents                Condition("le", positions, positions), Condition("eq", documents, documents)

Nothing is assumed of the vectors. Padding with holes, or a document in two pieces, only gives wider tiles with a bias.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import compress, groupby
from typing import Any, NamedTuple

import torch

from autopar.ops import flex_attention
from autopar.ops.attention import additive_mask
from autopar.ops.host import may_use_values, reads_values
from autopar.ops.packed_attention import Documents, documents_of, is_enabled

Tensor = torch.Tensor
Band = tuple[int | None, int | None]  # both ends belong to it; None is no limit
UNARY, ORDERS = ("true", "false"), ("le", "lt", "ge", "gt")
ALL = slice(None)

_FEW_SCORES = 2**16  # in one sample. A kernel call of its own would cost about as much as it could skip.
_FEWEST_QUERIES, _MOST_QUERIES = 32, 768  # of a tile on a CPU, where it is not one document
_FEWEST_KEYS = 1024  # of a part of a tile on a GPU
_KEPT_BIAS, LARGEST_BIAS = 2**20, 2**27  # elements: kept for the next layer; built at once on a GPU
# On a GPU, a tile's calls take as long as so many biased scores, and each of those as so many plain ones.
_CALL_SCORES, _BIASED = 2**23, 4
TILED_SCORES = (
    4 * _CALL_SCORES
)  # in a sample: with more, its own tiles are twice as quick as its part of one biased call
_CACHED_SCORES, _MOST_SCORES = 2**19, 2**25  # of a block whose scores are built: on a CPU if it can be; anywhere


class Condition(NamedTuple):
    """`key <relation> query`, for vectors of shape (samples, tokens), where either size may be 1."""

    relation: str
    key: Tensor
    query: Tensor


class Ranges(NamedTuple):
    """Per sample and query: it sees no key outside `start:stop`, and if `exact`, all of those within."""

    start: Tensor
    stop: Tensor
    exact: Tensor


@dataclass
class Tile:
    """One kernel call. Unless it is `biased`, its queries see all of its keys, or with `causal` the lower triangle."""

    samples: slice
    queries: slice
    keys: slice
    causal: bool = False
    biased: bool = False
    bias: Tensor | None = None
    lead: int = 0  # the keys before the triangle, which all of its queries see
    shift: int = 0  # from a query's index to its position, where a rank holds several runs of them


@dataclass
class Mask:
    """For one rank's queries, whose positions count from 0. `fill` is what is added to a hidden score."""

    shape: Sequence[int]  # samples, heads, queries, keys
    band: Band
    conditions: list[Condition]
    fill: float
    dtype: torch.dtype
    device: torch.device
    tiles: list[Tile] = field(default_factory=list)
    kept: int = 0
    documents: Documents | None = None  # if one flash call can stand for all the tiles
    flex: Any = None  # a `BlockMask`, if one call of flex attention stands for them
    known: list[Condition] = field(default_factory=list)  # the conditions again, if the host has their vectors

    def visible(self, tile: Tile) -> Tensor:
        """The tile's part of the dense mask, with sizes of 1 along which it does not vary."""

        def part(vector: Tensor, tokens: slice) -> Tensor:
            return vector[tile.samples if len(vector) > 1 else ALL, tokens if vector.shape[1] > 1 else ALL]

        terms = [
            getattr(torch, relation)(part(key, tile.keys)[:, None, None], part(query, tile.queries)[:, None, :, None])
            for relation, key, query in self.conditions
        ]
        (lowest, highest), corner = self.band, tile.keys.start - tile.queries.start - tile.shift
        if self.band != (None, None) or not terms:
            size = (1, 1, tile.queries.stop - tile.queries.start, tile.keys.stop - tile.keys.start)
            band = torch.ones(size, dtype=torch.bool, device=self.device)
            band = band if lowest is None else band.triu_(lowest - corner)
            terms.append(band if highest is None else band.tril_(highest - corner))
        return reduce(torch.logical_and, terms)

    def bias(self, tile: Tile) -> Tensor | None:
        if not tile.biased or tile.bias is not None:
            return tile.bias
        bias = additive_mask(self.visible(tile), self.dtype, False, self.fill)
        if bias is not None and self.kept + bias.numel() <= _KEPT_BIAS:
            tile.bias, self.kept = bias, self.kept + bias.numel()
        return bias

    def split(self, tile: Tile, samples: slice, size: int) -> Iterator[Tile]:
        """The tile's queries, `size` at a time, each block with the keys that the band or the triangle leaves it."""
        lowest, highest = (None if end is None or self.fill != -math.inf else end + tile.shift for end in self.band)
        highest = tile.keys.start + tile.lead - tile.queries.start if tile.causal else highest
        biased = tile.biased or tile.causal or tile.bias is not None
        for first in range(tile.queries.start, tile.queries.stop, size):
            last = min(first + size, tile.queries.stop)
            start = tile.keys.start if lowest is None else max(first + lowest, tile.keys.start)
            stop = tile.keys.stop if highest is None else min(last + highest, tile.keys.stop)
            if start < stop:
                yield Tile(samples, slice(first, last), slice(start, stop), biased=biased, shift=tile.shift)

    def parts(self, tile: Tile) -> list[Tile]:
        """The tile's keys as single kernel calls: its lead, and its triangle. CUDA's flash kernel gets squares."""
        if not tile.lead:
            return [tile]
        first, corner = tile.keys.start, tile.keys.start + tile.lead
        size = tile.lead if reads_values(self.device) else max(tile.queries.stop - tile.queries.start, _FEWEST_KEYS)
        leads = (slice(start, min(start + size, corner)) for start in range(first, corner, size))
        triangle = replace(tile, keys=slice(corner, tile.keys.stop), lead=0)
        return [*(Tile(tile.samples, tile.queries, keys) for keys in leads), triangle]

    @cached_property
    def blocks(self) -> list[Tile]:
        """The tiles in parts that are small enough to build their scores. A GPU wants few, and a CPU its cache."""
        blocks: list[Tile] = []
        for tile in self.tiles:
            (first, last, _), keys = tile.samples.indices(self.shape[0]), tile.keys.stop - tile.keys.start
            together, size = last - first, _MOST_SCORES // (self.shape[1] * keys)
            if reads_values(self.device):
                size = max(min(size, max(keys // 4, _FEWEST_QUERIES), 4 * _FEWEST_QUERIES), 1)
                together = max(_CACHED_SCORES // (self.shape[1] * keys * size), 1)
            else:
                size = max(size // together, 1)
            for sample in range(first, last, together):
                blocks += self.split(tile, slice(sample, min(sample + together, last)), size)
        return blocks

    def ranges(self) -> Ranges:
        """In time n log n, and with no wait for the device. A query that sees nothing has a start past its stop."""
        (_, _, queries, keys), (lowest, highest) = self.shape, self.band
        samples = max([1, *(len(vector) for each in self.conditions for vector in each[1:])])
        positions = torch.arange(queries, device=self.device).expand(samples, -1)
        start = (positions + (-queries if lowest is None else lowest)).clamp_(0, keys)
        stop = (positions + (keys if highest is None else highest + 1)).clamp_(0, keys)
        ranges = Ranges(start, stop, torch.ones_like(start, dtype=torch.bool))
        # Positions are in order only within a document, so the equalities go first.
        for relation, key, query in sorted(self.conditions, key=lambda each: each.relation in ORDERS):
            key, query = key.expand(samples, keys).long().contiguous(), query.expand_as(start).long().contiguous()
            ranges = _equal(ranges, key, query) if relation == "eq" else _ordered(ranges, relation, key, query)
        start, stop, exact = ranges
        blind = start >= stop
        if self.fill == -math.inf:
            return Ranges(start.masked_fill(blind, keys), stop.masked_fill(blind, 0), exact | blind)
        # A finite fill hides a key only beside one that is seen. A query that may see none attends to them all.
        unsure = blind | ~exact
        return Ranges(start.masked_fill(unsure, 0), stop.masked_fill(unsure, keys), ~unsure)


def _equal(ranges: Ranges, key: Tensor, query: Tensor) -> Ranges:
    """Narrows each range to the first and the last key that equal the query."""
    values, places = key.sort(stable=True)
    begin, end = torch.searchsorted(values, query), torch.searchsorted(values, query, right=True)
    first, last = places.gather(1, begin.clamp(max=key.shape[1] - 1)), places.gather(1, (end - 1).clamp(min=0))
    stop = ranges.stop.minimum(last + 1).masked_fill_(begin == end, 0)
    return Ranges(ranges.start.maximum(first), stop, ranges.exact & (last + 1 - first == end - begin))


def _ordered(ranges: Ranges, relation: str, key: Tensor, query: Tensor) -> Ranges:
    """Narrows by bisection each range within which the keys never fall."""
    (start, stop, exact), values, count = ranges, key.sort().values, key.shape[1]
    runs = torch.nn.functional.pad((key[:, 1:] < key[:, :-1]).cumsum(1), (1, 0))
    run = runs.gather(1, start.clamp(max=count - 1))
    rising = run == runs.gather(1, (stop - 1).clamp(min=0))
    # Ranks in place of the values, and each run lifted above the last, make one sorted row that cannot overflow.
    lifted = runs * (count + 1) + torch.searchsorted(values, key, right=True)
    sought = run * (count + 1) + torch.searchsorted(values, query, right=relation in ("le", "gt"))
    edge = torch.searchsorted(lifted, sought, right=True)
    if relation in ("le", "lt"):
        return Ranges(start, torch.where(rising, stop.minimum(edge), stop), exact & rising)
    return Ranges(torch.where(rising, start.maximum(edge), start), stop, exact & rising)


def untiled_mask(
    like: Tensor,
    vectors: Sequence[Tensor],
    axes: Sequence[str],
    relations: Sequence[str],
    band: Band,
    fill: float,
    dtype: torch.dtype,
    shape: Sequence[int],
    keys: int,
    on_host: Sequence[Tensor] | None,
) -> Mask:
    """For queries of `shape`. `on_host` has the host's copies of the vectors; `masked_attention` explains the rest."""
    (lowest, highest), queries = band, shape[2]
    band = (
        None if lowest is None or lowest <= 1 - queries else lowest,
        None if highest is None or highest >= keys - 1 else highest,
    )
    mask = Mask((*shape[:3], keys), band, list(_conditions(vectors, axes, relations)), fill, dtype, like.device)
    if on_host is not None:
        known = mask.conditions if on_host is vectors else list(_conditions(on_host, axes, relations))
        needed = [not _is_idle(each) for each in known]
        mask.conditions, mask.known = list(compress(mask.conditions, needed)), list(compress(known, needed))
    return mask


def described_mask(like: Tensor, *description: Any, on_host: Sequence[Tensor] | None = None) -> Mask:
    """With its tiles. It takes what `untiled_mask` does."""
    vectors, _, relations, band, *_, shape, keys = description
    if reads_values(like.device):
        on_host = vectors
    elif not may_use_values():
        on_host = None
    elif on_host is None and shape[2] == keys and (band[1] == 0 or {*relations} & {*ORDERS}):
        on_host = [x.cpu() for x in vectors]  # The mask may be causal, and flash attention is worth a wait.
    mask = untiled_mask(like, *description, on_host)  # type: ignore[call-arg]
    if math.prod(mask.shape):
        mask.tiles = _plain(mask) or (
            _tiles_on_cpu(mask) if reads_values(like.device) else _tiles_on_gpu(mask, shape[3])
        )
    return mask


def _conditions(vectors: Sequence[Tensor], axes: Sequence[str], relations: Sequence[str]) -> Iterator[Condition]:
    by_sample = (x.movedim(names.index("b"), 0) if "b" in names else x[None] for x, names in zip(vectors, axes))
    remaining = zip((x[..., None].flatten(1) for x in by_sample), axes)
    for relation in relations:
        vector, names = next(remaining)
        if relation in UNARY:
            pair = vector.bool(), vector.new_full((1, 1), relation == "true", dtype=torch.bool)
            yield Condition("eq", *(pair if "k" in names else pair[::-1]))
        else:
            yield Condition(relation, vector, next(remaining)[0])


def _is_idle(condition: Condition) -> bool:
    """Whether it is plain to see that it hides nothing, as with a padding vector of ones."""
    relation, key, query = condition
    one_sided = relation == "eq" and 1 in (key.shape[1], query.shape[1])
    return one_sided and bool((key == query).all())


def _plain(mask: Mask) -> list[Tile]:
    """One tile with no bias, if the mask is none or the causal one; and else nothing."""
    (_, _, queries, keys), causal = mask.shape, mask.band == (None, 0)
    plain = not mask.conditions and (mask.band == (None, None) or (causal and queries == keys))
    return [Tile(ALL, slice(0, queries), slice(0, keys), causal)] if plain else []


def _tiles_on_gpu(mask: Mask, width: int) -> list[Tile]:
    """It also notes in `mask` if one call of another kernel can stand for them."""
    (samples, _, queries, keys), tiles = mask.shape, _within_band(mask)
    flex = mask.fill == -math.inf and flex_attention.is_enabled(mask.device, mask.dtype, width)
    if mask.known:
        ranges = start, stop, exact = replace(mask, conditions=mask.known, device=torch.device("cpu")).ranges()
        if queries == keys and (exact & (stop == torch.arange(1, keys + 1, device="cpu"))).all():
            if not start.any():
                return [Tile(ALL, slice(0, queries), slice(0, keys), causal=True)]
            if is_enabled(mask.device, mask.dtype, width):
                mask.documents = documents_of(start, samples, mask.device)
        if not (mask.documents or flex) and math.prod(mask.shape) > 4 * _CALL_SCORES:
            finer = tiles_from_ranges(ranges, mask)
            # The estimate is rough, so several calls must promise twice the speed of one.
            tiles = finer if 2 * sum(_cost(mask, x) for x in finer) < sum(_cost(mask, x) for x in tiles) else tiles
    if flex and not mask.documents:
        mask.flex = flex_attention.block_mask(mask.shape, mask.band, mask.conditions, mask.device)
    return tiles


def _cost(mask: Mask, tile: Tile) -> float:
    """On a GPU, in biased scores."""
    sizes = [len(range(size)[part]) for size, part in zip(mask.shape, (tile.samples, ALL, tile.queries, tile.keys))]
    return _CALL_SCORES * len(mask.parts(tile)) + math.prod(sizes) / (1 if tile.biased else _BIASED)


def _tiles_on_cpu(mask: Mask) -> list[Tile]:
    _, heads, queries, keys = mask.shape
    if heads * queries * keys <= _FEW_SCORES:
        full = Tile(ALL, slice(0, queries), slice(0, keys))
        visible = mask.visible(full)
        full.bias = additive_mask(visible, mask.dtype, queries == keys, mask.fill)
        full.causal = full.bias is None
        return [full]
    return tiles_from_ranges(mask.ranges(), mask)


def tiles_from_ranges(ranges: Ranges, mask: Mask) -> list[Tile]:
    """Tiles that skip what no query sees, from ranges on the host."""
    start, stop, exact = ranges
    alike = (start == start[0]).all(0) & (stop == stop[0]).all(0)
    # A CPU's backward kernel gives each thread one head of one sample, so few heads need the other samples too.
    if alike.all() or (reads_values(mask.device) and 2 * mask.shape[1] < torch.get_num_threads()):
        return list(_sample_tiles(ALL, start.amin(0).tolist(), stop.amax(0).tolist(), (exact.all(0) & alike).tolist()))
    rows = enumerate(zip(start.tolist(), stop.tolist(), exact.tolist()))
    return [tile for sample, row in rows for tile in _sample_tiles(slice(sample, sample + 1), *row)]


def _within_band(mask: Mask) -> list[Tile]:
    """Tiles that depend on sizes alone: just one, unless its bias would be huge."""
    samples, _, queries, keys = mask.shape
    by_key_alone = mask.band == (None, None) and all(each.query.shape[1] == 1 for each in mask.conditions)
    size = queries if by_key_alone else max(LARGEST_BIAS // (samples * keys), 1)
    full = Tile(ALL, slice(0, queries), slice(0, keys), biased=True)
    return [full] if size >= queries else list(mask.split(full, ALL, size))


def _sample_tiles(samples: slice, starts: list[int], stops: list[int], exact: list[bool]) -> Iterator[Tile]:
    """A tile with no bias for each long document. The queries between those go in blocks."""

    def blocks(begin: int, end: int) -> Iterator[Tile]:
        # A block also computes two hidden corners, as wide as it is high.
        widest = max((stop - start for start, stop in zip(starts[begin:end], stops[begin:end])), default=0)
        size = min(max(widest // 4, 2 * _FEWEST_QUERIES), _MOST_QUERIES)
        for first in range(begin, end, size):
            queries = slice(first, min(first + size, end))
            if (start := min(starts[queries])) < (stop := max(stops[queries])):
                yield Tile(samples, queries, slice(start, stop), biased=True)

    covered = last = 0
    for start, run in groupby(starts):
        first, last = last, last + len(list(run))
        if (last - first < _FEWEST_QUERIES and last - first < len(starts)) or not all(exact[first:last]):
            continue
        seen, stop = stops[first:last], stops[last - 1]
        triangle = [*range(seen[0], stop), *[stop] * (len(seen) - (stop - seen[0]))]
        if (rectangle := seen.count(stop) == len(seen)) or seen == triangle:
            yield from blocks(covered, first)
            covered = last
            if start < stop:
                lead = 0 if rectangle else seen[0] - start - 1
                yield Tile(samples, slice(first, last), slice(start, stop), causal=not rectangle, lead=lead)
    yield from blocks(covered, len(starts))

"""The described mask of a rank that holds some runs of the queries, and all keys.

Under a causal mask, with positions 2:4 and 6:8 of 8:

    x x x . . . . .         Each run is one tile: the keys that all of its queries see, and then a triangle.
    x x x x . . . .         Neither needs a bias, and no hidden score is computed outside the triangles.
    x x x x x x x .
    x x x x x x x x
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from autopar.ops.masks import ALL, Band, Mask, tiles_from_ranges, untiled_mask

Tensor = torch.Tensor


def sharded_mask(
    like: Tensor,
    vectors: Sequence[Tensor],
    axes: Sequence[str],
    relations: Sequence[str],
    band: Band,
    fill: float,
    dtype: torch.dtype,
    shape: Sequence[int],
    keys: int,
    runs: Sequence[tuple[int, int]],
    on_host: Sequence[Tensor] | None = None,
) -> Mask:
    """As `described_mask`. Its tiles come from the vectors' values on any device, since a bias would be huge."""
    on_host = [x.cpu() for x in vectors] if on_host is None else on_host
    mask = untiled_mask(like, vectors, axes, relations, band, fill, dtype, shape, keys, on_host)
    mask, offset = replace(mask, band=band), 0
    for start, stop in runs if all(mask.shape) else ():
        own = slice(offset, offset + stop - start)
        conditions = [
            each._replace(query=each.query[:, own if each.query.shape[1] > 1 else ALL]) for each in mask.known
        ]
        moved: Any = tuple(None if limit is None else limit + start for limit in band)
        part = Mask((*shape[:2], stop - start, keys), moved, conditions, fill, dtype, torch.device("cpu"))
        for tile in tiles_from_ranges(part.ranges(), mask):
            queries = slice(tile.queries.start + offset, tile.queries.stop + offset)
            mask.tiles.append(replace(tile, queries=queries, shift=start - offset))
        offset = own.stop
    return mask

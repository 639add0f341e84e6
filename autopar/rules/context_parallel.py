"""The algorithms for attention over a sharded sequence. The cheaper one runs.

    by_heads              an all-to-all gives each rank the full sequence of some heads, and another undoes that
    with_gathered_keys    each rank keeps its queries and gathers all keys; their gradients are reduce-scattered

The first sends less as ranks are added, but there must be heads for all of them. The second works for any number of
ranks, and with grouped queries it sends little. Either calls `kernel`, the op's local form, on the moved tensors.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from autopar.ir.instructions import Bytes, Usage
from autopar.ir.layout import PARTIAL, REPLICATED, Factor, Role, factors_of
from autopar.ir.program import Call, Local
from autopar.rules.rule import Site

HEADS, SEQUENCE = 1, 2
_KEYS = ("key", "value")

Kernel = Callable[[Site], Call]


def _sharding(x: Local, dim: int) -> list[int]:
    """The axes that shard a dimension."""
    return [
        axis for axis, placement in enumerate(x.layout) if placement >= 0 and factors_of(x.dims)[placement][0] == dim
    ]


def with_gathered_keys(kernel: Kernel, causal: bool, site: Site) -> list[Local] | None:
    """The backward pass gathers the keys again, so that no layer's full sequence is saved."""
    query, keys = site.arguments["query"], [site.arguments[name] for name in _KEYS]
    if not query.is_sharded(SEQUENCE):
        return None
    gathered = {x: site.emit.reshard(x, x.instead(SEQUENCE, REPLICATED)) for x in dict.fromkeys(keys)}
    arguments = site.arguments | {name: gathered[x] for name, x in zip(_KEYS, keys)}
    like, usage = list(site.results), None
    if "gradient" in arguments:
        like[1:] = [x.laid_out(x.instead(SEQUENCE, PARTIAL)) for x in like[1:]]
        usage = partial(_backward_usage, [x for x in arguments.values() if isinstance(x, Local)], like)
    call, work = kernel(site._replace(arguments=arguments)), _imbalance(site, query) if causal else 1.0
    made = site.emit.compute(call, *like, kernel=site.op.target, arithmetic=work, inner=usage)
    return [site.emit.reshard(x, result.layout) for x, result in zip(made, site.results)]


def _backward_usage(operands: list[Local], results: list[Local], nbytes: Bytes) -> Usage:
    """The kernel sums the gradients of all keys and values in buffers of its own, of float32 or wider."""
    sums = sum(nbytes(x) * max(4 // x.dtype.itemsize, 1) for x in results[1:])
    return Usage(sum(map(nbytes, operands)), sum(map(nbytes, results)), staging=sums)


def _imbalance(site: Site, query: Local) -> float:
    """The busiest rank's causal work, over the mean. Unless shards are mirrored, the last sees nearly all keys."""
    axes, first = _sharding(query, SEQUENCE), query.dims[SEQUENCE][0]
    if first.mirrored and site.emit.axes[axes[0]].role is Role.CONTEXT:
        return 1.0
    return 2 - 1 / math.prod(site.emit.axes[axis].size for axis in axes)


def by_heads(kernel: Kernel, site: Site) -> list[Local] | None:
    """The backward pass reuses the forward's exchanged tensors, so it moves only the four gradients."""
    query, key = site.arguments["query"], site.arguments["key"]
    axes, heads, key_heads = _sharding(query, SEQUENCE), _local_heads(site, query), _local_heads(site, key)
    if not axes or axes != _sharding(key, SEQUENCE) or heads < 2 or not key_heads:
        return None
    exchange = _Exchange(site, axes, heads, key_heads)
    arguments = {name: exchange.argument(name, argument) for name, argument in site.arguments.items()}
    backward = "gradient" in arguments
    like = [exchange.turned(x, backward and index > 0) for index, x in enumerate(site.results)]
    made = site.emit.compute(kernel(site._replace(arguments=arguments)), *like, kernel=site.op.target, arithmetic=1.0)
    return [exchange.back(x, site.results[index], backward and index > 0) for index, x in enumerate(made)]


def _local_heads(site: Site, x: Local) -> int:
    """How many heads each rank has; 0 unless that is one known number."""
    count, first = 1, len(x.dims[0])
    for index, factor in enumerate(x.dims[HEADS], first):
        parts = math.prod(axis.size for axis, placement in zip(site.emit.axes, x.layout) if placement == index)
        if factor.batch or not isinstance(factor.size, int) or factor.units % parts:
            return 0
        count *= factor.size // parts
    return count


def summed_copies(gradient: torch.Tensor, copies: int) -> torch.Tensor:
    return gradient.unflatten(HEADS, (-1, copies)).sum(HEADS + 1)


class _Exchange:
    """Moves one op's tensors between a sharded sequence and sharded heads.

    It splits the heads that a rank has, so other axes may shard them too. Each unit is one key head with its queries.
    Where there are too few key heads for the ranks, each is copied, and the copies share its queries out.
    """

    def __init__(self, site: Site, axes: list[int], heads: int, key_heads: int) -> None:
        self.emit, self.axes = site.emit, axes
        ranks, group = math.prod(site.emit.axes[axis].size for axis in axes), heads // key_heads
        options = (copies for copies in range(1, group + 1) if group % copies == 0)
        self.copies = min(options, key=lambda copies: -(-key_heads * copies // ranks) * (group // copies))
        self.units, self.group = key_heads * self.copies, group // self.copies

    def regrouped(self, x: Local, is_key: bool) -> Local:
        """`x` with these factors of heads: one for each axis that shards them now, the units, and the group."""
        others, first = _sharding(x, HEADS), len(x.dims[0])
        sizes = [*(self.emit.axes[axis].size for axis in others), self.units, 1 if is_key else self.group]
        added = len(sizes) - len(x.dims[HEADS])
        layout = tuple(
            first + others.index(axis) if axis in others else placement + added * (placement >= first)
            for axis, placement in enumerate(x.layout)
        )
        return Local(x.value, (x.dims[0], tuple(map(Factor, sizes)), *x.dims[SEQUENCE:]), layout, x.dtype)

    def turned(self, x: Local, is_key: bool) -> Local:
        """The same with the units sharded, and not the sequence."""
        x = self.regrouped(x, is_key)
        return x.laid_out(self._with(x, len(x.dims[0]) + len(x.dims[HEADS]) - 2))

    def _with(self, x: Local, placement: int) -> tuple[int, ...]:
        return tuple(placement if axis in self.axes else own for axis, own in enumerate(x.layout))

    def _once(self, x: Local, like: Local, make: Callable[[], Local]) -> Local:
        return self.emit.once((x.value, like.dims, like.layout), make)

    def argument(self, name: str, x: Any) -> Any:
        if name == "vectors":
            return [self._gathered(vector) for vector in x]
        if not isinstance(x, Local) or name == "columns":
            return x
        if name == "mask" and x.value.shape[HEADS] == 1:
            return self._gathered(x)
        is_key = name in _KEYS
        return self._once(x, self.turned(x, is_key), partial(self._there, x, is_key))

    def _gathered(self, x: Local) -> Local:
        like = x.laid_out(self._with(x, REPLICATED))
        return self._once(x, like, partial(self.emit.reshard, x, like.layout))

    def _there(self, x: Local, is_key: bool) -> Local:
        copied = is_key and self.copies > 1
        call = Call(torch.repeat_interleave, (x, self.copies, HEADS)) if copied else _alias(x)
        (regrouped,) = self.emit.compute(call, self.regrouped(x, is_key))
        return self.emit.reshard(regrouped, self.turned(x, is_key).layout)

    def back(self, made: Local, result: Local, is_key: bool) -> Local:
        self._once(result, made, lambda: made)
        x = self.emit.reshard(made, self.regrouped(result, is_key).layout)
        call = Call(summed_copies, (x, self.copies)) if is_key and self.copies > 1 else _alias(x)
        return self.emit.compute(call, result)[0]


def _alias(x: Local) -> Call:
    return Call(torch.ops.aten.alias.default, (x,))

"""Which rows go to which expert. A *pair* is a token with one of the k experts that it chose.

    experts = [[2, 0], [0, 1]]      pairs 0 to 3, in token order
    order   = [1, 2, 3, 0]          sorted by expert;  ends = [2, 3, 4]

A rank that holds some of the experts keeps only their pairs. Under `ep` a token first travels, once, to each rank that
holds any of its experts, and that rank returns the sum of their results.
"""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


class Copies:
    """Row `i` of a result is a copy of row `index[i]` of `count` rows. `total` is the transpose of that."""

    def __init__(self, index: Tensor, count: int) -> None:
        self.index, self.count = index, count

    def of(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.index)

    @cached_property
    def _bags(self) -> tuple[Tensor, Tensor]:
        originals, copies = self.index.sort(stable=True)
        return copies, torch.searchsorted(originals, torch.arange(self.count, device=copies.device))

    def total(self, rows: Tensor) -> Tensor:
        """Adds in a fixed order, which `index_add` on a GPU does not: replicas must not differ."""
        if not (rows.is_floating_point() and rows.numel()):
            return rows.new_zeros(self.count, *rows.shape[1:]).index_add_(0, self.index, rows)
        copies, starts = self._bags
        return F.embedding_bag(copies, rows.flatten(1), starts, mode="sum").view(self.count, *rows.shape[1:])


class Route:
    """The pairs of the `count` experts from `first` on, sorted by expert. `pairs` is their number, if that is known."""

    def __init__(self, experts: Tensor, first: int, count: int, pairs: int | None = None) -> None:
        (self.length, self.k), self.count = experts.shape, count
        own = experts.flatten().long() - first
        if pairs != own.numel():
            own = own.where(own >= 0, count)
        own, order = own.sort(stable=True)
        self.ends = torch.searchsorted(own, torch.arange(1, count + 1, device=own.device), out_int32=True)
        self.pairs = sum(self.sizes) if pairs is None else pairs
        self.order, self.experts = order[: self.pairs], Copies(own[: self.pairs], count)
        self.tokens = Copies(self.order // self.k, self.length)

    @cached_property
    def sizes(self) -> list[int]:
        """Each expert's number of rows. Reading them waits for the device."""
        ends = self.ends.tolist()
        return [end - start for start, end in zip([0, *ends], ends)]


class Dispatch:
    """The tokens that a rank sends to each member of `ep`, each of which holds `share` experts."""

    sent: list[int]  # how many tokens, by member
    received: list[int]
    tokens: Copies  # those that are sent, member by member

    def __init__(self, experts: Tensor, share: int, members: int) -> None:
        owners = experts.long() // share
        self._pairs = owners.new_zeros(len(experts), members).scatter_add_(1, owners, torch.ones_like(owners))
        self.counts = torch.stack([self._pairs.count_nonzero(0), self._pairs.sum(0)], 1)  # tokens and pairs, by member

    def settle(self, theirs: Tensor) -> int:
        """Takes the others' `counts` for this rank, and returns how many pairs will arrive. The one wait of a layer."""
        self.sent, _, self.received, pairs = torch.cat([self.counts, theirs], 1).t().tolist()
        length = len(self._pairs)
        self.tokens = Copies(torch.nonzero_static(self._pairs.t(), size=sum(self.sent))[:, 1].contiguous(), length)
        del self._pairs
        return sum(pairs)


def check_range(experts: Tensor, count: int) -> None:
    aten._assert_async.msg(((experts >= 0) & (experts < count)).all(), f"An expert's index is not in 0 to {count - 1}.")


def route_all(experts: Tensor, count: int) -> Route:
    check_range(experts, count)
    return Route(experts, 0, count, experts.numel())


def route_own(experts: Tensor, count: int, first: int, shard: tuple[int, ...]) -> Route:
    """For a rank that has all tokens, and a shard of this shape of the experts' weights."""
    check_range(experts, count)
    return Route(experts, first, shard[0])


# A token's row is either shared by its pairs, or holds theirs side by side.


def side_by_side(pairs: Tensor, k: int) -> Tensor:
    return pairs.unflatten(0, (-1, k)) if len(pairs) else pairs.new_empty(0, k, *pairs.shape[1:])


def sort_rows(tokens: Tensor, route: Route, shared: bool) -> Tensor:
    return route.tokens.of(tokens) if shared else tokens.flatten(0, 1).index_select(0, route.order)


def unsort_rows(rows: Tensor, route: Route, summed: bool) -> Tensor:
    """Pairs that the route lacks count as zeros."""
    if summed:
        return route.tokens.total(rows)
    shape = route.length * route.k, *rows.shape[1:]
    pairs = rows.new_empty(shape) if route.pairs == shape[0] else rows.new_zeros(shape)
    return side_by_side(pairs.index_copy_(0, route.order, rows), route.k)


def pack_tokens(tokens: Tensor, dispatch: Dispatch) -> Tensor:
    return dispatch.tokens.of(tokens)


def sum_returned(rows: Tensor, dispatch: Dispatch) -> Tensor:
    return dispatch.tokens.total(rows)


def sorted_shape(shape: tuple[int, ...], route: Route) -> tuple[int, ...]:
    return route.pairs, *shape[1:]

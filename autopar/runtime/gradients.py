"""A rank's gradients: accumulated in place in their buckets, each of which is reduced as soon as it is complete.

Under `reduce_every="microbatch"` a bucket is complete once for each micro-batch. It is then reduce-scattered and freed,
and only this rank's shards are summed over the micro-batches.

The finished gradients are views of the buckets. On a CPU a bucket's memory serves the model's next step too, whatever
its shapes, unless someone still holds a view of it.
"""

import math
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch import Tensor

from autopar.distributed.communicator import Communicator, Pending, then
from autopar.distributed.resharding import offsets_of, scatter, views_of
from autopar.ir.geometry import Coordinates
from autopar.ir.layout import REPLICATED
from autopar.ir.storage import Storage
from autopar.ops.experts import outer_into
from autopar.ops.matmul import matmul_into
from autopar.ops.routing import Route
from autopar.passes.lowered import HELD_SHARE, KEEPS_BUCKETS, REDUCTIONS_IN_FLIGHT, THIN_SHARE, Bucket
from autopar.runtime.gathering import packings
from autopar.torch_private import storage_users

FlatViews = tuple[Tensor, list[Tensor]]  # flat, and views of it
Kept = dict[Hashable, tuple[Tensor, int]]  # a rank's buckets from its last step, each with its own count of users


class Buckets:
    """What all steps share: each bucket's shapes, and how it is packed."""

    def __init__(
        self,
        buckets: Sequence[Bucket],
        storage: Mapping[str, Storage],
        at: Coordinates,
        axis_names: Sequence[str],
        device: torch.device,
    ) -> None:
        self.buckets, self.axis_names, self.device = buckets, axis_names, device
        self.bucket_of = {name: index for index, bucket in enumerate(buckets) for name in bucket.names}
        self.packings = [packings([storage[name] for name in b.names], b.scattered[::-1], at) for b in buckets]
        self.shapes = [[_unscattered(storage[name], b.scattered, at) for name in b.names] for b in buckets]
        self.offsets = [offsets_of(list(map(math.prod, shapes))) for shapes in self.shapes]
        self.periods = [b.contributions // b.rounds for b in buckets]  # the terms between two reductions
        # Equal for the buckets of other programs that can use the same memory. A new plan may shard them anew.
        self.keys = [(b.names, b.dtype, b.scattered, *shapes) for b, shapes in zip(buckets, self.shapes)]


def _unscattered(storage: Storage, axes: Sequence[int], at: Coordinates) -> tuple[int, ...]:
    layout = tuple(REPLICATED if axis in axes else placement for axis, placement in enumerate(storage.layout))
    return storage.grid.local_shape(storage.dims, layout, at)


class GradientAccumulator:
    """Sums one step's gradients into the buckets."""

    def __init__(self, fixed: Buckets, communicator: Communicator, kept: Kept) -> None:
        self.fixed, self.communicator, self._kept = fixed, communicator, kept
        self._keeps = fixed.device.type in KEEPS_BUCKETS
        for key in kept.keys() - fixed.keys if fixed.keys else ():
            del kept[key]
        self._memory: dict[int, FlatViews] = {}
        self._slots: dict[str, Tensor] = {}
        self._written: set[str] = set()
        self._held: dict[str, list[tuple[Tensor, Tensor]]] = {}
        self._missing = [bucket.contributions for bucket in fixed.buckets]
        self._reducing: deque[Callable[[], None]] = deque()
        self._shards: dict[int, FlatViews | None] = {}  # of the buckets with more rounds to come: their sums so far

    def keep_buckets_in(self, kept: Kept) -> None:
        """On any device, takes the buckets from `kept`, and leaves new ones there."""
        self._kept, self._keeps = kept, True

    def add(self, name: str, term: Tensor) -> None:
        slot, first = self._slot(name)
        slot.copy_(term) if first else slot.add_(term)
        self._arrived(name)

    def add_scaled(self, name: str, term: Tensor, factor: Tensor) -> None:
        slot, first = self._slot(name)
        torch.mul(term, factor, out=slot) if first else slot.addcmul_(term, factor)
        self._arrived(name)

    def add_experts(self, name: str, left: Tensor, right: Tensor, route: Route) -> None:
        outer_into(left, right, route, *self._slot(name))
        self._arrived(name)

    def add_rows(self, name: str, rows: Tensor, indices: Tensor, padding: int) -> None:
        """An embedding's gradient, added row by row with no dense term between."""
        slot, first = self._slot(name)
        indices, rows = indices.reshape(-1).long(), rows.reshape(indices.numel(), slot.shape[1])
        rows = rows.to(slot.dtype)
        if padding >= 0:
            rows = rows.masked_fill((indices == padding).unsqueeze(1), 0)
        slot = slot.zero_() if first else slot
        # On each device, the kernel that adds in a fixed order: replicas must not differ.
        slot.index_put_((indices,), rows, accumulate=True) if slot.is_cuda else slot.index_add_(0, indices, rows)
        self._arrived(name)

    def add_matmul(self, name: str, left: Tensor, right: Tensor, transposed: bool) -> None:
        """Adds `left @ right`. Thin matmuls wait, since one over several micro-batches writes the gradient once."""
        if transposed:
            left, right = right.t(), left.t()
        index, held = self.fixed.bucket_of[name], self._held.setdefault(name, [])
        held.append((left, right))
        share = (left.numel() + right.numel()) / max(left.shape[0] * right.shape[1], 1)
        alone = self.fixed.periods[index] < 2 * len(self.fixed.buckets[index].names)
        if alone or share > THIN_SHARE or share * len(held) > HELD_SHARE:
            self._multiply(name)
        self._arrived(name)

    def free_full_gradients(self) -> None:
        """Waits for earlier micro-batches' reductions, so that a forward pass does not hold their buckets too."""
        while self._shards and self._reducing:
            self._reducing.popleft()()

    def finish(self) -> dict[str, Tensor]:
        """This rank's sums, in their stored layouts."""
        for name in list(self._held):
            self._multiply(name)
        while self._reducing:
            self._reducing.popleft()()
        slots, self._slots, self._memory = self._slots, {}, {}
        return slots

    def _multiply(self, name: str) -> None:
        lefts, rights = zip(*self._held.pop(name))
        if len(lefts) > 1:
            lefts, rights = (torch.cat([left.t() for left in lefts]).t(),), (torch.cat(rights),)
        matmul_into(lefts[0], rights[0], *self._slot(name))

    def _slot(self, name: str) -> tuple[Tensor, bool]:
        if name in self._written:
            return self._slots[name], False
        if name not in self._slots:
            index = self.fixed.bucket_of[name]
            bucket, offsets = self.fixed.buckets[index], self.fixed.offsets[index]
            # Under ZeRO a rank keeps no full gradient between steps.
            flat = self._flat(index, offsets[-1], keep=not bucket.scattered)
            self._memory[index] = flat, views_of(flat, offsets, self.fixed.shapes[index])
            self._slots.update(zip(bucket.names, self._memory[index][1]))
        self._written.add(name)
        return self._slots[name], True

    def _flat(self, index: int, length: int, keep: bool) -> Tensor:
        key, keep = self.fixed.keys[index], keep and self._keeps
        flat, users = self._kept.get(key, (None, 0)) if keep else (None, 0)
        if flat is None or storage_users(flat) != users:
            flat = torch.empty(length, dtype=self.fixed.buckets[index].dtype, device=self.fixed.device)
            if keep:
                self._kept[key] = flat, storage_users(flat)
        return flat

    def _arrived(self, name: str) -> None:
        index = self.fixed.bucket_of[name]
        self._missing[index] -= 1
        bucket = self.fixed.buckets[index]
        if not self._missing[index] % self.fixed.periods[index] and (bucket.scattered or bucket.reduced):
            self.reduce(index, last=not self._missing[index])

    def reduce(self, index: int, last: bool) -> None:
        """Starts to sum a bucket over the ranks. Unless this round is the `last`, more terms may follow."""
        bucket = self.fixed.buckets[index]
        for each in bucket.names:
            if each in self._held:
                self._multiply(each)
        for each in bucket.names:
            if each not in self._written:  # its terms come in a later round, or from other data ranks
                self._slot(each)[0].zero_()
        if bucket.scattered and len(self._reducing) >= REDUCTIONS_IN_FLIGHT:
            self._reducing.popleft()()
        first = (*bucket.scattered, *bucket.reduced)[0]
        pending = self._along(index, first, self._memory.pop(index))
        for each in bucket.names:  # once they are packed, the full gradients can go
            del self._slots[each]
        self._written.difference_update(bucket.names)
        if not last:
            self._shards.setdefault(index, None)

        def complete() -> None:
            memory = pending()
            for axis in bucket.scattered[1:]:
                memory = self._along(index, axis, memory)()
            if earlier := self._shards.get(index):
                earlier[0].add_(memory[0])
                memory = earlier
            if not last:
                self._shards[index] = memory
                return
            self._shards.pop(index, None)
            for axis in bucket.reduced[0 if bucket.scattered else 1 :]:
                memory = self._along(index, axis, memory)()
            self._slots.update(zip(bucket.names, memory[1]))

        self._reducing.append(complete)

    def _along(self, index: int, axis: int, memory: FlatViews) -> Pending[FlatViews]:
        bucket, dim = self.fixed.buckets[index], self.fixed.axis_names[axis]
        if axis in bucket.reduced:
            return then(self.communicator.all_reduce(memory[0], dim, "sum"), memory)
        packing = self.fixed.packings[index][axis]
        row = self._flat(index, packing.width, keep=axis == bucket.scattered[-1] and not self._shards.get(index))
        pending = scatter(self.communicator, dim, packing, memory[1], row)
        return lambda: (row, pending())

"""A rank's gradients: accumulated in place in their buckets, each of which is reduced as soon as it is complete.

The finished gradients are views of the buckets. A bucket's memory serves the next step too, unless someone still holds
a view of it.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch import Tensor

from autopar.ir.geometry import Coordinates
from autopar.ir.layout import REPLICATED
from autopar.ir.storage import Storage
from autopar.passes.lowered import HELD_SHARE, REDUCTIONS_IN_FLIGHT, THIN_SHARE, Bucket
from autopar.runtime.communicator import Communicator, Pending, then
from autopar.runtime.gathering import cuts
from autopar.runtime.kernels import product_into
from autopar.runtime.resharding import scatter
from autopar.torch_private import storage_users

_ALIGNMENT = 32  # elements. A kernel's rounding can depend on its output's address, and replicas must not differ.

Memory = tuple[Tensor, list[Tensor]]  # flat, and views of it


class Buckets:
    """The fixed part: each bucket's shapes and cuts, and its memory."""

    def __init__(
        self,
        buckets: Sequence[Bucket],
        storage: Mapping[str, Storage],
        at: Coordinates,
        axis_names: Sequence[str],
        device: torch.device,
    ) -> None:
        self.buckets, self.axis_names, self.at, self.device = buckets, axis_names, at, device
        self.bucket_of = {name: index for index, bucket in enumerate(buckets) for name in bucket.names}
        self.splits = {name: cuts(storage[name], b.scattered[::-1], at) for b in buckets for name in b.names}
        self.shapes = [[_unscattered(storage[name], b.scattered, at) for name in b.names] for b in buckets]
        self._kept: dict[Hashable, tuple[Tensor, int]] = {}

    def memory(self, key: Hashable, shapes: Sequence[Sequence[int]], dtype: torch.dtype, keep: bool) -> Memory:
        sizes = [math.prod(shape) for shape in shapes]
        starts = [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]
        flat, users = self._kept.get(key, (None, 0))
        if flat is None or storage_users(flat) != users:
            flat = torch.empty(starts[-1], dtype=dtype, device=self.device)
            if keep:
                self._kept[key] = flat, storage_users(flat)
        return flat, [flat.narrow(0, start, size).view(shape) for start, size, shape in zip(starts, sizes, shapes)]


def _unscattered(storage: Storage, axes: Sequence[int], at: Coordinates) -> tuple[int, ...]:
    layout = tuple(REPLICATED if axis in axes else placement for axis, placement in enumerate(storage.layout))
    return storage.grid.local_shape(storage.dims, layout, at)


class Gradients:
    """One step's accumulation."""

    def __init__(self, fixed: Buckets, communicator: Communicator) -> None:
        self.fixed, self.communicator = fixed, communicator
        self._memory: dict[int, Memory] = {}
        self._slots: dict[str, Tensor] = {}
        self._written: set[str] = set()
        self._held: dict[str, list[tuple[Tensor, Tensor]]] = {}
        self._missing = [bucket.contributions for bucket in fixed.buckets]
        self._reducing: deque[Callable[[], None]] = deque()

    def add(self, name: str, term: Tensor) -> None:
        slot, first = self._slot(name)
        slot.copy_(term) if first else slot.add_(term)
        self._arrived(name)

    def add_rows(self, name: str, rows: Tensor, indices: Tensor, padding: int) -> None:
        """An embedding's gradient, added row by row with no dense term between."""
        slot, first = self._slot(name)
        indices, rows = indices.reshape(-1), rows.reshape(indices.numel(), slot.shape[1])
        if padding >= 0:
            rows = rows.masked_fill((indices == padding).unsqueeze(1), 0)
        slot = slot.zero_() if first else slot
        # On each device, the kernel that adds in a fixed order: replicas must not differ.
        slot.index_put_((indices.long(),), rows, accumulate=True) if slot.is_cuda else slot.index_add_(
            0, indices.long(), rows
        )
        self._arrived(name)

    def add_product(self, name: str, left: Tensor, right: Tensor, transposed: bool) -> None:
        """Thin products wait for one another, since one over several micro-batches writes the gradient once."""
        if transposed:
            left, right = right.t(), left.t()
        bucket, held = self.fixed.buckets[self.fixed.bucket_of[name]], self._held.setdefault(name, [])
        held.append((left, right))
        share = (left.numel() + right.numel()) / max(left.shape[0] * right.shape[1], 1)
        if bucket.contributions < 2 * len(bucket.names) or share > THIN_SHARE or share * len(held) > HELD_SHARE:
            self._multiply(name)
        self._arrived(name)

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
        product_into(lefts[0], rights[0], *self._slot(name))

    def _slot(self, name: str) -> tuple[Tensor, bool]:
        if name in self._written:
            return self._slots[name], False
        if name not in self._slots:
            index = self.fixed.bucket_of[name]
            bucket, shapes = self.fixed.buckets[index], self.fixed.shapes[index]
            # Under ZeRO a rank keeps no whole gradient between steps.
            self._memory[index] = self.fixed.memory(index, shapes, bucket.dtype, keep=not bucket.scattered)
            self._slots.update(zip(bucket.names, self._memory[index][1]))
        self._written.add(name)
        return self._slots[name], True

    def _arrived(self, name: str) -> None:
        index = self.fixed.bucket_of[name]
        self._missing[index] -= 1
        bucket = self.fixed.buckets[index]
        if self._missing[index] or not (bucket.scattered or bucket.reduced):
            return
        for waiting in (name for name in bucket.names if name in self._held):
            self._multiply(waiting)
        if bucket.scattered and len(self._reducing) >= REDUCTIONS_IN_FLIGHT:
            self._reducing.popleft()()
        first, *rest = (*bucket.scattered, *bucket.reduced)
        pending = self._along(index, first, self._memory.pop(index))

        def complete() -> None:
            memory = pending()
            for axis in rest:
                memory = self._along(index, axis, memory)()
            self._slots.update(zip(bucket.names, memory[1]))

        self._reducing.append(complete)

    def _along(self, index: int, axis: int, memory: Memory) -> Pending[Memory]:
        bucket, dim, member = self.fixed.buckets[index], self.fixed.axis_names[axis], self.fixed.at[axis]
        if axis in bucket.reduced:
            return then(self.communicator.all_reduce(memory[0], dim, "sum"), memory)
        splits = [self.fixed.splits[name][axis] for name in bucket.names]
        shapes = [split.shape(slot.shape, member) for split, slot in zip(splits, memory[1])]
        mine = self.fixed.memory((index, axis), shapes, bucket.dtype, keep=axis == bucket.scattered[-1])
        return then(scatter(self.communicator, dim, member, splits, memory[1], mine[1]), mine)

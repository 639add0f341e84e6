"""A rank's gradients: accumulated in place in their buckets, each of which is reduced as soon as it is complete.

The finished gradients are views of the buckets. A bucket's memory serves the next step too, unless someone still holds
a view of it.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from autopar.ir.geometry import Coordinates
from autopar.ir.layout import REPLICATED
from autopar.ir.storage import Storage
from autopar.passes.lowered import Bucket
from autopar.runtime.communicator import Communicator, Pending
from autopar.runtime.gathering import cuts
from autopar.torch_private import storage_users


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
        self.shapes = []
        for bucket in buckets:
            stored = [storage[name] for name in bucket.names]
            layouts = [
                tuple(REPLICATED if i in bucket.scattered else p for i, p in enumerate(s.layout)) for s in stored
            ]
            self.shapes.append([s.grid.local_shape(s.dims, layout, at) for s, layout in zip(stored, layouts)])
        self._kept: dict[int, tuple[Tensor, int]] = {}

    def buffer(self, index: int) -> Tensor:
        if index in self._kept:
            flat, users = self._kept[index]
            if storage_users(flat) == users:
                return flat
        bucket = self.buckets[index]
        flat = torch.empty(sum(map(math.prod, self.shapes[index])), dtype=bucket.dtype, device=self.device)
        if not bucket.scattered:  # under ZeRO a rank keeps no whole gradient between steps
            self._kept[index] = flat, storage_users(flat)
        return flat


def _views(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    return [piece.view(shape) for piece, shape in zip(flat.split([math.prod(shape) for shape in shapes]), shapes)]


class Gradients:
    """One step's accumulation."""

    def __init__(self, fixed: Buckets, communicator: Communicator) -> None:
        self.fixed, self.communicator = fixed, communicator
        self._slots: dict[str, Tensor] = {}
        self._flat: dict[int, Tensor] = {}
        self._written: set[str] = set()
        self._missing = [bucket.contributions for bucket in fixed.buckets]
        self._reducing: list[Callable[[], None]] = []
        self._done: dict[str, Tensor] = {}

    def add(self, name: str, term: Tensor) -> None:
        slot, first = self._slot(name)
        slot.copy_(term) if first else slot.add_(term)
        self._arrived(name)

    def add_product(self, name: str, left: Tensor, right: Tensor, transposed: bool) -> None:
        slot, first = self._slot(name)
        if transposed:
            left, right = right.t(), left.t()
        torch.mm(left, right, out=slot) if first else slot.addmm_(left, right)
        self._arrived(name)

    def finish(self) -> dict[str, Tensor]:
        """This rank's sums, in their stored layouts."""
        while self._reducing:
            self._reducing.pop(0)()
        return self._done

    def _slot(self, name: str) -> tuple[Tensor, bool]:
        if name in self._written:
            return self._slots[name], False
        if name not in self._slots:
            index = self.fixed.bucket_of[name]
            flat = self._flat[index] = self.fixed.buffer(index)
            self._slots.update(zip(self.fixed.buckets[index].names, _views(flat, self.fixed.shapes[index])))
        self._written.add(name)
        return self._slots[name], True

    def _arrived(self, name: str) -> None:
        index = self.fixed.bucket_of[name]
        self._missing[index] -= 1
        if not self._missing[index]:
            bucket = self.fixed.buckets[index]
            if bucket.scattered and len(self._reducing) > 1:
                self._reducing.pop(0)()  # lets go of its whole gradients
            self._reducing.append(
                self._reduce(bucket, self._flat.pop(index), [self._slots.pop(n) for n in bucket.names])
            )

    def _reduce(self, bucket: Bucket, flat: Tensor, slots: list[Tensor]) -> Callable[[], None]:
        """Starts the first of the bucket's collectives; the function returned runs the rest."""
        axes = [*bucket.scattered, *bucket.reduced]
        pending = self._along(bucket, axes[0], flat, slots) if axes else lambda: (flat, slots)

        def complete() -> None:
            result = pending()
            for axis in axes[1:]:
                result = self._along(bucket, axis, *result)()
            self._done.update(zip(bucket.names, result[1]))

        return complete

    def _along(
        self, bucket: Bucket, axis: int, flat: Tensor, slots: list[Tensor]
    ) -> Pending[tuple[Tensor, list[Tensor]]]:
        dim = self.fixed.axis_names[axis]
        if axis in bucket.reduced:
            reduced = self.communicator.all_reduce(flat, dim, "sum")
            return lambda: (reduced(), slots)
        splits = [self.fixed.splits[name][axis] for name in bucket.names]
        parts = [
            torch.cat([split.take(slot, member).reshape(-1) for split, slot in zip(splits, slots)])
            for member in range(len(splits[0].members))
        ]
        shapes = [split.shape(slot.shape, self.fixed.at[axis]) for split, slot in zip(splits, slots)]
        scattered = self.communicator.reduce_scatter(parts, dim)
        return lambda: ((mine := scattered()), _views(mine, shapes))

"""What the executor asks of the ranks around it. Real and fake meshes differ in this alone.

Every call starts at once and returns a function that waits for it. A call may also block until its other ends have
come, as under NCCL it can, so all ranks must make theirs in one order.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Pending = Callable[[], T]
Sizes = tuple[list[int], list[int]]

REDUCERS: dict[str, Callable[..., Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


class Communicator(Protocol):
    """`dim` names a mesh dimension. Members, roots and peers are indices along it. Tensors are contiguous."""

    rank: int

    def all_reduce(self, tensor: Tensor, dim: str, reduction: str) -> Pending[Tensor]:
        """In place; the reduction is "sum", "max" or "min"."""

    def all_gather(self, row: Tensor, rows: Tensor, dim: str) -> Pending[object]:
        """`rows[member]` gets that member's `row`, which may be that very memory."""

    def reduce_scatter(self, rows: Tensor, row: Tensor, dim: str) -> Pending[object]:
        """A member's `row` gets the sum of everyone's `rows[member]`."""

    def all_to_all(self, sent: Tensor, rows: Tensor, dim: str) -> Pending[object]:
        """`sent[member]` goes to that member, and `rows[member]` comes from it."""

    def exchange(self, sent: Tensor, into: Tensor, sizes: Sizes, dim: str) -> Pending[object]:
        """An all-to-all of unequal parts, end to end. `sizes` has their lengths in `sent`, and then those in `into`."""

    def broadcast(self, tensor: Tensor, dim: str, root: int) -> Pending[Tensor]: ...

    def send(self, tensor: Tensor, peer: int) -> Pending[object]:
        """Along the pipeline. Each ordered pair of ranks is one channel, on which messages match in order."""

    def receive(self, tensor: Tensor, peer: int) -> Pending[Tensor]: ...


def then(pending: Pending[object], result: T) -> Pending[T]:
    def wait() -> T:
        pending()
        return result

    return wait

"""What the executor asks of the ranks around it. Real and fake meshes differ in this alone.

Every call starts at once and returns a function that waits for it.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Pending = Callable[[], T]
Blocks = Sequence[Tensor]  # of one type and any strides; they travel together, so that a bucket is one call

REDUCERS: dict[str, Callable[..., Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


class Communicator(Protocol):
    """`dim` names a mesh dimension. Members, roots and peers are indices along it."""

    rank: int

    def all_reduce(self, tensor: Tensor, dim: str, reduction: str) -> Pending[Tensor]:
        """In place, on a contiguous tensor; the reduction is "sum", "max" or "min"."""

    def all_gather(self, sent: Blocks, into: Sequence[Blocks], dim: str) -> Pending[object]:
        """`into[member]` gets that member's `sent`."""

    def reduce_scatter(self, sent: Sequence[Blocks], into: Blocks, dim: str) -> Pending[object]:
        """A member's `into` gets the sum of everyone's `sent[member]`."""

    def all_to_all(self, sent: Sequence[Blocks], into: Sequence[Blocks], dim: str, like: Tensor) -> Pending[object]:
        """`sent[member]` goes to that member, and `into[member]` comes from it. `like` has their type."""

    def broadcast(self, tensor: Tensor, dim: str, root: int) -> Pending[Tensor]: ...

    def send(self, tensor: Tensor, peer: int) -> Pending[object]:
        """Along the pipeline. Each ordered pair of ranks is one channel, on which messages match in order."""

    def receive(self, tensor: Tensor, peer: int) -> Pending[Tensor]: ...


def then(pending: Pending[object], result: T) -> Pending[T]:
    def wait() -> T:
        pending()
        return result

    return wait

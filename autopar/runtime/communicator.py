"""What the executor asks of the ranks around it. Real and fake meshes differ in this alone.

Every call starts at once and returns a function that waits for it and gives its result.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from torch import Tensor

T = TypeVar("T")
Pending = Callable[[], T]


class Communicator(Protocol):
    """`dim` names a mesh dimension. Members, roots and peers are indices along it; parts are flat and contiguous."""

    rank: int

    def all_reduce(self, tensor: Tensor, dim: str, reduction: str) -> Pending[Tensor]:
        """In place; the reduction is "sum", "max" or "min"."""

    def all_gather(self, part: Tensor, dim: str, counts: Sequence[int]) -> Pending[Sequence[Tensor]]: ...

    def reduce_scatter(self, parts: Sequence[Tensor], dim: str) -> Pending[Tensor]: ...

    def all_to_all(self, parts: Sequence[Tensor], dim: str, counts: Sequence[int]) -> Pending[Sequence[Tensor]]:
        """`counts` are the sizes of what arrives."""

    def broadcast(self, tensor: Tensor, dim: str, root: int) -> Pending[Tensor]: ...

    def send(self, tensor: Tensor, peer: int) -> Pending[object]:
        """Along the pipeline. Each ordered pair of ranks is one channel, on which messages match in order."""

    def receive(self, tensor: Tensor, peer: int) -> Pending[Tensor]: ...

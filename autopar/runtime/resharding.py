"""Changes the layouts of several tensors in one collective, reading and writing each block where it lies."""

from collections.abc import Sequence

from torch import Tensor

from autopar.ir.geometry import Split
from autopar.runtime.communicator import Communicator, Pending, then


def _blocks(split: Split, tensor: Tensor, member: int, whole: bool) -> list[Tensor]:
    """A member's runs, as views of the whole or of the member's own part. The two lists have equal shapes."""
    runs, dim, inner = split.members[member], split.dim, split.inner
    if split.outer != 1:
        extent = split.extent if whole else sum(stop - start for start, stop in runs)
        tensor, dim = tensor.unflatten(dim, (split.outer, extent * inner)), dim + 1
    if whole:
        return [tensor.narrow(dim, start * inner, (stop - start) * inner) for start, stop in runs]
    if len(runs) <= 1:
        return [tensor] * len(runs)
    return list(tensor.split([(stop - start) * inner for start, stop in runs], dim))


def _of_parts(splits: Sequence[Split], parts: Sequence[Tensor], member: int) -> list[Tensor]:
    return [block for split, part in zip(splits, parts) for block in _blocks(split, part, member, whole=False)]


def _by_member(splits: Sequence[Split], wholes: Sequence[Tensor]) -> list[list[Tensor]]:
    return [
        [block for split, whole in zip(splits, wholes) for block in _blocks(split, whole, member, whole=True)]
        for member in range(len(splits[0].members))
    ]


def gather(
    communicator: Communicator, dim: str, member: int, splits: Sequence[Split], parts: Sequence[Tensor]
) -> Pending[list[Tensor]]:
    wholes = [part.new_empty(split.shape(part.shape)) for split, part in zip(splits, parts)]
    return then(communicator.all_gather(_of_parts(splits, parts, member), _by_member(splits, wholes), dim), wholes)


def scatter(
    communicator: Communicator,
    dim: str,
    member: int,
    splits: Sequence[Split],
    wholes: Sequence[Tensor],
    parts: Sequence[Tensor],
) -> Pending[object]:
    """Sums `wholes` over the members, into each one's `parts`."""
    return communicator.reduce_scatter(_by_member(splits, wholes), _of_parts(splits, parts, member), dim)


def exchange(
    communicator: Communicator, dim: str, member: int, before: Split, after: Split, tensor: Tensor
) -> Pending[Tensor]:
    """From a cut of one tensor dimension to a cut of another."""
    result = tensor.new_empty(before.shape(after.shape(tensor.shape, member)))
    members = range(len(before.members))
    sent = [
        [block.reshape(-1) for block in _blocks(before, after.take(tensor, other), member, whole=False)]
        for other in members
    ]
    return then(communicator.all_to_all(sent, _by_member([before], [result]), dim, tensor), result)

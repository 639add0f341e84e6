"""The all-to-alls that take tokens to their experts' ranks, and the results back."""

import torch
from torch import Tensor

from autopar.distributed.communicator import Communicator, Pending, then
from autopar.ir.geometry import Split
from autopar.ops.routing import Dispatch, Route, check_range


def plan_dispatch(
    communicator: Communicator, dim: str, member: int, experts: Tensor, split: Split
) -> tuple[Route, Dispatch]:
    """Tells each member how many tokens it will get, and their experts. `split` says how the experts are sharded."""
    counts = [split.length(each) for each in range(len(split.members))]
    check_range(experts, sum(counts))
    # Shards are equally long, but for the last ones.
    dispatch = Dispatch(experts, counts[0], len(counts))
    theirs = torch.empty_like(dispatch.counts)
    communicator.all_to_all(dispatch.counts, theirs, dim)()
    pairs = dispatch.settle(theirs)
    arrived = send_tokens(communicator, dim, dispatch.tokens.of(experts), dispatch, back=False)()
    return Route(arrived, sum(counts[:member]), counts[member], pairs), dispatch


def send_tokens(communicator: Communicator, dim: str, rows: Tensor, dispatch: Dispatch, back: bool) -> Pending[Tensor]:
    sizes = (dispatch.received, dispatch.sent) if back else (dispatch.sent, dispatch.received)
    into = rows.new_empty(sum(sizes[1]), *rows.shape[1:])
    return then(communicator.exchange(rows.contiguous(), into, sizes, dim), into)

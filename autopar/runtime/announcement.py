"""What a rank tells the others about a call, so that they can check that all make the same one."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from autopar.errors import ExecutionError
from autopar.runtime.agreement import Exchange, Fact, Note, checksum, digest
from autopar.runtime.feeding import Deal
from autopar.runtime.peers import peers

if TYPE_CHECKING:
    from autopar.runtime.calls import Arguments, Mode

_FEED_GLOBAL = (
    'With inputs="global" every rank passes the same whole batch: seed the loaders alike. If each data rank loads its '
    'own rows, as with a DistributedSampler, compile with Strategy(inputs="local").'
)
_FEED_LOCAL = "Ranks of one data rank must pass the same rows: give the sampler model.data_rank and model.data_size."


def announce(
    what: str,
    arguments: "Arguments",
    mode: "Mode",
    training: bool,
    factors: Sequence[Tensor],
    programs: int,
    seed: int,
    alike: Sequence[int] | None,
) -> Exchange:
    tensors, local = arguments.tensors, alike is not None
    sums = [checksum([tensor]) for tensor in tensors.values()]
    shapes = [tuple(tensor.shape) for tensor in tensors.values()]
    flags = {name: value for name, value in arguments.named.items() if isinstance(value, (int, float))}
    kinds = [(name, tensor.dtype, tensor.ndim) for name, tensor in tensors.items()]
    call = digest(what, mode, training, flags, kinds)
    scale = checksum(x for x in factors if x.is_cpu)  # GPUs add in no fixed order, so their bits may differ

    def facts() -> Iterator[Fact]:
        advice = _FEED_LOCAL if local else _FEED_GLOBAL
        yield Fact("the call", f"{what}{' with its output' * (mode.loss and mode.output)}")
        yield Fact("model.training", str(training))
        yield Fact("whether gradients are enabled", str(mode.grad_enabled))
        yield from (Fact(f"the argument {name!r}", repr(value)) for name, value in flags.items())
        for (name, dtype, ndim), shape, total in zip(kinds, shapes, sums):
            yield Fact(f"the argument {name!r}", f"a {ndim}-dimensional tensor of {dtype}")
            yield Fact(f"the shape of {name!r}", str(shape), advice, own=True)
            yield Fact(f"the values of {name!r}", f"checksum {total:08x}", advice, own=True)
        yield Fact("the outputs that get a gradient", str(mode.differentiate))
        yield Fact("loss_scale, or the outputs' gradients", f"checksum {scale:08x}")
        yield Fact("the program (autocast, requires_grad, an attribute or an argument)", f"number {programs:08x}")

    sizes = [*itertools.chain(*shapes), *sums] if local else ()
    return Exchange(peers(), Note(call, programs, scale, digest(shapes, sums), seed), facts, alike, sizes)


def check_whole_inputs(tensors: Mapping[str, Tensor], dealt: Deal, exchange: Exchange) -> None:
    sums = zip(*(sizes[-len(tensors) :] for sizes in exchange.sizes()))
    for name, each in zip(tensors, sums):
        if name not in dealt.dims and len(set(each)) > 1:
            raise ExecutionError(
                f"{name!r} has no rows, so it belongs to the whole batch, but its values differ between the ranks. "
                "Pass the same on all (sum a count over model.data_group), or give its rows' dimension in batch_dims."
            )

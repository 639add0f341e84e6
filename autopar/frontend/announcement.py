"""What a rank tells the others about a call, so that they can check that all make the same one."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import Tensor

from autopar.distributed.agreement import CallDetail, CallHeader, Exchange, LateValues, digest
from autopar.distributed.checksums import checksum
from autopar.distributed.peers import peers
from autopar.errors import ExecutionError
from autopar.frontend.arguments import CallArguments, Mode
from autopar.frontend.batch_split import BatchSplit
from autopar.runtime.anomalies import detecting_anomalies

_FEED_GLOBAL = (
    'With inputs="global", or a single data rank, every rank passes the same batch: seed the loaders alike. If each '
    'data rank loads its own samples, as with a DistributedSampler, compile with Strategy(inputs="local"), or with '
    '"per_rank" for what DDP does.'
)
_FEED_LOCAL = "Ranks of one data rank must pass equal samples: give the sampler model.data_rank and model.data_size."


def announce(
    what: str,
    arguments: CallArguments,
    mode: Mode,
    training: bool,
    factors: Sequence[Tensor],
    programs: int,
    seed: int,
    alike: Sequence[int] | None,
) -> Exchange:
    header, details, sizes = describe_call(what, arguments, mode, training, factors, programs, alike)
    exchange = Exchange(peers(), header._replace(seed=seed), details, alike, sizes if alike else ())
    check_later(arguments, alike)
    return exchange


def check_later(arguments: CallArguments, alike: Sequence[int] | None) -> None:
    """Has the next exchange compare the values of the inputs that are on a GPU."""
    late = _on_a_device(arguments.tensors)
    if late and peers().size > 1:
        peers().late = LateValues(late, alike, _FEED_LOCAL if alike else _FEED_GLOBAL)


def describe_call(
    what: str,
    arguments: CallArguments,
    mode: Mode,
    training: bool,
    factors: Sequence[Tensor],
    programs: int,
    alike: Sequence[int] | None,
) -> tuple[CallHeader, Callable[[], Iterator[CallDetail]], list[int]]:
    """The call's checksums, what they cover in words, and its tensors' sizes and then their checksums."""
    tensors, local = arguments.tensors, alike is not None
    advice = _FEED_LOCAL if local else _FEED_GLOBAL
    late = _on_a_device(tensors)
    sums = [0 if name in late else checksum([tensor]) for name, tensor in tensors.items()]
    shapes = [tuple(tensor.shape) for tensor in tensors.values()]
    flags = {name: value for name, value in arguments.named.items() if isinstance(value, (int, float))}
    kinds = [(name, tensor.dtype, tensor.ndim, name in late) for name, tensor in tensors.items()]
    call = digest(what, mode, training, flags, kinds, detects := detecting_anomalies())
    scale = checksum(x for x in factors if x.is_cpu)  # GPUs add in no fixed order, so their bits may differ

    def details() -> Iterator[CallDetail]:
        yield CallDetail("the call", f"{what}{' with its output' * (mode.loss and mode.output)}")
        yield CallDetail("model.training", str(training))
        yield CallDetail("whether gradients are enabled", str(mode.grad_enabled))
        yield CallDetail("whether detect_anomaly is on", str(detects))
        yield from (CallDetail(f"the argument {name!r}", repr(value)) for name, value in flags.items())
        for (name, dtype, ndim, on_gpu), shape, total in zip(kinds, shapes, sums):
            yield CallDetail(f"the argument {name!r}", f"a {ndim}-dimensional tensor of {dtype}{' on a GPU' * on_gpu}")
            yield CallDetail(f"the shape of {name!r}", str(shape), advice, alike)
            yield CallDetail(f"the values of {name!r}", f"checksum {total:08x}", advice, alike)
        yield CallDetail("the outputs that get a gradient", str(mode.differentiate))
        yield CallDetail("loss_scale, or the outputs' gradients", f"checksum {scale:08x}")
        yield CallDetail("the program (autocast, requires_grad, an attribute or an argument)", f"number {programs:08x}")

    return CallHeader(call, programs, scale, digest(shapes, sums)), details, [*itertools.chain(*shapes), *sums]


def _on_a_device(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not (tensor.is_cpu or tensor.is_meta)}


def check_shared_inputs(tensors: Mapping[str, Tensor], batch_split: BatchSplit, exchange: Exchange) -> None:
    sums = zip(*(sizes[-len(tensors) :] for sizes in exchange.sizes()))
    for name, each in zip(tensors, sums):
        if name in batch_split.dims:
            continue
        advice = (
            f"{name!r} holds no samples, so it belongs to the global batch, but its values differ between the ranks. "
            "Pass the same on all (sum a count over model.data_group), or give its batch dimension in batch_dims."
        )
        if len(set(each)) > 1:
            raise ExecutionError(advice)
        if exchange.peers.late:
            exchange.peers.late.shared[name] = advice

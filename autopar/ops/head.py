"""A linear head and its log-softmax as one op. It works on chunks of tokens, so the logits never exist in full.

    logits   = cap * tanh(scale * (x @ weight.T + bias))        a `cap` of 0 stands for no tanh
    log_prob = logits.log_softmax(1).gather(1, index)           0 for a token that is not `counted`

While a chunk's logits exist, the op can also make *slopes*: the gradients of `(log_prob * token_weights).sum()` for
`x`, `weight` and `bias`, as far as they are `wanted`. The backward pass then has only to scale them.

A token's *totals* are its highest logit, the sum of exp(logit - highest), and its label's logit. They are all that
ranks with shards of the classes must exchange.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.ops.host import may_use_values, reads_values
from autopar.ops.library import define
from autopar.ops.matmul import matmul, matmul_into, matmul_with_bias, writes_directly
from autopar.torch_private import mark_dynamic

TOTALS = 3
BLOCKS = 8  # of a chunk. Only one at a time is held in float32.
_SMALLEST_BLOCK = 1 << 19  # elements; below that, calling the kernels costs more than running them
_ALIGNED, _PADDED = 8, 64  # half-precision matmuls are slow unless sizes are multiples of the first; the second is best
_WORTH_SKIPPING = 0.05  # the least share of the tokens, on a GPU, since the others must be gathered

Tokens = Tensor | slice


def chunk_length(classes: int, width: int) -> int:
    """The most tokens in a chunk. Each chunk adds to all of the weight's slope, which small ones would do too often."""
    return max(512, min(4 * width, 2048), width, BLOCKS * _SMALLEST_BLOCK // max(classes, 1))


def block_length(classes: int, width: int) -> int:
    return max(chunk_length(classes, width) // BLOCKS, 1)


class Head(NamedTuple):
    """The op's arguments on one rank, which has the classes from `start` on."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    labels: Tensor
    counted: Tensor | None
    token_weights: Tensor | None
    wanted: Sequence[bool]
    scale: float
    cap: float
    dtype: torch.dtype  # of the softmax
    start: int
    classes: int  # over all ranks


class _Block(NamedTuple):
    """Some tokens, part of the way from their logits to the logits' slopes."""

    exponentials: Tensor  # exp(logit - highest), times the cap's derivative
    totals: Tensor  # over this rank's classes
    column: Tensor  # of the label, or 0 where another rank has it
    mine: Tensor
    derivative: Tensor | float  # the cap's, at the label


class Chunk(NamedTuple):
    """Tokens that wait for the other ranks' totals. The blocks' exponentials are views of `logits`."""

    tokens: Tokens
    logits: Tensor  # with a column for each row of the weight
    weight: Tensor  # see `_aligned`
    blocks: list[_Block]


def _needed(head: Head, on_host: Tensor | None) -> Tensor | None:
    """The tokens to compute, or None for all. On a GPU their number must come from the host's copy of `counted`."""
    if head.counted is None:
        return None
    if reads_values(head.x.device):
        needed = (head.counted | _spoiled(head)).nonzero().squeeze(1)
        return None if len(needed) == len(head.x) else needed
    if on_host is None or not may_use_values():
        return None
    # The labelled tokens come first, and one spoiled token after them is enough.
    count = _PADDED * (int(on_host.sum()) // _PADDED + 1)
    if count > (1 - _WORTH_SKIPPING) * len(head.x):
        return None
    return (2 * head.counted.byte() + _spoiled(head)).argsort(descending=True, stable=True)[:count]


def _spoiled(head: Head) -> Tensor:
    """In eager mode a token that is not finite spoils the gradients even without a label."""
    return ~head.x.sum(1).isfinite()


def _chunks(head: Head, on_host: Tensor | None, count: int | None = None) -> list[Tokens]:
    """The tokens to compute, in `count` parts or in as few as fit. There is always at least one."""
    head.x.new_empty(1).expand(head.classes).gather(0, head.labels)  # raises, on every rank, for a label out of range
    chosen = _needed(head, on_host)
    total = len(head.x if chosen is None else chosen)
    count = count or max(-(-total // chunk_length(*head.weight.shape)), 1)
    parts = [slice(total * each // count, total * (each + 1) // count) for each in range(count)]
    return [part if chosen is None else chosen[part] for part in parts]


def padding_of(classes: int, dtype: torch.dtype) -> int:
    """How many rows of zeros the matmuls' weight gets, so that the logits' rows are aligned."""
    return -classes % _PADDED if dtype.itemsize == 2 and classes % _ALIGNED else 0


def _aligned(head: Head) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias, padded. The further logits are zeros, which also serve as their own slopes."""
    if not (padding := padding_of(len(head.weight), head.weight.dtype)):
        return head.weight, head.bias
    pad = torch.nn.functional.pad
    return pad(head.weight, (0, 0, 0, padding)), None if head.bias is None else pad(head.bias, (0, padding))


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return matmul(x, weight.t()) if bias is None else matmul_with_bias(bias, x, weight.t())


def _exponentiate(head: Head, logits: Tensor, labels: Tensor) -> _Block:
    derivative = None
    if head.cap or head.scale != 1 or logits.itemsize > head.dtype.itemsize:
        logits = logits.to(head.dtype).mul_(head.scale)
    if head.cap:
        logits = logits.tanh_()
        derivative = logits.square().neg_().add_(1) if any(head.wanted) else None
        logits = logits.mul_(head.cap)
    labels = labels.unsqueeze(1)
    mine = (labels >= head.start) & (labels < head.start + logits.shape[1])
    column = torch.where(mine, labels - head.start, 0)
    picked = torch.where(mine, logits.gather(1, column), 0).to(head.dtype)
    # All of a shard's logits may be -inf, where a bias masks the padding of a vocabulary.
    highest = logits.amax(1, keepdim=True).to(head.dtype).clamp(min=torch.finfo(head.dtype).min)
    exponentials = (logits.sub_(highest) if logits.dtype == head.dtype else logits - highest).exp_()
    totals = torch.cat([highest, exponentials.sum(1, keepdim=True), picked], 1)
    if derivative is None:
        return _Block(exponentials, totals, column, mine, 1.0)
    return _Block(exponentials.mul_(derivative), totals, column, mine, derivative.gather(1, column))


def _differentiate(head: Head, block: _Block, totals: Tensor, weights: Tensor, out: Tensor) -> Tensor:
    """Writes the slopes of a block's logits, weights * (one_hot - softmax). `totals` are over all ranks' classes.

    Those for `block.column` are returned, for the caller to scatter. Inductor would copy the block twice for that.
    """
    weights = weights.unsqueeze(1) * (head.scale * (head.cap or 1))
    share = 1.0 if totals is block.totals else (block.totals[:, :1] - totals[:, :1]).exp()
    factor = -weights * share / totals[:, 1:2]
    # The label's own comes from the totals: 1 - softmax would cancel after a rounding to half precision.
    own = -weights * log_prob_of(totals).unsqueeze(1).expm1() * block.derivative
    own = torch.where(block.mine, own, block.exponentials.gather(1, block.column) * factor).to(out.dtype)
    if torch.compiler.is_compiling():  # Dynamo would end its graph at an `out=` with gaps, as padding leaves them.
        out.copy_(block.exponentials * factor)
    else:
        torch.mul(block.exponentials, factor, out=out)
    return own


def _token_weights(head: Head) -> Tensor:
    weights = head.x.new_ones(len(head.x), dtype=head.dtype) if head.token_weights is None else head.token_weights
    return weights if head.counted is None else torch.where(head.counted, weights, 0)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which the weight's and the bias's slopes are summed over chunks."""
    return torch.promote_types(dtype, torch.float32)


def _add_slopes(head: Head, chunk: Chunk, x: Tensor, slopes: list[Tensor]) -> list[Tensor]:
    """Adds a chunk's part to `slopes`, in place; the first chunk is given none. Its logits have become their slopes."""
    (classes, width), first, dtype = head.weight.shape, not slopes, sum_dtype(x.dtype)
    earlier, result, of_logits = iter(slopes), [], chunk.logits[:, :classes]
    if head.wanted[0]:
        result.append(x.new_zeros(head.x.shape) if first else next(earlier))
        result[-1][chunk.tokens] = matmul(chunk.logits, chunk.weight)
    tile = _PADDED * -(-classes // (BLOCKS * _PADDED))  # the classes that go through a temporary together
    if head.wanted[1]:
        result.append(x.new_empty(classes, width, dtype=dtype) if first else next(earlier))
        # The last few classes go apart, so that the others' matmul has aligned sizes.
        aligned = classes - (classes % _PADDED if len(chunk.weight) > classes else 0)
        starts = [0] if writes_directly(x, dtype) else range(0, aligned, tile)
        for start, stop in pairwise(sorted({*starts, aligned, classes})):
            matmul_into(of_logits[:, start:stop].t(), x, result[-1][start:stop], first)
    if head.wanted[2]:
        parts = [of_logits] if x.dtype == dtype else of_logits.split(tile, 1)
        sums = torch.cat([each.sum(0, dtype=dtype) for each in parts])
        result.append(sums if first else next(earlier).add_(sums))
    return result


def _finish_block(
    head: Head, logits: Tensor, labels: Tensor, weights: Tensor, totals: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Leaves the slopes of a block's logits in their place. Returns its totals, and what `_differentiate` leaves."""
    block = _exponentiate(head, logits, labels)
    if not any(head.wanted):
        return (block.totals,)
    return (
        block.totals,
        block.column,
        _differentiate(head, block, block.totals if totals is None else totals, weights, logits),
    )


def _start_block(head: Head, logits: Tensor, labels: Tensor) -> tuple[Any, ...]:
    """Leaves a block's exponentials in the place of its logits, and returns its other fields."""
    exponentials, *rest = _exponentiate(head, logits, labels)
    logits.copy_(exponentials)
    return tuple(rest)


@cache
def _kernel(function: Callable[..., Any], compiled: bool) -> Callable[..., Any]:
    """Compiled for any number of tokens, but for one number of classes: only then does a GPU read rows in vectors."""
    if not compiled:
        return function
    kernel = torch.compile(function)

    def run(head: Head, *tensors: Tensor) -> Any:
        for each in tensors:
            mark_dynamic(each, 0)
        return kernel(head, *tensors)

    return run


def _blocks(head: Head, compiled: bool, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """A compiled kernel on a GPU holds nothing in float32, so there the chunk is one block."""
    if compiled and not reads_values(head.x.device):
        return iter([tensors])
    return zip(*(each.split(block_length(*head.weight.shape)) for each in tensors))


def sweep(
    arguments: Sequence[Any], given: Tensor | None = None, compiled: bool = False, on_host: Tensor | None = None
) -> list[Tensor]:
    """The totals over this rank's classes, and the slopes. Those need all the classes here, or the totals `given`."""
    head, kernel = Head(*arguments), _kernel(_finish_block, compiled)
    totals, slopes, weights = _no_totals(head), list[Tensor](), _token_weights(head)
    weight, bias = _aligned(head)
    given = given if given is None else _for_any_token(given)
    for tokens in _chunks(head, on_host):
        x, others = head.x[tokens], [each[tokens] for each in (head.labels, weights, given) if each is not None]
        chunk = Chunk(tokens, _logits(x, weight, bias), weight, [])
        blocks = _blocks(head, compiled, chunk.logits[:, : len(head.weight)], *others)
        totals[tokens], *at_labels = map(torch.cat, zip(*[kernel(head, *block) for block in blocks]))
        if at_labels:
            chunk.logits.scatter_(1, *at_labels)
        slopes = _add_slopes(head, chunk, x, slopes)
        del chunk, blocks  # before the next chunk's logits are made
    return [totals, *slopes]


def _for_any_token(totals: Tensor) -> Tensor:
    """A token that the forward pass skipped has zeros. It gets totals under which its softmax is 0, and not NaN."""
    highest, total, picked = totals.unbind(1)
    skipped = total == 0
    return torch.stack([highest.masked_fill(skipped, torch.finfo(totals.dtype).max), total + skipped, picked], 1)


def totals_of(arguments: Sequence[Any], compiled: bool = False, on_host: Tensor | None = None) -> Tensor:
    return sweep(arguments, None, compiled, on_host)[0]


def _no_totals(head: Head) -> Tensor:
    return head.x.new_zeros(len(head.x), TOTALS, dtype=head.dtype)


def start_chunk(
    arguments: Sequence[Any], number: int, count: int, compiled: bool = False, on_host: Tensor | None = None
) -> tuple[Tensor, Chunk]:
    """On a shard of the classes: the totals of one of `count` chunks, with zeros for all other tokens."""
    head, kernel = Head(*arguments), _kernel(_start_block, compiled)
    tokens, totals, (weight, bias) = _chunks(head, on_host, count)[number], _no_totals(head), _aligned(head)
    logits = _logits(head.x[tokens], weight, bias)
    parts = _blocks(head, compiled, logits[:, : len(head.weight)], head.labels[tokens])
    blocks = [_Block(part, *kernel(head, part, labels)) for part, labels in parts]
    totals[tokens] = torch.cat([block.totals for block in blocks])
    return totals, Chunk(tokens, logits, weight, blocks)


# These are told `compiled=True` under the Inductor back end, and on a GPU they get the host's copy of `counted`.
COMPILABLE = (sweep, totals_of, start_chunk)


def finish_chunk(arguments: Sequence[Any], chunk: Chunk, spread: Tensor, slopes: list[Tensor]) -> list[Tensor]:
    """The chunk's totals over all ranks, from their sum in `spread`, and the slopes with the chunk's part added."""
    head, totals = Head(*arguments), merge_totals(spread)
    lengths = [len(block.totals) for block in chunk.blocks]
    rows = (each[chunk.tokens].split(lengths) for each in (totals, _token_weights(head)))
    for block, known, weights in zip(chunk.blocks, *rows):
        own = _differentiate(head, block, known, weights, block.exponentials)
        block.exponentials.scatter_(1, block.column, own)
    return [totals, *_add_slopes(head, chunk, head.x[chunk.tokens], slopes)]


def spread_totals(totals: Tensor, members: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """Each rank's totals in columns of their own, so that one sum over the ranks brings them all together."""
    spread = totals.new_zeros(len(totals), *sizes, TOTALS)
    spread[:, *members] = totals  # type: ignore[index]
    return spread.flatten(1)


def merge_totals(*spread: Tensor) -> Tensor:
    """The totals over all ranks' classes, from the sums of `spread_totals` for chunks that share no token."""
    highest, total, picked = sum(spread[1:], spread[0]).unflatten(1, (-1, TOTALS)).unbind(2)
    highest = highest.masked_fill(total == 0, torch.finfo(total.dtype).min)  # an empty shard gave zeros
    overall = highest.amax(1, keepdim=True)
    return torch.stack([overall.squeeze(1), (total * (highest - overall).exp()).sum(1), picked.sum(1)], 1)


def log_prob_of(totals: Tensor, counted: Tensor | None = None) -> Tensor:
    highest, total, picked = totals.unbind(1)
    log_prob = (picked - highest) - total.log()  # large logits cancel before the small logarithm is taken away
    return log_prob if counted is None else torch.where(counted, log_prob, 0)


def _forward(*arguments: Any) -> list[Tensor]:
    head = Head(*arguments[:-1], 0, len(arguments[1]))  # type: ignore[call-arg]
    totals, *slopes = sweep(head)
    return [log_prob_of(totals, head.counted), totals, *slopes]


def _backward(*arguments: Any) -> list[Tensor]:
    return sweep((*arguments[:-1], 0, len(arguments[1])), arguments[-1])[1:]


def _scaled(slope: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.mul(slope, factor, out=slope.new_empty(slope.shape, dtype=dtype))


def _never_traced(*_: Any) -> Any:
    raise NotImplementedError("Only a rewrite makes this op, after the trace.")


_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor index, Tensor? counted, Tensor? token_weights, bool[] wanted, "
    "float scale, float cap, ScalarType dtype"
)
# Returns the log-probabilities, the totals and the slopes. On sharded classes it takes `rounds` chunks.
linear_log_prob = define(f"linear_log_prob({_ARGUMENTS}, int rounds) -> Tensor[]", _forward, _never_traced)
# Makes the logits again, where `token_weights` are not known before the backward pass. Returns the slopes.
linear_log_prob_backward = define(
    f"linear_log_prob_backward({_ARGUMENTS}, Tensor totals) -> Tensor[]", _backward, _never_traced
)
# Unlike `mul`, it lets a partial sum pass whatever the factor is, as the matmul that it stands for would.
scaled_slope = define("scaled_slope(Tensor slope, Tensor factor, ScalarType dtype) -> Tensor", _scaled, _scaled)

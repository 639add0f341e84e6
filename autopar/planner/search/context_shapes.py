"""The mesh shapes with `cp` that are tried for a bare device count. There are none unless it can pay.

    {dp: 16, tp: 8} for 2 samples of 65,536 tokens      ->      {dp: 2, cp: 8, tp: 8}

It gives work to data ranks that would lack a sample, and it makes room where one sample's activations are large.
"""

from collections.abc import Iterator, Sequence

from autopar.ir.context import DistributedContext
from autopar.ir.factoring import balance
from autopar.ir.layout import CONTEXT
from autopar.ir.mesh import PIPELINE

_FEWEST_TOKENS = 256  # of a sample on one rank; fewer keep no device busy
_LONG = 16384  # tokens of a sample, of which a rank may have no room for several times as many
_EVEN_ENOUGH = 0.85


def context_shapes(
    context: DistributedContext, shapes: Sequence[dict[str, int]], host: int
) -> Iterator[dict[str, int]]:
    """Variants of `shapes`, in which `cp` takes some of the ranks of `dp`."""
    length, samples = _longest_sequence(context), context.batch_size
    for sizes in shapes:
        dp, pp = sizes.get("dp", 1), sizes.get(PIPELINE, 1)
        if dp == 1 or sizes.get("tp", 1) > host or (pp > 1 and length < 2 * _LONG):
            continue
        counts = [cp for cp in range(1, min(dp, length // _FEWEST_TOKENS) + 1) if dp % cp == 0]
        busy = [cp for cp in counts if dp // cp * pp <= samples and balance(samples, dp // cp) >= _EVEN_ENOUGH]
        roomy = [cp for cp in busy if length // cp >= _LONG]
        for cp in sorted({*(busy[:1] or counts[-1:] * (pp == 1)), *roomy[-1:]} - {1}):
            yield _with_context(sizes, cp)


def _with_context(sizes: dict[str, int], cp: int) -> dict[str, int]:
    """`cp` stands just before `tp`, which can then split a rank's tokens further."""
    outer = {name: size // cp if name == "dp" else size for name, size in sizes.items() if name != "tp"}
    return {name: size for name, size in (outer | {CONTEXT: cp, "tp": sizes.get("tp", 1)}).items() if size > 1}


def _longest_sequence(context: DistributedContext) -> int:
    factoring, units = context.factoring, {}
    for value in context.graph.values:
        for family, (_, factor) in zip(factoring.families[value.index], factoring.factors(value)):
            if family in factoring.sequences:
                units[family] = factor.units
        if len(units) == len(factoring.sequences):
            break
    return max(map(context.graph.hint, units.values()), default=0)

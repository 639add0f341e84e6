"""The mesh shapes with `ep` that are tried for a bare device count, if the model has routed experts.

    {pp: 4, dp: 64} for 256 experts   ->   {pp: 4, ep: 64}, {pp: 4, dp: 2, ep: 32}, {pp: 4, dp: 8, ep: 8}

More ranks leave each fewer weights to hold, gather and reduce. Fewer keep the tokens' all-to-all within a host.
"""

import math
from collections.abc import Iterator, Sequence

from autopar.completion.experts import expert_families
from autopar.ir.context import DistributedContext
from autopar.ir.factoring import balance
from autopar.ir.layout import EXPERTS
from autopar.ir.mesh import PIPELINE

_EVEN_ENOUGH = 0.85


def expert_shapes(context: DistributedContext, shapes: Sequence[dict[str, int]], host: int) -> Iterator[dict[str, int]]:
    """Variants of `shapes`, in which `ep` takes some of the ranks of `dp`."""
    routed = (ops[0] for ops in expert_families(context).values())
    counts = {context.factoring.factors((*op.operands, *op.results)[c.slot[0]])[c.slot[1]][1].units for op, c in routed}  # type: ignore[index]
    for sizes in shapes if counts else ():
        dp, tp = sizes.get("dp", 1), sizes.get("tp", 1)
        even = [
            ep
            for ep in range(2, min(dp, *counts) + 1)
            if dp % ep == 0 and min(balance(n, ep) for n in counts) >= _EVEN_ENOUGH
        ]
        within = [ep for ep in even if math.gcd(host, ep * tp) == ep * tp]
        for ep in sorted({*even[-2:], *within[-1:]}, reverse=True) if tp <= host else ():
            found = {PIPELINE: sizes.get(PIPELINE, 1), "dp": dp // ep, EXPERTS: ep, "tp": tp}
            yield {name: size for name, size in found.items() if size > 1}

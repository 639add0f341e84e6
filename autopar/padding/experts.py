"""Under `ep`, a layer of routed experts is packed in both of its passes, or in neither.

Its rows stay on their experts' ranks from the forward pass to the backward. Packing them in between would send each
saved activation back to its token's rank, and out again.
"""

import networkx as nx

from autopar.ir.graph import Op, Value
from autopar.ir.layout import EXPERTS
from autopar.ops.experts import from_pairs, to_pairs
from autopar.padding.liveness import Liveness
from autopar.padding.tokens import TokenMap


def with_whole_experts(tokens: TokenMap) -> Liveness:
    layers, dense = _layers(tokens) if tokens.context.mesh.size(EXPERTS) > 1 else [], set[Op]()
    while True:
        liveness = Liveness(tokens, dense)
        split = [ops for ops in layers if len({op in liveness.packed for op in ops}) > 1]
        if not split:
            return liveness
        dense.update(*split)


def _layers(tokens: TokenMap) -> list[set[Op]]:
    """For each layer, the ops that make or read a row for each token and expert."""
    rows, links = set[Value](), nx.Graph()
    for op in tokens.graph.ops:
        given = rows.intersection(op.operands)
        links.add_edges_from((op, value.producer) for value in given)
        if op.target is to_pairs or (given and op.target is not from_pairs):
            rows.update(filter(tokens.tokens, op.results))
    return list(nx.connected_components(links))

"""Which branches and loops each traced node is in, forward and backward.

A scope lists them, outermost first: a `Loop`, or for a branch the node that says whether it is taken.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode

from autopar.rules.control_flow import EXITS
from autopar.torch_private import next_sequence_number, sequence_number, tree_leaves, without_torch_function


@dataclass(frozen=True)
class Loop:
    number: int
    trips: Any = field(compare=False)


Scope = tuple[Loop | fx.Node, ...]
_SCOPE, _DIFFERENTIATING, _MERGE = "scope", "differentiating", "merge"


class Scopes(TorchFunctionMode):
    """Labels the nodes of the graph that is being traced."""

    def __init__(self) -> None:
        super().__init__()
        self._births: dict[int, tuple[torch.Tensor, Scope]] = {}  # by id, the tensors seen and where each was made
        self._renewed: dict[int, int] = {}  # by sequence number, that of the write which made a view's node stale
        self.graph: fx.Graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
        self.current: Scope = ()
        self._hooked: set[Any] = set()
        self._interrupted: list[tuple[Scope, int]] = []

    def label(self, merge: bool = False) -> None:
        """Gives the current scope to the nodes that have none yet. A `merge` may read a branch that was not taken."""
        for node in reversed(self.graph.nodes):
            if _SCOPE in node.meta:
                break
            node.meta.update({_SCOPE: self.current, _DIFFERENTIATING: bool(self._interrupted), _MERGE: merge})

    def latest(self) -> fx.Node:
        return next(iter(reversed(self.graph.nodes)))

    @contextmanager
    def inside(self, region: Loop | fx.Node) -> Iterator[list[torch.Tensor]]:
        """Add the region's results to the list: what differentiates them will be in the same scope."""
        outer, start, results = self.current, next_sequence_number(), list[torch.Tensor]()
        self._switch((*outer, region))
        with self:
            yield results
        self.renew(results)
        self._hook(results, start)
        self._switch(outer)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        self.renew(tensors)
        versions = _versions(tensors)
        for tensor in tensors:
            self._births.setdefault(id(_base(tensor)), (_base(tensor), ()))
        if function is torch.Tensor.__getitem__:
            args = _without_counters(*args)
        result = function(*args, **(kwargs or {}))
        for tensor, before, after in zip(tensors, versions, _versions(tensors)):
            if before != after and self._births[id(_base(tensor))][1][: len(self.current)] != self.current:
                raise ValueError("a branch or a loop writes to a tensor from outside it. Return the new value instead.")
        for tensor in (x for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            self._births.setdefault(id(_base(tensor)), (_base(tensor), self.current))
        return result

    def renew(self, values: Iterable[Any]) -> None:
        """Autograd remakes a view's node at its first use after a write to its base. That is no part of a body."""
        with without_torch_function():
            for view in (x for x in values if isinstance(x, torch.Tensor) and x._base is not None):
                first, _, write = next_sequence_number(), view.grad_fn, view._base.grad_fn  # type: ignore[union-attr]
                made = range(first, next_sequence_number())
                self._renewed.update(dict.fromkeys(made, sequence_number(write) if write else -1))

    def _switch(self, scope: Scope) -> None:
        self.label()
        self.current = scope
        torch.clear_autocast_cache()  # a cast made in a branch does not exist outside it

    def _hook(self, results: Iterable[torch.Tensor | None], start: int) -> None:
        pending: list[Any] = [result.grad_fn for result in results if result is not None]
        seen = set()
        while pending:
            node = pending.pop()
            if node is None or node in seen or hasattr(node, "variable"):
                continue
            if self._renewed.get(sequence_number(node), sequence_number(node)) < start:
                continue
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if node not in self._hooked:
                self._hooked.add(node)
                node.register_prehook(partial(self._before, self.current))
                node.register_hook(self._after)

    def _before(self, scope: Scope, _: Any) -> None:
        self.label()
        self._interrupted.append((self.current, next_sequence_number()))
        self.current = scope

    def _after(self, gradients: Any, _: Any) -> None:
        self.label()
        outer, start = self._interrupted.pop()
        self._hook(gradients, start)  # a gradient that is differentiated in its turn
        self.current = outer


def _without_counters(x: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """`x[:, i]` would have Python read a loop's counter; `x[:, i[None]][:, 0]` is the same and does not."""
    entries = list(index) if isinstance(index, tuple) else [index]
    counters = [isinstance(e, torch.Tensor) and e.ndim == 0 and e.dtype in (torch.int32, torch.int64) for e in entries]
    basic = (e is None or e is ... or type(e) in (int, slice) or counter for e, counter in zip(entries, counters))
    if not any(counters) or not all(basic):
        return x, index
    dim, named = 0, sum(entry is not None and entry is not ... for entry in entries)
    for position, entry in enumerate(entries):
        if counters[position]:
            x, entries[position] = x[(*[slice(None)] * dim, entry[None])], 0
        dim += x.ndim - named if entry is ... else entry is not None
    return x, tuple(entries)


def _base(tensor: torch.Tensor) -> torch.Tensor:
    with without_torch_function():
        return tensor if tensor._base is None else tensor._base


def _versions(tensors: list[torch.Tensor]) -> list[int]:
    with without_torch_function():
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def scopes_of(graph: fx.Graph) -> dict[fx.Node, Scope]:
    """The scopes of the nodes that are in one."""
    scopes = {node: scope for node in graph.nodes if (scope := node.meta.get(_SCOPE))}
    if not scopes:
        return scopes
    gradients = {node for node in scopes if node.meta[_DIFFERENTIATING]}
    for node in graph.nodes:
        # Autograd sums gradients between its nodes; two from one body are summed there.
        if node.target is torch.ops.aten.add.Tensor and gradients.issuperset(node.args):
            gradients.add(node)
            shared = _shared(*(scope_of_result(argument, scopes) for argument in node.args))
            scopes[node] = max(scopes.get(node, ()), shared, key=len)
    for node in reversed(graph.nodes):
        # Views are brought up to date where they are first used, which may be in a body that they do not belong to.
        if node in scopes and node not in gradients and node.target not in EXITS:
            for user in (user for user in node.users if not user.meta.get(_MERGE)):
                scopes[node] = _shared(scopes[node], scopes.get(user, ()))
    return scopes


def scope_of_result(node: fx.Node, scopes: dict[fx.Node, Scope]) -> Scope:
    scope = scopes.get(node, ())
    return scope[:-1] if node.target in EXITS else scope


def _shared(first: Scope, second: Scope) -> Scope:
    return first[: next((i for i, (a, b) in enumerate(zip(first, second)) if a != b), min(len(first), len(second)))]

"""Values that Python may read while tracing, because no input, parameter or buffer has a say in them.

torch.arange(4).sum().item()        # 6
if torch.rand([]) < 0.0: ...        # never: layer drop with a probability of 0
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx

from autopar.rules.control_flow import MARKS
from autopar.torch_private import disable_dispatch_modes

aten = torch.ops.aten
_LARGEST = 1 << 24  # elements that are worth computing while tracing
READS = frozenset({aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default})
# What each comparison gives for a number that is below the other.
_COMPARISONS = {aten.lt.Scalar: True, aten.le.Scalar: True, aten.gt.Scalar: False, aten.ge.Scalar: False}
_SHAPE_ONLY = frozenset(
    getattr(aten, name).default
    for kind in ("empty", "zeros", "ones", "full")
    for name in (f"new_{kind}", f"{kind}_like")
)


def origins(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes whose values, and not just shapes, `nodes` depend on, themselves included."""
    found: set[fx.Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            if node.target not in _SHAPE_ONLY and not _is_size(node):
                pending += node.all_input_nodes
    return found


def _is_size(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "").startswith(("sym_size", "sym_numel", "sym_stride"))


class Constants:
    def __init__(self, root: Any, sources: dict[fx.Node, Any], largest: int = _LARGEST) -> None:
        self.root, self.sources, self.largest = root, sources, largest
        self.read: dict[int, Tensor] = {}  # the real tensors whose values Python has seen
        self.uniform: set[fx.Node] = set()  # the results of torch.rand
        self.values: dict[fx.Node, Any] = {}

    def evaluate(self, op: Any, args: Any, node_of: Callable[[Tensor], Any]) -> Any:
        """The result of one of `READS`, or None if it depends on data."""
        values = [self.value(node_of(x)) if isinstance(x, Tensor) else x for x in args]
        if any(value is None for value in values):
            return None
        with disable_dispatch_modes():
            return op(*values)

    def value(self, wanted: fx.Node | None) -> Any:
        """A node's real value, or None if it depends on a source that is not among `values`."""
        if wanted is None:
            return None
        needed, pending = set(), [wanted]
        while pending:
            node = pending.pop()
            if node not in needed and node not in self.values:
                if not self._computable(node):
                    return None
                needed.add(node)
                pending += [] if node.target in _SHAPE_ONLY or self._certain(node) is not None else node.all_input_nodes
        with disable_dispatch_modes(), torch.no_grad():
            for node in sorted(needed):
                self.values[node] = self._compute(node)
        return self.values[wanted]

    def _certain(self, node: fx.Node) -> bool | None:
        """The outcome of comparing a uniform draw with a number that is not between 0 and 1."""
        if node.target in _COMPARISONS and node.args[0] in self.uniform:
            other = node.args[1]
            if isinstance(other, int | float) and (other <= 0 or other >= 1):
                return _COMPARISONS[node.target] == (other >= 1)
        return None

    def _computable(self, node: fx.Node) -> bool:
        if node.op == "get_attr":
            attribute = operator.attrgetter(str(node.target))(self.root)
            return isinstance(attribute, Tensor) and not attribute.is_meta and not attribute.requires_grad
        example = node.meta.get("val")
        if node in self.sources or node.op != "call_function" or node.target in MARKS:
            return False
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            return False
        examples = example if isinstance(example, tuple | list) else [example]
        return all(isinstance(x, Tensor) and type(x.numel()) is int and x.numel() <= self.largest for x in examples)

    def _compute(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            tensor = operator.attrgetter(str(node.target))(self.root)
            return self.read.setdefault(id(tensor), tensor)
        if (outcome := self._certain(node)) is not None:
            return torch.full(node.meta["val"].shape, outcome)
        if node.target in _SHAPE_ONLY:
            like = node.all_input_nodes[0].meta["val"]
            first = torch.empty((), dtype=like.dtype, device=like.device)
            first = first if node.target.__name__.startswith("new_") else first.expand(like.shape)  # type: ignore[union-attr]
            return node.target(first, *node.args[1:], **node.kwargs)  # type: ignore[operator]
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
        return node.target(*args, **kwargs)  # type: ignore[operator]

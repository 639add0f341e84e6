"""The quick path from one token to the next: the same program, on new tensors and at a new length."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from autopar.capture.entry import ENTRY
from autopar.capture.request import Key
from autopar.capture.trees import Template, flatten
from autopar.frontend.dispatch import BoundCall
from autopar.frontend.generation.kept import KeptCache, Lent, Shell
from autopar.frontend.generation.layers import ShardedLayer
from autopar.ir.geometry import Grid
from autopar.ops.cache import CACHED, POSITIONS

_PLAIN = (bool, int, float, str)


@dataclass
class Repeat:
    """A call that has run, with what another must share with it to need the same program."""

    call: BoundCall
    kwargs: dict[str, Any]
    sources: dict[Key, Tensor]
    kept: KeptCache
    added: list[tuple[ShardedLayer, int]]  # to each layer, by a call
    state: Hashable  # of the model, if the user's code may change it between tokens
    template: Template  # of the model's output
    shapes: dict[str, Any]
    changes: int

    @classmethod
    def of(
        cls,
        call: BoundCall,
        kwargs: dict[str, Any],
        sources: dict[Key, Tensor],
        kept: KeptCache,
        lent: Lent,
        shell: Shell,
        added: list[tuple[ShardedLayer, int]],
        state: Hashable,
    ) -> Self | None:
        """None unless the call changed nothing but lengths, and layers that share a length still do."""
        executable, tensors, counts = call.bound.executable, call.arguments.tensors, dict(added)
        steps = {(each.seen, counts.get(kept.layers[name])) for name, each in lent.layers.items()}
        written: list[Any] = [x for (kind, _), x in executable.graph.outputs.items() if kind == CACHED]
        if (
            executable.random
            or call.arguments.strides.keys() & kwargs.keys()
            or call.batch_split.counts is not None
            or any(kind not in ("output", "check", CACHED) for kind, _ in executable.graph.outputs)
            or any(x.producer.operands[0].shape[POSITIONS] != 1 for x in written)
            or len(steps) != len({extent for extent, _ in steps})
            or any(each.seen is None and kept.layers[name].forms for name, each in lent.layers.items())
            or len(set(map(id, tensors.values()))) < len(tensors)
            or flatten({"": shell})[0]
            or flatten({"": lent.shell})[0]
            or shell != lent.shell
        ):
            return None
        template: Any = executable.captured.template
        shapes = {name: x.shape for name, x in tensors.items()}
        return cls(call, kwargs, sources, kept, added, state, template.children[1], shapes, kept.changes)

    def bind(self, kwargs: dict[str, Any]) -> tuple[Grid, dict[str, Tensor]] | None:
        """The sizes of a call with these arguments, and its new tensors. None if the program does not hold for it."""
        if kwargs.keys() != self.kwargs.keys() or self.kept.changes != self.changes:
            return None
        tensors, shapes = {}, self.shapes
        for name, value in kwargs.items():
            old = self.kwargs[name]
            if type(value) is type(old) is Tensor:
                alike = (value.dtype, value.ndim, value.requires_grad) == (old.dtype, old.ndim, old.requires_grad)
                if not (alike and value.is_contiguous()):
                    return None
                tensors[name], shapes[name] = value, value.shape
            elif value is not old and not (type(value) is type(old) and type(old) in _PLAIN and value == old):
                return None
        for name, shape in self.kept.carrier_shapes().items():
            shapes[f"{ENTRY}.carriers.{name}"] = shape
        executable = self.call.bound.executable
        symbols = executable.captured.shapes.bind(shapes)
        return None if symbols is None else (executable.bound(symbols), tensors)

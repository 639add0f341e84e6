"""Makes the outputs of chosen modules results of the traced graph, as they are when each module returns."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from autopar.capture.patches import swapped
from autopar.capture.request import Key
from autopar.capture.trees import Template, flatten

WATCHED = "watched"  # the kind of these results


def key_of(call: str, leaf: str) -> Key:
    return WATCHED, f"{call}:{leaf}"


class Watcher:
    """One forward pass's outputs. A module's second call is named `name#2`, and so on."""

    def __init__(self, names: Mapping[int, str], wanted: Collection[str]) -> None:
        self.names, self.wanted, self.thread = names, wanted, threading.get_ident()
        self.tensors: dict[Key, Tensor] = {}
        self.templates: dict[str, Template] = {}
        self._calls: Counter[str] = Counter()

    @contextmanager
    def watching(self, tracer: Any) -> Iterator[None]:
        """Through the tracer, not a hook: it sees what the module's own hooks return, and leaves no state behind."""
        with swapped(
            tracer, "call_module", partial(self._call, tracer.call_module) if self.wanted else tracer.call_module
        ):
            yield

    def _call(self, call_module: Callable[..., Any], module: nn.Module, *rest: Any) -> Any:
        output, name = call_module(module, *rest), self.names.get(id(module))
        if name is not None and name in self.wanted and threading.get_ident() == self.thread:
            self._calls[name] += 1
            call = name + (f"#{self._calls[name]}" if self._calls[name] > 1 else "")
            tensors, self.templates[call] = flatten(output, output=True)
            # Copied, since the model may go on to write to them.
            self.tensors |= {key_of(call, leaf): tensor.detach().clone() for leaf, tensor in tensors.items()}
        return output

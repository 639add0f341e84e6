"""Sends the calls that `generate` makes of the model, and of its encoders, to other functions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from autopar.capture.entry import Entry
from autopar.capture.provenance import traced_call
from autopar.torch_private import CALL_OVERRIDE

_ABSENT = object()
_FEATURES = ("get_image_features", "get_video_features")  # what generate calls on a multimodal model before the prompt


@dataclass(frozen=True)
class Part(Entry):
    """Calls one of the model's modules, or one of that module's methods, in place of the model."""

    module: str
    method: str = "__call__"

    def call(self, model: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
        return traced_call(getattr(model.get_submodule(self.module), self.method), *args, **kwargs), {}


def is_encoder_decoder(model: Any) -> bool:
    """A hand-written model may have a `generate` and no config."""
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def encoders(model: nn.Module, generating: Any) -> Iterator[tuple[nn.Module, Part]]:
    """The parts of `model` that the `generate` of the model within it runs by themselves."""
    base = getattr(generating, "base_model", generating)
    parts = [(base, method) for method in _FEATURES if hasattr(base, method)]
    if is_encoder_decoder(generating):
        parts.append((generating.get_encoder(), "__call__"))
    for owner, method in parts:
        yield owner, Part(next(name for name, module in model.named_modules() if module is owner), method)


class Redirects:
    """They are attributes of the modules, which a trace and the guards must not see. So they can be `lifted`."""

    def __init__(self) -> None:
        self._entries: list[tuple[dict[str, Any], str, Any]] = []

    def add(self, module: nn.Module, method: str, target: Callable[..., Any]) -> None:
        self._entries.append((vars(module), CALL_OVERRIDE if method == "__call__" else method, target))

    def swap(self) -> None:
        """Puts them in place, or takes them away again."""
        for index, (table, name, value) in enumerate(self._entries):
            self._entries[index] = table, name, table.pop(name, _ABSENT)
            if value is not _ABSENT:
                table[name] = value

    @contextmanager
    def lifted(self) -> Iterator[None]:
        self.swap()
        try:
            yield
        finally:
            self.swap()

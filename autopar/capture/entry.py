"""An argument that makes the traced call itself, for a call that is more or less than `model(...)`.

`generate` passes one to lend the model its key-value cache, and one to run an encoder alone.
"""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn

ENTRY = "autopar_entry"  # the argument's name


class Entry(ABC):
    """Like any argument it may hold tensors and plain values, and programs are keyed on it."""

    @abstractmethod
    def call(self, model: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
        """The output, and by slot what the call has added to the key-value cache."""

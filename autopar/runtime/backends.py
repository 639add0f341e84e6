"""How an emitted program is run."""

from collections.abc import Callable
from typing import Any

from torch import fx


def _eager(module: fx.GraphModule) -> Callable[..., Any]:
    return module.forward


BACKENDS: dict[str, Callable[[fx.GraphModule], Callable[..., Any]]] = {"eager": _eager}

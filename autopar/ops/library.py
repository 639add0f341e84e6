"""Defines autopar's own ops, which exist only in traced graphs: a rule's local form says what runs in their place."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("autopar", "DEF")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"autopar::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.autopar, name).default


# `spec` is JSON. With `barrier`, the layout does not flow back to the producers.
pin = define(
    "pin(Tensor self, str spec, bool barrier, int[] ranks) -> Tensor",
    lambda x, *_: x.clone(),
    lambda x, *_: torch.empty_like(x),
)

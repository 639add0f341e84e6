"""Ops that are traced as simpler ones, which have rules."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from autopar.torch_private import get_decompositions

aten = torch.ops.aten

# Decomposed, a loss's count depends on the labels alone and its mean is a plain reduction.
_FROM_TORCH = [aten.nll_loss_forward, aten.nll_loss_backward, aten.mse_loss, aten.mse_loss_backward]


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    return get_decompositions(_FROM_TORCH)

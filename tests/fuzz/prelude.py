"""The names that every generated program imports."""

import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from tests.fuzz.compare import assert_matches_eager

__all__ = [
    "SETTINGS",
    "Box",
    "F",
    "OrderedDict",
    "Pair",
    "SimpleNamespace",
    "assert_matches_eager",
    "autopar",
    "checkpoint",
    "custom_cosine",
    "defaultdict",
    "deque",
    "nn",
    "partial",
    "randn",
    "torch",
    "weakref",
]

SETTINGS = {}
Pair = namedtuple("Pair", ["first", "second"])


@dataclass
class Box:
    value: Any


@torch.library.custom_op("fuzz::cosine", mutates_args=())
def custom_cosine(x: torch.Tensor) -> torch.Tensor:
    return x.cos()


custom_cosine.register_fake(lambda x: torch.empty_like(x))


def randn(*shape):
    """In float64, where rounding is far smaller than any fault."""
    return torch.randn(shape, dtype=torch.float64)

"""The model's Python state, which a trace freezes: what a program is keyed on, and what a forward may not change."""

import random
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from autopar.errors import CaptureError
from autopar.ir.graph import where

_SCALARS = frozenset({bool, int, float, str, type(None)})


def fingerprint(modules: list[nn.Module]) -> Hashable:
    """Changes when a program traced from `modules` may no longer be right."""
    return tuple([value for module in modules for value in vars(module).values() if type(value) in _SCALARS])


def _scalars(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if type(value) in _SCALARS and value is not None}


@contextmanager
def swapped(model: nn.Module, tensors: Mapping[int, torch.Tensor]) -> Iterator[None]:
    """Puts `tensors` in place of the parameters and buffers with those ids, and then puts the model back as it was."""
    saved = [
        (
            name,
            module,
            _scalars(module),
            [(table, dict(table)) for table in (vars(module), module._parameters, module._buffers)],
        )
        for name, module in model.named_modules()
    ]
    python_random = random.getstate()
    try:
        for _, module, _, _ in saved:
            table: Any
            for table in (module._parameters, module._buffers):
                table.update({name: tensors[id(tensor)] for name, tensor in table.items() if tensor is not None})
        yield
        for name, module, before, _ in saved:
            for attribute, value in before.items():
                if _scalars(module).get(attribute, value) != value and value == value:
                    raise CaptureError(
                        f"The forward of {where(name, '')} changes its attribute {attribute!r}, which a compiled "
                        "program would not do again. Keep it in a buffer, or set it outside forward."
                    )
        if random.getstate() != python_random:
            raise CaptureError(
                "The forward draws from Python's `random`, which a program would freeze. Use torch.rand."
            )
    finally:
        for *_, tables in saved:
            for table, content in tables:
                table.clear()
                table.update(content)

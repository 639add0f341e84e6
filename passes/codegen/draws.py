"""Refuses a custom op that draws random numbers without saying so. Its kernel is hidden until it runs."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from autopar.errors import ExecutionError
from autopar.ir.graph import Op
from autopar.rules.registry import drawing_refusal


def _generator_states(device: torch.device, thorough: bool) -> list[Any]:
    states: list[Any] = [torch.get_rng_state().numpy().tobytes()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device).numpy().tobytes())
    if thorough:
        _, words, *position = np.random.get_state()
        states += [random.getstate(), np.asarray(words).tobytes(), position]
    return states


def without_draws(op: Op, device: torch.device, fallback: bool) -> Callable[..., Any]:
    """The op's kernel, made to raise if it advances one of the global generators.

    Reading Python's and NumPy's takes longer than launching a kernel, so past the first call only a fallback pays that.
    """
    thorough = True

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal thorough
        # Another thread may have drawn meanwhile, or the kernel may seed the generator itself, so it gets a second try.
        for _ in range(2):
            before, result = _generator_states(device, thorough), op.target(*args, **kwargs)
            if _generator_states(device, thorough) == before:
                thorough = fallback
                return result
        raise ExecutionError(drawing_refusal(op))

    run.__name__ = op.name.replace(".", "_")
    return run

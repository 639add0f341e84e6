"""`generate` for a compiled transformers model, with a key-value cache that stays sharded.

    model.generate(prompt, max_new_tokens=20)       # one program for the prompt, and one for every further token

The model's own `generate` runs as it is, so it keeps its arguments and results. Only its calls of the model and of its
encoders are sent to a `Session`, which runs programs in their place.
"""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from transformers import Cache

from autopar.errors import ExecutionError
from autopar.frontend.generation.repeat import Repeat
from autopar.frontend.generation.session import CacheNotKept, Session
from autopar.frontend.interrupts import uninterrupted
from autopar.frontend.launcher import Launcher
from autopar.frontend.shape_variants import Bound

logger = logging.getLogger(__name__)
# These differ from the default cache only in where and how they keep the same keys and values.
_EXACT_CACHES = (None, "dynamic", "static", "offloaded", "offloaded_static", "sliding_window", "hybrid")


class Generation:
    """Remembers, for one compiled model, its calls and the ways of calling `generate` that cannot have a cache."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._uncached = launcher, set[frozenset[str]]()
        self._repeats: list[Repeat] = []
        self.latest: Bound | None = None  # the program of the latest token

    @uninterrupted
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, device = self._launcher.compiler.module, self._launcher.weights.device
        kwargs, kind = kwargs | _overrides(module, args, kwargs), frozenset(kwargs)
        if kind in self._uncached:
            return self._attempt(args, kwargs | {"use_cache": False})
        streamer = None if kwargs.get("streamer") is None else _Resumable(kwargs["streamer"])
        kwargs |= {"streamer": streamer} if streamer else {}
        generator = torch.get_device_module(device)
        on_host, on_device = torch.get_rng_state(), None if device.type == "cpu" else generator.get_rng_state(device)
        try:
            return self._attempt(args, kwargs)
        except CacheNotKept as refusal:
            if any(isinstance(each, Cache) for each in kwargs.values()) or kwargs.get("inputs_embeds") is not None:
                raise
            reason = str(refusal)
        torch.set_rng_state(on_host)
        if on_device is not None:
            generator.set_rng_state(on_device, device)
        if streamer:
            streamer.restart()
        result = self._attempt(args, kwargs | {"use_cache": False})
        logger.warning("generate() keeps no cache for this call, so each token takes a full forward pass. %s", reason)
        self._uncached.add(kind)
        return result

    def _attempt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with Session(self._launcher, self._repeats, args, kwargs) as session:
            result = self._launcher.compiler.module.generate(*args, **kwargs)  # type: ignore[operator]
            session.finish([*kwargs.values(), *(result.values() if isinstance(result, Mapping) else ())])
            self.latest = session.latest
            return result


def _overrides(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The options under which transformers makes its default cache, and does not compile the model itself."""
    config = kwargs.get("generation_config") or next(iter(args[1:]), None)
    configs = (config, getattr(module, "generation_config", None))
    chosen = (kwargs.get("cache_implementation"), *(getattr(each, "cache_implementation", None) for each in configs))
    if (kind := next(filter(None, chosen), None)) not in _EXACT_CACHES:
        raise ExecutionError(
            f"generate(cache_implementation={kind!r}) cannot be used: a compiled model keeps its own sharded cache, "
            "of the exact keys and values. Leave cache_implementation out, or set it to None."
        )
    given = any(isinstance(each, Cache) and each.is_compileable for each in kwargs.values())
    return ({"cache_implementation": None} if kind else {}) | ({"disable_compile": True} if given else {})


class _Resumable:
    """A streamer that is not given the same tokens twice if generation has to start again."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._given, self._position = streamer, 0, 0

    def restart(self) -> None:
        self._position = 0

    def put(self, tokens: Any) -> None:
        self._position += 1
        if self._position > self._given:
            self._given = self._position
            self._streamer.put(tokens)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)

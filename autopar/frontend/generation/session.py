"""One `generate`: runs a program for each call that transformers makes of the model.

A call goes through the dispatcher, as any other does. If it leaves all but the cache's lengths as they were, the next
token's call is its `Repeat`: it runs the same program on new tensors, with no guards and no flattening.
"""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import Cache

from autopar.capture.entry import ENTRY
from autopar.capture.request import Key
from autopar.capture.trees import flatten, unflatten
from autopar.errors import CaptureError, ExecutionError
from autopar.frontend.dispatch import BoundCall, Mode
from autopar.frontend.generation.kept import KeptCache
from autopar.frontend.generation.layers import Form, ShardedLayer
from autopar.frontend.generation.lengths import other_shapes, tokens_of
from autopar.frontend.generation.ranks import Ranks
from autopar.frontend.generation.redirects import Part, Redirects, encoders
from autopar.frontend.generation.repeat import Repeat
from autopar.frontend.launcher import Launcher
from autopar.ops.cache import CACHED, POSITIONS
from autopar.runtime.cache import ShardedCache, placements

GENERATING = Mode(loss=False, output=True, differentiate=(), grad_enabled=False, generates=True)
# The arguments by which the user's code runs between two tokens, where it may change the model.
_USERS_CODE = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer", "custom_generate")
_PLANNED_TOKENS = 16  # of the decoder, in the plan for a model whose first call is its encoder's


class CacheNotKept(CaptureError):
    """The model cannot be traced with its cache."""


@dataclass
class _Sequence:
    """What the session knows of one cache."""

    kept: KeptCache
    repeat: Repeat | None = None
    counts_tokens: bool = True  # whether it has grown by just the tokens of each call


class Session:
    def __init__(self, launcher: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._launcher, self._dispatcher, self._ranks = launcher, launcher.dispatcher, Ranks(launcher)
        model: Any = launcher.compiler.module
        # A wrapper such as PEFT's leaves generating to the model within it, whose forward is then the wrapper's too.
        self._inner = inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        if inner is not model and model.active_peft_config.is_prompt_learning:
            raise ExecutionError("generate() cannot add a learnt prompt. Decode by calling the model repeatedly.")
        self._accepted = inspect.signature(inner.forward).parameters
        self._encoder_decoder = inner.config.is_encoder_decoder
        self._given = args, kwargs
        self._watched = len(args) > 2 or any(kwargs.get(name) for name in _USERS_CODE)
        self._sequences: WeakKeyDictionary[Any, _Sequence] = WeakKeyDictionary()
        self._redirects = Redirects()
        self._redirects.add(inner, "__call__", self._forward)
        for owner, part in encoders(model, inner):
            self._redirects.add(owner, part.method, partial(self._encode, owner, part))

    def __enter__(self) -> Self:
        self._redirects.swap()
        return self

    def finish(self, visible: Iterable[Any]) -> None:
        """The caches among the `visible` objects, which the user has or gets, are given their full content."""
        self._ranks.meet()
        for cache in visible:
            if isinstance(cache, Cache) and (sequence := self._sequences.pop(cache, None)):
                sequence.kept.release(with_content=True)

    def __exit__(self, *_: Any) -> None:
        self._redirects.swap()
        for sequence in list(self._sequences.values()):
            sequence.kept.release(with_content=False)
        self._sequences.clear()
        self._ranks.release()

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        keyword = next((name for name, value in kwargs.items() if isinstance(value, Cache)), None)
        if keyword is None:
            if kwargs.get("use_cache"):
                raise CacheNotKept("The model is asked to make a cache of its own, which a program cannot return.")
            return self._run(self._open(args, kwargs))
        cache = kwargs.pop(keyword)
        if (sequence := self._sequences.get(cache)) is None:
            shards = ShardedCache(self._ranks.mesh, self._ranks.run)
            sequence = self._sequences[cache] = _Sequence(KeptCache(cache, shards, self._launcher.weights.device))
        tokens = tokens_of(kwargs, "decoder_" * self._encoder_decoder)
        if tokens is not None and kwargs.get("attention_mask") is None:
            self._restore_mask(sequence, cache, tokens, kwargs)
        output = self._repeated(sequence, kwargs) if sequence.repeat and not args else None
        if output is None:
            output = self._dispatched(sequence, keyword, tokens, args, kwargs)
        if isinstance(output, dict):
            output[keyword] = cache
        return output

    def _restore_mask(self, sequence: _Sequence, cache: Any, tokens: Tensor, kwargs: dict[str, Any]) -> None:
        """transformers drops a mask of ones. With it, prompts with and without padding share their programs."""
        masked = "attention_mask" in self._accepted and not self._encoder_decoder
        if masked and sequence.counts_tokens and sequence.kept.only_attention:
            length = cache.get_seq_length() + tokens.shape[1]
            kwargs["attention_mask"] = torch.ones((len(tokens), length), dtype=torch.int64, device=tokens.device)

    def _repeated(self, sequence: _Sequence, kwargs: dict[str, Any]) -> Any:
        repeat = sequence.repeat
        assert repeat is not None
        if self._watched:
            with self._redirects.lifted():
                if self._dispatcher.state() != repeat.state:
                    return None
        if (found := repeat.bind(kwargs)) is None:
            return None
        outputs = self._ranks.repeat(repeat.call, *found, repeat.sources, sequence.kept.shards)
        for layer, count in repeat.added:
            layer.grow(count)
        return unflatten(repeat.template, _copied(outputs))

    def _dispatched(
        self, sequence: _Sequence, keyword: str, tokens: Tensor | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        kept, count = sequence.kept, None if tokens is None else tokens.shape[1]
        lent = kept.lend(keyword, one_token=count == 1)
        try:
            call = self._open(args, dict(sorted(kwargs.items())) | {ENTRY: lent})
        except CaptureError as error:
            raise CacheNotKept(str(error)) from error
        executable, grid = call.bound
        self._ranks.connect(call)
        kept.shards.arrange(placements(executable.lowered, grid), self._ranks.own, kept.full)
        sources = self._launcher.sources(call)
        output, shell = self._run(call, sources, kept.shards)
        kept.take_back(shell)
        added = _grow(kept, call)
        if not added and not flatten({"": shell})[0]:
            raise CacheNotKept("The model adds nothing to its cache, as under gradient checkpointing in train mode.")
        sequence.counts_tokens &= all(each == count for _, each in added)
        with self._redirects.lifted():
            state = self._dispatcher.state() if self._watched else None
        sequence.repeat = Repeat.of(call, kwargs, sources, kept, lent, shell, added, state)
        return output

    def _encode(self, owner: Any, part: Part, *args: Any, **kwargs: Any) -> Any:
        try:
            if self._launcher.compiler.plan is None:
                self._plan()
            names = inspect.signature(getattr(type(owner), "forward" if part.method == "__call__" else part.method))
            named = dict(zip(list(names.parameters)[1:], args)) | kwargs
            call = self._open((), named | {ENTRY: part})
        except CaptureError:
            if part.method == "__call__":
                raise
            # An image encoder may read its grid in Python. Sharded parameters can compute eagerly too, if slowly.
            with self._redirects.lifted():
                return getattr(owner, part.method)(*args, **kwargs)
        return self._run(call)

    def _plan(self) -> None:
        """An encoder's call would leave the rest of the model unplanned. So the plan is for one of the whole model."""
        (args, kwargs), main = self._given, self._inner.main_input_name
        given = dict(zip([main], args)) | {main if name == "inputs" else name: x for name, x in kwargs.items()}
        tensors = {name: x for name, x in given.items() if name in self._accepted and isinstance(x, Tensor)}
        if self._encoder_decoder:
            first = tensors.get(main, next(iter(tensors.values())))
            tensors = {name: x for name, x in tensors.items() if not name.startswith("decoder_")}
            tensors["decoder_input_ids"] = torch.zeros(len(first), _PLANNED_TOKENS, dtype=torch.int64)
        with self._redirects.lifted():
            arguments = self._dispatcher.arguments((), tensors | {"use_cache": False})
            if exchange := self._dispatcher.open("prepare", arguments, GENERATING).exchange:
                exchange.check()

    def _open(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BoundCall:
        with self._redirects.lifted():
            arguments = self._dispatcher.arguments(args, kwargs)
            self._dispatcher.expect(arguments, other_shapes(arguments.tensors, self._encoder_decoder))
            return self._dispatcher.open("generate", arguments, GENERATING)

    def _run(self, call: BoundCall, sources: dict[Key, Tensor] | None = None, cache: ShardedCache | None = None) -> Any:
        self._ranks.connect(call)
        outputs = self._ranks.forward(call, call.bound.grid, sources or self._launcher.sources(call), cache)
        tensors = _copied(outputs)
        self._launcher.write_back(call, outputs)
        assert call.bound.executable.captured.template is not None
        return unflatten(call.bound.executable.captured.template, tensors)


def _copied(outputs: dict[Key, Tensor]) -> dict[str, Tensor]:
    """An output may be a view of an argument, a parameter or the cache."""
    return {n: x.clone(memory_format=torch.contiguous_format) for (kind, n), x in outputs.items() if kind == "output"}


def _grow(kept: KeptCache, call: BoundCall) -> list[tuple[ShardedLayer, int]]:
    """Tells the layers what the call has added to them, and returns that. Every rank has it in the graph."""
    (executable, grid), added = call.bound, []
    for layer in kept.layers.values():
        written: list[Any] = [executable.graph.outputs.get((CACHED, slot)) for slot in layer.slots]
        if all(written):
            new = [value.producer.operands[0] for value in written]
            shapes = [tuple(map(grid.evaluate, value.shape)) for value in new]
            layer.samples, layer.forms = shapes[0][0], tuple(map(Form.of, [x.dtype for x in new], shapes))
            layer.grow(shapes[0][POSITIONS])
            added.append((layer, shapes[0][POSITIONS]))
    return added

"""One `generate`: runs a program for each call that transformers makes of the model.

A new kind of call goes through the dispatcher, as any other does, and is remembered as a `Repeat`. Once a call changes
nothing but the cache's lengths, the next token's call skips the rest too: it checks no guards and moves no shards.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, partial, wraps
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import Cache
from transformers.utils import ModelOutput

from autopar.capture.annotations import TRACING
from autopar.capture.entry import ENTRY
from autopar.capture.request import Key
from autopar.capture.trees import flatten, unflatten
from autopar.errors import CaptureError, ExecutionError
from autopar.frontend.dispatch import BoundCall
from autopar.frontend.generation.kept import KeptCache, Lent
from autopar.frontend.generation.layers import Form, ShardedLayer
from autopar.frontend.generation.lengths import other_shapes, tokens_of
from autopar.frontend.generation.ranks import GENERATING, ranks_of
from autopar.frontend.generation.redirects import Part, Redirects, encoders, is_encoder_decoder
from autopar.frontend.generation.repeat import Repeat
from autopar.frontend.launcher import Launcher
from autopar.frontend.shape_variants import Bound
from autopar.ops.cache import CACHED, POSITIONS
from autopar.runtime.cache import ShardedCache, placements
from autopar.torch_private import call_past_override, version_of

# The arguments by which the user's code runs between two tokens, where it may change the model.
_USERS_CODE = (
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer", "custom_generate"),
    *("assistant_model", "assistant_early_exit"),  # An assistant may be the model itself, with fewer layers.
)
_REMEMBERED = 16
_PLANNED_TOKENS = 16  # of the decoder, in the plan for a model whose first call is its encoder's


class CacheNotKept(CaptureError):
    """The model cannot be traced with its cache."""


class _Steady(NamedTuple):
    """A call that left the cache ready for the same call again."""

    repeat: Repeat
    added: list[tuple[ShardedLayer, int]]  # to each layer
    changes: int  # the cache's count
    build: Callable[[dict[str, Tensor]], Any]  # the model's output, from its tensors


@dataclass
class _Sequence:
    """What the session knows of one cache."""

    kept: KeptCache
    steady: _Steady | None = None
    counts_tokens: bool = True  # whether it has grown by just the tokens of each call


class Session:
    """`repeats` are the model's, the latest first. The arguments are those of `generate`."""

    def __init__(self, launcher: Launcher, repeats: list[Repeat], args: Any, kwargs: dict[str, Any]) -> None:
        self._repeats, self._versions = repeats, list[int]()
        self._state: Any = None
        self.latest: Bound | None = None
        self._launcher, self._dispatcher, self._ranks = launcher, launcher.dispatcher, ranks_of(launcher)
        model: Any = launcher.compiler.module
        # A wrapper such as PEFT's leaves generating to the model within it, whose forward is then the wrapper's too.
        self._inner = inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        if inner is not model and model.active_peft_config.is_prompt_learning:
            raise ExecutionError("generate() cannot add a learnt prompt. Decode by calling the model repeatedly.")
        self._accepted = _parameters(type(inner).forward)
        self._encoder_decoder = is_encoder_decoder(inner)
        self._given = args, kwargs
        self._watched = len(args) > 2 or any(kwargs.get(name) is not None for name in _USERS_CODE)
        self._sequences: WeakKeyDictionary[Any, _Sequence] = WeakKeyDictionary()
        self._redirects = Redirects()
        self._redirects.add(inner, "__call__", self._forward)
        for owner, part in encoders(model, inner):
            # transformers picks an encoder's arguments by its signature.
            own = owner.forward if part.method == "__call__" else getattr(owner, part.method)
            self._redirects.add(owner, part.method, wraps(own, updated=())(partial(self._encode, own, part)))

    def __enter__(self) -> Self:
        self._redirects.swap()
        return self

    def finish(self, visible: Iterable[Any]) -> None:
        """The caches among the `visible` objects, which the user has or gets, are given their full content."""
        self._ranks.finish()
        for cache in visible:
            if isinstance(cache, Cache) and (sequence := self._sequences.pop(cache, None)):
                sequence.kept.release(with_content=True)

    def __exit__(self, *_: Any) -> None:
        self._redirects.swap()
        for sequence in list(self._sequences.values()):
            sequence.kept.release(with_content=False)
        self._sequences.clear()
        self._repeats[:] = [each for each in self._repeats if each.lasting]
        self._ranks.release()

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if TRACING.get():  # The user's code calls the compiled model between two tokens.
            return call_past_override(self._inner, *args, **kwargs)
        if self._watched:
            self._look_at_model()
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
        output = self._next_token(sequence, kwargs) if sequence.steady and not args else None
        if output is None:
            output = self._with_cache(sequence, keyword, tokens, args, kwargs)
        if isinstance(output, dict):
            output[keyword] = cache
        return output

    def _restore_mask(self, sequence: _Sequence, cache: Any, tokens: Tensor, kwargs: dict[str, Any]) -> None:
        """transformers drops a mask of ones. With it, prompts with and without padding share their programs."""
        masked = "attention_mask" in self._accepted and not self._encoder_decoder
        if masked and sequence.counts_tokens and sequence.kept.only_attention:
            length = cache.get_seq_length() + tokens.shape[1]
            kwargs["attention_mask"] = torch.ones((len(tokens), length), dtype=torch.int64, device=tokens.device)

    def _look_at_model(self) -> None:
        weights = self._launcher.weights
        with self._redirects.lifted():
            self._state = self._launcher.compiler.plan, self._dispatcher.state()  # a plan for one sample is made again
        if self._watched:
            before, self._versions = self._versions, [version_of(weights.get(name)) for name in weights.own_dtypes]
            if before != self._versions:
                self._ranks.release()

    def _next_token(self, sequence: _Sequence, kwargs: dict[str, Any]) -> Any:
        assert sequence.steady is not None
        (repeat, added, changes, build), kept = sequence.steady, sequence.kept
        unchanged = changes == kept.changes and (not self._watched or repeat.state == self._state)
        if not (call := unchanged and repeat.bind(kwargs, kept.carrier_shapes())):
            return None
        outputs = self._ranks.forward(self._ranks.confirmed(call), kept.shards, again=True)
        for layer, count in added:
            layer.grow(count)
        return build(_copied(outputs))

    def _with_cache(
        self, sequence: _Sequence, keyword: str, tokens: Tensor | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        kept, count = sequence.kept, None if tokens is None else tokens.shape[1]
        lent = kept.lend(keyword, one_token=count == 1)
        repeat, call = (not args and self._known(kwargs, lent, kept)) or self._dispatched(args, kwargs, lent)
        self._ranks.connect(call)
        kept.shards.arrange(placements(*call.bound), self._ranks.own, kept.full)
        output, shell = self._run(call, kept.shards)
        kept.take_back(shell)
        added = _grow(kept, call)
        if not added and not flatten({"": shell})[0]:
            raise CacheNotKept("The model adds nothing to its cache, as under gradient checkpointing in train mode.")
        sequence.counts_tokens &= all(each == count for _, each in added)
        steady = repeat and _is_steady(kept, lent, call, dict(added)) and shell == lent.shell
        sequence.steady = _Steady(repeat, added, kept.changes, _builder(call)) if repeat and steady else None
        return output

    def _known(self, kwargs: dict[str, Any], lent: Lent, kept: KeptCache) -> tuple[Repeat, BoundCall] | None:
        if self._state is None:
            self._look_at_model()
        bare, carriers = replace(lent, carriers={}), kept.carrier_shapes()
        for repeat in self._repeats if kept.only_attention else ():
            if repeat.lent == bare and repeat.state == self._state and (call := repeat.bind(kwargs, carriers)):
                return repeat, self._ranks.confirmed(call)
        return None

    def _dispatched(self, args: tuple[Any, ...], kwargs: dict[str, Any], lent: Lent) -> tuple[Repeat | None, BoundCall]:
        try:
            call = self._open(args, kwargs | {ENTRY: lent})
        except CaptureError as error:
            raise CacheNotKept(str(error)) from error
        if args or not Repeat.suits(call, kwargs, lent):
            return None, call
        self._look_at_model()
        self._repeats[:] = Repeat(call, kwargs, lent, self._state), *self._repeats[:_REMEMBERED]
        return self._repeats[0], call

    def _encode(self, own: Callable[..., Any], part: Part, /, *args: Any, **kwargs: Any) -> Any:
        if TRACING.get():
            return own(*args, **kwargs)
        try:
            if self._launcher.compiler.plan is None:
                self._plan()
            named = dict(zip(inspect.signature(own).parameters if args else (), args)) | kwargs
            call = self._open((), named | {ENTRY: part})
        except CaptureError:
            if part.method == "__call__":
                raise
            # An image encoder may read its grid in Python. Sharded parameters can compute eagerly too, if slowly.
            with self._redirects.lifted():
                return own(*args, **kwargs)
        return self._run(call)

    def _plan(self) -> None:
        """An encoder's call would leave the rest of the model unplanned. So the plan is for one of the whole model."""
        (args, kwargs), main = self._given, self._inner.main_input_name
        given = dict(zip([main], args)) | {main if name == "inputs" else name: x for name, x in kwargs.items()}
        tensors = {name: x for name, x in given.items() if name in self._accepted and isinstance(x, Tensor)}
        if self._encoder_decoder:
            first = tensors.get(main, next(iter(tensors.values())))
            tensors = {name: x for name, x in tensors.items() if not name.startswith(("decoder_", "labels"))}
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

    def _run(self, call: BoundCall, cache: ShardedCache | None = None) -> Any:
        self._ranks.connect(call)
        self.latest, outputs = call.bound, self._ranks.forward(call, cache)
        tensors = _copied(outputs)
        self._launcher.write_back(call, outputs)
        assert call.bound.executable.captured.template is not None
        return unflatten(call.bound.executable.captured.template, tensors)


@lru_cache
def _parameters(forward: Any) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def _copied(outputs: dict[Key, Tensor]) -> dict[str, Tensor]:
    """An output may be a view of an argument, a parameter or the cache."""
    return {n: x.clone(memory_format=torch.contiguous_format) for (kind, n), x in outputs.items() if kind == "output"}


def _builder(call: BoundCall) -> Callable[[dict[str, Tensor]], Any]:
    """Where the output is a flat `ModelOutput`, a new one is a copy of a pattern, which is quicker than `unflatten`."""
    executable = call.bound.executable
    assert executable.captured.template is not None
    template = executable.captured.template.children[-2]  # without the cache's shell
    names = {name: torch.empty(0) for kind, name in executable.graph.outputs if kind == "output"}
    pattern, named = unflatten(template, names), {id(x): name for name, x in names.items()}
    flat = isinstance(pattern, ModelOutput) and all(x is None or id(x) in named for x in vars(pattern).values())
    if not flat:
        return partial(unflatten, template)
    fields = {field: named[id(x)] for field, x in vars(pattern).items() if x is not None}
    items = [(key, named.get(id(x))) for key, x in pattern.items()]

    def build(tensors: dict[str, Tensor]) -> Any:
        output = OrderedDict.__new__(type(pattern))
        vars(output).update(vars(pattern) | {field: tensors[name] for field, name in fields.items()})
        for key, name in items:
            OrderedDict.__setitem__(output, key, name and tensors[name])
        return output

    return build


def _is_steady(kept: KeptCache, lent: Lent, call: BoundCall, added: dict[ShardedLayer, int]) -> bool:
    """Whether no layer was filled for the first time, each grows by a fixed count, and equal lengths stay equal."""
    if any(name not in lent.layers or layer.forms != lent.layers[name].forms for name, layer in kept.layers.items()):
        return False
    written: list[Any] = [x for (kind, _), x in call.bound.executable.graph.outputs.items() if kind == CACHED]
    steps = {(each.seen, added.get(kept.layers[name])) for name, each in lent.layers.items()}
    fixed = all(isinstance(x.producer.operands[0].shape[POSITIONS], int) for x in written)
    return fixed and len(steps) == len({extent for extent, _ in steps})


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

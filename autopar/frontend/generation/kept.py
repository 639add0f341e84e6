"""A transformers `Cache` while `generate` runs, and how it is lent to a traced call.

Its stock layers of keys and values stay on the ranks. Whatever else it holds, such as a recurrent state or a flag, goes
into each call as an ordinary argument and comes back with the output:

    DynamicCache(layers=[DynamicLayer, LinearAttentionLayer])
    ->  Shell(DynamicCache, {"layers": [Slots("layers.0"), Shell(LinearAttentionLayer, {"conv_states": ...})]})
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer

from autopar.capture.entry import Entry
from autopar.capture.provenance import traced_call
from autopar.frontend.generation.layers import STOCK_LAYERS, Extent, Form, ShardedLayer, TracedLayer
from autopar.runtime.cache import ShardedCache

_CROSS = "cross_attention_cache"  # of an EncoderDecoderCache: filled once, and as long as the encoder's output
_NEW_LAYERS = "layer_class_to_replicate"  # what a cache that was made without a config adds its layers from
_FOR_GENERATE = ("_is_user_defined",)  # marks that no forward reads, and that would each need a program


@dataclass(frozen=True)
class Slots:
    """Stands for a layer that the ranks keep."""

    name: str


@dataclass(frozen=True)
class Shell:
    """A cache or one of its other layers, as plain data."""

    kind: type
    attributes: dict[str, Any]


def _has_parts(node: Any) -> bool:
    return hasattr(node, "reorder_cache") and not isinstance(node, (type, nn.Module))


def _packed(node: Any) -> Any:
    if isinstance(node, (ShardedLayer, TracedLayer)):
        return Slots(node.name)
    if type(node) in (list, tuple):
        return type(node)(map(_packed, node))
    if type(node) is dict:
        return {key: _packed(item) for key, item in node.items() if key not in _FOR_GENERATE}
    return Shell(type(node), _packed(vars(node))) if _has_parts(node) else node


def _unpacked(node: Any, layer: Callable[[str], Any], into: Any = None) -> Any:
    """The objects of `into` are used again, so that whoever holds one of them sees the change."""
    if isinstance(node, Slots):
        return layer(node.name)
    if type(node) in (list, tuple):
        old = [*(into if type(into) is type(node) else ()), *[None] * len(node)]
        return type(node)(_unpacked(item, layer, each) for item, each in zip(node, old))
    if type(node) is dict:
        return {
            key: _unpacked(item, layer, into.get(key) if type(into) is dict else None) for key, item in node.items()
        }
    if isinstance(node, Shell):
        made = into if type(into) is node.kind else object.__new__(node.kind)
        vars(made).update(_unpacked(node.attributes, layer, vars(made)))
        return made
    return node.clone() if isinstance(node, Tensor) and into is None else node  # the model may write to its state


def _caches(cache: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The cache and those within it that have a list of layers, each with the start of its layers' names."""
    if type(vars(cache).get("layers")) is list:
        yield f"{path}layers.", cache
    for name, inner in vars(cache).items():
        if _has_parts(inner):
            yield from _caches(inner, f"{path}{name}.")


@dataclass(frozen=True)
class LentLayer:
    window: int | None
    forms: tuple[Form, ...]
    seen: Extent | None  # None while it is empty
    visible: Extent | None


@dataclass(frozen=True)
class Lent(Entry):
    """Calls the model with the cache as its argument `keyword`. The output is the model's and the cache's `Shell`."""

    keyword: str
    shell: Shell
    layers: dict[str, LentLayer]
    carriers: dict[str, Tensor]

    def call(self, model: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
        traced = {name: self._traced(name, layer) for name, layer in self.layers.items()}
        cache = _unpacked(self.shell, traced.__getitem__)
        growing = [(path, each) for path, each in _caches(cache) if vars(each).get(_NEW_LAYERS) is DynamicLayer]
        for path, each in growing:

            def new_layer(path: str = path, each: Any = each) -> TracedLayer:
                return traced.setdefault(name := f"{path}{len(each.layers)}", TracedLayer(name))

            setattr(each, _NEW_LAYERS, new_layer)
        output = traced_call(model, *args, **kwargs, **{self.keyword: cache})
        for _, each in growing:
            setattr(each, _NEW_LAYERS, DynamicLayer)
        if isinstance(output, dict) and output.get(self.keyword) is not cache:
            raise ValueError(f"it does not return the key-value cache that it was given as {self.keyword!r}")
        for layer in traced.values():
            layer.check_unwritten()
        return (output, _packed(cache)), {slot: x for layer in traced.values() for slot, x in layer.written.items()}

    def _traced(self, name: str, layer: LentLayer) -> TracedLayer:
        if layer.seen is None or layer.visible is None:
            return TracedLayer(name, layer.window)
        carriers = list(self.carriers.values())
        seen, visible = (carriers[each.carrier].shape[1] - each.spare for each in (layer.seen, layer.visible))
        return TracedLayer(name, layer.window, layer.forms, (seen, visible), carriers[layer.seen.carrier])


Measure = tuple[ShardedLayer, str, int]  # a carrier's size is this attribute of this layer, plus this number


class KeptCache:
    """Takes over the stock layers of `cache`, which stays the object that `generate` and the user hold."""

    def __init__(self, cache: Any, shards: ShardedCache, device: torch.device) -> None:
        self._cache, self.shards, self._device = weakref.ref(cache), shards, device  # the shards go when it does
        layers = [layer for _, each in _caches(cache) for layer in each.layers]
        self.only_attention = all(type(layer) in STOCK_LAYERS for layer in layers)
        self.layers: dict[str, ShardedLayer] = {}
        self.measures: dict[str, Measure] = {}  # by name, the carriers of the latest `lend`

    @property
    def cache(self) -> Any:
        return self._cache()

    @property
    def changes(self) -> int:
        return sum([layer.changes for layer in self.layers.values()])

    def lend(self, keyword: str, one_token: bool) -> Lent:
        """Layers of one kind and length share their carriers, so that a program has few symbols."""
        layers, shared, self.measures = {}, dict[Any, Extent](), {}

        def extent(layer: ShardedLayer, length: str) -> Extent:
            spare = int(not layer.name.startswith(_CROSS))
            key = spare, layer.samples, layer.seen, length == "visible" and layer.window
            if key not in shared:
                shared[key] = Extent(len(shared), spare)
                # The next token's length is the mask's, and that of several is not: they must not share a history.
                self.measures[f"{'cross' if not spare else 'token' if one_token else 'tokens'}{len(shared)}"] = (
                    layer,
                    length,
                    spare,
                )
            return shared[key]

        for path, cache in _caches(self.cache):
            for index, layer in enumerate(cache.layers):
                if type(layer) in STOCK_LAYERS:
                    layer = cache.layers[index] = self._adopt(f"{path}{index}", layer)
                if isinstance(layer, ShardedLayer):
                    lengths = ("seen", "visible" if layer.is_sliding else "seen")
                    extents = [extent(layer, each) if layer.forms else None for each in lengths]
                    layers[layer.name] = LentLayer(layer.window, layer.forms, *extents)
        carriers = {name: torch.empty(shape) for name, shape in self.carrier_shapes().items()}
        return Lent(keyword, _packed(self.cache), layers, carriers)

    def _adopt(self, name: str, stock: Any) -> ShardedLayer:
        self.layers[name] = ShardedLayer(name, stock, self.shards, self._device)
        return self.layers[name]

    def carrier_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: (x.samples, getattr(x, length) + spare, 0) for name, (x, length, spare) in self.measures.items()}

    def take_back(self, shell: Shell) -> None:
        """Gives the cache the state in which a call has left it."""
        _unpacked(shell, lambda name: self.layers.get(name) or self._adopt(name, DynamicLayer()), self.cache)

    def full(self, slot: str) -> Tensor:
        return self.layers[slot.rpartition(".")[0]].full(slot)

    def release(self, with_content: bool) -> None:
        """Gives the cache its stock layers back. Without `with_content`, those that would need a gather are empty."""
        for _, cache in _caches(self.cache):
            for index, layer in enumerate(cache.layers):
                if isinstance(layer, ShardedLayer):
                    if not (with_content or all(map(self.shards.is_full, layer.slots))):
                        layer.seen, layer.forms = 0, ()
                    cache.layers[index] = layer.released()

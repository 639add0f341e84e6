"""transformers' cache layers for keys and values that stay on the ranks.

Between calls a `ShardedLayer` stands in the user's `Cache` for each stock layer, and knows only lengths. In a trace a
`TracedLayer` does. The model sees keys of just the stock length, so it needs no support for a static cache.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from autopar.ops.cache import POSITIONS, cache_append, cache_read
from autopar.runtime.cache import ShardedCache
from autopar.torch_private import version_of

STOCK_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
PARTS = ("keys", "values")


class Form(NamedTuple):
    """The type and the sizes of a layer's keys or values, but for the samples and the positions."""

    dtype: torch.dtype
    heads: tuple[int, ...]
    width: int

    @staticmethod
    def of(dtype: torch.dtype, shape: Any) -> "Form":
        return Form(dtype, tuple(shape[1:POSITIONS]), shape[-1])

    def shape(self, samples: Any, length: Any) -> tuple[Any, ...]:
        return samples, *self.heads, length, self.width


class _Layer(DynamicLayer):
    """It has `seen` so many tokens, and attention sees the latest `visible` of them."""

    visible: Any

    def __init__(self, name: str, window: int | None, seen: Any, forms: tuple[Form, ...]) -> None:
        self.name, self.window, self.seen, self.forms = name, window, seen, forms
        self.slots = [f"{name}.{part}" for part in PARTS]
        self.is_sliding = window is not None
        if window is not None:
            self.sliding_window = window

    @property
    def is_initialized(self) -> bool:  # type: ignore[override]
        return bool(self.forms)

    def get_seq_length(self) -> int:
        return self.seen

    def get_mask_sizes(self, query_length: int, *_: Any) -> tuple[int, int]:
        return self.visible + query_length, self.seen - self.visible

    def get_max_length(self) -> int:
        return -1 if self.window is None else self.window


@dataclass(frozen=True)
class Extent:
    """A number of tokens as the size of an empty tensor, which a trace can take for a symbol.

    A symbol is at least 2, so for a layer that grows the size counts the next token too.
    """

    carrier: int  # which of the call's tensors of the shape (samples, size, 0)
    spare: int


class TracedLayer(_Layer):
    def __init__(
        self,
        name: str,
        window: int | None = None,
        forms: tuple[Form, ...] = (),
        lengths: tuple[Any, Any] = (0, 0),
        carrier: Any = None,
    ) -> None:
        super().__init__(name, window, lengths[0], forms)
        self.visible, self._carrier = lengths[1], carrier
        self.written: dict[str, Tensor] = {}
        self._given: list[tuple[Tensor, int]] = []  # the keys and the values, once the model has them

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self._given:
            raise ValueError("it adds to a layer of the key-value cache that it has used before in the same call")
        new, count = (key_states, value_states), key_states.shape[POSITIONS]
        if value_states.shape[POSITIONS] != count or value_states.shape[0] != key_states.shape[0]:
            raise ValueError("it caches keys and values of different lengths")
        if not torch.is_grad_enabled():  # A trace with gradients is only planned from.
            self.written = {slot: cache_append(x, slot, self.visible + count) for slot, x in zip(self.slots, new)}
        given = list(self.written.values()) if self.forms and self.written else [x.clone() for x in new]
        self._given = [(x, version_of(x)) for x in given]
        self.forms = tuple(Form.of(x.dtype, x.shape) for x in new)
        self.seen, self.visible = self.seen + count, self.visible + count
        return given[0], given[1]

    def _part(self, index: int) -> Tensor | None:
        if self.written and self.is_sliding:
            raise ValueError("it reads a sliding window of the key-value cache after adding to it")
        if self.forms and not self._given:
            shapes = [form.shape(self._carrier.shape[0], self.visible) for form in self.forms]
            read = (cache_read(self._carrier, s, shape, f.dtype) for s, shape, f in zip(self.slots, shapes, self.forms))
            self._given = [(x, version_of(x)) for x in read]
        return self._given[index][0] if self._given else None

    keys = property(lambda self: self._part(0))  # type: ignore[assignment]
    values = property(lambda self: self._part(1))  # type: ignore[assignment]

    def check_unwritten(self) -> None:
        if any(version_of(x) != version for x, version in self._given):
            raise ValueError("it writes in place to the keys or the values that the cache gave it")


class ShardedLayer(_Layer):
    """It takes over the content of the layer `stock`, and `released` gives it back. The ranks keep `held` positions."""

    def __init__(self, name: str, stock: Any, shards: ShardedCache, device: torch.device) -> None:
        super().__init__(name, getattr(stock, "sliding_window", None), 0, ())
        self._stock, self._shards, self.device = stock, shards, device
        self.samples = self.held = 0
        self.changes = 0  # counts what is done to it that a program for the next token may not survive
        self._take_over()

    def _take_over(self) -> None:
        stock, self.changes = self._stock, self.changes + 1
        self.seen, self.held, self.forms = stock.get_seq_length(), 0, ()
        if getattr(stock, "record_past", False):
            self._shards.record_past()
        for slot, part in zip(self.slots, PARTS):
            if self.seen:
                full = getattr(stock, part).detach().to(self.device)
                self._shards.put(slot, full)
                self.samples, self.held = len(full), full.shape[POSITIONS]
                self.forms += (Form.of(full.dtype, full.shape),)
        stock.keys = stock.values = None

    def released(self) -> Any:
        """The stock layer, with the full keys and values."""
        stock = self._stock
        stock.is_initialized = False
        if self.forms:
            keys, values = self.keys, self.values
            stock.lazy_initialization(keys, values)
            stock.keys, stock.values = keys, values
        if self.is_sliding:
            stock.cumulative_length = self.seen
        for slot in self.slots:
            self._shards.drop(slot)
        return stock

    @property
    def visible(self) -> int:  # type: ignore[override]
        return self.seen if self.window is None else min(self.seen, self.window - 1)

    @property
    def record_past(self) -> bool:
        return getattr(self._stock, "record_past", False)

    def activate_past_recording(self, **options: Any) -> None:
        if self.is_sliding:
            self._stock.activate_past_recording(**options)
            self._shards.record_past()

    def grow(self, count: int) -> None:
        self.seen += count
        self.held = self.seen if self.window is None else self.held + count if self.record_past else self.visible

    def full(self, slot: str) -> Any:
        if not self.forms:
            return None
        form = self.forms[self.slots.index(slot)]
        return self._shards.full(slot, form.shape(self.samples, self.held), form.dtype, self.device)

    keys = property(lambda self: self.full(self.slots[0]))  # type: ignore[assignment]
    values = property(lambda self: self.full(self.slots[1]))  # type: ignore[assignment]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if len(beam_idx) != self.samples:
            return self._as_stock("reorder_cache", beam_idx)
        for slot in self.slots if self.forms else ():
            self._shards.reorder(slot, beam_idx)

    def crop(self, tokens_to_remove: int) -> None:
        count = -int(tokens_to_remove)
        forgotten = self.window is not None and self.seen >= self.window and not self.record_past
        if not 0 <= count < self.held or forgotten:
            return self._as_stock("crop", tokens_to_remove)
        self.seen -= count
        self.held = min(self.held - count, self.visible)
        for slot in self.slots:
            self._shards.crop(slot, count, self.held)

    def _as_stock(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """What is seldom asked for is done by the stock layer, on the full tensors."""
        stock = self.released()
        try:
            return getattr(stock, method)(*args, **kwargs)
        finally:
            self._take_over()

    def update(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_stock("update", *args, **kwargs)

    def reset(self) -> None:
        self._as_stock("reset")

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._as_stock("batch_repeat_interleave", repeats)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._as_stock("batch_select_indices", indices)

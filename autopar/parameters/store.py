"""The model's parameters and buffers: replaced at `compile`, laid out at the first plan, and lent to each call.

On real ranks a parameter is a DTensor that holds this rank's shard (see `sharded_store`). On a fake mesh it stays
a full tensor, and each rank is lent its shard (see `full_store`).
"""

import copy
import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from autopar.capture.annotations import TRACING
from autopar.errors import CaptureError, ExecutionError
from autopar.ir.storage import Storage
from autopar.parameters.aliasing import check_parameters_unshared, sharing_memory
from autopar.parameters.deferred import is_deferred, replay
from autopar.parameters.lazy import LazyTensor, become
from autopar.parameters.replacement import Detached, check_replaceable
from autopar.parameters.sharded import as_plain
from autopar.torch_private import (
    buffers_of,
    children_of,
    foreach_add_,
    hooks_of,
    parameters_of,
    tree_leaves,
    tree_map_only,
)

_MODULES_OWN = frozenset(vars(nn.Module()))


def aliases_of(module: nn.Module) -> dict[str, str]:
    """Each further name of a tied tensor, with its first."""
    first: dict[int, str] = {}
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    return {name: first[id(tensor)] for name, tensor in named if first.setdefault(id(tensor), name) != name}


def _views_of_parameters(module: nn.Module) -> list[tuple[dict[str, Any], str, str, str]]:
    """Each plain attribute that shares a parameter's memory: its table, key and full name, and the parameter's name."""
    places = {
        f"{prefix}.{key}".lstrip("."): (vars(inner), key)
        for prefix, inner in module.named_modules()
        for key, value in vars(inner).items()
        if type(value) is Tensor
    }
    parameters = dict(module.named_parameters())
    pairs = sharing_memory([*parameters.items(), *((path, table[key]) for path, (table, key) in places.items())])
    both_ways = (each for pair in pairs for each in (pair, pair[::-1]))
    return [(*places[path], path, name) for path, name in both_ways if path in places and name in parameters]


def zeros_like_absent(absent: Tensor) -> Tensor:
    """With its strides, which a trace has relied on. `torch.zeros_like` would ask a stand-in for its values."""
    meta = torch.empty_strided(absent.shape, absent.stride(), dtype=absent.dtype, device="meta")
    return torch.zeros_like(meta, device="cpu")


@contextmanager
def lasting() -> Iterator[None]:
    """A context for making tensors that outlive the call, which may be under `inference_mode`."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class StoredTypes(NamedTuple):
    master: torch.dtype | None = None  # None keeps each parameter's own
    frozen: torch.dtype | None = None  # a frozen parameter of this type keeps it


class Weights:
    """The base of the real and fake meshes' stores. `absent` has the tensors that have no memory yet."""

    def __init__(self, module: nn.Module, device: torch.device, types: StoredTypes) -> None:
        check_replaceable(module)
        check_parameters_unshared(module)
        self.device, self.stored_dtype = device, types.master
        self.storage: Mapping[str, Storage] = {}
        self.aliases = aliases_of(module)
        self.own_dtypes = {name: parameter.dtype for name, parameter in module.named_parameters()}
        frozen = (name for name, parameter in module.named_parameters() if not parameter.requires_grad)
        self._without_master = {name for name in frozen if self.own_dtypes[name] == types.frozen}
        named = [*module.named_parameters(), *module.named_buffers()]
        self.absent: dict[str, Tensor] = {name: tensor for name, tensor in named if tensor.is_meta}
        self._index(module)
        self._views = _views_of_parameters(module)

    def _index(self, module: nn.Module) -> None:
        self.module = module
        self._find_tables()
        self._fills: list[Callable[[], None]] = []
        self._filled: set[str] = set()

    def _find_tables(self) -> None:
        self._tables: dict[str, tuple[Any, str]] = {
            f"{prefix}.{key}" if prefix else key: (table, key)
            for prefix, inner in self.module.named_modules(remove_duplicate=False)
            for table in (parameters_of(inner), buffers_of(inner), children_of(inner))
            for key in table
        }
        self._prefixes = [f"{prefix}." if prefix else "" for prefix, _ in self.module.named_modules()]
        self._buffer_tables = [buffers_of(inner) for inner in self.module.modules()]

    def buffers(self) -> dict[str, Tensor]:
        """As `named_buffers`, but quick enough for every step. Between steps a buffer may be set, added or removed."""
        found: dict[int, tuple[str, Tensor]] = {}
        for prefix, table in itertools.compress(zip(self._prefixes, self._buffer_tables), self._buffer_tables):
            for key, buffer in table.items():
                if buffer is not None:
                    if type(buffer) is not Tensor:  # one that was computed from parameters is sharded like them
                        buffer = table[key] = as_plain(buffer)
                    found.setdefault(id(buffer), (prefix + key, buffer))
        return dict(found.values())

    @property
    def buffer_names(self) -> list[str]:
        return list(self.buffers())

    def _seal(self) -> None:
        """Notes the modules and parameters that the model must keep from here on."""
        for name in self.absent.keys() & self.buffer_names:
            if is_deferred(buffer := self.get(name)):
                self.put(name, LazyTensor.of(buffer, buffer.dtype, self.device, self.materialize))
        for table, key, path, name in self._views:
            if not any(sharing_memory([(path, table[key]), (name, self.get(name))])):
                table[key] = Detached.of(table[key], path, name)
        self._views = []
        self._holders = [
            table for each in self.module.modules() for table in (parameters_of(each), children_of(each)) if table
        ]
        self._members = self._present()
        self._parameters = [self.get(name) for name in self.own_dtypes]

    def _present(self) -> list[Any]:
        return [member for table in self._holders for member in table.values()]

    def _replay_attributes(self) -> None:
        """Gives values to the deferred tensors that are plain attributes: a trace takes those as they are."""
        holding = [
            (vars(module), name)
            for module in self.module.modules()
            for name, value in vars(module).items()
            if name not in _MODULES_OWN and any(map(is_deferred, tree_leaves(value)))
        ]
        found = {str(id(x)): x for table, name in holding for x in tree_leaves(table[name]) if is_deferred(x)}
        found = {key: tensor for key, tensor in found.items() if not isinstance(tensor, nn.Parameter)}
        values = dict(replay(found, agree=self._agree)) if found else {}
        for table, name in holding:
            table[name] = tree_map_only(Tensor, lambda x: values.get(str(id(x)), x), table[name])

    def signature(self) -> Hashable:
        """The properties of the parameters and buffers that a trace depends on."""
        present = self._present()
        if len(present) != len(self._members) or not all(map(operator.is_, present, self._members)):
            before = set(map(id, self._members))
            named = [*self.module.named_modules(), *self.module.named_parameters()][1:]
            name = next((repr(name) for name, member in named if id(member) not in before), "A module or parameter")
            raise ExecutionError(
                f"{name} was added, replaced or removed after compile, which had already laid out the model. Make such "
                "changes (adapters, a new head, resized embeddings) before compile; copy new values in with copy_."
            )
        self.give_masters()
        buffers = [(name, buffer.dtype, buffer.shape) for name, buffer in self.buffers().items()]
        return *[(parameter.requires_grad, parameter.dtype) for parameter in self._parameters], *buffers

    def give_masters(self, trained: Collection[int] = ()) -> None:
        """Widens the parameters that are frozen no longer, and those with these ids, to keep their small updates."""
        names = {name for name in self._without_master if (x := self.get(name)).requires_grad or id(x) in trained}
        if names:
            self.materialize()
            self._without_master = self._without_master - names
            with lasting():
                for name in sorted(names):
                    self.get(name).data = self.get(name).data.to(self.dtype_of(name))

    def refresh(self) -> None:
        """Before a trace: the user may have cast the model, or registered a buffer."""
        self._find_tables()
        if self.stored_dtype is None:
            self.own_dtypes = {name: self.get(name).dtype for name in self.own_dtypes}

    def convert(self, function: Callable[[Tensor], Tensor]) -> None:
        """Applies the cast of `Module.to`, `.float()` and the like. The mesh decides the device."""
        dtypes = {tensor.dtype for tensor in (*self._parameters, *self.buffers().values())}
        results = {dtype: function(torch.empty(0, dtype=dtype, device=self.device)) for dtype in dtypes}
        for result in results.values():
            if result.device != torch.empty(0, device=self.device).device:
                raise ExecutionError(
                    f"A compiled model stays on its mesh's device, {self.device}, and cannot move to {result.device}. "
                    "For a copy elsewhere, use autopar.full_state_dict."
                )
        if any(result.dtype != dtype for dtype, result in results.items()):
            if self.stored_dtype:
                raise ExecutionError(
                    "The strategy's param_dtype and master_dtype decide this model's types. Set those."
                )
            self.materialize()
            self.module._apply(function)

    def of_copy(self, module: nn.Module) -> Self:
        """The store for `module`, a deep copy of this store's."""
        weights = copy.copy(self)
        weights.absent = {}
        weights._index(module)
        weights._seal()
        return weights

    def get(self, name: str) -> Any:
        table, key = self._tables[name]
        return table[key]

    def put(self, name: str, tensor: Tensor) -> None:
        for each in (name, *(alias for alias, first in self.aliases.items() if first == name)):
            table, key = self._tables[each]
            table[key] = tensor

    def dtype_of(self, name: str) -> torch.dtype:
        own = self.own_dtypes[name]
        return self.stored_dtype or own if own.is_floating_point and name not in self._without_master else own

    @property
    def waiting(self) -> bool:
        """Whether `materialize` has work to do."""
        return bool(self.absent or self._fills)

    def defer(self, fill: Callable[[], None], names: Collection[str]) -> bool:
        """Puts off a checkpoint's `fill` until the tensors have memory. False if they have it now."""
        if self.absent:
            self._fills.append(fill)
            self._filled.update(self.aliases.get(name, name) for name in names)
        else:
            self._fills.clear()  # one that failed; this load takes its place
        return bool(self.absent)

    def lacking(self) -> list[str]:
        """The tensors that have no value and no way to get one."""
        for name in self.absent.keys() & self.buffer_names:
            if not (isinstance(self.get(name), LazyTensor) or self.get(name).is_meta):  # the user has assigned it
                del self.absent[name]
        return [name for name, tensor in self.absent.items() if name not in self._filled and not is_deferred(tensor)]

    def make_room(self, state: Mapping[str, Any]) -> None:
        """Gives memory to the tensors that `state` is about to fill."""
        if self._fills:
            self.materialize()
        with lasting():
            for key, value in state.items():
                name = self.aliases.get(key, key)
                if name in self.absent and isinstance(value, Tensor) and value.shape == self.absent[name].shape:
                    self._install(name, None)

    def materialize(self) -> None:
        """Gives memory and values to whatever has none."""
        if not self.waiting:
            return
        if TRACING.get():
            raise CaptureError(
                "A weight was read from outside the model before it had a value. Call materialize() first."
            )
        if lacking := self.lacking():
            raise ExecutionError(
                f"{lacking[0]!r} is on the meta device and has no value ({len(lacking)} such tensors in all). Build "
                "the model under autopar.deferred_init(), or give it its values with autopar.load()."
            )
        with lasting():
            wanted = {name: tensor for name, tensor in self.absent.items() if name not in self._filled}
            for name, value in replay(wanted, agree=self._agree) if wanted else ():
                self._install(name, value)
                del value
            for name in list(self.absent):
                self._install(name, None)
            fills, self._fills = self._fills, []
            try:
                while fills:
                    fills[0]()
                    del fills[0]
            finally:
                self._fills = fills  # after a failure the model must not run on zeros

    def _install(self, name: str, value: Tensor | None) -> None:
        like = self.absent.pop(name)
        if name in self.own_dtypes:
            self._install_parameter(name, value)
            return
        value = (zeros_like_absent(like) if value is None else value).to(self.device)
        buffer = self.get(name)
        become(buffer, value.clone()) if isinstance(buffer, LazyTensor) else self.put(name, value)

    def _install_parameter(self, name: str, value: Tensor | None) -> None:
        raise NotImplementedError

    def _agree(self, tensor: Tensor) -> Tensor:
        return tensor

    def lay_out(self, storage: Mapping[str, Storage]) -> None:
        self.storage = storage

    def arrange(self) -> None:
        """Moves the parameters to their layouts, once all ranks are known to have made the same plan."""

    def shards(self, rank: int) -> dict[str, Tensor]:
        raise NotImplementedError

    def gradients(self, names: Collection[str], by_rank: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        """The ranks' shards of the gradients, as tensors of their parameters' kind."""
        raise NotImplementedError

    def add_gradients(self, gradients: dict[str, Tensor]) -> None:
        hooked, sums, terms = {}, [], []
        for name, gradient in gradients.items():
            parameter = self.get(name)
            if any(hooks_of(parameter)):
                hooked[parameter] = gradient
            elif parameter.grad is None:
                parameter.grad = gradient
            else:
                sums.append(parameter.grad)
                terms.append(gradient)
        if sums:
            with torch.no_grad():
                foreach_add_(sums, terms)
        if hooked:  # hooks see the whole step's gradient, as on one device
            torch.autograd.backward(list(hooked), list(hooked.values()))

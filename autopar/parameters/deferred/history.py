"""How each deferred storage came by its value, and the player that computes it again.

A `DeferredStorage` points at the last `Step` that wrote it, and a step at the steps that it needs. Views are not
steps: an operand is a `View` of a storage, so a write through one view is seen through all.

    weight = empty(9, 4)        no step
    weight.uniform_()           A   draws after the seed
    weight.normal_()            B   draws after A, and overwrites everything, so it needs no value from A
    weight[0].zero_()           C   needs B

To get `weight`, the player runs A into scratch memory for the generator's sake, drops that, and runs B and C.
"""

import ctypes
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from autopar.torch_private import disable_dispatch_modes, tree_leaves, tree_map_only

_clock = itertools.count()
# glibc neither reuses nor returns a freed tensor that lies between small live objects, so without trimming the
# process grows to the size of the whole model. Other allocators have no such call.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda padding: 0)
_TRIM_BYTES = 2**20


@dataclass(eq=False, repr=False)
class DeferredStorage:
    """Memory that was never allocated. Whatever no step wrote reads as zero."""

    meta: torch.UntypedStorage
    recording: "Recording"
    last: "Step | None" = None


@dataclass(frozen=True)
class View:
    """A tensor's place in a storage."""

    storage: DeferredStorage
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugate: bool

    @classmethod
    def of(cls, meta: Tensor, storage: DeferredStorage) -> "View":
        return cls(storage, meta.dtype, int(meta.storage_offset()), tuple(meta.shape), meta.stride(), meta.is_conj())

    def over(self, memory: torch.UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device="cpu").set_(memory, self.offset, self.shape, self.strides)
        return tensor.conj() if self.conjugate else tensor

    def covers_storage(self) -> bool:
        elements = 1
        for stride, size in sorted(zip(self.strides, self.shape)):
            if size != 1 and stride != elements:
                return False
            elements *= size
        return elements * self.dtype.itemsize == self.storage.meta.nbytes()


@dataclass(frozen=True, eq=False, repr=False)
class Seed:
    """A generator state that came from the user: the one at entry, or one that `manual_seed` set."""

    state: Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """One recorded call."""

    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    # For each leaf of the result, where it goes; None unless it is a new tensor.
    results: tuple[View | None, ...] = ()
    reads: tuple["Step", ...] = ()
    # The last writer of a storage that this step overwrites only in part.
    keeps: tuple["Step", ...] = ()
    # A storage that is overwritten entirely, and so need not be cleared first.
    fills: DeferredStorage | None = None
    # If it draws random numbers: what left the generator in the state that it starts from.
    after: "Step | Seed | None" = None
    recording: "Recording | None" = None
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    time: int = field(default_factory=lambda: next(_clock))

    def storages(self) -> list[DeferredStorage]:
        return [leaf.storage for leaf in (*tree_leaves(self.arguments), *self.results) if isinstance(leaf, View)]


class Recording:
    """The random history of one `deferred_init` block.

    A recorded draw cannot advance the real generator by the right amount, so it leaves it in a state of its own, a
    bookmark. The next draw that finds a bookmark follows that draw; one that finds any other state follows a new seed.
    So `manual_seed`, `fork_rng` and private generators need no interception, and later draws do not repeat these.
    """

    def __init__(self) -> None:
        self.time = next(_clock)
        self.seeds: list[Seed] = []
        self._bookmarks: dict[bytes, Step] = {}
        # Serves `.item()` and its like; it remembers generator states, so that each draw is skipped only once.
        self.player = Player()

    def position(self, generator: torch.Generator) -> Step | Seed:
        state = generator.get_state()
        if step := self._bookmarks.get(state.numpy().tobytes()):
            return step
        self.seeds.append(Seed(state))
        return self.seeds[-1]

    def bookmark(self, generator: torch.Generator, step: Step) -> None:
        head = generator.get_state()[:8]
        entropy = int(torch.randint(2**31, (), generator=generator, device="cpu"))
        for seed in itertools.count(entropy):
            state = generator.manual_seed(seed).get_state()
            state[:8] = head  # What `initial_seed()` reports.
            if self._bookmarks.setdefault(state.numpy().tobytes(), step) is step:
                generator.set_state(state)
                return


def ancestry(steps: Iterable[Step | None]) -> list[Step]:
    """`steps` and all whose values they need, in the order of recording."""
    pending = [step for step in steps if step]
    found = set()
    while pending:
        if (step := pending.pop()) not in found:
            found.add(step)
            pending += step.reads + step.keeps
    return sorted(found, key=lambda step: step.time)


@contextmanager
def isolated() -> Iterator[None]:
    """Real CPU arithmetic, whatever modes the caller is in, that leaves no trace in torch's global state."""
    dtype = torch.get_default_dtype()
    with disable_dispatch_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        state = torch.get_rng_state()
        try:
            yield
        finally:
            torch.set_rng_state(state)
            torch.set_default_dtype(dtype)


class Player:
    """Computes storages one at a time, and keeps nothing between them but generator states.

    A value that two storages need is computed twice. That is what bounds memory: in the order of recording, a cast of
    the finished model would keep every weight alive.
    """

    def __init__(self, states: dict[Step | Seed, Tensor] | None = None) -> None:
        self._states = states or {}

    def compute(self, storage: DeferredStorage) -> torch.UntypedStorage:
        with isolated():
            memory = self._play(ancestry([storage.last]), storage)
            return memory[storage] if storage in memory else _allocate(storage, clear=True)

    def _state_after(self, position: Step | Seed) -> Tensor:
        skipped = []
        cursor: Step | Seed | None = position
        while isinstance(cursor, Step) and cursor not in self._states:
            skipped.append(cursor)
            cursor = cursor.after
        if isinstance(cursor, Seed):
            self._states.setdefault(cursor, cursor.state)
        # How many numbers a draw takes can depend on its size and its operands, so only running it tells.
        for step in reversed(skipped):
            self._play([*ancestry(step.reads), step], None)
        return self._states[position]

    def _play(self, steps: list[Step], wanted: DeferredStorage | None) -> dict[DeferredStorage, torch.UntypedStorage]:
        memory: dict[DeferredStorage, torch.UntypedStorage] = {}
        last_use = {storage: step for step in steps for storage in step.storages()}
        for step in steps:
            if step.after:
                torch.set_rng_state(self._state_after(step.after))
            if any(storage.meta.nbytes() >= _TRIM_BYTES for storage in step.storages()):
                _malloc_trim(0)
            _run(step, memory, discarded=wanted is None and step is steps[-1])
            if step.after:
                self._states[step] = torch.get_rng_state()
            for storage in step.storages():
                if last_use[storage] is step and storage is not wanted:
                    memory.pop(storage, None)
        return memory


def _allocate(storage: DeferredStorage, clear: bool) -> torch.UntypedStorage:
    return (torch.zeros if clear else torch.empty)(storage.meta.nbytes(), dtype=torch.uint8).untyped_storage()


def _run(step: Step, memory: dict[DeferredStorage, torch.UntypedStorage], discarded: bool) -> None:
    def tensor(view: View) -> Tensor:
        if view.storage not in memory:
            memory[view.storage] = _allocate(view.storage, clear=not discarded and view.storage is not step.fills)
        return view.over(memory[view.storage])

    args, kwargs = tree_map_only(View, tensor, step.arguments)
    torch.set_default_dtype(step.default_dtype)
    for view, result in zip(step.results, tree_leaves(step.function(*args, **kwargs))):
        if view is None:
            continue
        # A meta kernel may predict other strides than the real one gives, and later views rely on the prediction.
        if View.of(result, view.storage) == view:
            memory[view.storage] = result.untyped_storage()
        else:
            tensor(view).copy_(result)

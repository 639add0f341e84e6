"""Captures a rank's step, with its collectives, as a CUDA graph, which the host then launches with one call.

    call 1      runs as usual, and compiles its kernels
    call 2      runs as usual, and is watched for waits for the device, which a capture does not allow
    call 3      is captured, and replayed
    later       the inputs, the seed and the loss's scale are copied to where the graph reads them; it is replayed

A graph reads parameters, buffers and constants where they lie, and is dropped if one of them moves. NCCL needs all
ranks to capture together and to replay the graphs of one capture, so they tell each other their state before each step.
"""

import atexit
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from autopar.capture.request import Key
from autopar.distributed.checksums import checksum
from autopar.errors import ExecutionError
from autopar.ir.instructions import Compute, Nested, PlanDispatch
from autopar.ops.host import for_any_values
from autopar.ops.sharded_masks import sharded_mask
from autopar.passes.lowered import Lowered
from autopar.rules.random import sample
from autopar.rules.registry import is_opaque
from autopar.runtime.executor import StepExecutor
from autopar.runtime.gradients import Kept
from autopar.torch_private import storage_users

T = TypeVar("T")
Results = tuple[dict[Key, Tensor], dict[str, Tensor]]
Everyones = Callable[[Sequence[int]], Sequence[Sequence[int]]]  # from this rank's numbers to those of all ranks

MOST_GRAPHS, _MOST_SHAPES, _WATCHED = 16, 256, 2
_IN_PLACE = ("buffer", "constant")
_INSTEAD = "Set Strategy(cuda_graphs=False)."


class CudaRecorder:
    """All that is asked of torch.cuda. The graphs of one recorder share their memory, as only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def watch(self, work: Callable[[], T]) -> tuple[T, str | None]:
        """The result, and the place of a wait for the device, if there was one."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = work()
            finally:
                torch.cuda.set_sync_debug_mode(before)
        waits = (each for each in caught if "called a synchronizing" in str(each.message))
        return result, next((f"{each.filename}:{each.lineno}" for each in waits), None)

    def capture(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """The result, whose tensors get their values only from a replay; and the function that replays."""
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as a data loader's and NCCL's watchdog, go on calling CUDA meanwhile.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            result = work()
        return result, graph.replay


RECORDERS: dict[str, Callable[[], Any]] = {"cuda": CudaRecorder}


def obstacle(lowered: Lowered) -> str | None:
    """Why these programs cannot be captured, as far as their instructions show. It is the same on all ranks."""
    if lowered.preview:
        return "with micro-batches, the loss needs statistics from a forward pass of its own"
    for each in lowered.instructions:
        target = each.target if isinstance(each, Compute) else None
        sized_by_data = target is not None and any(lowered.context.graph.data_sized(x.value) for x in each.results)
        if isinstance(each, Nested):
            reason = "branches or loops on a tensor's value"
        elif isinstance(each, PlanDispatch):
            reason = "sends tokens to experts, whose numbers the host must read"
        elif torch.Tag.data_dependent_output in getattr(target, "tags", ()) or sized_by_data:
            reason = f"calls {target}, whose result the host must read"
        elif target is sample:
            reason = "draws from a generator, which the host seeds for each step"
        elif target is sharded_mask and each.args[1]:  # type: ignore[attr-defined]
            reason = "attends over a sharded sequence under a mask, by whose values the host picks kernels"
        elif target is not None and is_opaque(target):
            reason = f"calls the custom op {target}, whose Python a replay would not run"
        else:
            continue
        return f"{each.op.where if each.op else 'the model'} {reason}"
    return None


def refusal(reason: str) -> ExecutionError:
    return ExecutionError(f"The step cannot be captured as a CUDA graph: {reason}. {_INSTEAD}")


@dataclass
class _Graph:
    replay: Callable[[], None]
    inputs: dict[Key, Tensor]
    results: Results
    addresses: list[int]


class StepGraphs:
    """One rank's graphs, one for each set of shapes. If they are `demanded`, a step that waits is refused."""

    def __init__(self, device: torch.device, demanded: bool) -> None:
        self.device, self.demanded = device, demanded
        # Gradients are handed out where the graphs write them, until someone still holds one at the next step.
        self.copies_gradients = False
        self.clear()
        _ALIVE.add(self)
        atexit.unregister(release_cuda_graphs)
        atexit.register(release_cuda_graphs)  # anew, so that it runs before the process group's end

    def clear(self) -> None:
        self.graphs: dict[Hashable, _Graph] = {}  # by all ranks' numbers
        self._numbers: dict[Hashable, int] = {}  # of this rank's programs and shapes
        self._calls: Counter[Hashable] = Counter()
        self._waits: dict[int, str | None] = {}
        self._buckets: dict[Hashable, Tensor] = {}  # all graphs write the same ones
        self._lent: list[tuple[Tensor, int]] = []  # a gradient in each buffer, with that memory's count of users
        self._recorder: Any = None

    def step(self, run: StepExecutor, everyones: Everyones) -> Results:
        number, addresses = self._number(run), _addresses(run)
        held = any(storage_users(gradient) != users for gradient, users in self._lent)
        moved = any(key[1] == number and graph.addresses != addresses for key, graph in self.graphs.items())  # type: ignore[index]
        state = number, held, moved or len(self._numbers) > _MOST_SHAPES, bool(self._waits.get(number))
        numbers, holders, stale, waited = zip(*everyones(state))
        if any(holders) or any(stale):
            self.copies_gradients |= any(holders)
            self.clear()
            return self.step(run, everyones)
        if any(waited) and self.demanded:
            raise refusal(f"it waits for the device, at {self._waits.get(number) or 'a place on another rank'}")
        key = numbers, number
        if key not in self.graphs:
            if any(waited) or len(self.graphs) == MOST_GRAPHS:
                return run.step()
            self._recorder = self._recorder or RECORDERS[self.device.type]()
            self._calls[key] += 1
            run.finish_downloads()
            with for_any_values():
                if self._calls[key] < _WATCHED:
                    return run.step()
                if self._calls[key] == _WATCHED:
                    results, self._waits[number] = self._recorder.watch(run.step)
                    return results
                self._capture(key, run, addresses, everyones)
        return self._replay(self.graphs[key], run.rank.sources)

    def _number(self, run: StepExecutor) -> int:
        """A capture fixes the programs, the sources' shapes and strides, and the values of those on the host."""
        sources, kind = run.rank.sources.items(), self.device.type
        fixed = [(key, x.shape, x.stride(), x.dtype, x.device.type == kind or checksum([x])) for key, x in sources]
        return self._numbers.setdefault((run.sized, *fixed), len(self._numbers))

    def _capture(self, key: Hashable, run: StepExecutor, addresses: list[int], everyones: Everyones) -> None:
        given, failure = run.rank.sources, None
        inputs = {name: x.clone() for name, x in given.items() if name[0] not in _IN_PLACE}
        kept: Kept = {name: (flat, storage_users(flat)) for name, flat in self._buckets.items()}
        run.rank.sources = given | inputs
        run.gradients.keep_buckets_in(kept)
        try:
            results, replay = self._recorder.capture(run.step)
        except (RuntimeError, ExecutionError) as error:
            failure = error
        run.rank.sources = given
        if failed := [rank for rank, (flag,) in enumerate(everyones([failure is not None])) if flag]:
            self.clear()
            raise refusal(str(failure or f"it failed on rank {failed[0]}").rstrip(".")) from failure
        self._buckets = {name: flat for name, (flat, _) in kept.items()} | self._buckets
        kept.clear()
        self.graphs[key] = _Graph(replay, inputs, results, addresses)
        if not self.copies_gradients:
            gradients = (x for graph in self.graphs.values() for x in graph.results[1].values() if x.numel())
            self._lent = [
                (x, storage_users(x)) for x in {x.untyped_storage().data_ptr(): x for x in gradients}.values()
            ]

    def _replay(self, graph: _Graph, sources: dict[Key, Tensor]) -> Results:
        """The caller copies the outputs before the next replay."""
        with torch.no_grad():
            for key, place in graph.inputs.items():
                place.copy_(sources[key])
        graph.replay()
        outputs, gradients = graph.results
        return dict(outputs), {
            name: x.clone() if self.copies_gradients else x.detach() for name, x in gradients.items()
        }


def _addresses(run: StepExecutor) -> list[int]:
    in_place = (x for key, x in run.rank.sources.items() if key[0] in _IN_PLACE)
    return [x.data_ptr() for x in (*run.stored.values(), *in_place)]


_ALIVE: WeakSet[StepGraphs] = WeakSet()


def release_cuda_graphs() -> None:
    """Drops all graphs; later steps capture anew. NCCL cannot destroy a process group while a graph uses it."""
    for each in _ALIVE:
        each.clear()

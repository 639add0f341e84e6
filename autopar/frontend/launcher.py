"""Runs a call on the ranks that this process has, and collects their results."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from autopar.capture.refusals import check_unshared
from autopar.capture.request import Key
from autopar.distributed.agreement import CheckedCommunicator, Exchange, meet
from autopar.distributed.fake_world import FakeWorld
from autopar.distributed.peers import peers
from autopar.distributed.process_world import ProcessWorld, process_world
from autopar.frontend.dispatch import BoundCall, Dispatcher
from autopar.frontend.module_outputs import ModuleOutputs
from autopar.frontend.replays import Replays
from autopar.ir.graph import Source
from autopar.ir.storage import locate
from autopar.ops.host import upload
from autopar.parameters.full_store import check_agreement
from autopar.runtime.anomalies import Inspector, raise_first_anomaly
from autopar.runtime.checks import take_checks
from autopar.runtime.executable import Executable
from autopar.runtime.executor import StepExecutor
from autopar.runtime.gradients import Kept

Sources = dict[Key, Tensor]
T = TypeVar("T")


class Launcher:
    executor = StepExecutor

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher, self.compiler, self.weights = dispatcher, dispatcher.compiler, dispatcher.compiler.weights
        self._world: Any = None
        self._made_for: Any = None
        self._connected: WeakSet[Executable] = WeakSet()
        self._buckets: dict[int, Kept] = defaultdict(dict)  # by rank; all of the model's programs share them
        self._checked: WeakSet[Executable] = WeakSet()
        self.replays, self.module_outputs = Replays(self.compiler), ModuleOutputs(self.compiler.module)

    def world(self, call: BoundCall) -> FakeWorld | ProcessWorld:
        """After a failure, real ranks get new process groups: the old ones may hold messages that nobody took."""
        assert self.compiler.plan is not None
        mesh = self.compiler.plan.mesh
        if call.exchange is None:
            self._world = self._world if self._world and self._world.mesh == mesh else FakeWorld(mesh)
            return self._world
        if self._made_for != (key := (ranks := call.exchange.peers, ranks.failures)) or self._world.mesh != mesh:
            self._world, self._made_for = process_world(mesh, self.weights.device, ranks.timeout, key), key
            self._connected.clear()
        self._connect(call)
        return self._world

    def _connect(self, call: BoundCall) -> None:
        assert call.exchange is not None
        if (executable := call.bound.executable) not in self._connected:
            call.exchange.check()
            meet(peers(), "a first step")  # compares the inputs that are on a GPU now, since a wait costs nothing here
            with peers().waiting():
                self._world.communicator.connect(*executable.connections)
            self._connected.add(executable)

    def sources(self, call: BoundCall) -> Sources:
        """Everything that programs read, but for the parameters and the cotangents."""
        weights, executable = self.weights, call.bound.executable
        if weights.waiting:
            if call.exchange:
                call.exchange.check()
            weights.materialize()
        sources = {("input", name): upload(x.detach(), weights.device) for name, x in call.arguments.tensors.items()}
        if call.batch_split.counts is not None:
            self._fit_local_inputs(call, sources)
        sources |= {("buffer", name): weights.get(name) for name in weights.buffer_names}
        for (kind, name), value in executable.written_inputs.items():
            tensors = {(Source(source), each): x for (source, each), x in sources.items()}
            check_unshared((Source(kind), name), tensors, value.producer.where if value.producer else "The model")
        sources |= {("constant", name): tensor.detach() for name, tensor in executable.graph.constants.items()}
        if executable.random:
            seed = call.exchange.seed(self.dispatcher.seed_rank) if call.exchange else call.seed
            sources["seed", "seed"] = torch.full((), seed, device=weights.device)
        return sources

    def _fit_local_inputs(self, call: BoundCall, sources: Sources) -> None:
        """Lays local inputs out as the program reads them: in full, if it has one sample or cannot shard them."""
        batch_split, sharded, mine = call.batch_split, call.bound.executable.sharded_inputs, self.dispatcher.data_rank
        assert batch_split.counts is not None
        for name in call.arguments.tensors:
            tensor, dim = sources["input", name], batch_split.dims.get(name)
            if dim is not None and not batch_split.counts[mine]:
                tensor = tensor.new_empty([size * (i != dim) for i, size in enumerate(batch_split.shapes[mine][name])])
            if dim != sharded.get(name):
                if dim is not None:
                    parts = peers().objects(tensor.cpu())
                    tensor = torch.cat([parts[leader] for leader in self.dispatcher.leaders], dim).to(tensor.device)
                tensor = self._own_part(call, name, tensor, peers().rank)
            sources["input", name] = tensor

    def _own_part(self, call: BoundCall, name: str, full: Tensor, rank: int) -> Tensor:
        executable, grid = call.bound
        context = executable.context
        at, value = locate(context.mesh, rank), executable.graph.inputs[name]
        for axis, split in grid.splits(context.dims(value), context.input_layout(value), at):
            full = split.take(full, at[axis])
        return full

    def cotangents(self, call: BoundCall, given: Mapping[Key, Tensor]) -> Sources:
        executable, grid = call.bound
        sources = {("cotangent", ":".join(key)): cotangent for key, cotangent in given.items()}
        for name, value in executable.graph.sources[Source.COTANGENT].items() if executable.variable_length else ():
            assert executable.variable_length is not None
            full = sources["cotangent", name]
            sources["cotangent", name] = executable.variable_length.cropped(full, executable.context.dims(value), grid)
        return sources

    def start(self, call: BoundCall, sources: Sources) -> dict[int, StepExecutor]:
        (executable, grid), runs = call.bound, {}
        for rank, communicator in self.world(call).communicators.items():
            if call.exchange:
                communicator = CheckedCommunicator(communicator, call.exchange)  # type: ignore[assignment]
            own = self.own_sources(call, sources, rank)
            shards = self.weights.shards(rank)
            runs[rank] = self.executor(executable.for_rank(rank), grid, communicator, shards, own, self._buckets[rank])
        return runs

    def own_sources(self, call: BoundCall, sources: Sources, rank: int) -> Sources:
        """On a fake mesh this process holds the samples of all ranks, even with local inputs."""
        if call.exchange or not (sharded := call.bound.executable.sharded_inputs):
            return sources
        return sources | {("input", name): self._own_part(call, name, sources["input", name], rank) for name in sharded}

    def run(self, call: BoundCall, work: Callable[[int], T]) -> list[T]:
        return self.run_checked(call.exchange, work)

    def run_checked(self, exchange: Exchange | None, work: Callable[[int], T]) -> list[T]:
        if exchange is None:
            return self._world.run(work)
        try:
            results = self._world.run(work)
        except BaseException as error:
            if isinstance(error, Exception):
                exchange.check()  # if the ranks disagree, that is the cause, and nothing was sent
            exchange.peers.failures += 1
            self._world.communicator.hang_up()
            if "/gloo/" in str(error):  # its errors have no class of their own
                raise exchange.peers.lost(error) from error
            raise
        exchange.check()
        return results

    def _play(self, call: BoundCall, runs: dict[int, Any], part: Callable[[Any], T]) -> list[T]:
        return self.run(call, lambda rank: part(runs[rank]))

    def _gradient_names(self, call: BoundCall) -> Collection[str]:
        return call.bound.executable.graph.gradients

    def forward(self, call: BoundCall, runs: dict[int, StepExecutor]) -> dict[Key, Tensor]:
        return self._checked_outputs(call, self._inspected(call, runs, StepExecutor.forward))

    def complete(
        self, call: BoundCall, runs: dict[int, StepExecutor], part: Callable[[StepExecutor], Any]
    ) -> tuple[dict[Key, Tensor], dict[str, Tensor]]:
        """The outputs and the parameters' gradients, from `StepExecutor.step` or `StepExecutor.backward`."""
        part = part if call.detects_anomalies else self.replays.instead_of(part, call, self._world)
        outputs, gradients = zip(*self._inspected(call, runs, part))
        return self._checked_outputs(call, outputs), self.weights.gradients(self._gradient_names(call), gradients)

    def _inspected(self, call: BoundCall, runs: dict[int, StepExecutor], part: Callable[[StepExecutor], T]) -> list[T]:
        """Plays a part of the call. Under `detect_anomaly`, all ranks then raise if its results are not finite."""
        for rank, run in runs.items():
            run.rank.inspector = (
                (run.rank.inspector or Inspector(run.executable, rank)) if call.detects_anomalies else None
            )
        results = self._play(call, runs, part)
        if call.detects_anomalies:
            pairs: Any = (each if isinstance(each, tuple) else (each, {}) for each in results)
            notes = [run.rank.inspector.finish(*pair) for run, pair in zip(runs.values(), pairs)]
            raise_first_anomaly(peers().objects(notes[0]) if call.exchange else notes)
        return results

    def _checked_outputs(self, call: BoundCall, by_rank: Sequence[dict[Key, Tensor]]) -> dict[Key, Tensor]:
        """A program's first call reads its checks at once, since beside compiling a wait costs nothing."""
        take_checks(outputs := agreed(by_rank), at_once=call.bound.executable not in self._checked)
        self._checked.add(call.bound.executable)
        return outputs

    def local_part(self, call: BoundCall, name: str, full: Tensor) -> Tensor:
        """A fresh copy of the part of an input's gradient, or of its new value, that belongs to this process."""
        like, counts, dim = call.arguments.tensors[name], call.batch_split.counts, call.batch_split.dims.get(name)
        if counts is not None and dim is not None:
            mine = self.dispatcher.data_rank
            samples = full.narrow(dim, sum(counts[:mine]), counts[mine])
            full = samples[tuple(map(slice, like.shape))] if like.numel() else torch.empty_like(like)
        return full.to(like.device, copy=True)

    def write_back(self, call: BoundCall, outputs: dict[Key, Tensor]) -> None:
        """Updates the buffers and arguments that the forward changed, and hands over the watched modules' outputs."""
        self.module_outputs.deliver(call.bound.executable.captured, outputs)
        changed = [(self.weights.get(name), x.clone()) for (kind, name), x in outputs.items() if kind == "buffer"]
        changed += [
            (call.arguments.tensors[name], self.local_part(call, name, x))
            for (kind, name), x in outputs.items()
            if kind == "input"
        ]
        for tensor, value in changed:
            tensor.detach().copy_(value)


def agreed(outputs: Sequence[dict[Key, Tensor]]) -> dict[Key, Tensor]:
    for other in outputs[1:]:
        for (kind, name), tensor in outputs[0].items():
            check_agreement(f"the {kind} {name!r}", tensor, other[kind, name])
    return outputs[0]

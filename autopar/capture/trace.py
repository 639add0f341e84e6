"""Traces forward, loss and backward together into functional ATen, on fake tensors, in one pass."""

import logging
import operator
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from autopar.capture.annotations import TRACING
from autopar.capture.constants import Constants, origins
from autopar.capture.control_flow.inlining import control_flow
from autopar.capture.decompositions.randomness import Randomness
from autopar.capture.decompositions.table import decompositions
from autopar.capture.entry import ENTRY
from autopar.capture.failures import Failures
from autopar.capture.functional import Functionalizer
from autopar.capture.guards.memory import RealMemory
from autopar.capture.guards.repetition import check_repeats, value_numbers
from autopar.capture.guards.state import Change, PythonState, traced_values
from autopar.capture.guards.tables import user_attributes
from autopar.capture.patches import patched, swapped
from autopar.capture.provenance import Provenance, traced_call
from autopar.capture.recorder import Recorder
from autopar.capture.refusals import Guarded, check_no_views, check_traceable, check_unshared, guard_arguments
from autopar.capture.request import LOSS, TARGET, Key, Request
from autopar.capture.rows import Lists
from autopar.capture.shapes import Shapes
from autopar.capture.stand_ins import plain_numbers
from autopar.capture.symbols import Symbols
from autopar.capture.trees import Template, flatten, unflatten
from autopar.capture.watching import Watcher
from autopar.errors import CaptureError
from autopar.ir.graph import Source, where
from autopar.ops.cache import CACHED
from autopar.torch_private import (
    FX_TRACING_FLAG,
    FakeTensorMode,
    FunctionalTensor,
    enable_python_dispatcher,
    lean_tracing,
    mark_parameter,
    replay_views,
    under_transform,
    untraced,
)


class _Finished(BaseException):
    """Leaves make_fx before it generates code for the graph, which is never run."""


@contextmanager
def _tracing() -> Iterator[None]:
    """The settings that every trace runs under."""
    thread, log = threading.get_ident(), logging.getLogger(FakeTensorMode.__module__)

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with torch.inference_mode(False), replay_views(True), enable_python_dispatcher(), ExitStack() as settings:
        settings.callback(TRACING.reset, TRACING.set(True))
        log.addFilter(is_from_elsewhere)  # The refusal says what failed; torch would log a traceback of it first.
        settings.callback(log.removeFilter, is_from_elsewhere)
        # This tells libraries not to branch on a tensor's values.
        settings.enter_context(patched(torch.compiler, "is_compiling", lambda: True))
        if torch.is_anomaly_enabled():  # Its search for NaNs in each gradient needs values.
            settings.enter_context(torch.autograd.set_detect_anomaly(True, check_nan=False))
        yield


class Trace:
    """One trace of a model. After `run`, it holds an fx graph and says what the graph's nodes stand for."""

    def __init__(self, model: nn.Module, request: Request, lists: Lists | None = None) -> None:
        if under_transform():
            raise CaptureError(
                "The compiled model is called inside a torch.func transform (jvp, vmap, grad or the like), which "
                "cannot see into a program. Apply the transform inside forward, or use backward() on the compiled "
                "model's output."
            )
        self.model, self.request = model, request
        self.provenance, self.randomness = Provenance(model), Randomness()
        self.shapes = Shapes(Symbols(self.provenance.place), request)
        self.mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=self.shapes.environment, static_shapes=True)
        # The recorder does that cache's work, and the cache would bring back sizes that are not shared.
        self.mode.cache_enabled &= not request.symbolic
        self.real: dict[tuple[Source, str], Tensor] = {
            **{(Source.PARAMETER, name): tensor for name, tensor in model.named_parameters()},
            **{(Source.BUFFER, name): tensor for name, tensor in model.named_buffers()},
            **{(Source.INPUT, name): tensor for name, tensor in request.inputs.items()},
            (Source.SEED, ""): torch.zeros((), dtype=torch.int64),
        }
        for key, tensor in self.real.items():
            check_traceable(*key, tensor)
        self.state = PythonState(model, request.held)
        self.lists = self.state.reads.lists = lists
        self.failures, self.memory = Failures(self.provenance), RealMemory(self.provenance.place)
        self.tracer: Any = None  # make_fx's: it has the `graph`, and the constants on its `root`
        self.changes: list[Change] = []
        self.stashes: list[Change] = []  # those that hold tensors that differ from call to call
        self.sources: dict[fx.Node, tuple[Source, str]] = {}
        self.outputs: dict[Key, fx.Node] = {}  # gradients of parameters are of the kind "gradient"
        self.given: dict[int, list[fx.Node]] = {}  # by autograd sequence number, the gradients of that op's results
        self.template: Template | None = None  # of the model's output
        self.watched: dict[str, Template] = {}  # of the outputs of the modules that the request names
        self.differentiable: tuple[Key, ...] = ()
        self.differentiated: tuple[Key, ...] = ()

    def run(self) -> Self:
        table = decompositions() | self.randomness.decompositions()
        try:
            with _tracing(), self.mode, suppress(_Finished):
                fakes = [self._fake(*key, tensor) for key, tensor in self.real.items()]
                make_fx(lambda fakes: self._traced(fakes), table)(fakes)
        except Exception as error:
            self.state.restore_generators()
            refusal = self.failures.refusal(error, self.tracer and self.tracer.graph, self.sources)
            if refusal is error:
                raise
            raise refusal from error
        finally:
            self.state.restore()
        self.changed_state = self.state.keep(self.changes, self.stashes)
        return self

    def values_read(self) -> list[Tensor]:
        """The real tensors whose values Python saw."""
        evaluated = (x for key, x in self.functional.constants.read.items() if key in self.functional.outside)
        return [*evaluated, *self.memory.read.values()]

    def cache(self) -> str:
        """Says where the forward fills a cache that no program keeps, if it does."""
        stashed = {id(change) for change in self.stashes}
        for change in () if self.changed_state else self.changes:
            if id(change) not in stashed and change.key != "training":
                return f"{self.state.place(change)} caches a value in {change.name!r}"
        return ""

    def _fake(self, source: Source, name: str, tensor: Tensor) -> Tensor:
        dtype, request = tensor.dtype, self.request
        if source is Source.PARAMETER and dtype.is_floating_point:
            dtype = request.param_dtype or dtype
        if source is not Source.INPUT:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=request.device)
        return torch.empty_strided(self.shapes.of(name), self.shapes.strides(name), dtype=dtype, device=request.device)

    def _traced(self, fakes: list[Tensor]) -> None:
        recorder = Recorder(get_proxy_mode(), self.shapes.environment)
        self.tracer = recorder.tracer
        self.functional = Functionalizer(recorder, Constants(self.tracer.root, self.sources))
        self.sources.update({self._node(fake): key for key, fake in zip(self.real, fakes)})
        self.randomness.seed = fakes[-1]
        with (
            swapped(*FX_TRACING_FLAG, False),  # Under it, torch.compile raises in every thread.
            lean_tracing(),
            self.functional,
            self.provenance.tagging(self.tracer, self._record_constant),
            control_flow(self.provenance),
            plain_numbers(self.provenance.place),
            self.memory.recording(),
        ):
            self.steps(fakes)
        raise _Finished

    def steps(self, fakes: list[Tensor]) -> None:
        """Traces the step, and again if it changed Python's state. Raises for what a program would not repeat."""
        self.outputs = self._step({key: FunctionalTensor.to_functional(x) for key, x in zip(self.real, fakes)})
        self.given = {
            sequence: [self._node(gradient) for gradient in gradients]
            for sequence, gradients in self.provenance.gradients.items()
        }
        self.failures.check_none_caught()
        if self.lists:
            self.lists.check()
        draws = any(node.users for node, (source, _) in self.sources.items() if source is Source.SEED)
        with untraced():
            self.state.check_generator(draws)
            self.state.check_outside_torch()
        self.memory.check_unwritten()
        self.changes = self.state.changes()
        if self.changes:
            self._check_repeats()

    def _record_constant(self, node: fx.Node) -> None:
        self.memory.record_constant(operator.attrgetter(str(node.target))(self.tracer.root))

    def _step(self, tensors: dict[tuple[Source, str], Tensor]) -> dict[Key, fx.Node]:
        for key, tensor in tensors.items():
            real = self.real[key]
            mark_parameter(tensor.requires_grad_(real.requires_grad), key[0] is Source.PARAMETER)
            vars(tensor).update(user_attributes(real) | vars(tensor))
        self.state.lend({id(self.real[key]): x for key, x in tensors.items() if key[0] is not Source.INPUT})
        self.provenance.backward = False
        with self.state.reads.recording(self.provenance.modules, self.failures.record):
            with torch.set_grad_enabled(self.request.grad_enabled), Guarded(self.memory):
                outputs = self._forward({name: tensors[Source.INPUT, name] for name in self.request.inputs})
            nodes = {key: self._node(tensor) for key, tensor in outputs.items()}
            nodes |= self._mutations(tensors)
            gradients = self._backward(outputs, tensors)
            for (kind, name), node in self._mutations(tensors).items():
                if nodes.get((kind, name)) is not node:
                    raise CaptureError(
                        f"The backward pass writes to the {kind} {name!r}, in a hook or an autograd.Function of "
                        f"{self._made_at(node)}, and a compiled program would not. Work from .grad after the step."
                    )
            return nodes | gradients

    def varying(self) -> set[tuple[Source, str]]:
        """The sources whose values differ from call to call."""
        return {
            key
            for key in self.sources.values()
            if key[0] not in (Source.PARAMETER, Source.BUFFER)
            or self.real[key].requires_grad
            or (key[0].value, key[1]) in self.outputs
        }

    def step_again(self) -> dict[Key, fx.Node]:
        """Traces one more step, on new tensors, from the Python state that the last one left."""
        tensors = {key: self._fake(*key, tensor) for key, tensor in self.real.items()}
        self.sources.update({self._node(tensor): key for key, tensor in tensors.items()})
        self.randomness.seed = tensors[Source.SEED, ""].from_functional()  # type: ignore[attr-defined]
        return self._step(tensors)

    def _check_repeats(self) -> None:
        graph, sources, kept = self.tracer.graph, dict(self.sources), len(self.tracer.graph.nodes)
        keys = self.varying()
        numbers = partial(value_numbers, self.tracer.root, graph, self.sources)
        varying = {node for node, key in sources.items() if key in keys}
        check_repeats(self.state, self.outputs, self.step_again, varying, self._nodes, numbers)
        self.changes = self.state.changes()
        varying = {node for node, key in self.sources.items() if key in keys}
        self.stashes = [c for c in self.changes if not varying.isdisjoint(origins(self._nodes(c.value)))]
        for node in list(graph.nodes)[: kept - 1 : -1]:
            graph.erase_node(node)
        self.sources = sources

    def _node(self, tensor: Tensor) -> fx.Node:
        return self.functional.node(tensor) or self._node(tensor.clone())

    def _nodes(self, value: Any) -> list[fx.Node]:
        """Those of the tensors in `value`, and those that read the numbers in it from tensors."""
        found = traced_values(value)
        nodes = [self._node(x) for x in found if isinstance(x, Tensor)]
        if symbols := {symbol for x in found if not isinstance(x, Tensor) for symbol in free_unbacked_symbols(x)}:
            nodes += [n for n in self.tracer.graph.nodes if not symbols.isdisjoint(n.meta.get("unbacked_bindings", ()))]
        return nodes

    def _forward(self, inputs: dict[str, Tensor]) -> dict[Key, Tensor]:
        request = self.request
        if request.param_dtype:
            kept = (TARGET, f"{TARGET}.")
            cast = [n for n, x in inputs.items() if x.is_floating_point() and not n.startswith(kept)]
            inputs = inputs | {name: inputs[name].to(request.param_dtype) for name in cast}
        kwargs = unflatten(request.template, inputs)
        check_arguments = guard_arguments(kwargs, self.state.reads.place_of)
        args = [kwargs.pop(name) for name in request.positional]
        target = kwargs.pop(TARGET, None) if request.loss else None
        entry = kwargs.pop(ENTRY, None)
        with (watcher := Watcher(self.provenance.names, request.watched)).watching(self.tracer):
            output, cached = (
                entry.call(self.model, args, kwargs) if entry else (traced_call(self.model, *args, **kwargs), {})
            )
        check_arguments(output)
        outputs: dict[Key, Tensor] = {(CACHED, slot): tensor for slot, tensor in cached.items()} | watcher.tensors
        self.watched = watcher.templates
        if request.loss:
            outputs[LOSS] = loss_of(traced_call(request.loss_fn, output, target) if request.loss_fn else output)
            for name, metric in request.metrics.items():
                outputs["metric", name] = torch.as_tensor(traced_call(metric, output, target))
        if request.output:
            tensors, self.template = flatten(output, output=True)
            outputs |= {("output", name): tensor for name, tensor in tensors.items()}
        return outputs

    def _mutations(self, tensors: dict[tuple[Source, str], Tensor]) -> dict[Key, fx.Node]:
        changed = {}
        for (source, name), tensor in tensors.items():
            now = self.model.get_buffer(name) if source is Source.BUFFER else tensor
            if now is None:
                raise CaptureError(f"The forward sets the buffer {name!r} to None. Do that outside forward.")
            node = self._node(now)
            if self.sources.get(node) == (source, name):
                continue
            if source is Source.PARAMETER or now.shape != tensor.shape or now.dtype != tensor.dtype:
                what = "writes to the parameter" if source is Source.PARAMETER else "changes the shape or type of"
                raise CaptureError(f"{self._made_at(node)} {what} {name!r}. Do that outside forward.")
            check_unshared((source, name), self.real, self._made_at(node))
            if source is Source.BUFFER:
                self._check_no_views(name, self._made_at(node))
                if now is not tensor and (others := self.state.holders(self.real[source, name])):
                    raise CaptureError(
                        f"{self._made_at(node)} replaces the buffer {name!r}, while {others[0]!r} keeps the old one, "
                        "and a program cannot keep the two apart. Make that a clone, or write the buffer with copy_()."
                    )
            changed[source.value, name] = node
        for real, tensor, first in self.functional.outside.values():
            if self._node(tensor) is not first:
                raise CaptureError(
                    f"{self._made_at(self._node(tensor))} writes to {self.state.names.get(id(real)) or 'a tensor'!r}, "
                    "which is not one of the model's buffers, so a compiled program would not. Use register_buffer()."
                )
        return changed

    def _check_no_views(self, buffer: str, place: str) -> None:
        used = [*(real for real, _, _ in self.functional.outside.values()), *self.memory.read.values()]
        others = [(tensor, self.state.names.get(id(tensor)) or "a tensor") for tensor in used]
        with untraced():
            check_no_views(buffer, self.real[Source.BUFFER, buffer], [*others, *self.state.arrays()], place)

    def _made_at(self, node: fx.Node) -> str:
        """The user's line nearest to a node; a write through a view is replayed after the model has returned."""
        tags = (self.provenance.tags.get(each) for each in sorted(origins([node]), reverse=True))
        return next((where(tag.module, tag.line) for tag in tags if tag and tag.line), "The model")

    def _backward(self, outputs: dict[Key, Tensor], tensors: dict[tuple[Source, str], Tensor]) -> dict[Key, fx.Node]:
        self.differentiable = tuple(key for key, tensor in outputs.items() if tensor.requires_grad)
        wanted = self.request.differentiate
        if wanted is None or (wanted and not self.request.loss and not set(wanted) <= set(self.differentiable)):
            wanted = tuple(key for key in self.differentiable if key[1] == "loss") or self.differentiable
        if LOSS in wanted and LOSS not in self.differentiable:
            raise CaptureError("The loss does not depend on a trainable parameter. To just compute it, use evaluate().")
        self.differentiated = wanted
        if not wanted:
            return {}
        roots = [outputs[key] for key in wanted]
        self.provenance.start_backward(roots)
        cotangents = [self._cotangent(key, root) for key, root in zip(wanted, roots)]
        leaves = {key: tensor for key, tensor in tensors.items() if self.real[key].requires_grad}
        with torch.autocast(self.request.device.type, enabled=False), torch.autograd.set_multithreading_enabled(False):
            gradients = traced_call(torch.autograd.grad, roots, list(leaves.values()), cotangents, allow_unused=True)
        return {
            ("gradient" if source is Source.PARAMETER else f"{source.value}_gradient", name): self._node(gradient)
            for (source, name), gradient in zip(leaves, gradients)
            if gradient is not None
        }

    def _cotangent(self, key: Key, root: Tensor) -> Tensor:
        """A stand-in for a gradient that the caller gives: the outputs are not known until the forward has run."""
        cotangent = torch.empty(root.shape, dtype=root.dtype, device=root.device)
        self.sources[self._node(cotangent)] = (Source.COTANGENT, ":".join(key))
        return cotangent


def loss_of(output: Any) -> Tensor:
    loss = output
    if not isinstance(output, Tensor):
        loss = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", None)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"has the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else "is missing"
        raise CaptureError(
            f"The loss {found}. It is what loss_fn returns, or without one the model's output or its `loss`, "
            "and must be one number. Pass the labels to the model, or compile with loss_fn= and pass target=."
        )
    return loss

"""Traces forward, loss and backward together into functional ATen, on fake tensors, in one pass."""

import traceback
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from autopar.capture.annotations import TRACING
from autopar.capture.control_flow import control_flow
from autopar.capture.decompositions import decompositions
from autopar.capture.overrides import Overrides
from autopar.capture.provenance import Provenance, traced_call, users_line
from autopar.capture.randomness import Randomness
from autopar.capture.request import LOSS, TARGET, Key, Request
from autopar.capture.shapes import Shapes
from autopar.capture.state import swapped
from autopar.capture.trees import Template, flatten, unflatten
from autopar.errors import CaptureError, Error
from autopar.ir.graph import Source, where
from autopar.torch_private import (
    DataDependentOutputException,
    FakeTensorMode,
    FunctionalTensor,
    FunctionalTensorMode,
    compiling,
    enable_python_dispatcher,
    replay_views,
    sync_functional,
)

Tensor = torch.Tensor


@dataclass
class Trace:
    """An fx graph, and what its nodes stand for."""

    module: fx.GraphModule
    provenance: Provenance
    shapes: Shapes
    sources: dict[fx.Node, tuple[Source, str]]
    outputs: dict[Key, fx.Node]  # gradients of parameters are of the kind "gradient"
    given: dict[int, list[fx.Node]]  # by autograd sequence number, the gradients of that op's results
    template: Template | None  # of the model's output
    differentiable: tuple[Key, ...]
    differentiated: tuple[Key, ...]


class _Tracer:
    def __init__(self, model: nn.Module, request: Request) -> None:
        self.model, self.request = model, request
        self.provenance, self.randomness = Provenance(model), Randomness()
        self.shapes = Shapes(ShapeEnv(), request)
        self.mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=self.shapes.environment, static_shapes=True)
        self.real: dict[tuple[Source, str], Tensor] = {
            **{(Source.PARAMETER, name): tensor for name, tensor in model.named_parameters()},
            **{(Source.BUFFER, name): tensor for name, tensor in model.named_buffers()},
            **{(Source.INPUT, name): tensor for name, tensor in request.inputs.items()},
            (Source.SEED, ""): torch.zeros((), dtype=torch.int64),
        }
        self.sources: dict[fx.Node, tuple[Source, str]] = {}
        self.template: Template | None = None
        self.differentiable: tuple[Key, ...] = ()
        self.differentiated: tuple[Key, ...] = ()

    def run(self) -> Trace:
        table = decompositions() | self.randomness.decompositions()
        token = TRACING.set(True)
        try:
            with torch.inference_mode(False), self.mode, compiling(), replay_views(True), enable_python_dispatcher():
                fakes = [self._fake(*key, tensor) for key, tensor in self.real.items()]
                module = make_fx(lambda fakes: self._traced(fakes), table)(fakes)
        except Error:
            raise
        except Exception as error:
            raise self._refusal(error) from error
        finally:
            TRACING.reset(token)
        described = self.template, self.differentiable, self.differentiated
        return Trace(module, self.provenance, self.shapes, self.sources, self.outputs, self.given, *described)

    def _fake(self, source: Source, name: str, tensor: Tensor) -> Tensor:
        dtype, request = tensor.dtype, self.request
        if source is Source.PARAMETER and dtype.is_floating_point:
            dtype = request.param_dtype or dtype
        shape = self.shapes.of(name) if source is Source.INPUT else tensor.shape
        return torch.empty(shape, dtype=dtype, device=request.device)

    def _traced(self, fakes: list[Tensor]) -> list[Tensor]:
        self.tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
        self.sources.update({self._node(fake): key for key, fake in zip(self.real, fakes)})
        self.randomness.seed = fakes[-1]
        with FunctionalTensorMode(), self.provenance.watching(self.tracer.graph), control_flow():
            tensors = {key: self._functional(key, fake) for key, fake in zip(self.real, fakes)}
            state = {id(self.real[key]): tensor for key, tensor in tensors.items() if key[0] is not Source.INPUT}
            with swapped(self.model, state):
                with torch.set_grad_enabled(self.request.grad_enabled), Overrides():
                    outputs = self._forward({name: tensors[Source.INPUT, name] for name in self.request.inputs})
                self.outputs = {key: self._node(tensor) for key, tensor in outputs.items()}
                self.outputs |= self._mutations(tensors)
                self.outputs |= self._backward(outputs, tensors)
            self.given = {
                sequence: [self._node(gradient) for gradient in gradients]
                for sequence, gradients in self.provenance.gradients.items()
            }
        return []

    def _functional(self, key: tuple[Source, str], fake: Tensor) -> Tensor:
        tensor = FunctionalTensor.to_functional(fake).requires_grad_(self.real[key].requires_grad)
        tensor._is_param = key[0] is Source.PARAMETER
        return tensor

    def _node(self, tensor: Any) -> fx.Node:
        if isinstance(tensor, FunctionalTensor):
            sync_functional(tensor)
            tensor = tensor.from_functional()
        slot = get_proxy_slot(tensor, self.tracer, None)
        return slot.proxy.node if slot else self._node(tensor.clone())

    def _forward(self, inputs: dict[str, Tensor]) -> dict[Key, Tensor]:
        request = self.request
        if request.param_dtype:
            target = (TARGET, f"{TARGET}.")
            cast = [n for n, x in inputs.items() if x.is_floating_point() and not n.startswith(target)]
            inputs = inputs | {name: inputs[name].to(request.param_dtype) for name in cast}
        kwargs = unflatten(request.template, inputs)
        args = [kwargs.pop(name) for name in request.positional]
        target = kwargs.pop(TARGET, None) if request.loss else None
        output = traced_call(self.model, *args, **kwargs)
        outputs: dict[Key, Tensor] = {}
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
            node = self._node(now)
            if self.sources.get(node) == (source, name):
                continue
            if source is Source.PARAMETER or now.shape != tensor.shape or now.dtype != tensor.dtype:
                tag = self.provenance.tags[node]
                what = "writes to the parameter" if source is Source.PARAMETER else "changes the shape or type of"
                raise CaptureError(f"{where(tag.module, tag.line)} {what} {name!r}. Do that outside forward.")
            changed[source.value, name] = node
        return changed

    def _backward(self, outputs: dict[Key, Tensor], tensors: dict[tuple[Source, str], Tensor]) -> dict[Key, fx.Node]:
        self.differentiable = tuple(key for key, tensor in outputs.items() if tensor.requires_grad)
        wanted = self.request.differentiate
        if wanted is None or (wanted and not self.request.loss and not set(wanted) <= set(self.differentiable)):
            wanted = tuple(key for key in self.differentiable if key[1] == "loss") or self.differentiable
        if LOSS in wanted and LOSS not in self.differentiable:
            raise CaptureError(
                "The loss does not depend on a trainable parameter. To compute it alone, use evaluate()."
            )
        self.differentiated = wanted
        if not wanted:
            return {}
        roots = [outputs[key] for key in wanted]
        self.provenance.start_backward(roots)
        cotangents = [self._cotangent(key, root) for key, root in zip(wanted, roots)]
        leaves = {key: tensor for key, tensor in tensors.items() if self.real[key].requires_grad}
        with torch.autocast(self.request.device.type, enabled=False), torch.autograd.set_multithreading_enabled(False):
            gradients = torch.autograd.grad(roots, list(leaves.values()), cotangents, allow_unused=True)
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

    def _refusal(self, error: Exception) -> CaptureError:
        line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
        place = where(self.provenance.modules[-1], line)
        if isinstance(error, (GuardOnDataDependentSymNode, DataDependentOutputException)):
            return CaptureError(
                f"{place} lets a tensor's values decide what Python does, so no one graph is right for every batch. "
                "Use torch.cond, torch.while_loop or torch.where."
            )
        return CaptureError(
            f"Tracing failed in {place}: {type(error).__name__}: {error}\nCheck that the model runs on one device "
            "with these arguments. Code that needs a tensor's memory can be wrapped in torch.library.custom_op."
        )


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


def trace(model: nn.Module, request: Request) -> Trace:
    return _Tracer(model, request).run()

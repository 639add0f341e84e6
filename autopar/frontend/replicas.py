"""Keeps the data ranks' models equal under `inputs="per_rank"`, in the ways that DDP does outside its reducer.

Buffers come from rank 0 before a forward pass. A gradient that reaches a parameter from eager code, as in
`model(x) * model.scale`, is averaged over the data ranks like any other.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopar.distributed.agreement import CallDetail, digest
from autopar.distributed.axis_groups import as_bytes
from autopar.distributed.peers import peers
from autopar.frontend.batch_split import data_group
from autopar.ir.mesh import Mesh
from autopar.parameters.sharded import ShardedTensor
from autopar.parameters.store import Weights, lasting


class Replicas:
    def __init__(self, weights: Weights, mesh: Mesh) -> None:
        self.weights, self.group = weights, data_group(mesh, peers())
        self.broadcast_buffers, self._synchronising = True, True
        self._buffers_due, self._within_forward = True, False
        self._signature, self._state = weights.signature(), 0
        self._accumulators: list[tuple[Any, Any]] = []  # a hook lasts only while its node does
        self._refresh()
        peers().values_differ = True

    def state(self) -> int:
        """A checksum of what must be alike on all ranks, whatever programs they run."""
        if (signature := self.weights.signature()) != self._signature:
            self._signature = signature
            self._refresh()
        return self._state + self._buffers_due

    def details(self) -> Iterator[CallDetail]:
        for name in self.weights.own_dtypes:
            parameter = self.weights.get(name)
            yield CallDetail(
                f"the parameter {name!r}", f"{parameter.dtype}{', frozen' * (not parameter.requires_grad)}"
            )
        for name, buffer in self.weights.buffers().items():
            yield CallDetail(f"the buffer {name!r}", f"{tuple(buffer.shape)} {buffer.dtype}")
        yield CallDetail("whether the last forward pass was under no_sync", str(not self._buffers_due))

    def _refresh(self) -> None:
        self._state = digest(self._signature)
        for _, hook in self._accumulators:
            hook.remove()
        trained = (each for each in map(self.weights.get, self.weights.own_dtypes) if each.requires_grad)
        with torch.inference_mode(False), torch.enable_grad():
            nodes = [torch.autograd.graph.get_gradient_edge(each).node for each in trained]
        self._accumulators = [(node, node.register_prehook(_Averaging(self.group))) for node in nodes]

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._synchronising = self._synchronising, False
        try:
            yield
        finally:
            self._synchronising = before

    @contextmanager
    def as_one_forward(self, broadcast: bool) -> Iterator[None]:
        """Sends the buffers once for all calls within, as DDP does around a forward that makes them; or not at all."""
        if broadcast:
            self.before_forward(torch.is_grad_enabled())
        before, self._within_forward = self._within_forward, True
        try:
            yield
        finally:
            self._within_forward = before

    def before_forward(self, grad_enabled: bool) -> None:
        """As in DDP, buffers are not sent after a forward pass that had no gradients, or was under `no_sync`."""
        if self._within_forward:
            return
        due, self._buffers_due = self._buffers_due, grad_enabled and self._synchronising
        buffers = [each for each in self.weights.buffers().values() if each.numel()]
        if not (due and buffers and self.broadcast_buffers) or self.weights.waiting:
            return
        with lasting():
            parts = [as_bytes(each.to(self.weights.device).contiguous()) for each in buffers]
            peers().broadcast(flat := torch.cat(parts))
            for buffer, part in zip(buffers, flat.split(list(map(len, parts)))) if peers().rank else ():
                if all(buffer.stride()):  # An expanded one cannot have been written.
                    buffer.data.copy_(part.clone().view(buffer.dtype).view(buffer.shape))


class _Averaging:
    """The programs' gradients are sharded, and averaged already. Any other, and a sum with one, is a plain tensor."""

    def __init__(self, group: Any) -> None:
        self.group = group

    def __call__(self, gradients: tuple[Tensor | None]) -> tuple[Tensor] | None:
        (gradient,) = gradients
        if gradient is None or isinstance(gradient, ShardedTensor):
            return None
        total = gradient.to_dense().clone(memory_format=torch.contiguous_format)
        with peers().waiting():
            dist.all_reduce(total, group=self.group)
        return (total.div_(self.group.size()),)

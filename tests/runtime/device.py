"""A CPU that acts as a GPU: autopar may not read its tensors for free, and a step can be captured and replayed."""

import os
import sys
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import autopar
from autopar.ops import host
from autopar.runtime import cuda_graphs
from autopar.runtime.executor import StepExecutor

aten = torch.ops.aten
READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
READING_METHODS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu}
PACKAGE = os.path.dirname(autopar.__file__)


def tensors_in(*values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def memory(tensor):
    return tensor.untyped_storage()._cdata


class Watcher(TorchDispatchMode):
    """Follows which tensors would be on the device, and lists the places at which the host reads one."""

    def __init__(self, on_device):
        super().__init__()
        self.on_device, self.reads, self.calls = {memory(x): x for x in on_device}, [], []

    def holds(self, *values):
        return any(memory(x) in self.on_device for x in tensors_in(values))

    def read(self):
        frame = sys._getframe()
        while not frame.f_code.co_filename.startswith(PACKAGE):
            frame = frame.f_back
        self.reads.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_code.co_name}")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        indexes = op.overloadpacket in (aten.index, aten.index_put, aten.index_put_)
        masks = [x for x in tensors_in(args[1]) if x.dtype == torch.bool] if indexes else []
        if self.holds(masks if indexes else args) and (indexes or not READING_TAGS.isdisjoint(op.tags)):
            self.read()
        result = op(*args, **kwargs)
        if self.holds(args, kwargs):
            self.on_device.update({memory(x): x for x in tensors_in(result, args[0] if op._schema.is_mutable else ())})
        self.calls.append((op, args, kwargs, result))
        return result

    @contextmanager
    def watching(self):
        watcher = self

        class Methods(TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if function in READING_METHODS and watcher.holds(args):
                    watcher.read()
                    args = (torch.from_numpy(args[0].numpy().copy()),)
                return function(*args, **(kwargs or {}))

        with Methods(), self:
            yield


def watcher_of(run):
    run.finish_downloads()  # on a GPU these wait for the work of earlier calls alone
    sources = [x for (kind, _), x in run.rank.sources.items() if kind != "constant"]
    return Watcher([*run.stored.values(), *sources])


class Recorder:
    """As with a CUDA graph, a replay runs the same kernels on the same memory, and no Python of the step's."""

    captures = replays = 0

    def watch(self, work):
        with (watcher := watcher_of(work.__self__)).watching():
            return work(), next(iter(watcher.reads), None)

    def capture(self, work):
        Recorder.captures += 1
        with (watcher := watcher_of(work.__self__)).watching():
            results = work()
        assert not watcher.reads
        # The graph uses the memory without being among its users, and until a replay the results have no values.
        aliases = {}

        def alias(x):
            if memory(x) not in aliases:
                storage = x.untyped_storage()
                aliases[memory(x)] = (
                    storage,
                    torch._C._construct_storage_from_data_pointer(storage.data_ptr(), x.device, storage.nbytes()),
                )
            return x.new_empty(0).set_(aliases[memory(x)][1], x.storage_offset(), x.shape, x.stride())

        calls = [(op, *torch.utils._pytree.tree_map_only(torch.Tensor, alias, rest)) for op, *rest in watcher.calls]
        watcher.calls.clear(), watcher.on_device.clear()
        for gradient in results[1].values():
            gradient.fill_(torch.nan)

        def replay(aliases=aliases):
            Recorder.replays += 1
            messages = []
            for op, args, kwargs, result in calls:
                while messages and op.namespace != "c10d":
                    messages.pop().wait()
                if op.is_view or "empty" in op.name():
                    continue
                again = op(*args, **kwargs)
                if op.namespace == "c10d":
                    messages.append(again[-1] if isinstance(again, tuple) else again)
                elif not op._schema.is_mutable:
                    for place, value in zip(tensors_in(result), tensors_in(again)):
                        place.copy_(value)
            for message in messages:
                message.wait()

        return results, replay


def act_as_gpu(patch):
    """`patch` is a MonkeyPatch. Returns the list of the places at which steps then read the device's values."""
    reads = []

    def watched(part):
        def run(self):
            if not host.may_use_values():  # a recorder is in charge
                return part(self)
            with (watcher := self.__dict__.setdefault("watcher", None) or watcher_of(self)).watching():
                self.watcher = watcher
                try:
                    return part(self)
                finally:
                    reads.extend(watcher.reads), watcher.reads.clear()

        return run

    patch.setattr(host, "HOST_DEVICES", set())
    patch.setitem(cuda_graphs.RECORDERS, "cpu", Recorder)
    patch.setattr(Recorder, "captures", 0)
    patch.setattr(Recorder, "replays", 0)
    for name in "step", "forward", "backward":
        patch.setattr(StepExecutor, name, watched(getattr(StepExecutor, name)))
    return reads

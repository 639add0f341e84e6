"""Checks a function twice: its traced graph equals eager mode, and every legal cut of every op equals the whole op.

The cuts go through the real partitioner, resharder and emitter, on a fake mesh. The ranks are unkind in the two ways
that real ones may be: local tensors are not contiguous, and a partial sum is spread over all of them.
"""

from collections import Counter
from dataclasses import dataclass, field, replace

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import autopar
from autopar.capture import capture
from autopar.capture.request import Request
from autopar.capture.trees import flatten
from autopar.completion import Pins, make_context
from autopar.distributed.fake_world import FakeWorld
from autopar.ir.context import Reason
from autopar.ir.graph import Source, Value, substitute
from autopar.passes.codegen.emit import Program
from autopar.passes.lowered import Lowered, Settings
from autopar.passes.partition.partitioner import partition
from autopar.runtime.rank_context import RankContext

CPU = torch.device("cpu")


class SizedByData(Exception):
    """Such a graph is not cut, and cannot be run without the executor."""


class Call(nn.Module):
    """A function with its tensor arguments as the module's."""

    def __init__(self, function, args, kwargs):
        super().__init__()
        leaves, structure = tree_flatten((args, kwargs))
        places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        tensors = [leaves[index] for index in places]
        leaves = [None if index in places else leaf for index, leaf in enumerate(leaves)]

        def run(given):
            args, kwargs = tree_unflatten([dict(zip(places, given)).get(i, x) for i, x in enumerate(leaves)], structure)
            return [leaf for leaf in tree_leaves(function(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]

        self.run, self.tensors = run, lambda: [fresh(tensor) for tensor in tensors]

    def forward(self, tensors):
        return self.run(tensors)


def fresh(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format).requires_grad_(tensor.requires_grad)


def scrambled(tensor):
    """The same elements with the strides reversed, and gaps between them."""
    spaced = tensor.new_zeros(*tensor.shape[::-1], 2)[..., 1]
    return spaced.permute(list(range(tensor.ndim))[::-1]).copy_(tensor)


class UnkindRank(RankContext):
    def __init__(self, communicator, index, size, sources):
        self.communicator, self.coordinates, self.size = communicator, {"x": index}, size
        self.sources, self.outputs, self._kept = sources, {}, {}
        self.pipelined, self.device, self.microbatch = False, CPU, 0

    def slice(self, *args):
        return scrambled(super().slice(*args))

    def all_gather(self, *args):
        return scrambled(super().all_gather(*args))

    def count_once(self, tensor, member):
        if not tensor.is_floating_point():
            return super().count_once(tensor, member)
        noise = (torch.arange(tensor.numel()).reshape(tensor.shape) % 3 + 1).to(tensor.dtype) / 4
        return noise if member else tensor - (self.size - 1) * noise


@dataclass
class Tally:
    """What has been checked, so that an op of the same shapes and arguments is not checked again."""

    seen: set = field(default_factory=set)
    cuts: Counter = field(default_factory=Counter)  # by op
    fallbacks: Counter = field(default_factory=Counter)


def assert_same(actual, expected, what, operands=()):
    """To the precision of the narrowest floating type that the result was made from."""
    sizes = [
        x.dtype.to_real().itemsize for x in (expected, *operands) if x.dtype.is_floating_point or x.dtype.is_complex
    ]
    tolerance = {8: 1e-7, 4: 1e-3}.get(min(sizes), 5e-2) if expected.is_floating_point() or expected.is_complex() else 0
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), f"{what}: {actual} is not {expected}"
    if not torch.equal(actual, expected):
        assert torch.allclose(actual, expected, tolerance, tolerance, equal_nan=True), f"{what}: {actual} != {expected}"


def run_whole(graph, sources):
    values = {
        value: sources[source.value, value.name] for source, named in graph.sources.items() for value in named.values()
    }
    for op in graph.ops:
        args, kwargs = substitute((op.args, op.kwargs), Value, values.__getitem__)
        result = tree_map_only(torch.Tensor, torch.resolve_conj, op.target(*args, **kwargs))
        values.update(zip(op.results, [result] if op.slots is None else [result[slot] for slot in op.slots]))
    return values


def run_cut(context, sources):
    lowered, size = Lowered(context, Settings()), context.mesh.size()
    partition(lowered)
    program, world = Program("cut", lowered.instructions, CPU), FakeWorld(context.mesh)
    calls = [program.specialise(context.grid, (index, 0), 1)[0] for index in range(size)]

    def work(index):
        rank, (module, sizes) = UnkindRank(world.communicators[index], index, size, sources), calls[index]
        module(rank, sizes)
        return rank.outputs

    return world.run(work)


def check(function, args, kwargs=None, tally=None):
    """Raises on a mismatch, and returns the ops without a rule. Random numbers are not compared with eager mode's."""
    module, tally = Call(function, args, kwargs or {}), tally or Tally()
    inputs, template = flatten({"tensors": module.tensors()})
    graph = capture(module, Request(template, ("tensors",), inputs, CPU, False, True, None)).graph
    if any(map(graph.data_sized, graph.values)):
        raise SizedByData
    sources = {("input", name): tensor.detach() for name, tensor in inputs.items()} | {
        ("seed", "seed"): torch.tensor(7)
    }
    sources |= {("constant", name): tensor for name, tensor in graph.constants.items()}
    generator = torch.Generator().manual_seed(0)
    for value in (value for value in graph.values if value.source and value.source.value == "cotangent"):
        sources["cotangent", value.name] = torch.randn(value.shape, generator=generator).to(value.dtype)
    values = run_whole(graph, sources)
    if not graph.sources[Source.SEED][""].users:
        compare_with_eager(module, list(inputs), sources, {key: values[value] for key, value in graph.outputs.items()})
    assert not any(values[value].any() for (kind, _), value in graph.outputs.items() if kind == "check")
    return check_cuts(graph, values, tally)


def compare_with_eager(module, names, sources, traced):
    tensors = module.tensors()
    outputs = dict(zip([name for kind, name in traced if kind == "output"], module(tensors), strict=True))
    for name, output in outputs.items():
        assert_same(traced["output", name], output.detach(), f"traced output {name}")
    for name, tensor in zip(names, tensors):
        assert_same(traced.get(("input", name), sources["input", name]), tensor.detach(), f"traced argument {name}")
    roots = {name: output for name, output in outputs.items() if output.requires_grad}
    if roots:
        torch.autograd.backward(list(roots.values()), [sources["cotangent", f"output:{name}"] for name in roots])
    for name, tensor in zip(names, tensors):
        if tensor.grad is not None:
            gradient = traced.get(("input_gradient", name), torch.zeros_like(tensor))
            assert_same(gradient, tensor.grad.to_dense(), f"traced gradient of {name}")


def check_cuts(graph, values, tally):
    def key(op):
        shapes = substitute((op.args, op.kwargs), Value, lambda value: (value.shape, value.dtype))
        return op.target, repr(shapes), tuple(context.factoring.choices[op.index])

    context = make_context(graph, autopar.FakeMesh(x=2), Pins())
    fallbacks = sorted({op.name for op in graph.ops if context.rules[op.index] is None})
    tally.fallbacks.update(fallbacks)
    choices = context.factoring.choices
    new = [op for op in graph.ops if len(choices[op.index]) > 1 and key(op) not in tally.seen]
    tally.seen.update(map(key, new))
    contexts = [make_context(graph, autopar.FakeMesh(x=size), Pins()) for size in (2, 3) if new]
    # Each op gets its operands from the whole run, so that no other op's rounding or fault reaches it.
    sources = {("constant", str(value.index)): scrambled(values[value]) for op in new for value in op.operands}
    for op in new:
        op.operands = [replace(v, name=str(v.index), source=Source.CONSTANT, producer=None) for v in op.operands]
    for context in contexts:
        for turn in range(1, max(len(choices[op.index]) for op in new)):
            taken = {op: choices[op.index][turn] for op in new if turn < len(choices[op.index])}
            graph.ops, graph.outputs = (
                list(taken),
                {("output_gradient", str(value.index)): value for op in taken for value in op.results},
            )
            for op, choice in taken.items():
                context.choose(0, op, choice, Reason("planner"))
            tally.cuts.update(op.name for op in taken)
            for outputs in run_cut(context, sources):
                for name, value in graph.outputs.items():
                    what = f"{value.producer} on {context.mesh.size()} ranks as {taken[value.producer]}"
                    assert_same(outputs[name], values[value], what, value.producer.operands)
    return fallbacks

"""The kinds of instruction. Each says what it does to memory, what it costs, and how it is emitted.

    AllReduce(partial, "tp", "sum").at(place, op, [total])      ->      total = rank.all_reduce(partial, "tp", "sum")

A kind's positional fields are the arguments of the `RankContext` method that it names. An instruction without results
is there for its effect, so no pass may drop it.
"""

import enum
from collections.abc import Callable
from copy import copy
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

import torch

from autopar.ir.graph import Op, substitute
from autopar.ir.mesh import PIPELINE
from autopar.ir.program import EVERYWHERE, Local, Place, Query, Section

Bytes = Callable[[Local], int]  # of one rank's shard
_UNPLACED = Place(Section.FORWARD, EVERYWHERE)


class Aliasing(enum.Enum):
    """Whose memory an instruction's results use."""

    FRESH = enum.auto()
    OPERAND = enum.auto()  # that of its first operand
    HELD = enum.auto()  # something that outlives the program, such as a parameter


class Usage(NamedTuple):
    """What an instruction costs, before any hardware's rates are applied."""

    read: float = 0  # bytes
    written: float = 0
    collective: tuple[str, str, int] | None = None  # its kind, its mesh dimension, and its largest buffer's bytes
    staging: int = 0  # bytes that it holds only while it runs


@dataclass_transform(eq_default=False, field_specifiers=(field,))
class _Fields:
    def __init_subclass__(cls) -> None:
        dataclass(eq=False)(cls)


class Instruction(_Fields):
    _: KW_ONLY
    results: list[Local] = field(default_factory=list)
    place: Place = _UNPLACED
    op: Op | None = None  # the op of the joint graph that it serves
    slots: tuple[int, ...] | None = None  # each result's place in the returned sequence; None if it returns one value
    arithmetic: float = 0.0  # the share of that op's matmul operations that it does, over all ranks
    __match_args__: ClassVar[tuple[str, ...]]  # type: ignore[misc]
    method: ClassVar[str] = ""
    aliasing: ClassVar[Aliasing] = Aliasing.FRESH
    retains: ClassVar[bool] = True  # whether its operands' memory may be read after it has returned

    def __post_init__(self) -> None:
        self.operands: list[Local] = []
        substitute(self.arguments, Local, self.operands.append)

    @property
    def arguments(self) -> tuple[Any, ...]:
        return tuple([getattr(self, name) for name in self.__match_args__])

    def at(self, place: Place, op: Op | None, results: list[Local] | None = None) -> Self:
        self.place, self.op, self.results = place, op, results or []
        for result in self.results:
            result.producer = self
        return self

    def rewire(self, replace: Callable[[Any], Any], kind: Any = Local) -> None:
        """Replaces each operand, or each argument of another `kind`."""
        for name, argument in zip(self.__match_args__, substitute(self.arguments, kind, replace)):
            setattr(self, name, argument)
        self.__post_init__()

    def copied(self, place: Place, copies: dict[Local, Local]) -> Self:
        """The same again, on the `copies` of its operands where there are some. Its own results join those."""
        copies.update({result: copy(result) for result in self.results})
        again = copy(self).at(place, self.op, [copies[result] for result in self.results])
        again.rewire(lambda local: copies.get(local, local))
        return again

    def usage(self, nbytes: Bytes) -> Usage | None:
        """None if it takes no time."""
        return Usage(sum(map(nbytes, self.operands)), sum(map(nbytes, self.results)))

    def emit(self, graph: torch.fx.Graph, rank: Any, arguments: tuple[Any, ...], name: str | None) -> torch.fx.Node:
        return graph.create_node("call_method", self.method, (rank, *arguments), {}, name)


class Compute(Instruction):
    """A function of local tensors."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    _: KW_ONLY
    kernel: Any = None  # the op that it costs as much as, if `target` only wraps that
    rule: Any = None  # of an op that is sharded: it says what the op gives on an empty shard
    aliasing: Aliasing = Aliasing.FRESH  # type: ignore[misc]
    # Of a kernel that works in chunks: its usage, which its operands and results do not show. It may add to an
    # operand in place, so no pass may run it twice.
    inner: Callable[[Bytes], Usage] | None = None
    on_host: bool = False  # whether its tensors are in the host's memory, on any device
    sized_by_data: bool = False  # whether its tensors have more or fewer rows than their layouts say

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.target, self.args, self.kwargs

    def usage(self, nbytes: Bytes) -> Usage | None:
        if self.inner:
            return self.inner(nbytes)
        return None if self.aliasing is Aliasing.OPERAND else super().usage(nbytes)

    def emit(self, graph: torch.fx.Graph, rank: Any, arguments: tuple[Any, ...], name: str | None) -> torch.fx.Node:
        target, args, kwargs = arguments
        return graph.create_node("call_function", target, args, kwargs, name)


def alias_of(local: Local) -> Compute:
    return Compute(torch.ops.aten.alias.default, (local,), {}, aliasing=Aliasing.OPERAND)


class Nested(Instruction):
    """A branch or a loop. Its `program` is a query for one rank's function of its body."""

    method = "nested"
    program: Query
    inputs: list[Any]

    @property
    def body(self) -> list[Instruction]:
        return self.program.args[0].instructions


# Handing over a tensor that exists already.


class Handover(Instruction):
    aliasing = Aliasing.HELD

    def usage(self, nbytes: Bytes) -> None:
        return None


class ReadParameter(Handover):
    method = "parameter"
    name: str


class ReadSource(Handover):
    method = "read"
    source: str
    name: str


class ReadOnHost(ReadSource):
    """A copy of the source in the host's memory."""

    method = "read_on_host"


class Output(Handover):
    method = "give"
    role: str
    name: str
    tensor: Local


class Stash(Handover):
    """For a later program of the same stage and micro-batch."""

    method = "stash"
    key: str
    tensor: Local


class Restore(Handover):
    method = "restore"
    key: str
    last: bool


class Keep(Handover):
    """Past the loop over micro-batches: the "same" value each time, a "list" of them, or their reduction."""

    method = "keep"
    key: str
    tensor: Local
    how: str


class ReadKept(Handover):
    method = "kept"
    key: str


class Send(Handover):
    """To the next stage, or in a nested program to its caller. The schedule's actions move the data."""

    method = "send"
    tensors: list[Local]


class Received(Handover):
    method, aliasing = "received", Aliasing.FRESH
    index: int


class Unshard(Handover):
    """Starts to gather a group of parameters."""

    method = "unshard"
    group: int


class Reshard(Handover):
    method = "reshard"
    group: int


class ReadCache(Handover):
    """The latest positions of this rank's shard of a slot of the key-value cache."""

    method = "read_cache"
    slot: str
    length: Any


class WriteCache(Handover):
    """Appends to a slot, in place, and gives its latest `length` positions."""

    method, retains = "write_cache", False
    slot: str
    tensor: Local
    length: Any


# Changing a layout.


class Slice(Instruction):
    method = "slice"
    tensor: Local
    split: Query
    member: Query

    def usage(self, nbytes: Bytes) -> Usage:
        return Usage(size := nbytes(self.results[0]), size)


class CountOnce(Instruction):
    """From replicated to partial."""

    method = "count_once"
    tensor: Local
    member: Query


class Collective(Instruction):
    tensor: Local
    mesh_dim: str

    def usage(self, nbytes: Bytes) -> Usage:
        sizes = nbytes(self.tensor), nbytes(self.results[0])
        moved = [max(pair) for pair in zip(self.tensor.layout, self.results[0].layout) if pair[0] != pair[1]]
        # Shards of a tensor's first factor lie end to end already; any others are packed into a flat buffer.
        return Usage(collective=(self.method, self.mesh_dim, max(sizes)), staging=max(sizes) * (max(moved) > 0))


class AllReduce(Collective):
    method = "all_reduce"
    reduction: str


class AllGather(Collective):
    method = "all_gather"
    split: Query


class ReduceScatter(Collective):
    method = "reduce_scatter"
    split: Query


class AllToAll(Collective):
    method = "all_to_all"
    before: Query
    after: Query


class PlanDispatch(Instruction):
    """Tells the experts' ranks which tokens will come. It gives the route of those that come here, and the dispatch."""

    method = "plan_dispatch"
    experts: Local
    mesh_dim: str
    split: Query  # of the experts

    def usage(self, nbytes: Bytes) -> Usage:
        return Usage(collective=("all_to_all", self.mesh_dim, nbytes(self.experts)))


class SendTokens(Collective):
    """To their experts' ranks, or `back`. How many go to each depends on the data."""

    method = "send_tokens"
    dispatch: Local
    back: bool

    def usage(self, nbytes: Bytes) -> Usage:
        return Usage(collective=("all_to_all", self.mesh_dim, nbytes(self.tensor)))


class Collect(Instruction):
    """What the pipeline rank `owner` has kept, on every pipeline rank."""

    method = "collect"
    key: str
    owner: int
    shape: Any
    dtype: Any
    split: Query | None

    def usage(self, nbytes: Bytes) -> Usage:
        return Usage(collective=("broadcast", PIPELINE, nbytes(self.results[0])))


# Adding a term to a parameter's gradient, in its bucket.


class Accumulate(Instruction):
    retains = False
    name: str
    _: KW_ONLY
    gradient: Local  # laid out as the bucket holds it

    def usage(self, nbytes: Bytes) -> Usage:
        return Usage(sum(map(nbytes, self.operands)), nbytes(self.gradient))


class AccumulateTensor(Accumulate):
    method = "accumulate"
    term: Local


class AccumulateMatmul(Accumulate):
    method, retains = "accumulate_matmul", True  # thin operands wait for those of later micro-batches
    left: Local
    right: Local
    transposed: bool

    def usage(self, nbytes: Bytes) -> Usage:
        return _widened(self, self.left, nbytes)


class AccumulateExperts(Accumulate):
    """For each expert, the matmul over its rows."""

    method = "accumulate_experts"
    left: Local
    right: Local
    route: Local

    def usage(self, nbytes: Bytes) -> Usage:
        return _widened(self, self.left, nbytes)


def _widened(instruction: Accumulate, operand: Local, nbytes: Bytes) -> Usage:
    """Where the kernel cannot write the bucket's wider type, its result passes through memory."""
    narrow, wide = operand.dtype.itemsize, instruction.gradient.dtype.itemsize
    staging = nbytes(instruction.gradient) * narrow // wide * (narrow != wide)
    return Accumulate.usage(instruction, nbytes)._replace(staging=staging)


class AccumulateScaled(Accumulate):
    method = "accumulate_scaled"
    term: Local
    factor: Local


class AccumulateRows(Accumulate):
    """An embedding's gradient."""

    method = "accumulate_rows"
    rows: Local
    indices: Local
    padding: int

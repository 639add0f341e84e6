"""With `inputs="local"`, refuses a model that picks samples by their position in the batch.

The batch is the data ranks' samples end to end, but such code is written with one rank's batch in mind:

    chosen, rejected = logits.chunk(2)      # would be all of rank 0's samples, and all of rank 1's

Samples may still interact in ways that ignore their order, as in a batch norm or a contrastive loss. Inputs that the
forward joins, as in `cat([chosen, rejected])`, may be parted again where they were joined.
"""

import itertools
import math
import operator
from collections.abc import Iterator

import sympy
import torch

from autopar.errors import PlanError
from autopar.ir.context import DistributedContext
from autopar.ir.graph import Op, Source, Value, ancestors
from autopar.ir.layout import Role, Size

aten = torch.ops.aten

# Ops that go by position along each dimension that their rule cannot shard.
_BY_POSITION = {
    *("select", "select_scatter", "unbind", "stack", "flip", "roll", "rot90", "tril", "triu", "unfold"),
    *("constant_pad_nd", "convolution", "linspace", "logspace", "cummax", "cummin"),
}
_WINDOWED = ("pool", "upsample", "_pad")
_SCANS = {"cumsum", "cumprod", "logcumsumexp"}  # of integers, they find where each sample's elements begin
_LOOKUPS = {"index", "_unsafe_index", "index_put", "index_select", "index_add", "index_copy", "index_fill", "embedding"}
_LOOKUPS |= {"index_reduce", "gather", "scatter", "scatter_add", "scatter_reduce", "class_log_prob"}
# Ops that find positions in the global batch, which are then good for indexing it.
_SEARCHES = {"sort", "topk", "argmax", "argmin", "max", "min", "nonzero", "searchsorted", "kthvalue", "median"}
_ARITHMETIC = {"remainder", "fmod", "floor_divide", "div", "bitwise_and", "bitwise_xor", "lt", "le", "gt", "ge"}
_SHIFTS = {"add", "sub", "rsub"}


def check_sample_order(context: DistributedContext) -> None:
    if not context.local_inputs or not any(axis.role is Role.DATA for axis in context.axes):
        return
    if op := next(_Samples(context).ops_by_position(), None):
        raise PlanError(
            f'{op.name} in {op.where} picks samples by their position in the batch. With inputs="local" the batch is '
            "all data ranks' samples end to end, so a position is not one in this rank's own. For positions in each "
            'rank\'s batch, compile with Strategy(inputs="per_rank"). Or pass each part (such as the chosen and the '
            'rejected samples) as an argument of its own, or give every rank the global batch with inputs="global".'
        )


def _name(op: Op) -> str:
    return getattr(op.target, "overloadpacket", op.target).__name__


class _Samples:
    """Finds the dimensions that hold the samples."""

    def __init__(self, context: DistributedContext) -> None:
        self.context, self.graph, self.factoring = context, context.graph, context.factoring
        factors = (factor for value in self.graph.inputs.values() for _, factor in self.factoring.factors(value))
        self.count = next((self.graph.hint(factor.units) for factor in factors if factor.batch), 0)
        self.joined: set[int] = set()  # the families of the factors that `cat` made of whole batches
        self.positions: set[Value] = set()  # `arange(batch size)`, and what is computed from that alone

    def ops_by_position(self) -> Iterator[Op]:
        needed = ancestors(value for (kind, _), value in self.graph.outputs.items() if kind != "check")
        for op in self.graph.ops if self.count else ():
            if op in needed and not op.backward and (self._picks(op) or self._counts(op) or self._has_table(op)):
                yield op

    def _dims(self, value: Value) -> dict[int, int]:
        """By factor index, the dimensions that hold the samples, once or several times over."""
        families = self.factoring.families[value.index]
        return {
            index: dim
            for index, (dim, factor) in enumerate(self.factoring.factors(value))
            if factor.batch or (families[index] in self.joined and self.graph.hint(value.shape[dim]) % self.count == 0)
        }

    def _needs_all(self, op: Op, position: int) -> bool:
        """Whether the op cannot shard the samples of one of its tensors, counting operands first."""
        value = (*op.operands, *op.results)[position]
        sharded = {(choice.needs + choice.gives)[position] for choice in self.factoring.choices[op.index]}
        return any(f.batch and i not in sharded for i, (_, f) in enumerate(self.factoring.factors(value)))

    def _picks(self, op: Op) -> bool:
        name, rule, hint = _name(op), self.context.rules[op.index], self.graph.hint
        if rule is None:
            return False
        if rule.sections:
            return self._splits_sections(op, [hint(piece[0]) for piece in rule.sections.pieces])
        if op.target is aten.reshape.default:
            return self._splits_samples(op.operands[0], op.results[0])
        if name in _LOOKUPS:
            return not all(itertools.starmap(self._finds_positions, self._indices(op)))
        floats = name in _SCANS and op.results[0].dtype.is_floating_point
        shifted = name == "diagonal" and op.arguments["offset"] != 0
        if name in _BY_POSITION or floats or shifted or any(part in name for part in _WINDOWED):
            return self._needs_all(op, 0 if op.operands and name != "stack" else len(op.operands))
        return False

    def _splits_sections(self, op: Op, starts: list[int]) -> bool:
        """Whether a slice, a split or a `cat` has a boundary among the samples."""
        is_cat = op.target is aten.cat.default
        full = op.results[0] if is_cat else op.operands[0]
        pieces = op.operands if is_cat else op.operands[1:] or op.results
        dim = op.arguments["dim"] % full.ndim
        if is_cat and all(dim in self._dims(piece).values() for piece in pieces):
            factors = zip(self.factoring.factors(full), self.factoring.families[full.index])
            if all(len(self.context.dims(piece)[dim]) == 1 for piece in pieces):  # not flattened with a length
                self.joined.update(family for (each, _), family in factors if each == dim)
            return False
        if dim not in self._dims(full).values():
            return False
        # With the samples outermost, any boundary runs between them. Otherwise it must run between whole batches.
        outermost = self.context.dims(full)[dim][0]
        if outermost.batch and len(outermost.widths) == 1:
            return True
        bounds = [*starts, *(self.graph.hint(piece.shape[dim]) for piece in pieces)]
        return op.arguments.get("step", 1) != 1 or any(bound % self.count for bound in bounds)

    def _splits_samples(self, before: Value, after: Value) -> bool:
        """Whether one of the reshape's new dimensions ends among the samples."""
        hint, factors = self.graph.hint, [factor for _, factor in self.factoring.factors(before)]
        ends = [end for end in itertools.accumulate(map(hint, after.shape), operator.mul) if end]
        for index, factor in enumerate(factors):
            outer = math.prod(hint(each.size) for each in factors[:index])
            if factor.batch and len(factor.widths) == 1 and any(outer % n and n % (outer * self.count) for n in ends):
                return True
        return False

    def _indices(self, op: Op) -> list[tuple[Value, Size]]:
        """The operands that index the samples of the first, each with the length of that dimension."""
        table, arguments = op.operands[0], op.arguments
        if isinstance(arguments.get("indices"), list):
            indices = dict(enumerate(arguments["indices"]))
        else:
            indices = {arguments.get("dim", 0) % max(table.ndim, 1): op.operands[1]}
        return [(index, table.shape[dim]) for dim in self._dims(table).values() if (index := indices.get(dim))]

    def _finds_positions(self, index: Value, length: Size) -> bool:
        """Whether an index comes from the global batch, and not from the caller or from a list in the code."""
        ops, hint = ancestors([index]), self.graph.hint
        if any(_name(op) in _SEARCHES | _SCANS for op in ops):
            return True
        if hint(index.numel) == self.count == hint(length) and any(
            _name(op) in ("flip", "roll") or self._counts_within_batch(op, _ARITHMETIC | _SHIFTS) for op in ops
        ):
            return False  # a fixed permutation
        return any(_name(op) == "arange" and hint(op.results[0].numel) % self.count == 0 for op in ops)

    def _counts(self, op: Op) -> bool:
        """Whether the op tells samples apart by their number, as `arange(n) < n // 2` does."""
        name, result = _name(op), op.results[0]
        if name == "arange":
            if not (self.factoring.has_batch(result) and self.graph.hint(result.numel) == self.count):
                return False
        elif not op.operands or not self.positions.issuperset(op.operands):
            return False
        if (name in ("eq", "ne") and self._number(op) is not None) or self._counts_within_batch(op, _ARITHMETIC):
            return True
        if result.dtype is not torch.bool:
            self.positions.add(result)
        return result.dtype.is_floating_point

    def _number(self, op: Op) -> float | None:
        """The op's second argument, if that is a number that could be a position."""
        number = op.args[1] if op.operands and len(op.args) > 1 else None
        number = self.graph.hint(number) if isinstance(number, sympy.Expr) else number
        return number if isinstance(number, int | float) and number >= 0 else None

    def _counts_within_batch(self, op: Op, names: set[str]) -> bool:
        return _name(op) in names and (self._number(op) or 0) % self.count != 0

    def _has_table(self, op: Op) -> bool:
        """Whether the op takes a constant that has an entry for each position in the batch."""
        return any(value.source is Source.CONSTANT and self.factoring.has_batch(value) for value in op.operands)

"""A graph's tensors as factors, and the ways in which one axis can run each op."""

from dataclasses import dataclass
from typing import NamedTuple

from autopar.ir.graph import Op, Value
from autopar.ir.layout import REPLICATED, Dims, Factor, factors_of


class Choice(NamedTuple):
    """What an op needs of each operand and gives each result, along one axis."""

    needs: tuple[int, ...]
    gives: tuple[int, ...]
    slot: tuple[int, int] | None = None  # if sharded: a tensor with the factor (operands first), and its index there
    batch: bool = False
    paired: bool = False  # of attention: it shards the keys' positions as well as the queries'
    routed: bool = False  # of routed experts: it shards the experts, whether or not it shards the samples too


@dataclass(frozen=True)
class Factoring:
    dims: list[Dims]  # by value
    families: list[tuple[int, ...]]  # by value and factor; factors that ops tie together are of one family
    choices: list[tuple[Choice, ...]]  # by op: replicated, then the sharded ones, then those that pass partial sums on
    blocked: frozenset[int]  # families that some op cannot shard
    sequences: frozenset[int] = frozenset()  # those that `cp` shards; looked for only where the mesh may have it

    def factors(self, value: Value) -> tuple[tuple[int, Factor], ...]:
        return factors_of(self.dims[value.index])

    def has_batch(self, value: Value) -> bool:
        return any(factor.batch for _, factor in self.factors(value))

    def batch_placement(self, value: Value) -> int:
        """The placement that shards the value's batch; replicated if it has none."""
        return next((index for index, (_, factor) in enumerate(self.factors(value)) if factor.batch), REPLICATED)

    def shards_sequence(self, op: Op, choice: Choice) -> bool:
        return self.family(op, choice) in self.sequences

    def family(self, op: Op, choice: Choice) -> int | None:
        if choice.slot is None:
            return None
        position, index = choice.slot
        return self.families[(*op.operands, *op.results)[position].index][index]


def balance(units: int, parts: int) -> float:
    """The mean share over the largest, when `units` are sharded over `parts` ranks."""
    return units / (parts * -(-units // parts)) if units else 0.0

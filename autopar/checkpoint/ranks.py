"""The ranks that save or load together. Whatever fails on one of them raises on all, so none is left waiting."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from autopar.distributed.agreement import meet
from autopar.distributed.peers import peers
from autopar.errors import CheckpointError, Error
from autopar.parameters.sharded import ShardedTensor

Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
    """This process's place among them. `failure` opens each error's message."""

    rank: int
    size: int
    failure: str

    @staticmethod
    def of(model: nn.Module, call: str, failure: str) -> "Ranks":
        """Every process for a model on real ranks; this one alone for any other."""
        if any(isinstance(parameter, ShardedTensor) for parameter in model.parameters()):
            meet(peers(), call)
            return Ranks(peers().rank, peers().size, failure)
        return Ranks(0, 1, failure)

    def exchange(self, mine: Result) -> list[Result]:
        """Every rank's value."""
        return peers().objects(mine) if self.size > 1 else [mine]

    def together(self, work: Callable[[], Result]) -> list[Result]:
        """Runs `work`, which must not communicate, and gives every rank's result."""
        result, problem, cause = None, None, None
        try:
            result = work()
        except Exception as error:
            problem, cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}", error
        outcomes = self.exchange((result, problem))
        problems = {rank: problem for rank, (_, problem) in enumerate(outcomes) if problem is not None}
        if problems:
            where = "" if len(problems) == self.size else f" on rank {min(problems)}"
            raise CheckpointError(f"{self.failure}{where}: {problems[min(problems)]}") from cause
        return [result for result, _ in outcomes]  # type: ignore[misc]

    def each(self, work: Callable[[], Result]) -> Result:
        """The same, but the result stays on its rank."""
        kept: list[Result] = []
        self.together(lambda: kept.append(work()))
        return kept[0]

    def first(self, work: Callable[[], Result]) -> Result:
        """Runs `work` on rank 0 alone, and gives all ranks its result."""
        return self.together(lambda: None if self.rank else work())[0]  # type: ignore[return-value]

"""A schedule is a table: one row of actions for each pipeline rank.

>>> schedule = Schedule.parse("0F0 0F1 0B0 0B1 \\n 1F0 1B0 1F1 1B1")
>>> schedule.ranks, schedule.microbatches, str(schedule.rows[1][1])
(2, 2, '1B0')
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from autopar.errors import ScheduleError


class Kind(StrEnum):
    """What an action does. A full backward B equals the input gradient I and then the weight gradient W."""

    F = "F"
    B = "B"
    I = "I"  # noqa: E741
    W = "W"
    UNSHARD = "UNSHARD"
    RESHARD = "RESHARD"
    SEND_F = "SEND_F"
    RECV_F = "RECV_F"
    SEND_B = "SEND_B"
    RECV_B = "RECV_B"


F, B, I, W = Kind.F, Kind.B, Kind.I, Kind.W  # noqa: E741
COMPUTE = frozenset({F, B, I, W})
GATHERS = frozenset({Kind.UNSHARD, Kind.RESHARD})
SENDS = frozenset({Kind.SEND_F, Kind.SEND_B})
RECEIVES = frozenset({Kind.RECV_F, Kind.RECV_B})
MESSAGES = SENDS | RECEIVES

_ACTION = re.compile(rf"([0-9]{{1,9}})({'|'.join(Kind)})([0-9]{{1,9}})?")
_FORM = (
    f"Write the stage, the kind ({', '.join(Kind)}) and the micro-batch, as in 1F0; "
    "UNSHARD and RESHARD take no micro-batch, as in 1UNSHARD."
)


class Action(NamedTuple):
    """One entry of a table. A tuple, because the planner makes and hashes millions of them."""

    stage: int
    kind: Kind
    microbatch: int | None = None

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{'' if self.microbatch is None else self.microbatch}"

    @classmethod
    def parse(cls, text: str) -> "Action":
        """The action that prints as `text`, in either case."""
        match = _ACTION.fullmatch(text.strip().upper())
        if match is None or (match[2] in GATHERS) != (match[3] is None):
            raise ScheduleError(f"{text!r} is not an action. {_FORM}")
        return cls(int(match[1]), Kind(match[2]), None if match[3] is None else int(match[3]))


ActionRow = tuple[Action, ...]


@dataclass(frozen=True, init=False, repr=False)
class Schedule:
    """The order in which each pipeline rank runs its actions. A stage lives on the rank whose row names it.

    A row is given as text, or as a sequence of actions or their texts. `check` proves that the table can run.
    """

    rows: tuple[ActionRow, ...]

    def __init__(self, rows: Iterable[str | Iterable[str | Action]]) -> None:
        if isinstance(rows, str) or not isinstance(rows, Iterable):
            raise ScheduleError(
                f"Schedule takes a list of rows, one a rank, not one {type(rows).__name__}. "
                "For a table in one string, call Schedule.parse(text)."
            )
        object.__setattr__(self, "rows", tuple(_read_row(rank, row) for rank, row in enumerate(rows)))
        if not self.rows:
            raise ScheduleError("The schedule is empty. Write one row of actions for each pipeline rank.")
        _ = self.stage_ranks  # A table without a stage-to-rank map is refused where the user wrote it.

    @classmethod
    def parse(cls, text: str) -> "Schedule":
        """The table with one line of `text` a rank. Spaces or commas part the actions; blank lines are skipped."""
        if not isinstance(text, str):
            raise ScheduleError(
                f"Schedule.parse takes text, not a {type(text).__name__}. For rows, call Schedule(rows)."
            )
        return cls(line for line in text.removeprefix("\ufeff").splitlines() if line.strip())

    @classmethod
    def _generated(cls, rows: Iterable[Iterable[Action]]) -> "Schedule":
        """A table of actions that this package made, and so need not be read one by one."""
        schedule = object.__new__(cls)
        object.__setattr__(schedule, "rows", tuple(map(tuple, rows)))
        return schedule

    def __str__(self) -> str:
        return "\n".join(" ".join(map(str, row)) for row in self.rows)

    def __repr__(self) -> str:
        return f"Schedule({str(self).splitlines()!r})"

    @property
    def ranks(self) -> int:
        return len(self.rows)

    @cached_property
    def stages(self) -> int:
        return len(self.stage_ranks)

    @cached_property
    def microbatches(self) -> int:
        return 1 + max(action[2] or 0 for row in self.rows for action in row)

    @cached_property
    def stage_ranks(self) -> tuple[int, ...]:
        """The rank of each stage."""
        owners: dict[int, int] = {}
        for rank, row in enumerate(self.rows):
            for stage in {action[0] for action in row}:
                if owners.setdefault(stage, rank) != rank:
                    action = next(action for action in row if action.stage == stage)
                    raise ScheduleError(
                        f"Rank {rank}, action {action}: stage {stage} is also on rank {owners[stage]}. "
                        "Keep all actions of a stage in one row."
                    )
        for stage in range(len(owners)):
            if stage not in owners:
                raise ScheduleError(
                    f"The schedule names stage {max(owners)} but no rank runs stage {stage}. "
                    "Number the stages from 0 without gaps."
                )
        return tuple(owners[stage] for stage in range(len(owners)))

    @cached_property
    def kinds(self) -> frozenset[Kind]:
        """The kinds of action that occur."""
        return frozenset({action[1] for row in self.rows for action in row})

    @property
    def splits_backward(self) -> bool:
        """Whether any backward is split into I and W."""
        return I in self.kinds or W in self.kinds

    @property
    def trains(self) -> bool:
        """Whether the table has any backward."""
        return B in self.kinds or self.splits_backward

    @property
    def communicates(self) -> bool:
        """Whether the table spells out its sends and receives."""
        return not self.kinds.isdisjoint(MESSAGES)

    @property
    def gathers(self) -> bool:
        """Whether the table spells out when parameters are gathered."""
        return not self.kinds.isdisjoint(GATHERS)


def _read_row(rank: int, row: str | Iterable[str | Action]) -> ActionRow:
    if isinstance(row, Action) or not isinstance(row, Iterable):
        raise ScheduleError(f"Rank {rank}: {row} is not a row. Give each rank a list of actions, or a line of text.")
    entries = row.replace(",", " ").split() if isinstance(row, str) else row
    try:
        # Going through the text also refuses an Action whose fields make no sense.
        actions = tuple(Action.parse(str(entry)) for entry in entries)
    except ScheduleError as error:
        raise ScheduleError(f"Rank {rank}: {error}") from None
    if not actions:
        raise ScheduleError(f"Rank {rank} has no actions. Give every pipeline rank at least one stage.")
    return actions

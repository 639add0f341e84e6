"""Pipeline schedules as data: tables of actions, passes that lower them, a checker and a simulator.

>>> schedule = build("zb-h1", ranks=4, chunks=1, microbatches=8)
>>> check(lower(schedule, gathers=True))
>>> simulate(schedule, Costs.uniform(4)).seconds
27.0
"""

from autopar.schedules.builders import NAMES, build, chunk_counts, default_chunks, stage_ranks
from autopar.schedules.checker import check
from autopar.schedules.costs import Costs
from autopar.schedules.lowering import forward_only, lower
from autopar.schedules.simulator import Span, Timeline, simulate
from autopar.schedules.table import Action, Kind, Schedule

__all__ = ["NAMES", "Action", "Costs", "Kind", "Schedule", "Span", "Timeline"]
__all__ += ["build", "check", "chunk_counts", "default_chunks", "forward_only", "lower", "simulate", "stage_ranks"]

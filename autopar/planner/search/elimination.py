"""The exact minimum of a sum of pairwise tables.

Dynamic programming removes one variable at a time, always the one whose table over its neighbours is smallest. A
model's graph is nearly a chain, so that is usually all. If the tables would grow too large, only the variables with at
most two neighbours are removed, and the core that remains goes to HiGHS as an integer program.
"""

import heapq
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from autopar.errors import PlanError
from autopar.planner.search.tables import Pairwise

LARGEST_TABLE = 1 << 23
SOLVER_SECONDS = 120.0

_Table = tuple[tuple[int, ...], np.ndarray]  # its variables, ascending, and its values


def minimise(model: Pairwise, largest: int = LARGEST_TABLE) -> list[int]:
    counts = [len(table) for table in model.singles]
    order = _order(model, counts, largest, len(counts))
    if len(order) < len(counts):
        order = _order(model, counts, largest, 2)
    position = {variable: index for index, variable in enumerate(order)}
    buckets: list[list[_Table]] = [[] for _ in range(len(order) + 1)]

    def file(scope: tuple[int, ...], values: np.ndarray) -> None:
        if scope:
            buckets[min(position.get(variable, len(order)) for variable in scope)].append((scope, values))

    for variable, values in enumerate(model.singles):
        file((variable,), values)
    for pair, values in model.pairs.items():
        file(pair, values)
    for variable, tables in zip(order, buckets):
        scope = sorted({each for variables, _ in tables for each in variables})
        spread = (values.reshape([counts[v] if v in own else 1 for v in scope]) for own, values in tables)
        total = np.asarray(sum(sorted(spread, key=np.size)))
        file(tuple(each for each in scope if each != variable), total.min(scope.index(variable)))
    states = _integer_program(buckets[-1], counts) if len(order) < len(counts) else {}
    for variable, tables in reversed(list(zip(order, buckets))):
        rows = (values[tuple(states.get(each, slice(None)) for each in scope)] for scope, values in tables)
        states[variable] = int(np.argmin(sum(rows)))
    return [states[variable] for variable in range(len(counts))]


def _order(model: Pairwise, counts: list[int], largest: int, degree: int) -> list[int]:
    """The variables that can be removed within these limits, in order."""
    neighbours: list[set[int]] = [set() for _ in counts]
    for first, second in model.pairs:
        neighbours[first].add(second)
        neighbours[second].add(first)

    def entry(variable: int) -> tuple[bool, int, int]:
        size = math.prod(counts[each] for each in neighbours[variable])
        return len(neighbours[variable]) > degree or size * counts[variable] > largest, size, variable

    heap, order = sorted(map(entry, range(len(counts)))), dict[int, None]()
    while heap:
        top = heapq.heappop(heap)
        if (variable := top[-1]) in order or top != entry(variable):
            continue
        if top[0]:
            break
        order[variable] = None
        for other in neighbours[variable]:
            neighbours[other] = (neighbours[other] | neighbours[variable]) - {other, variable}
            heapq.heappush(heap, entry(other))
    return list(order)


def _integer_program(tables: list[_Table], counts: list[int]) -> dict[int, int]:
    """One indicator for each state of a variable, and one weight for each entry of a pair's table that sums to them."""
    import highspy  # few searches get here, so the others need not wait for it to load

    merged: dict[tuple[int, ...], np.ndarray] = {}
    for scope, values in tables:
        merged[scope] = merged.get(scope, 0) + values
    starts = dict(zip(merged, np.cumsum([0, *(values.size for values in merged.values())]).tolist()))
    columns = {scope: starts[scope] + np.arange(v.size, dtype=np.int32).reshape(v.shape) for scope, v in merged.items()}
    costs = np.concatenate([(values - values.min()).ravel() for values in merged.values()])
    solver = highspy.Highs()
    options = {"output_flag": False, "threads": 1, "mip_rel_gap": 0.0, "mip_abs_gap": 0.0, "time_limit": SOLVER_SECONDS}
    for option, config in options.items():
        solver.setOptionValue(option, config)
    solver.addVars(len(costs), np.zeros(len(costs)), np.ones(len(costs)))
    # The solver's tolerances are absolute.
    solver.changeColsCost(len(costs), np.arange(len(costs), dtype=np.int32), costs * (1e9 / (costs.max() or 1)))
    for scope, own in columns.items():
        if len(scope) == 1:
            solver.changeColsIntegrality(own.size, own, np.ones(own.size, dtype=np.uint8))
            solver.addRow(1, 1, own.size, own, np.ones(own.size))
            continue
        for variable, lines in zip(scope, (own, own.T)):
            for indicator, line in zip(columns[(variable,)], lines):
                solver.addRow(0, 0, line.size + 1, np.append(line, indicator), np.append(np.ones(line.size), -1))
    # HiGHS keeps a pool of workers for each thread that calls it, and fails if a later solve asks for another size.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(solver.run).result()
    # The best answer so far depends on the clock, and would differ between ranks. Only the optimum is taken.
    if (status := solver.getModelStatus()) != highspy.HighsModelStatus.kOptimal:
        raise PlanError(
            f"The exact search found no optimal layout: its solver, HiGHS, which gets {SOLVER_SECONDS:g} s, ended with "
            f'"{solver.modelStatusToString(status)}". Use Strategy(search="mcmc"), which needs no solver.'
        )
    solution = np.array(solver.getSolution().col_value)
    return {scope[0]: int(solution[own].argmax()) for scope, own in columns.items() if len(scope) == 1}

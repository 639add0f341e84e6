"""Checks the search's winner: each runner-up is lowered and priced from its real programs, as the winner was.

    python -m benchmarks.runners_up [MODEL_TYPE ...]

It covers the survey's models on three meshes. All times are predictions, for this machine's nominal CPU ranks.
"""

import sys
import warnings
from unittest import mock

import transformers

import autopar
from autopar.planner import search
from benchmarks.architectures import ARCHITECTURES, build

MESHES = [autopar.FakeMesh(4), autopar.FakeMesh(dp=2, tp=2), autopar.FakeMesh(pp=2, dp=2, tp=2)]


def ratios(model_type: str, mesh: autopar.FakeMesh) -> tuple[float, float]:
    """The least time of a runner-up that fits, over the winner's: as the plan lists it, and once it is lowered."""
    example, run, seconds = build(model_type, batch=8), search._Search.run, []

    def run_and_price(state: search._Search) -> tuple:
        found = run(state)
        costs = (state.price(each).cost for each in search._next_best(found[2]))
        seconds.extend(cost.step_seconds for cost in costs if cost.peak_bytes <= cost.memory_limit)
        return found

    with mock.patch.object(search._Search, "run", run_and_price):
        plan = autopar.compile(example.model, mesh).prepare(**example.kwargs)
    listed, own = [each.step_seconds for each in plan.runners_up if each.fits], plan.cost.step_seconds
    return min(listed, default=own) / own, min(seconds, default=own) / own


def main(model_types: list[str]) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    found = {}
    for model_type in model_types:
        try:
            found |= {f"{model_type} on ({mesh})": ratios(model_type, mesh) for mesh in MESHES}
        except autopar.Error:
            print(f"{model_type} is refused.")
    for column, how in enumerate(("as listed", "once lowered")):
        beaten = {name: each[column] for name, each in found.items() if each[column] < 1 - 1e-9}
        print(f"A runner-up is faster, {how}, in {len(beaten)} of {len(found)} plans.")
        print(*(f"  {name}: {ratio:.3f} of the winner's time\n" for name, ratio in beaten.items()), sep="", end="")


if __name__ == "__main__":
    main(sys.argv[1:] or list(ARCHITECTURES))

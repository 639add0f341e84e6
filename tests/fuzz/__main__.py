"""Runs random programs against eager mode. Exits with 1 on a wrong result, an internal error, or too few matches."""

import argparse
import faulthandler
import gc
import itertools
import logging
import multiprocessing
import sys
import time
import warnings
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait

import torch

from tests.fuzz import reach

reach.instrument()

from tests.fuzz import outcomes, padded, programs  # noqa: E402

LEAST_MATCHES = 0.85  # as a share: a compiler that refused everything would give no wrong result either
LEAST_PACKED = 0.3  # of the padded programs; most of the others leak their padding


def check(seed, is_padded):
    """Its outcome, the sites reached so far, and whether it skipped dead tokens."""
    if seed % 25 == 0:
        gc.collect()  # A compile counts its objects as old, so Python would not free the earlier programs by itself.
    reach.forget()
    if is_padded:
        outcome, packed = padded.run(seed)
        return outcome, reach.REACHED, packed
    return outcomes.run(programs.generate(seed), reach.confirm), reach.REACHED, False


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--programs", type=int, default=3000, help="how many to run")
    parser.add_argument("--seed", type=int, default=0, help="of the first program; the others' seeds follow it")
    parser.add_argument("--padded", action="store_true", help="run programs on padded batches instead")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED", help="print and run these; shrink failures")
    parser.add_argument(
        "--reach",
        action="store_true",
        help="fail unless every simplification and pass is reached; run up to four times as many programs for that",
    )
    return parser.parse_args()


def replay(seed, is_padded):
    source = (padded if is_padded else programs).generate(seed)
    outcome = outcomes.run(source)
    if outcome.failed:
        source, outcome = outcomes.shrink(source, outcome)
    print(f"# Seed {seed}{', shrunk' * outcome.failed}\n{source}\n{outcome.kind} {outcome.reason}\n{outcome.detail}")
    return outcome.failed


def results(options):
    """From other processes, so that a crash is reported too."""
    seeds = iter(range(options.seed, options.seed + options.programs * (4 if options.reach else 1)))
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork"), faulthandler.enable) as pool:
        running = {}
        while True:
            for seed in itertools.islice(seeds, options.jobs - len(running)):
                if seed < options.seed + options.programs or reach.SITES - reach.REACHED:
                    running[pool.submit(check, seed, options.padded)] = seed
            if not running:
                return
            done = wait(running, return_when=FIRST_COMPLETED).done.pop()
            if done.exception():
                raise RuntimeError(f"One of the seeds {sorted(running.values())} crashed.") from done.exception()
            yield running.pop(done), *done.result()


def fuzz(options):
    kinds, reasons, examples, start = Counter(), Counter(), {}, time.perf_counter()
    packed = 0
    for seed, outcome, reached, skipped_tokens in results(options):
        packed += skipped_tokens
        reach.REACHED.update(reached)
        kinds[outcome.kind] += 1
        if outcome.failed:
            print(f"seed {seed}: {outcome.kind} {outcome.reason}: {outcome.detail.splitlines()[0][:250]}")
        elif outcome.kind != outcomes.MATCH:
            reasons[reason := f"{outcome.kind}: {outcome.reason}"] += 1
            examples.setdefault(reason, f"seed {seed}: {' '.join(outcome.detail.split())[:200]}")
        if kinds.total() % 250 == 0:
            print(f"after {kinds.total()} programs: {dict(kinds)}")
    for reason, count in reasons.most_common():
        print(f"{count:5} {reason}\n      {examples[reason]}")
    missed = sorted(reach.SITES - reach.REACHED)
    if options.padded:
        print(f"{packed} matched with dead tokens skipped; at least {LEAST_PACKED:.0%} must")
    else:
        print(*(f"not reached: {site}\n" for site in missed), sep="", end="")
        print(f"reached {len(reach.SITES) - len(missed)} of {len(reach.SITES)} sites in simplifications and passes")
    print(f"{kinds.total()} programs in {time.perf_counter() - start:.0f} s: {dict(kinds)}")
    failures = kinds[outcomes.WRONG] + kinds[outcomes.INTERNAL]
    if failures:
        print("Print a failure, shrunk, with: python -m tests.fuzz --only SEED" + " --padded" * options.padded)
    if too_few := kinds[outcomes.MATCH] < LEAST_MATCHES * kinds.total():
        print(f"Under {LEAST_MATCHES:.0%} of the programs matched.")
    too_few |= options.padded and packed < LEAST_PACKED * kinds.total()
    return bool(failures or too_few or (options.reach and missed))


def main():
    options = parse()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable()
    sys.stdout.reconfigure(line_buffering=True)
    return sum(replay(seed, options.padded) for seed in options.only) > 0 if options.only else fuzz(options)


if __name__ == "__main__":
    raise SystemExit(main())

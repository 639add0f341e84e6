"""Every rule against torch's own samples of its op: `python -m tests.rules.test_opinfo [NAME ...]` runs them all."""

import argparse
import logging
import random
import time
import warnings
from collections import Counter
from contextlib import nullcontext
from itertools import islice
from unittest import mock

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

from autopar.errors import CaptureError
from tests.rules.shardings import Call, SizedByData, Tally, check

# Their results are not defined, or are not tensors that torch can compare.
UNDEFINED = ("empty", "new_empty", "resize", "jiterator", "sparse", "to_sparse", "chalf")
LARGEST = 20_000
# The only functions whose samples may go unchecked. The size of each one's result can depend on its input's values.
REFUSED = {"linalg.lstsq", "linalg.lstsq.grad_oriented", "nn.functional.one_hot"}
SIZED_BY_DATA = {"argwhere", "bincount", "combinations", "masked_select", "nonzero", "unique", "unique_consecutive"}
SIZED_BY_DATA |= {"__getitem__", "index_fill", "narrow"}  # given a mask, or a tensor in place of a number


def name_of(info):
    return f"{info.name}.{info.variant_test_name}".rstrip(".")


def samples_of(info, count):
    """A seeded choice of the samples that eager mode takes, in the widest type that the op has."""
    dtype = next((t for t in (torch.float64, torch.float32, torch.int64, torch.complex128) if t in info.dtypes), None)
    if dtype is None or info.name.startswith(UNDEFINED):
        return []
    torch.manual_seed(0)
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    samples = list(islice(info.sample_inputs("cpu", dtype, requires_grad=differentiable), 400))
    random.Random(0).shuffle(samples)
    # Empty tensors and numbers have nothing to cut.
    samples.sort(key=lambda sample: isinstance(sample.input, torch.Tensor) and sample.input.numel() < 2)
    return list(islice((s for s in samples if runs_eagerly(info, s)), count))


def runs_eagerly(info, sample):
    module = Call(info.op, (sample.input, *sample.args), sample.kwargs)
    try:
        tensors = module.tensors()
        outputs = module(tensors)
        roots = [output for output in outputs if output.requires_grad]
        torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
    except (RuntimeError, TypeError, IndexError):
        return False
    return bool(outputs) and all(x.layout == torch.strided and x.numel() <= LARGEST for x in (*tensors, *outputs))


def check_sample(info, sample, tally):
    """Says how the sample ended. Raises on a mismatch, and on a refusal that is not listed."""
    try:
        with warnings.catch_warnings(action="ignore"):
            check(unseeded(info.op), (sample.input, *sample.args), sample.kwargs, tally)
    except CaptureError:
        if name_of(info) not in REFUSED:
            raise
        return "refused"
    except SizedByData:
        if name_of(info) not in SIZED_BY_DATA:
            raise
        return "sized by data"
    return "equal"


def unseeded(function):
    """Torch's wrapper around a random op sets the global seed, which a traced function may not."""

    def run(*args, **kwargs):
        with mock.patch.object(torch, "manual_seed"), mock.patch("torch.testing._utils.freeze_rng_state", nullcontext):
            return function(*args, **kwargs)

    return run


PART = random.Random(0).sample(op_db, 90)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(6))
def test_a_seeded_part(part):
    tally = Tally()
    for info in PART[part::6]:
        for sample in samples_of(info, 1):
            check_sample(info, sample, tally)
    assert tally.cuts.total() > 50


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="samples and traces differ between versions")
@pytest.mark.parametrize("name", sorted(REFUSED | SIZED_BY_DATA))
def test_a_listed_function_still_needs_its_listing(name):
    info = next(info for info in op_db if name_of(info) == name)
    outcomes = {check_sample(info, sample, Tally()) for sample in samples_of(info, 2)}
    assert ("refused" if name in REFUSED else "sized by data") in outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the functions whose names contain one of these")
    parser.add_argument("--samples", type=int, default=2, help="the most to take of each function")
    options, tally, start = parser.parse_args(), Tally(), time.process_time()
    outcomes = {"equal": Counter(), "refused": Counter(), "sized by data": Counter(), "mismatched": Counter()}
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable()
    for info in op_db:
        if not options.names or any(part in name_of(info) for part in options.names):
            for sample in samples_of(info, options.samples):
                try:
                    outcome = check_sample(info, sample, tally)
                except Exception as error:
                    outcome = "mismatched"
                    if not outcomes[outcome][name_of(info)]:
                        text = " ".join(repr(error).split())[:330]
                        print(f"{outcome} {name_of(info)} {sample.summary()[12:200]}: {text}", flush=True)
                outcomes[outcome][name_of(info)] += 1
    for outcome, counts in outcomes.items():
        print(f"{outcome}: {counts.total()} samples of {len(counts)} functions")
    print(f"cuts: {tally.cuts.total()}, of {len(tally.cuts)} ops, in {time.process_time() - start:.0f} s of CPU time")
    print("without a rule:", *sorted(tally.fallbacks))
    return bool(outcomes["mismatched"])


if __name__ == "__main__":
    raise SystemExit(main())

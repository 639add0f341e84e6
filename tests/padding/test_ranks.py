"""Real ranks, which must all run the same form of a program, whatever their own samples are."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import autopar
from tests.padding.support import assert_like_eager, assert_same_gradients, compiled, is_packed, padded
from tests.ranks import run_ranks
from tests.reference import assert_close, llama

# By rank: the samples' lengths, and the length that they are padded to.
OWN = [
    [((9, 3), 12), ((2, 5), 12)],
    [((12, 12), 12), ((2, 5), 12)],  # One rank has no padding,
    [((0, 0), 12), ((7, 2), 12)],  # or no label,
    [((4, 3, 6), 8), ((11, 2), 11)],  # or a length of its own,
    [((), 8), ((9, 2, 3), 9)],  # or no sample.
]


def joined(batches):
    length = max(batch["labels"].shape[1] for batch in batches)
    fills = {name: -100 if name == "labels" else 0 for name in batches[0]}
    return {
        n: torch.cat([F.pad(x[n], (0, length - x[n].shape[1]), value=fill) for x in batches])
        for n, fill in fills.items()
    }


def with_local_inputs():
    reference = llama(layers=1)
    model = compiled(copy.deepcopy(reference), autopar.ProcessMesh(dp=2), inputs="local", zero=3)
    for parts in OWN:
        batches = [padded(*part, seed=rank) for rank, part in enumerate(parts)]
        (expected := reference(**joined(batches)).loss).backward()
        assert_close(model.step(**batches[dist.get_rank()]), expected.detach(), "loss", 1e-5)
        assert_same_gradients(model, reference)
        assert is_packed(model, 1), parts


def with_calls_of_their_own():
    reference = llama(layers=1)
    model = compiled(copy.deepcopy(reference), autopar.ProcessMesh(dp=2), None, inputs="per_rank", zero=3)
    autopar.padding.FEWEST_FLOPS["cpu"] = 0
    batches = [padded((32, 32), 32), padded((20, 3), 32)]
    sum(reference(**batch).loss / 2 for batch in batches).backward()
    model.step(**batches[dist.get_rank()])
    assert_same_gradients(model, reference)
    return is_packed(model, dist.get_rank())


def in_a_pipeline():
    model = assert_like_eager(
        llama(), autopar.ProcessMesh(pp=2), padded(), padded(side="left"), packed=None, microbatches=4
    )
    assert is_packed(model, dist.get_rank())
    with pytest.raises(autopar.Error, match="disagree"):
        model.step(**padded((12, 3, 7, 5, 9, 2, 4, 2 + 9 * dist.get_rank())))


def test_local_inputs():
    run_ranks(with_local_inputs, 2)


def test_per_rank_inputs_let_each_rank_choose():
    assert run_ranks(with_calls_of_their_own, 2) == [False, True]


def test_a_pipeline_sends_packed_tokens_and_still_refuses_unlike_inputs():
    run_ranks(in_a_pipeline, 2)

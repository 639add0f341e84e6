"""`generate` on real ranks."""

import pytest
import torch
import torch.distributed as dist

from autopar import ProcessMesh
from autopar.distributed.process_world import ProcessCommunicator
from autopar.errors import ExecutionError
from tests.frontend.generation.models import assert_generates_alike, compiled, prompts, slow, stock, too_small
from tests.ranks import run_ranks


def one_batch(kind, sizes, zero):
    reference = stock(kind)
    model = compiled(reference, ProcessMesh(**sizes), zero=zero)
    assert_generates_alike(model, reference, prompts(), do_sample=True, eos_token_id=list(range(2, 9)))
    assert_generates_alike(model, reference, prompts(3, 7), num_beams=3)
    # Ranks that draw different tokens raise, and can then go on.
    torch.manual_seed(dist.get_rank())
    with pytest.raises(ExecutionError, match=r"The ranks disagree on the values of '(decoder_)?input_ids'"):
        model.generate(**prompts(), do_sample=True, max_new_tokens=8, temperature=9.0)
    assert_generates_alike(model, reference, prompts(2, 4))
    return model.compiles


@pytest.mark.parametrize(
    ("kind", "sizes", "zero", "compiles"),
    [
        ("llama", {"tp": 2}, 0, 2),
        pytest.param("llama", {"dp": 2}, 3, 2, marks=slow),
        pytest.param("llama", {"pp": 2}, 0, 2, marks=slow),
        pytest.param("t5", {"pp": 2}, 0, 4, marks=slow),
    ],
)
def test_every_rank_gets_the_stock_results(kind, sizes, zero, compiles):
    assert run_ranks(one_batch, 2, kind, sizes, zero) == [compiles] * 2


def own_prompts(kind, sizes, fits):
    """The first data rank has one sample, so other programs than the second, and stops earlier; and then later."""
    reference = stock(kind)
    model = compiled(reference, ProcessMesh(**sizes), zero=3, inputs="per_rank")
    rank, gathers, all_gather = model.data_rank, [], ProcessCommunicator.all_gather
    batch = prompts(1 + 2 * rank, 4 + 3 * rank, seed=rank)
    if not fits:
        model.prepare(**batch, labels=batch["input_ids"])
        too_small(model)
    assert_generates_alike(model, reference, batch, max_new_tokens=1 + 7 * rank, do_sample=True)
    assert_generates_alike(model, reference, batch, max_new_tokens=6 - 3 * rank, num_beams=1 + rank)

    def counted(self, row, rows, dim):
        gathers[-1] += dim == "dp"
        return all_gather(self, row, rows, dim)

    ProcessCommunicator.all_gather = counted
    for tokens in (1, 2 + 2 * rank):
        gathers.append(0)
        model.generate(**batch, max_new_tokens=tokens)
    counts = tuple(gathers)
    model.step(**batch, labels=batch["input_ids"])
    return counts


@pytest.mark.parametrize(
    ("kind", "sizes", "fits"),
    [
        ("llama", {"dp": 2}, True),
        pytest.param("llama", {"dp": 2}, False, marks=slow),
        pytest.param("llama", {"dp": 2, "pp": 2}, True, marks=slow),
        pytest.param("llama", {"dp": 2, "tp": 2}, True, marks=slow),
    ],
)
def test_each_data_rank_generates_from_its_own_prompts(kind, sizes, fits):
    for one_token, four_tokens in run_ranks(own_prompts, 2 ** len(sizes), kind, sizes, fits):
        assert one_token > 0 and four_tokens == one_token * (1 if fits else 4)


def local_inputs():
    model = compiled(stock(), ProcessMesh(dp=2), inputs="local")
    with pytest.raises(ExecutionError, match='inputs="per_rank"'):
        model.generate(**prompts(), max_new_tokens=2)


@slow
def test_local_inputs_are_refused():
    run_ranks(local_inputs, 2)

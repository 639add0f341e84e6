"""Where the cache lies, and what travels between the ranks for a token."""

from functools import partial, partialmethod

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from autopar import FakeMesh
from autopar.capture import without_collection
from autopar.distributed.fake_world import FakeCommunicator
from autopar.runtime.cache import Placement, RankCache, ShardedCache
from autopar.runtime.gathering import Parameters
from tests.frontend.generation.models import assert_generates_alike, compiled, prompts, slow, stock, too_small


@pytest.fixture
def traffic(monkeypatch):
    """The mesh dimension and the elements of each collective and message, as a list that grows."""
    calls, meet = [], FakeCommunicator._meet

    def recorded(self, dim, group, kind, tensors, combine):
        calls.append((dim, tensors[-1].numel()))
        return meet(self, dim, group, kind, tensors, combine)

    monkeypatch.setattr(FakeCommunicator, "_meet", recorded)
    return calls


def traffic_of(traffic, model, batch, **options):
    traffic.clear()
    model.generate(**batch, **options)
    return sum(elements for _, elements in traffic)


def test_each_rank_writes_its_own_shard_in_place(monkeypatch, traffic):
    writes, write = {}, RankCache.write

    def recorded(self, slot, new, length):
        keys = write(self, slot, new, length)
        writes.setdefault(id(self), {}).setdefault(slot, []).append((keys.shape, keys.data_ptr()))
        return keys

    monkeypatch.setattr(RankCache, "write", recorded)
    model = compiled(stock(), FakeMesh(pp=2, dp=2, tp=2))
    short = traffic_of(traffic, model, prompts(4, 5), max_new_tokens=6) - traffic_of(
        traffic, model, prompts(4, 5), max_new_tokens=1
    )
    writes.clear()
    long = traffic_of(traffic, model, prompts(4, 20), max_new_tokens=6)
    layers = sorted(sorted({slot.split(".")[1] for slot in slots}) for slots in writes.values())
    assert layers == [["0"]] * 4 + [["1"]] * 4
    for written in (each for slots in writes.values() for each in slots.values()):
        assert [shape for shape, _ in written] == [(2, 1, length, 8) for length in range(20, 26)]
        assert len({address for _, address in written[1:]}) == 1
    assert long - traffic_of(traffic, model, prompts(4, 20), max_new_tokens=1) == short


@pytest.mark.parametrize("fits", [True, pytest.param(False, marks=slow)])
def test_zero_3_gathers_once_if_the_weights_fit(traffic, fits):
    reference, batch = stock(), prompts()
    model = compiled(reference, FakeMesh(dp=2), zero=3)
    model.prepare(**batch, labels=batch["input_ids"])
    if not fits:
        too_small(model)
    assert_generates_alike(model, reference, batch)
    weights = 2 * sum(map(torch.numel, reference.parameters()))  # both ranks count theirs
    assert round(traffic_of(traffic, model, batch, max_new_tokens=5) / weights) == (1 if fits else 5)


@slow
def test_nothing_is_held_once_generate_returns(monkeypatch):
    model, references = compiled(stock(), FakeMesh(dp=2), zero=3), []
    model.generate(**prompts(), max_new_tokens=2)
    assert "write_cache" in model.program(1)["forward_0"].code

    def recorded(function, *args):
        references.append(StorageWeakRef((result := function(*args)).untyped_storage()))
        return result

    for owner, name in ((Parameters, "get"), (RankCache, "write")):
        monkeypatch.setattr(owner, name, partialmethod(partial(recorded, getattr(owner, name))))
    with without_collection():
        model.generate(**prompts(), max_new_tokens=3)
        assert references and all(each.expired() for each in references)


@slow
def test_cp_shards_the_prompt_and_sends_nothing_for_a_token(traffic):
    model, batch = compiled(stock(), FakeMesh(cp=2), zero=0), prompts(2, 16)
    prompt, first, later = (traffic_of(traffic, model, batch, max_new_tokens=tokens) for tokens in (1, 2, 6))
    assert 0 < prompt <= first == later


@slow
def test_beams_that_stay_on_their_rank_send_nothing(traffic):
    model = compiled(stock(), FakeMesh(dp=2), zero=0)
    plain = traffic_of(traffic, model, prompts(4), max_new_tokens=4)
    assert traffic_of(traffic, model, prompts(2), max_new_tokens=4, num_beams=2) == plain
    assert traffic_of(traffic, model, prompts(1), max_new_tokens=4, num_beams=4) > plain


@slow
def test_a_slot_moves_if_the_next_program_wants_it_elsewhere(monkeypatch):
    """Between the prompt and the first token, all slots are moved to the other stage and replicated."""
    arrange, moved = ShardedCache.arrange, []

    def by_a_detour(self, wanted, ranks, full):
        elsewhere = {
            slot: Placement(frozenset({0, 1}) - each.holders, each.grid, each.dims, (-1,) * len(each.layout))
            for slot, each in wanted.items()
        }
        for placements in (elsewhere, wanted) if self._placed else (wanted,):
            arrange(self, placements, ranks, lambda slot: moved.append(slot) or full(slot))

    monkeypatch.setattr(ShardedCache, "arrange", by_a_detour)
    reference = stock()
    assert_generates_alike(compiled(reference, FakeMesh(pp=2, tp=2)), reference, prompts())
    assert len(moved) == 8

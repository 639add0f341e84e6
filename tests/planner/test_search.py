import io
import itertools
import os
import re
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn

import autopar
from autopar import FakeMesh, Strategy
from autopar.errors import PlanError
from autopar.planner.search import progress
from benchmarks import architectures, plans
from tests.planner.small import Chain, plan_chain, plan_transformer, planned, tokens, transformer
from tests.reference import GPT2_PINS, LLAMA_PINS, assert_trains_alike, gpt2, llama, text_batch

SEARCHES = {"exact": 1 + 1e-9, "mcmc": 1.05}


@pytest.mark.parametrize(("widths", "rows"), [((512, 4096, 512), 16), ((64, 64, 64), 8192), ((4096, 128, 4096), 256)])
def test_no_pinned_layout_is_faster(widths, rows):
    """Brute force through the public interface: each way to pin the input and the weights, lowered and priced."""
    names, specs, seconds = (
        ("x", "layers.0.0.weight", "layers.1.0.weight"),
        [(None, None), ("a", None), (None, "a")],
        [],
    )
    for pins in itertools.product(specs[:2], specs, specs):
        plan = plan_chain(widths, rows, FakeMesh(a=4), shardings=dict(zip(names, pins)), search="none", zero=0)
        seconds.append(plan.cost.step_seconds)
    assert max(seconds) > 1.5 * min(seconds)
    for search, slack in SEARCHES.items():
        assert plan_chain(widths, rows, FakeMesh(a=4), search=search, zero=0).cost.step_seconds <= slack * min(seconds)


def test_no_fixed_cut_and_strategy_is_faster():
    widths, mesh, seconds = (256, 1024, 256, 256, 256), FakeMesh(pp=2, dp=2), []
    for first, count, schedule, zero in itertools.product((1, 2, 3), (1, 2, 4), ("1f1b", "zb-h1"), (0, 2)):
        stages = {f"layers.{first - 1}": 0, f"layers.{first}": 1}
        fields = {"microbatches": count, "schedule": schedule, "zero": zero}
        seconds.append(plan_chain(widths, 1024, mesh, stages=stages, search="none", **fields).cost.step_seconds)
    for search, slack in SEARCHES.items():
        assert plan_chain(widths, 1024, mesh, search=search, chunks=1).cost.step_seconds <= slack * min(seconds)


@pytest.mark.parametrize(
    "sizes",
    [{}, {"width": 512, "rows": 16, "length": 128}, {"width": 4096, "rows": 2, "length": 64, "cluster": "h100"}],
    ids=["small", "many tokens", "wide"],
)
def test_no_plan_made_by_hand_beats_the_winner(sizes):
    """The alternatives are written here and compiled with no search, so the search has no say in their times."""
    alternatives = [
        (FakeMesh(dp=4), {"zero": 0}),
        (FakeMesh(dp=4), {"zero": 2}),
        (FakeMesh(tp=4), {"shardings": LLAMA_PINS}),
        (FakeMesh(dp=2, tp=2), {"shardings": LLAMA_PINS, "zero": 2}),
        (FakeMesh(pp=2, dp=2), {"microbatches": 1, "schedule": "1f1b", "zero": 0}),
        (FakeMesh(pp=4), {"microbatches": 2, "schedule": "zb-h1"}),
    ]
    seconds = [plan_transformer(mesh, search="none", **sizes, **each).cost.step_seconds for mesh, each in alternatives]
    assert max(seconds) > 1.2 * min(seconds)
    assert plan_transformer(FakeMesh(4), **sizes).cost.step_seconds <= SEARCHES["exact"] * min(seconds)


def test_a_runner_up_takes_the_time_that_the_plan_gives_for_it():
    """Each is compiled anew from its description, such as `pp=4: microbatches=2, zero=0, schedule=zb-h1, chunks=1`."""
    sizes = {"width": 512, "rows": 16, "length": 128}
    winner = plan_transformer(FakeMesh(4), **sizes)
    assert len({each.description for each in winner.runners_up}) == 5
    for each in winner.runners_up:
        mesh, fields = (
            {name: int(text) if text.isdigit() else text for name, text in re.findall(r"(\w+)=([\w-]+)", part)}
            for part in each.description.split(":")
        )
        seconds = plan_transformer(FakeMesh(**mesh), **sizes, **fields).cost.step_seconds
        assert winner.cost.step_seconds <= seconds == pytest.approx(each.step_seconds, rel=0.05)


def test_two_free_dimensions_are_solved_together():
    mesh, widths = FakeMesh(a=2, b=2), (2048, 8192, 2048)
    plan = plan_chain(widths, 2, mesh)
    assert plan.cost.param_bytes == 4 * 2 * 2048 * 8192 // 4
    assert all({"a", "b"} <= set(re.findall(r"\w+", str(plan.tensors[f"layers.{i}.0.weight"].spec))) for i in (0, 1))


@pytest.mark.parametrize(
    ("build", "pins"), [(llama, LLAMA_PINS), (lambda: llama().float(), LLAMA_PINS), (gpt2, GPT2_PINS)]
)
def test_tp_sends_no_more_than_megatron(build, pins):
    pinned = autopar.compile(build(), FakeMesh(tp=2), shardings=pins, strategy=Strategy(search="none"))
    expert = pinned.prepare(**text_batch())
    options = {"kwargs": text_batch(), "tolerance": 1e-4, "steps": 1, "search": "exact"}
    found = assert_trains_alike(build(), FakeMesh(tp=2), **options).plan
    assert len(found.collectives) <= len(expert.collectives)
    assert sum(each.bytes for each in found.collectives) <= sum(each.bytes for each in expert.collectives)
    assert found.cost.comm_bytes <= expert.cost.comm_bytes


@pytest.mark.parametrize("kind", ["t5", "mixtral", "resnet"])
def test_tp_cuts_every_matrix_and_no_input(kind):
    example = architectures.build(kind)
    matrices = [name for name, weight in example.model.named_parameters() if weight.squeeze().ndim > 1]
    plan = autopar.compile(example.model, FakeMesh(tp=2)).prepare(**example.kwargs)
    assert [name for name in matrices if "tp" not in plan.tensors[name].spec] == []
    assert all(plan.tensors[name].spec[0] is None for name in example.kwargs if name in plan.tensors)


@pytest.mark.parametrize(("recompute", "again"), [(False, 0), (None, 2)])
def test_sequence_parallelism_at_scale_has_four_transfers_each_way_a_layer(recompute, again):
    options = {"cluster": "h100", "param_dtype": torch.bfloat16, "recompute": recompute}
    plan = plan_transformer(FakeMesh(tp=8), width=4096, length=4096, **options)
    large = [each for each in plan.collectives if each.bytes > 2**20 and each.module.startswith("layers.1")]
    assert sorted(each.kind.value for each in large) == ["all_gather"] * (4 + again) + ["reduce_scatter"] * 4


@pytest.mark.parametrize("mesh", [FakeMesh(4), FakeMesh(a=2, b=3), FakeMesh(pp=2, dp_shard=2, tp=2)], ids=str)
@pytest.mark.parametrize("search", SEARCHES)
def test_a_searched_plan_keeps_the_promise(mesh, search):
    options = {"search": search, "search_budget": 300, "cluster": "h100"}
    plan = assert_trains_alike(transformer(2), mesh, tokens(7), steps=2, **options).plan
    assert plan.mesh.size() == mesh.size() and not plan.mesh.unshaped
    assert plan.strategy.zero > 0 or "dp_shard" not in mesh.dim_names


def test_pins_and_given_fields_hold():
    pins = {"layers.1.*q_proj.weight": (None, "tp"), "lm_head.weight": (None, None)}
    fields = {"microbatches": 3, "schedule": "fthenb", "zero": 1, "recompute": ("layers.0",)}
    plan = plan_transformer(FakeMesh(pp=2, dp=2, tp=2), shardings=pins, stages={"layers.1": 1}, **fields)
    assert plan.tensors["layers.1.attention.q_proj.weight"].spec == (None, "tp")
    assert plan.tensors["layers.2.attention.q_proj.weight"].spec == ("tp", None)
    assert plan.tensors["lm_head.weight"].spec == (None, None) and plan.stages["layers.1"] == 1
    assert {name: getattr(plan.strategy, name) for name in fields} == fields
    assert "tp" in plan_transformer(FakeMesh(4), shardings=pins).mesh.dim_names
    with pytest.raises(PlanError, match="matches no"):
        plan_transformer(FakeMesh(4), shardings={"head.weight": (None, None)})


def test_samples_that_interact_keep_one_microbatch():
    def build(*middle):
        return nn.Sequential(nn.Linear(512, 512), *middle, Chain(512, 512, 512)).to("meta")

    x = torch.empty(4096, 512, device="meta")
    assert planned(build(), FakeMesh(pp=2), x).strategy.microbatches > 1
    assert planned(build(nn.BatchNorm1d(512)), FakeMesh(pp=2), x).strategy.microbatches == 1
    with pytest.raises(PlanError, match="microbatches=2 would change the result"):
        planned(build(nn.BatchNorm1d(512)), FakeMesh(pp=2), x, microbatches=2)


def test_a_tighter_limit_recomputes_more_blocks():
    options = {"layers": 6, "length": 128, "microbatches": 1}
    free = plan_transformer(FakeMesh(dp=2), **options)
    limits = [int(share * free.cost.peak_bytes) for share in (0.85, 0.5)]
    found = [plan_transformer(FakeMesh(dp=2), memory_limit=limit, **options) for limit in limits]
    assert free.strategy.recompute is False and 0 < len(found[0].strategy.recompute) < len(found[1].strategy.recompute)
    assert all(plan.cost.peak_bytes <= limit for plan, limit in zip(found, limits))
    assert free.cost.step_seconds < found[0].cost.step_seconds < found[1].cost.step_seconds


def test_a_refusal_gives_a_figure_that_can_be_met():
    with pytest.raises(PlanError, match=r"No plan fits .* 1000 B.*What would help: .*more devices") as refusal:
        assert_trains_alike(transformer(), FakeMesh(2), tokens(), search="exact", memory_limit=1000)
    least = int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])
    compiled = assert_trains_alike(transformer(), FakeMesh(2), tokens(), steps=1, search="exact", memory_limit=least)
    assert compiled.plan.cost.peak_bytes <= least


def test_llama_8b_fits_64_devices_and_not_one():
    case = plans.CASES["8B"]
    found, fsdp = plans.plan(case, FakeMesh(x=8, y=8)), plans.plan(case, FakeMesh(x=8, y=8), {})
    weights = 8_030_261_248
    assert 4 * weights / 64 <= found.cost.param_bytes and found.cost.peak_bytes <= 74 * 2**30
    assert found.cost.step_seconds <= fsdp.cost.step_seconds
    assert found.cost.step_seconds > 6 * 7.5e9 * 64 * 8192 / (64 * 989.5e12)
    with pytest.raises(PlanError, match=r"No plan fits the memory limit of 73\.5 GiB"):
        plans.plan(case._replace(rows=1), FakeMesh(1))


@pytest.mark.parametrize("first", ["evaluate", "forward"])
def test_a_first_call_without_gradients_plans_for_training(first):
    expected = autopar.compile(transformer(), FakeMesh(pp=2)).prepare(*tokens(length=256))
    model = autopar.compile(transformer(), FakeMesh(pp=2))
    with torch.no_grad():
        getattr(model, first)(*tokens(length=256))
    assert model.plan.cost.peak_bytes == pytest.approx(expected.cost.peak_bytes, rel=0.01)
    model.step(*tokens(length=256), losses=(losses := []))
    assert len(losses) == expected.strategy.microbatches > 1


def test_plans_do_not_depend_on_the_hash_seed():
    script = (
        "from autopar import FakeMesh; from tests.planner.small import plan_transformer as plan\n"
        "print(plan(FakeMesh(8), width=512, memory_limit='60MB', rows=16, length=128).model_dump_json())\n"
        "print(plan(FakeMesh(pp=2, a=2), search='mcmc', search_budget=200).model_dump_json())"
    )
    children = [
        subprocess.Popen(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, stdout=subprocess.PIPE
        )
        for seed in ("1", "2")
    ]
    first, second = (child.communicate(timeout=200)[0] for child in children)
    assert first.count(b'"digest"') == 2 and first == second


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_alone(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.delenv("AUTOPAR_PROGRESS", raising=False)
    plan_chain((8, 8, 8), 8, FakeMesh(2))
    assert ("planning mesh 2 of 3" in stream.getvalue()) == terminal


def test_without_data_ranks_zero_3_spares_the_cast_copy_if_memory_is_short():
    options = {"cluster": "h100", "param_dtype": torch.bfloat16, "optimizer": "sgd"}
    roomy = plan_chain([4096] * 17, 8, FakeMesh(dp=1), **options)
    tight = plan_chain([4096] * 17, 8, FakeMesh(dp=1), memory_limit=roomy.cost.peak_bytes * 9 // 10, **options)
    assert (roomy.strategy.zero, tight.strategy.zero) == (0, 3)


def test_plain_fsdp_is_no_faster_than_the_winner_among_pipelines():
    sizes = {"hidden_size": 8192, "intermediate_size": 29568, "num_attention_heads": 64, "num_key_value_heads": 8}
    config = transformers.Qwen2Config(num_hidden_layers=80, vocab_size=152064, **sizes)
    seconds = []
    for mesh, zero in ((FakeMesh(48), None), (FakeMesh(dp=48), 3)):
        with torch.device("meta"):
            model, ids = transformers.Qwen2ForCausalLM(config), torch.zeros(96, 4096, dtype=torch.long)
        strategy = Strategy(param_dtype=torch.bfloat16, zero=zero)
        compiled = autopar.compile(model, mesh, cluster="h100", strategy=strategy)
        seconds.append(compiled.prepare(input_ids=ids, labels=ids).cost.step_seconds)
    assert seconds[0] <= seconds[1]

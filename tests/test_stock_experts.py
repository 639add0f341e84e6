"""Unedited mixtures of experts against one device, on which transformers runs its own loop over the experts."""

import os

import pytest
import torch
import transformers

import autopar
from autopar import FakeMesh
from autopar.models import toy_config
from tests.ranks import run_ranks
from tests.reference import assert_close, assert_trains_alike, prepared, text_batch, whole

KINDS = ["mixtral", "qwen3_moe", "deepseek_v3"]
MESHES = [{"ep": 2}, {"dp": 2, "ep": 2, "tp": 2}, {"pp": 2, "ep": 2}]
slow = pytest.mark.skipif(not os.environ.get("AUTOPAR_SLOW"), reason="set AUTOPAR_SLOW=1")


def stock(kind, experts="eager", **settings):
    torch.manual_seed(0)
    config = toy_config(transformers.AutoConfig.for_model(kind))
    config.update({"vocab_size": 131, **({"n_group": 2} if kind == "deepseek_v3" else {}), **settings})
    return prepared(transformers.AutoModelForCausalLM.from_config(config, experts_implementation=experts))


def check(model, mesh, **options):
    compiled = assert_trains_alike(model, mesh, kwargs=text_batch(), **{"tolerance": 1e-5, "steps": 2} | options)
    experts = [tensor for name, tensor in compiled.plan.tensors.items() if ".experts." in name]
    assert experts and compiled.plan.fallbacks == []
    assert mesh.size("ep") == 1 or all(tensor.spec[0] == "ep" for tensor in experts)
    return compiled


@pytest.mark.parametrize("sizes", MESHES, ids=str)
@pytest.mark.parametrize("kind", [*KINDS, pytest.param("gpt_oss", marks=slow), pytest.param("jamba", marks=slow)])
def test_matches_one_device(kind, sizes):
    calls = [each for each in check(stock(kind), FakeMesh(**sizes)).plan.collectives if each.kind == "all_to_all"]
    assert any(each.mesh_dim == "ep" and each.module.endswith(".experts") for each in calls)


def test_biases_and_interleaved_gates_with_cp():
    check(stock("gpt_oss"), FakeMesh(ep=2, cp=2), zero=3)


def test_the_default_grouped_form_under_autocast():
    model, batch = stock("mixtral", None).float(), text_batch()
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(**batch).loss
        torch.testing.assert_close(autopar.compile(model, FakeMesh(ep=2)).step(**batch), expected, rtol=2e-3, atol=0)


@pytest.mark.parametrize(("sizes", "zero"), [({"ep": 2}, 3), ({"pp": 2, "ep": 2}, 0)], ids=str)
def test_the_balance_loss_is_the_whole_batchs_with_micro_batches(sizes, zero):
    model = stock("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    plan = check(model, FakeMesh(**sizes), microbatches=3, zero=zero).plan
    assert plan.cost.microbatches == 3 and "extra forward pass" in plan.explain()


def test_lora_on_the_experts():
    import peft

    targets = ["experts.gate_up_proj", "experts.down_proj"]
    model = peft.get_peft_model(stock("qwen3_moe"), peft.LoraConfig(r=2, target_modules=[], target_parameters=targets))
    assert_trains_alike(prepared(model), FakeMesh(ep=2), kwargs=text_batch(), tolerance=1e-5, steps=1)


def test_generation_from_one_prompt_and_from_several():
    reference, compiled = stock("mixtral").eval(), autopar.compile(stock("mixtral").eval(), FakeMesh(ep=2))
    for rows in (3, 1):
        ids = text_batch(rows)["input_ids"]
        assert torch.equal(*(each.generate(ids, max_new_tokens=4, do_sample=False) for each in (compiled, reference)))


def test_a_checkpoint_moves_between_meshes(tmp_path):
    def train(model, steps, optimizer=None):
        optimizer = optimizer or torch.optim.AdamW(model.parameters())
        for _ in range(steps):
            model.step(**text_batch())
            optimizer.step()
            optimizer.zero_grad()
        return optimizer

    first = autopar.compile(stock("mixtral"), FakeMesh(dp=2, ep=2), strategy=autopar.Strategy(zero=3))
    optimizer = train(first, 1)
    autopar.save(tmp_path, first, optimizer)
    train(first, 1, optimizer)
    for sizes in ({"tp": 2}, {"ep": 3}):
        second = autopar.compile(stock("mixtral"), FakeMesh(**sizes))
        second.prepare(**text_batch())
        optimizer = torch.optim.AdamW(second.parameters())
        autopar.load(tmp_path, second, optimizer)
        train(second, 1, optimizer)
        for (name, found), expected in zip(second.named_parameters(), first.parameters()):
            assert_close(found.detach(), whole(expected.detach()), name, 1e-4)


def on_real_ranks():
    for kind, zero in zip(KINDS, (0, 3, 2)):
        check(stock(kind), autopar.ProcessMesh(ep=2), zero=zero, steps=1)
    # Each rank brings its own samples, at a length of its own.
    settings = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
    reference, batch, rank = stock("mixtral", **settings), text_batch(), torch.distributed.get_rank()
    batch["attention_mask"][:3, 6:], batch["labels"][:3, 6:] = 0, -100
    reference(**batch).loss.backward()
    strategy = autopar.Strategy(inputs="local", microbatches=2)
    compiled = autopar.compile(stock("mixtral", **settings), autopar.ProcessMesh(ep=2), strategy=strategy)
    compiled.step(**{name: x[3:] if rank else x[:3, :6] for name, x in batch.items()})
    for name, parameter in reference.named_parameters():
        assert_close(compiled.get_parameter(name).grad, parameter.grad, name, 1e-5)


def test_two_real_ranks():
    run_ranks(on_real_ranks, 2, timeout=280)

"""A Hugging Face model from its files to its export, and checkpoints that move between meshes."""

import contextlib
import io
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from autopar import FakeMesh, ProcessMesh
from tests.ranks import run_ranks
from tests.reference import assert_close, llama, text_batch
from tests.script import Language, assert_alike, batch, compiled, language, step_both


def adamw(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return optimizer, {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)}


def train(model, optimizer, extra, steps):
    for step in steps:
        model.step(*batch(7, seed=step))
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        extra["scheduler"].step()
        optimizer.zero_grad()
    return autopar.full_state_dict(model)


def begin(folder):
    model = compiled(language(dropout=0.2), ProcessMesh(tp=2, pp=2))
    optimizer, extra = adamw(model)
    train(model, optimizer, extra, range(3))
    autopar.save(folder, model, optimizer, extra | {"step": 3})


def resume(folder):
    torch.manual_seed(5)
    with autopar.deferred_init():
        original = Language(dropout=0.2).double()
    model = compiled(original, ProcessMesh(dp=3) if dist.is_initialized() else FakeMesh(1), zero=3)
    optimizer, extra = adamw(model)
    return train(model, optimizer, extra, range(autopar.load(folder, model, optimizer, extra)["step"], 6))


def test_a_run_with_dropout_resumes_on_other_meshes(tmp_path):
    model = compiled(language(dropout=0.2), FakeMesh(1))
    unbroken = train(model, *adamw(model), range(6))
    run_ranks(begin, 4, tmp_path)
    for resumed in (run_ranks(resume, 3, tmp_path)[0], resume(tmp_path)):
        torch.testing.assert_close(resumed, unbroken, rtol=1e-7, atol=1e-7)


def tune_adapters(folder):
    import transformers
    from peft import LoraConfig, PeftModel, get_peft_model

    def adapted(model):
        torch.manual_seed(0)
        return get_peft_model(model, LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False))

    stock = transformers.AutoModelForCausalLM
    with autopar.deferred_init():
        original = stock.from_config(transformers.AutoConfig.from_pretrained(folder))
    model = compiled(adapted(original), ProcessMesh(dp=2), zero=3, inputs="local")
    autopar.load(folder, model, strict=False)
    base = stock.from_pretrained(folder).state_dict()
    reference = adapted(stock.from_pretrained(folder))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, reference)]
    for step in range(2):
        parts = [text_batch(3, 5 + step), text_batch(2, 9)]
        count = sum((part["labels"][:, 1:] >= 0).sum() for part in parts)
        expected = sum(reference(**part, num_items_in_batch=count).loss for part in parts)
        expected.backward()
        assert_close(model.step(**parts[dist.get_rank()]), expected.detach(), "loss", 1e-5)
        assert_alike(model, reference, 1e-5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    if weights := autopar.full_state_dict(model):
        frozen = {n.removeprefix("base_model.model.").replace(".base_layer", ""): x for n, x in weights.items()}
        assert all(torch.equal(frozen[name], tensor) for name, tensor in base.items())
        model.save_pretrained(folder / "export", state_dict=weights)
        opened = PeftModel.from_pretrained(stock.from_pretrained(folder), folder / "export")
        assert_close(opened(**parts[0]).logits, reference(**parts[0]).logits, "logits", 1e-5)


def run_example(folder, *flags):
    """The losses that it prints."""
    sizes = ["--steps=2", "--batch=2", "--length=8"]
    arguments = ["", f"--model={folder}", f"--output={folder / f'{len(flags)} flags'}", *sizes, *flags]
    with mock.patch.object(sys, "argv", arguments), contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(Path(__file__).parents[2] / "examples/finetune.py"), run_name="__main__")
    return list(map(float, re.findall(r"loss (\S+)", output.getvalue())))


def use_peft(folder):
    """Both in one launch, since importing it takes longer than either."""
    tune_adapters(folder)
    losses = run_example(folder, "--lora", "--mesh=pp=2")
    if dist.get_rank() == 0:
        assert len(losses) == 3 and losses == pytest.approx(run_example(folder, "--lora"), abs=1e-4)


def test_lora_trains_on_ragged_rows_and_its_base_stays_bit_identical(tmp_path):
    pytest.importorskip("peft")
    from transformers import ByT5Tokenizer

    llama(1, tie_word_embeddings=True, vocab_size=384).float().save_pretrained(tmp_path)
    ByT5Tokenizer().save_pretrained(tmp_path)
    run_ranks(use_peft, 2, tmp_path, timeout=240)


def test_thirty_lengths_take_at_most_three_compiles():
    model, reference = compiled(llama(1), FakeMesh(dp=2)), llama(1)
    for length in torch.randperm(30).add(2).tolist():
        step_both(model, reference, **text_batch(4, length), tolerance=1e-5)
    assert_alike(model, reference, 1e-4)
    assert model.compiles <= 3


def test_num_items_in_batch_gives_the_mean_over_several_steps():
    model, reference = compiled(llama(1), FakeMesh(dp=2)), llama(1)
    for seed in range(3):
        whole = text_batch(8, seed=seed)
        reference(**whole).loss.backward()
        count = int((whole["labels"][:, 1:] >= 0).sum())
        for rows in (slice(4), slice(4, 8)):
            model.step(**{name: tensor[rows] for name, tensor in whole.items()}, num_items_in_batch=count)
    assert_alike(model, reference, 1e-5)
    assert model.compiles == 2


def test_greedy_decoding_matches_one_device():
    model, reference = compiled(llama(1), FakeMesh(tp=2)).eval(), llama(1).eval()
    ids = prompt = text_batch(2, 3)["input_ids"]
    expected = reference.generate(prompt, max_new_tokens=5, do_sample=False)
    with torch.no_grad():
        for _ in range(5):
            ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
    assert torch.equal(ids, expected) and model.compiles == 2
    assert torch.equal(model.generate(prompt, max_new_tokens=5, do_sample=False), expected)
    assert 2 < model.compiles <= 4


def export_between_steps(folder):
    model = autopar.compile(llama(1), autopar.ProcessMesh(dp=2))
    first = model.step(**text_batch())
    if weights := autopar.full_state_dict(model):
        model.save_pretrained(folder, state_dict=weights)
    assert model.step(**text_batch()) == first and model.compiles == 1


def test_training_goes_on_after_one_rank_has_exported(tmp_path):
    run_ranks(export_between_steps, 2, str(tmp_path))
    assert '"dtype": "float64"' in (tmp_path / "config.json").read_text()

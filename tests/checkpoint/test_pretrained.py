"""Folders that `save_pretrained` wrote, against the models that it wrote them from."""

import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from autopar.checkpoint import full_state_dict, load, save
from autopar.errors import CheckpointError
from autopar.ir.mesh import FakeMesh
from tests.checkpoint.test_checkpoint import Laid
from tests.ranks import run_ranks

SIZES = {"hidden_size": 12, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 31, "num_key_value_heads": 1}
MODELS = {
    "LlamaForCausalLM": {**TEXT, "tie_word_embeddings": True},
    "MixtralForCausalLM": {**TEXT, "num_local_experts": 11},  # its experts are stacked as they load
    "ViTForImageClassification": {**SIZES, "image_size": 8, "patch_size": 4},  # its layers are renamed
    "GPT2LMHeadModel": {"n_embd": 12, "n_layer": 1, "n_head": 2, "vocab_size": 31, "n_positions": 8},
}


def build(name, seed):
    kind = getattr(pytest.importorskip("transformers"), name)
    torch.manual_seed(seed)
    model = kind(kind.config_class(**MODELS[name]))
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_a_sharded_bfloat16_folder_loads_and_an_export_opens(name, tmp_path):
    source, model = build(name, 0).bfloat16(), build(name, 1)
    source.save_pretrained(tmp_path / "in", max_shard_size=1000)
    assert (tmp_path / "in" / "model.safetensors.index.json").exists()
    load(tmp_path / "in", model)
    assert_close(model.state_dict(), source.float().state_dict(), rtol=0, atol=0)
    model.save_pretrained(tmp_path / "out", state_dict=full_state_dict(model))
    assert_close(type(model).from_pretrained(tmp_path / "out").state_dict(), source.state_dict(), rtol=0, atol=0)


def test_the_base_prefix_is_added_or_removed(tmp_path):
    source = build("GPT2LMHeadModel", 0)
    source.base_model.save_pretrained(tmp_path / "base")
    source.save_pretrained(tmp_path / "whole")
    file = tmp_path / "base" / "model.safetensors"
    save_file(load_file(file) | {"h.0.attn.bias": torch.ones(1)}, tmp_path / "old.safetensors")
    for path in (tmp_path / "base", tmp_path / "old.safetensors"):
        load(path, model := build("GPT2LMHeadModel", 1))
        assert_close(model.state_dict(), source.state_dict())
    load(tmp_path / "whole", base := build("GPT2LMHeadModel", 1).base_model)
    assert_close(base.state_dict(), source.base_model.state_dict())


def test_peft_models_take_their_base_weights_and_adapters(tmp_path):
    peft = pytest.importorskip("peft")

    def adapted(model):
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    source = build("LlamaForCausalLM", 0)
    source.save_pretrained(tmp_path / "base")
    save(tmp_path / "own", source)
    source = adapted(source)
    source.save_pretrained(tmp_path / "adapter")
    for base in ("base", "own"):
        model = adapted(build("LlamaForCausalLM", 1))
        with pytest.raises(CheckpointError, match=r"lora_A.*strict=False"):
            load(tmp_path / base, model)
        loaded = load(tmp_path / base, model, strict=False)
        assert len(loaded.missing_keys) == 2 and not loaded.unexpected_keys
        assert not load(tmp_path / "adapter", model, strict=False).unexpected_keys
        assert_close(model.state_dict(), source.state_dict())


def test_a_damaged_folder_is_refused_by_name(tmp_path):
    build("LlamaForCausalLM", 0).save_pretrained(tmp_path, max_shard_size=1000)
    model, last = build("LlamaForCausalLM", 1), sorted(tmp_path.glob("*.safetensors"))[-1]
    with pytest.raises(CheckpointError, match="no state for 'optimizer'"):
        load(tmp_path, model, torch.optim.SGD(model.parameters()))
    for damage in (lambda: os.truncate(last, last.stat().st_size - 1), last.unlink):
        damage()
        with pytest.raises(CheckpointError, match=last.name):
            load(tmp_path, model)
    assert_close(model.state_dict(), build("LlamaForCausalLM", 1).state_dict())


def stack():
    return nn.Sequential(*(nn.Linear(1536, 1024) for _ in range(12)))


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def load_and_measure(folder):
    results = []
    for mesh in (FakeMesh(pp=2), FakeMesh(dp=2)):
        model = Laid(stack(), mesh)
        for path in (folder, folder / "own"):
            load(path, model)  # the first call also pages in library code
            Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
            before = resident("VmRSS")
            load(path, model)
            results.append(resident("VmHWM") - before)
        whole = full_state_dict(model)
        assert dist.get_rank() or all(
            map(torch.equal, whole.values(), map(load_file(folder / "model.safetensors").get, whole))
        )
    return results


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads Linux's memory counters")
def test_a_rank_holds_about_one_tensor_beyond_its_share(tmp_path):
    source = stack()
    save_file(source.state_dict(), tmp_path / "model.safetensors")
    save(tmp_path / "own", source)
    for growths in run_ranks(load_and_measure, 2, tmp_path):
        assert max(growths) < 2 * source[0].weight.nbytes  # of twelve


def test_a_tensor_under_the_right_name_is_still_converted(tmp_path):
    transformers = pytest.importorskip("transformers")
    kind = transformers.Qwen3VLMoeForConditionalGeneration
    text = {**TEXT, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 5, "head_dim": 6}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 12}
    vision |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
    source, model = (kind(kind.config_class(text_config=text, vision_config=vision)) for _ in range(2))
    state = source.state_dict()
    published = {name: (x.mT if ".experts." in name else x).contiguous() for name, x in state.items()}
    assert any(published[name].shape != state[name].shape for name in state)
    source.config.save_pretrained(tmp_path)
    save_file(published, tmp_path / "model.safetensors")
    load(tmp_path, model)
    assert_close(model.state_dict(), kind.from_pretrained(tmp_path).state_dict(), rtol=0, atol=0)
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    # A wrapper's own `state_dict` is taken as it is.
    save_file(nn.Sequential(source).state_dict(), tmp_path / "wrapped.safetensors")
    load(tmp_path / "wrapped.safetensors", wrapped := nn.Sequential(kind(source.config)))
    assert_close(wrapped[0].state_dict(), state, rtol=0, atol=0)

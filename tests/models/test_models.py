"""Model references, example inputs and toy configs."""

import sys

import pytest
import torch
import transformers
from huggingface_hub import constants

from autopar.errors import Error
from autopar.models import example_inputs, load_model, toy_config
from autopar.parameters.deferred import is_deferred
from benchmarks.architectures import ARCHITECTURES, build, check

SCRIPT = """
import torch
from torch import nn
from autopar.models import Example

def tensor(batch, sequence, width=3):
    model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))
    model[1].weight = model[0].weight
    model.rate = torch.linspace(0, 1, 3)[1].item()
    model.table = torch.ones(2)
    return model, torch.ones(batch, sequence, width)

def positional(batch): return nn.Identity(), (torch.arange(batch),)
def with_default(batch=3): return positional(batch)
def keywords(): return nn.Identity(), {"input": 1}
def both(): return nn.Identity(), (1,), {"flag": 2}
def whole(): return Example(nn.Identity(), options={"loss_fn": max})
def bare(): return nn.Identity()
def needy(size): pass
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    toy_config(transformers.Qwen2Config()).save_pretrained(tmp_path / "qwen")
    toy_config(transformers.GPT2Config(n_positions=4)).save_pretrained(tmp_path / "short")
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged" / "config.json").write_text("{")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path


@pytest.mark.parametrize("meta", [False, True])
def test_a_function_gets_the_sizes_that_it_names(folder, meta):
    example = load_model("script.py:tensor", 2, 5, meta=meta, dtype=torch.float64, overrides={"width": 7})
    output = example.model(*example.args)
    assert (output.shape, output.dtype, output.is_meta) == ((2, 5, 7), torch.float64, meta)
    assert example.model[1].weight is example.model[0].weight and example.model.rate == 0.5
    assert example.model.table.is_meta == meta and not is_deferred(example.model.table)


def test_each_form_of_result(folder):
    def load(name):
        return load_model(f"script.py:{name}", meta=False, dtype=torch.float64)

    assert load("positional").args[0].dtype == torch.int64
    assert (len(load("positional").args[0]), len(load("with_default").args[0])) == (8, 3)
    with pytest.raises(Error, match="unexpected keyword argument 'batch'"):
        load_model("script.py:keywords", 2, meta=False)
    assert (load("keywords").args, load("keywords").kwargs) == ((), {"input": 1})
    assert (load("both").args, load("both").kwargs) == ((1,), {"flag": 2})
    assert load("whole").options == {"loss_fn": max}


def test_a_config_folder(folder):
    example = load_model("hf:qwen", 3, 8, meta=False, overrides={"num_hidden_layers": 3})
    assert len(example.model.model.layers) == 3 and example.model(**example.kwargs).loss.isfinite()
    huge = load_model("hf:qwen", 2**20, 2**20, meta=True, dtype=torch.bfloat16, overrides={"vocab_size": 2**40})
    tensors = [*huge.model.parameters(), *huge.model.buffers(), huge.kwargs["input_ids"], huge.kwargs["labels"]]
    assert {tensor.device.type for tensor in tensors} == {"meta"} and huge.model.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("architectures", "expected"),
    [(None, "BertForMaskedLM"), (["BertModel"], "BertForMaskedLM"), (["BertForQuestionAnswering"], None)],
)
def test_the_config_names_the_task(folder, architectures, expected):
    toy_config(transformers.BertConfig(architectures=architectures)).save_pretrained("bert")
    assert type(load_model("hf:bert", 2, 4, meta=True).model).__name__ == (expected or architectures[0])


@pytest.mark.parametrize(
    ("reference", "overrides", "message"),
    [
        ("script.py", None, "does not name a model"),
        ("absent.py:build", None, "no file 'absent.py'"),
        ("script.py:tensors", None, "no function 'tensors'. The nearest are 'tensor'"),
        ("script.py:bare", None, r"returned \(Identity\)"),
        ("script.py:needy", None, "missing a required argument: 'size'"),
        ("script.py:both", {"depth": 1}, "unexpected keyword argument 'depth'"),
        ("hf:./absent", None, "not a folder with a config.json"),
        ("hf:damaged", None, "not a valid JSON file"),
        ("hf:nobody/nothing", None, "Cannot read the config of hf:nobody/nothing"),
        ("hf:qwen", {"hidden_sise": 8}, "nearest are 'hidden_size'"),
        ("hf:qwen", {"hidden_size": "wide"}, "Cannot build.*hidden_size"),
        ("hf:short", None, "longer than the 4 positions"),
    ],
)
def test_mistakes(folder, reference, overrides, message):
    with pytest.raises(Error, match=message):
        load_model(reference, meta=True, overrides=overrides)


def test_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(Error, match=r"autopar\[hf\]"):
        load_model("hf:anything", 2, 8, meta=True)


@pytest.mark.parametrize("model_type", {auto_class: kind for kind, auto_class in ARCHITECTURES.items()}.values())
def test_each_task_has_a_loss_and_gradients(model_type):
    assert check(model_type) < 500_000


@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_rows_are_padded_and_their_labels_masked(model_type):
    example = build(model_type)
    mask, labels = example.kwargs["attention_mask"], example.kwargs["labels"]
    assert mask.sum(1).tolist() == [16, 14, 12, 10]
    assert (labels[mask == 0] == -100).all() and (labels != -100).any(1).all()
    assert torch.equal(example_inputs(torch.nn.Sequential(example.model), 4, 16)["labels"], labels)


def test_a_model_without_a_task_is_refused():
    with pytest.raises(Error, match="cannot make inputs for Linear"):
        example_inputs(torch.nn.Linear(1, 1), 2, 4)


def test_toy_configs_keep_a_model_s_character():
    clip = transformers.CLIPConfig()
    toy = toy_config(clip)
    assert (toy.text_config.num_hidden_layers, toy.vision_config.hidden_size) == (2, 32)
    assert toy.text_config.eos_token_id < toy.text_config.vocab_size and clip == transformers.CLIPConfig()
    hybrid = toy_config(transformers.Gemma3TextConfig())
    assert hybrid.layer_types == ["sliding_attention", "full_attention"]
    assert hybrid.num_key_value_heads < hybrid.num_attention_heads

"""Stock Hugging Face architectures at toy size, chosen for breadth and not for what autopar can compile.

Each runs forward and backward in plain eager mode, which `python benchmarks/architectures.py` checks.
"""

from typing import Any

import torch
import transformers

from autopar.models import Example, example_inputs, toy_config

_BY_AUTO_CLASS = {
    "AutoModelForCausalLM": (
        "llama mistral qwen2 qwen3 gemma2 gemma3_text phi phi3 gpt2 gpt_neox gptj gpt_bigcode opt bloom falcon mpt "
        "olmo2 cohere starcoder2 mixtral qwen3_moe deepseek_v3 gpt_oss mamba jamba"
    ),
    "AutoModelForMaskedLM": "bert roberta albert modernbert mpnet",
    "AutoModelForSequenceClassification": "distilbert deberta-v2 xlnet",
    "AutoModelForTokenClassification": "electra convbert",
    "AutoModelForQuestionAnswering": "xlm-roberta roformer",
    "AutoModelForSeq2SeqLM": "t5 mt5 bart mbart pegasus m2m_100 switch_transformers",
    "AutoModelForImageClassification": "vit deit beit dinov2 swin convnext resnet mobilenet_v2 segformer poolformer",
    "AutoModelForZeroShotImageClassification": "clip siglip",
    "AutoModelForAudioClassification": "hubert audio-spectrogram-transformer",
    "AutoModelForCTC": "wav2vec2 wavlm wav2vec2-bert",
    "AutoModelForSpeechSeq2Seq": "whisper speech_to_text",
}
# Model type to the name of its auto class.
ARCHITECTURES = {kind: auto_class for auto_class, kinds in _BY_AUTO_CLASS.items() for kind in kinds.split()}


def build(model_type: str, batch: int = 4, sequence: int = 16, **options: Any) -> Example:
    """The toy model, in training mode, and a padded batch. `options`, such as `dtype`, go to `from_config`."""
    config = toy_config(transformers.AutoConfig.for_model(model_type))
    model = getattr(transformers, ARCHITECTURES[model_type]).from_config(config, **options).train()
    return Example(model, (), example_inputs(model, batch, sequence))


def check(model_type: str) -> int:
    """Raises unless the loss is repeatable and finite, and so are its gradients; returns the count of weights."""
    example = build(model_type)
    loss = example.model(**example.kwargs).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in example.model.parameters() if p.grad is not None])
    assert loss.isfinite() and 0 < norm < float("inf"), f"loss {loss}, gradient norm {norm}"
    torch.testing.assert_close(example.model(**example.kwargs).loss, loss)
    return sum(parameter.numel() for parameter in example.model.parameters())


if __name__ == "__main__":
    for model_type, auto_class in ARCHITECTURES.items():
        print(f"{model_type:32}{auto_class:42}{check(model_type):>9,} weights")

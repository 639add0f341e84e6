"""Random training batches for Hugging Face models.

The auto-class tables give a model's task, which decides the labels; its `forward` signature decides the inputs.

    model(**example_inputs(model, batch=4, sequence=16)).loss.backward()
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from autopar.errors import Error
from autopar.torch_private import tree_map_only

# A task is an auto class's name after "AutoModelFor". A class in several tables takes the first here.
TASKS = {
    "SpeechSeq2Seq": "SPEECH_SEQ_2_SEQ",
    "Seq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM",
    "CausalLM": "CAUSAL_LM",
    "MaskedLM": "MASKED_LM",
    "ZeroShotImageClassification": "ZERO_SHOT_IMAGE_CLASSIFICATION",
    "ImageClassification": "IMAGE_CLASSIFICATION",
    "CTC": "CTC",
    "AudioClassification": "AUDIO_CLASSIFICATION",
    "SequenceClassification": "SEQUENCE_CLASSIFICATION",
    "TokenClassification": "TOKEN_CLASSIFICATION",
    "QuestionAnswering": "QUESTION_ANSWERING",
    "ImageTextToText": "IMAGE_TEXT_TO_TEXT",
}
_IGNORED = -100


def task_classes(task: str) -> dict[str, tuple[str, ...]]:
    """By model type, the names of the classes that do `task`."""
    from transformers.models.auto import modeling_auto

    table = getattr(modeling_auto, f"MODEL_FOR_{TASKS[task]}_MAPPING_NAMES")
    return {kind: (names,) if isinstance(names, str) else tuple(names) for kind, names in table.items()}


def task_of(class_name: str) -> str | None:
    return next((task for task in TASKS if any(class_name in names for names in task_classes(task).values())), None)


def example_inputs(model: nn.Module, batch: int, sequence: int) -> dict[str, Any]:
    """Keyword arguments, with labels, for which `model` returns a loss. They are the same on every call and rank.

    The first sample is `sequence` tokens or audio frames long, and later ones are padded more and more. Images, and
    audio that a model takes at one length only, have the config's size. A model on the meta device gets meta tensors.
    """
    # A wrapper, such as PEFT's, passes its arguments on to the model inside it.
    found = ((part, task_of(base.__name__)) for part in model.modules() for base in type(part).__mro__)
    inner, task = next(((part, task) for part, task in found if task), (model, None))
    if task is None:
        raise Error(
            f"autopar cannot make inputs for {type(model).__name__}: it knows the Hugging Face tasks "
            f"{', '.join(TASKS)}. Write a function that returns the model and its arguments, and give file.py:function."
        )
    if batch < 1 or sequence < 2:
        raise Error(f"A batch of {batch} samples of length {sequence} has no loss. Give at least 1 sample of length 2.")
    weight = next(inner.parameters())
    meta = any(parameter.device.type == "meta" for parameter in inner.parameters())
    # Made on the meta device outright, a batch of any size takes no memory.
    with torch.device("meta" if meta else "cpu"):
        inputs = _Batch(inner, batch, sequence).for_task(task)

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to("meta" if meta else weight.device, weight.dtype if tensor.is_floating_point() else None)

    accepted = {"labels", *inspect.signature(inner.forward).parameters}
    return tree_map_only(Tensor, convert, {name: value for name, value in inputs.items() if name in accepted})


class _Batch:
    def __init__(self, model: Any, size: int, length: int) -> None:
        self.model, self.config, self.size, self.length = model, model.config, size, length
        self.generator = torch.Generator().manual_seed(0)

    def for_task(self, task: str) -> dict[str, Any]:
        if task == "ZeroShotImageClassification":
            return self.text() | self.images() | {"return_loss": True}
        source = self.model.main_input_name
        makers = {"input_ids": self.text, "pixel_values": self.images, "input_values": self.waves}
        makers["input_features"] = self.spectrograms
        if source not in makers:
            raise Error(
                f"autopar cannot make the {source!r} that {type(self.model).__name__} takes. "
                "Write a function that returns the model and its arguments, and give file.py:function."
            )
        inputs = makers[source]()
        return inputs | self.labels(task, inputs) | {"use_cache": False}

    def integers(self, bound: int, *shape: int) -> Tensor:
        return torch.randint(bound, (self.size, *shape), generator=self.generator)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(self.size, *shape, generator=self.generator)

    def mask(self, length: int) -> Tensor:
        """An attention mask, with lengths from full down to just over half."""
        lengths = length - (torch.arange(self.size) * ((length - 1) // 2) + self.size - 1) // self.size
        return torch.arange(length) < lengths[:, None]

    def tokens(self, config: Any, length: int) -> Tensor:
        """Random tokens, but not the special ones, which models count or look for."""
        special = {token for name in vars(config) if "_token_i" in name for token in _listed(getattr(config, name))}
        tokens = self.integers(config.vocab_size - len(special), length)
        for token in sorted(special):
            tokens = tokens + (tokens >= token)
        return tokens

    def text(self) -> dict[str, Any]:
        config = getattr(self.config, "encoder", self.config).get_text_config()
        self.check_positions(config, "max_position_embeddings")
        mask, tokens = self.mask(self.length), self.tokens(config, self.length)
        ends = [token for token in _listed(getattr(config, "eos_token_id", None)) if token < config.vocab_size]
        pads = [token for token in _listed(getattr(config, "pad_token_id", None)) if token < config.vocab_size]
        if ends:
            tokens = tokens.scatter(1, mask.sum(1, keepdim=True) - 1, ends[0])
        return {"input_ids": tokens.where(mask, pads[0] if pads else 0), "attention_mask": mask.long()}

    def check_positions(self, config: Any, field: str) -> None:
        """A learned table of positions cannot be overrun, where rotary positions can."""
        limit = getattr(config, field, None) or self.length
        tables = {part.num_embeddings for part in self.model.modules() if isinstance(part, nn.Embedding)}
        if self.length > limit and any(0 <= size - limit <= 2 for size in tables):
            raise Error(
                f"A sequence of {self.length} is longer than the {limit} positions that {type(self.model).__name__} "
                f"has. Give a shorter one, or raise {field} in its config."
            )

    def images(self) -> dict[str, Any]:
        config = getattr(self.config, "vision_config", None) or getattr(self.config, "encoder", self.config)
        size = _listed(getattr(config, "image_size", 224))
        return {"pixel_values": self.normal(getattr(config, "num_channels", 3), size[0], size[-1])}

    def waves(self) -> dict[str, Any]:
        samples = self.length
        layers = zip(getattr(self.config, "conv_kernel", ()), getattr(self.config, "conv_stride", ()))
        for kernel, stride in reversed(list(layers)):
            samples = (samples - 1) * stride + kernel
        if bins := getattr(self.config, "num_mel_bins", None):  # A spectrogram of fixed length, under this name.
            return {"input_values": self.normal(self.config.max_length, bins)}
        mask = self.mask(samples)
        return {"input_values": self.normal(samples) * mask, "attention_mask": mask.long()}

    def spectrograms(self) -> dict[str, Any]:
        config = getattr(self.config, "encoder_config", self.config)
        bins = getattr(config, "num_mel_bins", None)
        if bins and hasattr(config, "max_source_positions"):  # One fixed length, channels first, halved by a stride.
            return {"input_features": self.normal(bins, 2 * config.max_source_positions)}
        bins = bins or getattr(config, "feature_projection_input_dim", getattr(config, "input_feat_per_channel", 80))
        mask = self.mask(self.length * getattr(config, "subsampling_factor", 1))
        return {"input_features": self.normal(mask.shape[1], bins) * mask[..., None], "attention_mask": mask.long()}

    def labels(self, task: str, inputs: dict[str, Any]) -> dict[str, Any]:
        config = self.config
        if task == "QuestionAnswering":
            starts = self.integers(self.length // 2)
            return {"start_positions": starts, "end_positions": starts + 1}
        if task.endswith("Classification") and task != "TokenClassification":
            if config.problem_type == "multi_label_classification":
                return {"labels": self.integers(2, config.num_labels).float()}
            regression = config.num_labels == 1 or config.problem_type == "regression"
            return {"labels": self.normal(config.num_labels) if regression else self.integers(config.num_labels)}
        if task == "CTC":  # An alignment needs more frames than labels.
            length = max(1, self.length // 4)
            return {"labels": self.tokens(config, length).where(self.mask(length), _IGNORED)}
        mask = self.mask(self.length)
        if task == "Seq2SeqLM" or "input_ids" not in inputs:
            self.check_positions(config, "max_target_positions")
            targets = self.tokens(config.get_text_config(decoder=True), self.length)
            return {"labels": targets.where(mask.flip(0), _IGNORED)}
        if task == "TokenClassification":
            return {"labels": self.integers(config.num_labels, self.length).where(mask, _IGNORED)}
        if task == "MaskedLM":
            mask = mask & ((self.integers(3, self.length) == 0) | (torch.arange(self.length) == 0))
        return {"labels": inputs["input_ids"].where(mask, _IGNORED)}


def _listed(value: Any) -> list[int]:
    values = value if isinstance(value, list | tuple) else [value]
    return [entry for entry in values if isinstance(entry, int) and entry >= 0]

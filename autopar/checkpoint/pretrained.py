"""Hugging Face folders: safetensors files, and the ways in which their names differ from a model's.

in the file                                 in the model
h.0.attn.c_attn.weight                      transformer.h.0.attn.c_attn.weight          the base model's prefix
encoder.layer.0.output.dense.bias           layers.0.mlp.fc2.bias                       a declared renaming
experts.0.w2.weight, experts.1.w2.weight    experts.down_proj                           a declared conversion
model.q_proj.weight                         base_model.model.model.q_proj.base_layer.weight     PEFT's wrappers
"""

import copy
import json
import re
import sys
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from autopar.checkpoint.stored import StoredTensor, stamp_of
from autopar.errors import CheckpointError

_INDEX = "model.safetensors.index.json"
_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
    **{"BOOL": torch.bool, "C64": torch.complex64},
}
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def safetensors_files(path: Path) -> list[Path]:
    """The files that hold the weights, chosen in the order that `from_pretrained` prefers."""
    if path.is_file():
        return [path] if path.suffix == ".safetensors" else []
    if (path / "model.safetensors").exists():
        return [path / "model.safetensors"]
    if not (path / _INDEX).exists():
        return sorted(path.glob("*.safetensors"))
    try:
        return [path / name for name in sorted(set(json.loads((path / _INDEX).read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{_INDEX!r} is damaged. Download or copy the folder again.") from error


class Safetensors:
    """Opened files. Their tensors are read later, and refused if a file has been rewritten by then."""

    def __init__(self, files: list[Path]) -> None:
        self.files, self.tensors = files, _read_headers(files)
        self.version = tuple(file.stat().st_size for file in files)
        self.stamp = tuple((file.resolve(), stamp_of(file.stat())) for file in files)


def _read_headers(files: Collection[Path]) -> dict[str, StoredTensor]:
    tensors = {}
    for path in files:
        try:
            stamp = stamp_of(path.stat())
            with safe_open(path, "pt") as file:
                headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no mapping)
                kinds = {name: (header.get_shape(), header.get_dtype()) for name, header in headers.items()}
        except (SafetensorError, OSError) as error:
            raise CheckpointError(
                f"{path.name!r} is missing or damaged ({error}). Download or copy it again."
            ) from None
        for name, (shape, dtype) in kinds.items():
            if name in tensors:
                raise CheckpointError(f"{name!r} is in {path.name!r} and in another file. Give the path of one file.")
            if dtype not in _DTYPES:
                raise CheckpointError(f"{name!r} is quantised ({dtype}). Load the model's unquantised weights.")
            like = torch.empty(shape, dtype=_DTYPES[dtype], device="meta")
            tensors[name] = StoredTensor.in_one_piece(like, partial(_mapped, path, stamp, name))
    return tensors


def _mapped(path: Path, stamp: tuple[int, ...], name: str) -> torch.Tensor:
    """Mapped anew for each tensor: only the pages that a rank copies count as its memory, and only until it is done."""
    with safe_open(path, "pt") as file:
        if stamp_of(path.stat()) != stamp:
            raise CheckpointError(f"{path.name!r} was rewritten after `load` had opened it. Load it again.")
        return file.get_tensor(name)


def _pretrained_within(module: nn.Module) -> tuple[str, Any]:
    """The outermost transformers model, if there is one, and the prefix of its names."""
    library = sys.modules.get("transformers.modeling_utils")  # a model of its kind cannot exist before its import
    for name, child in module.named_modules() if library else ():
        if isinstance(child, library.PreTrainedModel):  # type: ignore[union-attr]
            return f"{name}." if name else "", child
    return "", None


def under_model_names(
    stored: Mapping[str, Any], module: nn.Module, names: Collection[str], published: bool
) -> dict[str, Any]:
    """`stored`, renamed to the model's `names`. What fits none keeps its name, unless the model says to ignore it.

    `published` files are in the format of `save_pretrained`, so even a tensor under the right name may need converting.
    Any other holds a `state_dict` as it was.
    """
    named_alike = all(key in names for key in stored) and not any(map(_PEFT_WRAPPERS.search, set(names) - set(stored)))
    if named_alike and not published:
        return dict(stored)
    prefix, pretrained = _pretrained_within(module)
    adapters = getattr(module, "peft_config", {})
    if adapters and not prefix:
        prefix = "base_model.model."
    # Names that start with a wrapper's prefix come from the wrapper's `state_dict`.
    published = published and not (prefix and any(key.startswith(prefix) and key in names for key in stored))
    aliases: dict[str, list[str]] = {name: [name] for name in names}
    for name in names:
        # PEFT leaves the adapter's name out of its files.
        unnamed = [name.replace(".modules_to_save", "").replace(f".{each}.", ".") for each in adapters if each in name]
        for alias in {_PEFT_WRAPPERS.sub("", name).removeprefix(prefix), *unnamed[:1]} - {name}:
            aliases.setdefault(alias, []).append(name)
    if pretrained is not None:
        stored = _converted(stored, pretrained, aliases, published)
    # Older files hold buffers that the model now computes.
    computed = {tuple(name.split(".")[-2:]) for name, _ in module.named_buffers() if name not in names}
    ignored = getattr(pretrained, "_keys_to_ignore_on_load_unexpected", None) or ()
    renamed = {
        key: value
        for key, value in stored.items()
        if key not in aliases
        and tuple(key.split(".")[-2:]) not in computed
        and not any(re.search(pattern, key) for pattern in ignored)
    }
    renamed |= {name: value for key, value in stored.items() for name in aliases.get(key, ())}
    return renamed | {key: value for key, value in stored.items() if key in names}


def _converted(stored: Mapping[str, Any], model: Any, known: Collection[str], published: bool) -> dict[str, Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(model)
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    base = f"{model.base_model_prefix}."

    def find(key: str) -> str | None:
        return next((each for each in (key, base + key, key.removeprefix(base)) if each in known), None)

    result = {}
    groups: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(stored, key=dot_natural_key):  # experts are stacked in this order
        renamed, pattern = rename_source_key(key, renamings, converters)
        target = find(renamed) if published or find(key) is None else None
        if target is None or pattern is None:
            result[target or find(key) or key] = stored[key]
        else:
            groups.setdefault(target, []).append((key, pattern))
    for target, sources in groups.items():
        converter = next(each for each in converters if sources[0][1] in each.source_patterns)
        convert = partial(_convert, converter, model, target, [(*source, stored[source[0]]) for source in sources])
        for name, like in convert(lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta")).items():
            read = partial(lambda run, name: run(StoredTensor.read)[name], convert, name)
            result[name] = StoredTensor.in_one_piece(like, read)
    return result


def _convert(converter: Any, model: Any, target: str, sources: list[Any], read: Callable[..., Any]) -> dict[str, Any]:
    converter = copy.deepcopy(converter)
    for key, pattern, stored in sources:
        converter.add_tensor(target, key, pattern, partial(read, stored))
    results = converter.convert(target, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

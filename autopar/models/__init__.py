"""Turns the command line's MODEL into a model and its example arguments.

load_model("train.py:build", batch=8, sequence=128, meta=False)
load_model("hf:HuggingFaceTB/SmolLM2-135M", batch=8, sequence=2048, meta=True, overrides={"num_hidden_layers": 4})
"""

import contextlib
import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autopar.errors import Error, nearest
from autopar.models.inputs import TASKS, example_inputs, task_classes, task_of
from autopar.models.toy import toy_config
from autopar.parameters.deferred import deferred_init
from autopar.torch_private import tree_leaves, tree_map_only

__all__ = ["Example", "example_inputs", "load_model", "toy_config"]
_SIZES = {"batch": 8, "sequence": 128}


@dataclass(frozen=True)
class Example:
    """`model(*args, **kwargs)` runs; `options` are for `autopar.compile`."""

    model: nn.Module
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


def load_model(
    reference: str,
    batch: int | None = None,
    sequence: int | None = None,
    *,
    meta: bool,
    dtype: torch.dtype | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Example:
    """The model that `reference` names: "file.py:function", or "hf:" and a Hub name or a folder with a config.json.

    With `meta`, nothing is allocated. `overrides` are the function's keyword arguments, or fields of the config
    (dotted, for a config within it). A Hugging Face model has random weights, in float32 unless `dtype` is given.
    A size left out is the function's own default, or else 8 samples of 128 tokens.
    """
    given = {key: size for key, size in (("batch", batch), ("sequence", sequence)) if size is not None}
    if reference.startswith("hf:"):
        batch, sequence = (_SIZES | given).values()
        return _from_config(reference.removeprefix("hf:"), batch, sequence, meta, dtype, overrides or {})
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name:
        raise Error(f"{reference!r} does not name a model. Write file.py:function, or hf: and a Hub name or a folder.")
    function = _import_function(Path(file), name)
    signature = inspect.signature(function)
    required = [name for name, parameter in signature.parameters.items() if parameter.default is parameter.empty]
    arguments = {key: size for key, size in _SIZES.items() if key in required} | given | dict(overrides or {})
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise Error(
            f"{reference} cannot be called with {arguments}: {error}. Give its other parameters defaults, "
            "and give sizes and overrides only for parameters that it has."
        ) from None
    # Unlike the meta device, this lets a constructor read its tensors' values, and catches `device="cpu"`.
    with deferred_init() if meta else contextlib.nullcontext():
        example = _as_example(function(**arguments), reference)

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(device="meta" if meta else None, dtype=dtype if tensor.is_floating_point() else None)

    args, kwargs = tree_map_only(Tensor, convert, (example.args, example.kwargs))
    if meta:
        _move_to_meta(example.model)
    return Example(example.model.to(dtype=dtype), args, kwargs, example.options)


def _move_to_meta(model: nn.Module) -> None:
    """`model.to("meta")` would untie tied weights and leave plain tensor attributes behind."""

    @functools.cache
    def move(tensor: Tensor) -> Tensor:
        moved = tensor.detach().to("meta")
        return nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved

    for module in model.modules():
        for name, value in vars(module).items():
            if any(isinstance(leaf, Tensor) for leaf in tree_leaves(value)):
                vars(module)[name] = tree_map_only(Tensor, move, value)


def _import_function(path: Path, name: str) -> Callable[..., Any]:
    if not path.is_file():
        raise Error(f"There is no file {str(path)!r} in {os.getcwd()}. Write MODEL as path/to/file.py:function.")
    # As `python file.py` would, let it import its neighbours; its own name must not displace a library's.
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)
    spec = importlib.util.spec_from_file_location(f"autopar_model_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(function := getattr(module, name, None)) or isinstance(function, nn.Module):
        names = (key for key, value in vars(module).items() if inspect.isfunction(value))
        raise Error(f"{path} has no function {name!r}. The nearest are {nearest(name, names)}.")
    return function


def _as_example(returned: Any, reference: str) -> Example:
    match returned:
        case Example():
            return returned
        case (nn.Module() as model, Tensor() as tensor):
            return Example(model, (tensor,))
        case (nn.Module() as model, tuple() | list() as args):
            return Example(model, tuple(args))
        case (nn.Module() as model, Mapping() as kwargs):
            return Example(model, (), dict(kwargs))
        case (nn.Module() as model, tuple() | list() as args, Mapping() as kwargs):
            return Example(model, tuple(args), dict(kwargs))
    parts = returned if isinstance(returned, tuple) else (returned,)
    raise Error(
        f"{reference} returned ({', '.join(type(part).__name__ for part in parts)}), not a model and its arguments. "
        "Return (model, tensor), (model, args), (model, kwargs), (model, args, kwargs) or an autopar.models.Example."
    )


def _from_config(
    name: str, batch: int, sequence: int, meta: bool, dtype: torch.dtype | None, overrides: Mapping[str, Any]
) -> Example:
    try:
        import transformers
    except ImportError:
        raise Error(f"hf:{name} needs transformers. Install it with `pip install 'autopar[hf]'`.") from None
    name = os.path.expanduser(name)
    # A name that can only be a path must not be looked up on the Hub.
    if (os.path.isdir(name) or name.startswith((".", os.sep))) and not (
        os.path.isfile(name) or Path(name, "config.json").is_file()
    ):
        raise Error(f"hf:{name} is not a folder with a config.json. Give one that has it, or a Hub name.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The Hub client, the JSON reader and the config's validators share no base class.
        raise Error(
            f"Cannot read the config of hf:{name}: {_first_line(error)}\n"
            "Check the name, log in if the model is gated, or give a folder with a config.json."
        ) from error
    try:
        config = _override(config, overrides)
        config.architectures = config.architectures or []  # `from_config` iterates over it for some model types.
        auto_class = getattr(transformers, f"AutoModelFor{_default_task(config, name)}")
        with deferred_init() if meta else contextlib.nullcontext():
            model = auto_class.from_config(config, dtype=dtype or torch.float32, trust_remote_code=False)
    except Error:
        raise
    except Exception as error:
        changed = f" with {dict(overrides)}" if overrides else ""
        raise Error(f"Cannot build hf:{name}{changed}: {_first_line(error)}\nCorrect the config's fields.") from error
    if meta:
        _move_to_meta(model)
    return Example(model, (), example_inputs(model, batch, sequence))


def _first_line(error: Exception) -> str:
    cause = error.__cause__ if "Validation" in type(error).__name__ and error.__cause__ else error
    return str(cause).strip().partition("\n")[0]


def _override(config: Any, overrides: Mapping[str, Any]) -> Any:
    for path, value in overrides.items():
        owner, (*parents, last) = config, path.split(".")
        for name in (*parents, last):
            if not hasattr(owner, name):
                fields = nearest(name, getattr(owner, "__dict__", ()))
                raise Error(f"Cannot override {path!r}: the config has no field {name!r}. The nearest are {fields}.")
            parent, owner = owner, getattr(owner, name)
        layers = getattr(parent, "num_hidden_layers", None)
        setattr(parent, last, value)
        if (depth := getattr(parent, "num_hidden_layers", None)) != layers:
            # Lists with an entry a layer follow a change of depth, repeating their pattern.
            for name, entries in list(vars(parent).items()):
                if "layer" in name and isinstance(entries, list) and len(entries) == layers:
                    setattr(parent, name, (entries * depth)[:depth])  # type: ignore[operator]
    return config


def _default_task(config: Any, name: str) -> str:
    """The task of the class that the config names, else the first task that its model type has."""
    tasks = [task for task in TASKS if config.model_type in task_classes(task)]
    named = [task for task in map(task_of, config.architectures or ()) if task in tasks]
    # An encoder has a causal head too, which is right only where the config asks for a decoder.
    if "MaskedLM" in tasks and "CausalLM" in tasks and not getattr(config, "is_decoder", False):
        tasks.remove("CausalLM")
    if not named + tasks:
        raise Error(
            f"hf:{name} is a {config.model_type!r}, which does none of the tasks {', '.join(TASKS)}. "
            "Write a function that returns the model and its arguments, and give file.py:function."
        )
    return (named + tasks)[0]

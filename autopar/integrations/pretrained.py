"""`save_pretrained` and `load_adapter` for a model that was compiled in place, since their own expect full tensors."""

import inspect
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import nn

from autopar.checkpoint import full_state_dict
from autopar.distributed.agreement import meet
from autopar.distributed.peers import peers
from autopar.errors import CheckpointError
from autopar.frontend.wrappers import config_kept
from autopar.parameters.sharded import ShardedTensor

_ADAPTER_FILE = "adapter_model.safetensors"


def adapt_pretrained(model: nn.Module) -> None:
    if hasattr(model, "save_pretrained") and hasattr(model, "get_input_embeddings"):
        vars(model)["save_pretrained"] = partial(_save_pretrained, model, model.save_pretrained)
    if hasattr(model, "get_base_model"):
        vars(model)["load_adapter"] = partial(_load_adapter, model)


def saved_weights(model: Any) -> dict[str, Any]:
    """What `save_pretrained` may write, in full, on rank 0. Of a model with adapters, that leaves out most."""
    state = model.state_dict(keep_vars=True)
    if adapters := getattr(model, "peft_config", None):
        tables = (model.get_input_embeddings(), model.get_output_embeddings())
        embeddings = {id(parameter) for table in tables if table is not None for parameter in table.parameters()}
        state = {
            name: x
            for name, x in state.items()
            if x.requires_grad or id(x) in embeddings or not adapters.keys().isdisjoint(name.split("."))
        }
    sharded = [x for x in state.values() if isinstance(x, ShardedTensor)]
    if not all(x.memory.distribution.everywhere for x in sharded):  # Otherwise one rank may save alone, as under DDP.
        if not adapters:
            return full_state_dict(model)
        meet(peers(), "save_pretrained")
    fulls = {id(x): x.full_tensor().detach().cpu() for x in sharded}
    return {} if sharded and peers().rank else {name: fulls.get(id(x), x).detach() for name, x in state.items()}


def _save_pretrained(model: Any, original: Any, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(*args, **kwargs).arguments.get("state_dict", kwargs.get("state_dict"))
    weights = saved_weights(model) if given is None else given
    if weights:
        with config_kept(model):
            original(*args, **kwargs | ({"state_dict": weights} if given is None else {}))


def _load_adapter(model: Any, folder: Any, adapter_name: str, *_: Any, **__: Any) -> None:
    file = Path(folder, _ADAPTER_FILE)
    if adapter_name not in model.peft_config or not file.is_file():
        raise CheckpointError(
            f"A compiled model can load only a folder's {_ADAPTER_FILE}, into an adapter that it has already. Add "
            f"the adapter {adapter_name!r} before the model is compiled."
        )
    names = {name: name for name in model.state_dict()}
    for name in [name for name in names if adapter_name in name.split(".")]:  # The file leaves that part out.
        names[".".join(part for part in name.split(".") if part not in (adapter_name, "modules_to_save"))] = name
    saved = load_file(file)
    if unknown := saved.keys() - names:
        raise CheckpointError(f"{str(file)!r} has {min(unknown)!r}, which the adapter {adapter_name!r} lacks.")
    model.load_state_dict({names[name]: tensor for name, tensor in saved.items()}, strict=False)

"""What a compiled model shows to code that wraps it: the original's signature, and an error for DDP and its like."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import nn

from autopar.errors import ExecutionError
from autopar.torch_private import DDP_IGNORED, active_ddp

_IN_DDP = (
    "A compiled model was put into DistributedDataParallel, which would average gradients that autopar has sharded and "
    'averaged already. Use it without DDP: Strategy(inputs="per_rank") has the same meaning. Under Lightning, leave '
    "the model plain, and pass strategy=autopar.integrations.lightning.AutoparStrategy(mesh)."
)
_IN_ACCELERATE = (
    "A compiled model was given to Accelerate or to a transformers Trainer, which would split the data, scale the loss "
    "and save as for a plain one. Give them the plain model: then call "
    "autopar.integrations.transformers.parallelize(trainer, mesh), or use autopar.integrations.accelerate.Accelerator."
)
_IN_LIGHTNING = (
    "A compiled model was given to Lightning's Trainer, whose steps would call the original. Give it the plain module, "
    "and pass strategy=autopar.integrations.lightning.AutoparStrategy(mesh)."
)


def is_for_lightning(module: nn.Module) -> bool:
    return hasattr(type(module), "configure_optimizers") and hasattr(type(module), "trainer")


def check_assigned(name: str, module: nn.Module) -> None:
    if name == "trainer" and is_for_lightning(module):
        raise ExecutionError(_IN_LIGHTNING)


def check_asked_for(name: str, real: bool) -> None:
    """Each of these libraries asks a model for an attribute of its own before it takes the model over."""
    if name == "_is_accelerate_prepared" or (name == DDP_IGNORED and real):
        raise ExecutionError(_IN_DDP if name == DDP_IGNORED else _IN_ACCELERATE)


def check_outside_ddp(model: nn.Module) -> None:
    if (ddp := active_ddp()) is not None and any(each is model for each in ddp.modules()):
        raise ExecutionError(_IN_DDP)


class WithOriginalSignature:
    """Decorates `forward`. Libraries read its signature, to learn which columns of a data set the model takes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __get__(self, model: Any, kind: Any = None) -> Any:
        if model is None:
            return self.function
        if "_signed" not in vars(model):
            vars(model)["_signed"] = self._signed(inspect.signature(model.module.forward))
        return MethodType(vars(model)["_signed"], model)

    def _signed(self, signature: inspect.Signature) -> Callable[..., Any]:
        def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self.function(model, *args, **kwargs)

        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        forward.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])  # type: ignore[attr-defined]
        return forward


@contextmanager
def config_kept(model: nn.Module) -> Iterator[None]:
    """`save_pretrained` notes the dtype in the config, often on one rank, which alone would then compile again."""
    settings = getattr(getattr(model, "config", None), "__dict__", {})
    before = dict(settings)
    try:
        yield
    finally:
        settings.update(before)

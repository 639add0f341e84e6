"""Compiles a model so that the script's own references to it still work: calling it runs the compiled model.

Libraries keep a model in many places, test its class, and call it past any wrapper. So it stays the object that it was.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from autopar import api
from autopar.capture.annotations import TRACING
from autopar.capture.entry import ENTRY, Entry
from autopar.capture.provenance import traced_call
from autopar.frontend.module import CompiledModel
from autopar.integrations.pretrained import adapt_pretrained
from autopar.ir.mesh import Mesh
from autopar.torch_private import CALL_OVERRIDE, call_past_override


def compile_in_place(
    model: nn.Module, mesh: Mesh, options: Mapping[str, Any], submodules: bool = False
) -> CompiledModel:
    """With `submodules`, a call of any of them that has parameters is compiled too, under the same plan."""
    compiled = api.compile(model, mesh, **options)
    for name, module in model.named_modules():
        if not name or (submodules and next(module.parameters(), None) is not None):
            vars(module)[CALL_OVERRIDE] = _Redirect(compiled, module, name)
            adapt_pretrained(module)
    if hasattr(model, "generate"):
        vars(model)["generate"] = vars(compiled)["generate"] = _Generate(compiled)
    return compiled


def compiled_model_of(model: Any) -> CompiledModel | None:
    """What `compile_in_place` has made of this model, or of the one that this wraps."""
    redirect = vars(model.module if isinstance(model, CompiledModel) else model).get(CALL_OVERRIDE)
    return redirect.compiled if isinstance(redirect, _Redirect) and not redirect.name else None


@dataclass(frozen=True)
class _Submodule(Entry):
    name: str

    def call(self, model: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
        return traced_call(model.get_submodule(self.name), *args, **kwargs), {}


class _Redirect:
    def __init__(self, compiled: CompiledModel, module: nn.Module, name: str) -> None:
        self.compiled, self.module, self.name = compiled, module, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if TRACING.get():
            return call_past_override(self.module, *args, **kwargs)
        with self.compiled.as_one_forward(broadcast=False):  # Under DDP, this call would go past the wrapper.
            return self.compiled(*args, **kwargs, **({ENTRY: _Submodule(self.name)} if self.name else {}))


class _Generate:
    """Is the compiled model's `generate`; and within that, which calls the model's own, the model's own."""

    def __init__(self, compiled: CompiledModel) -> None:
        self.compiled, self.original, self.running = compiled, compiled.module.generate, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.running:
            return self.original(*args, **kwargs)  # type: ignore[operator]
        self.running = True
        try:
            with self.compiled.as_one_forward(broadcast=False):
                return CompiledModel.generate(self.compiled, *args, **kwargs)
        finally:
            self.running = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the model must not generate with this one's weights."""
        return copy.deepcopy(self.original, memo)

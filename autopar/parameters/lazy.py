"""A stand-in for a deferred parameter or buffer, which gets its value when something first needs it.

Planning reads shapes alone, so it allocates nothing. Any op gives the whole model its values, and then runs on those.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autopar.torch_private import DisableTorchFunctionSubclass, make_wrapper_subclass, mark_parameter, tree_leaves

_UNDISPATCHED = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__deepcopy__, Tensor.data.__set__)  # type: ignore[attr-defined]


class _NeedsValues(Exception):
    pass


class LazyTensor(Tensor):
    fill: Callable[[], None]  # swaps this object's contents and class for a real tensor's

    @staticmethod
    def of(like: Tensor, dtype: torch.dtype, device: torch.device, fill: Callable[[], None]) -> "LazyTensor":
        tensor = make_wrapper_subclass(
            LazyTensor, like.shape, like.stride(), dtype=dtype, device=device, requires_grad=like.requires_grad
        )
        tensor.fill = fill
        if isinstance(like, torch.nn.Parameter):
            mark_parameter(tensor, True)
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in _UNDISPATCHED:
            try:
                with DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
            except _NeedsValues:
                pass
        # Not from within the dispatcher, which holds references that forbid a swap.
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, LazyTensor):
                leaf.fill()
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise _NeedsValues

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor(size={tuple(self.shape)}, dtype={self.dtype})"


def become(stand_in: Tensor, value: Tensor) -> None:
    """Turns `stand_in` into `value` in place, with the user's attributes, so optimizers that hold it go on working."""
    vars(value).update({name: each for name, each in vars(stand_in).items() if name not in ("fill", "_is_param")})
    torch.utils.swap_tensors(stand_in, value)

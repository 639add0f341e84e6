"""Every private torch name that autopar uses, so that a new torch release is checked in one place."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._decomp import get_decompositions as get_decompositions
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._dynamo.source import ConstantSource as ConstantSource
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException as DataDependentOutputException
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor as FunctionalTensor
from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

next_sequence_number = torch.autograd._get_sequence_nr
replay_views = torch.autograd._force_original_view_tracking
sync_functional = torch._sync
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
disable_dispatch_modes = _disable_current_modes
disabled_torch_function = torch._C._disabled_torch_function_impl
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
truncated_normal = torch.nn.init._no_grad_trunc_normal_


@contextmanager
def compiling() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling()` true, which tells libraries not to branch on a tensor's values."""
    with mock.patch.object(torch.compiler, "_is_compiling_flag", True):
        yield


def storage_users(tensor: torch.Tensor) -> int:
    """How many tensors share `tensor`'s memory, plus a constant."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


def replace_truncated_normal(function: Callable[..., torch.Tensor]) -> AbstractContextManager[Any]:
    """Sends `nn.init.trunc_normal_`, however it was imported, to `function`; torch has no override hook for it."""
    return mock.patch.object(torch.nn.init, "_no_grad_trunc_normal_", function)


def written_arguments(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of a call that `op`'s schema says it writes."""
    values = dict(zip((argument.name for argument in op._schema.arguments), args)) | kwargs
    return [values.get(argument.name) for argument in op._schema.arguments if argument.is_write]


make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
foreach_norm = torch._foreach_norm


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def allow_foreach(kind: type[torch.Tensor]) -> None:
    """Lets stock clipping and optimizers pick their foreach form for a tensor subclass."""
    from torch.optim.optimizer import _foreach_supported_types as in_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as in_clipping

    in_optimizers.append(kind)
    in_clipping.append(kind)


def dtensor_spec(tensor: torch.Tensor, device_mesh: object, placements: tuple[object, ...]) -> object:
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    meta = TensorMeta(tensor.shape, tensor.stride(), tensor.dtype)
    return DTensorSpec(device_mesh, placements, meta)  # type: ignore[arg-type]


profiling = torch.autograd._profiler_enabled

"""Every private torch name that autopar uses, so that a new torch release is checked in one place."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from torch._decomp import get_decompositions as get_decompositions
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException as DataDependentOutputException
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor as FunctionalTensor
from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode

next_sequence_number = torch.autograd._get_sequence_nr
replay_views = torch.autograd._force_original_view_tracking
sync_functional = torch._sync
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_


@contextmanager
def compiling() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling()` true, which tells libraries not to branch on a tensor's values."""
    with mock.patch.object(torch.compiler, "_is_compiling_flag", True):
        yield


def storage_users(tensor: torch.Tensor) -> int:
    """How many tensors share `tensor`'s memory, plus a constant."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))

"""Makes `plain.data = sharded` work, as in a moving average:

    mine.data = 0.7 * mine.data + 0.3 * theirs.data

torch points `mine` at the storage of the tensor on the right, and a sharded tensor has none: the next use would crash.
No method of the subclass is called, but torch first asks an op whether the two tensors are compatible. Our kernel for
that op gathers the sharded tensor, and gives it the full values as its storage.
"""

import torch
from torch import Tensor

from autopar.errors import ExecutionError
from autopar.ir.layout import REPLICATED
from autopar.ir.mesh import PIPELINE
from autopar.ir.storage import Storage
from autopar.parameters.sharded.layout import distribution_of
from autopar.parameters.sharded.tensor import SHARDED, ShardedView, full_tensor_of

_COMPATIBLE = torch.ops.aten._has_compatible_shallow_copy_type.default


def as_plain(tensor: Tensor) -> Tensor:
    """A plain tensor with the full values. `tensor` is replicated from here on, so that the two stay aliases."""
    if not isinstance(tensor, SHARDED):
        return tensor
    memory, old = tensor.memory, tensor.memory.distribution.storage
    if memory.of_parameter:
        raise ExecutionError(
            f"A plain tensor or a buffer was made an alias of a compiled model's parameter of shape "
            f"{tuple(memory.distribution.shape)}, but that is sharded, so it could not follow the parameter's updates. "
            "Assign a copy: `parameter.data.clone()`."
        )
    replicated = Storage(old.mesh, old.dims, (REPLICATED,) * len(old.layout), tuple(range(old.mesh.size(PIPELINE))))
    memory.local = full_tensor_of(memory).contiguous()
    memory.distribution = distribution_of(replicated, memory.distribution.device_mesh)
    return tensor.replay(memory.local) if isinstance(tensor, ShardedView) else memory.local


def _before_assignment(target: Tensor, source: Tensor) -> bool:
    if isinstance(source, SHARDED) and not isinstance(target, SHARDED):
        Tensor.data.__set__(source, as_plain(source))  # type: ignore[attr-defined]
    return bool(_COMPATIBLE.decompose(target, source))


# Only a tensor subclass or a dispatch mode has this key, so an assignment between plain tensors never gets here.
_library = torch.library.Library("aten", "IMPL")
_library.impl(_COMPATIBLE, _before_assignment, "PythonTLSSnapshot")

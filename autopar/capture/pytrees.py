"""The parts of torch's pytree registry that arguments and outputs are taken apart with. Torch keeps them private."""

from typing import Any

from torch.utils._pytree import SUPPORTED_NODES, _get_node_type
from torch.utils._pytree import GetAttrKey as GetAttrKey
from torch.utils._pytree import register_pytree_node as register_pytree_node


def pytree_node(value: Any) -> Any:
    """The functions that take `value` apart and put it together again, or None if it is a leaf."""
    return SUPPORTED_NODES.get(_get_node_type(value))

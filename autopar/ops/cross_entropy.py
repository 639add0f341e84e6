"""The log-probability of one class: the heart of a cross entropy. Those of the other classes are never made."""

import torch
from torch import Tensor

from autopar.ops.library import define


def _forward(logits: Tensor, dim: int, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shifted = logits - logits.amax(dim, keepdim=True)
    total = (exponentials := shifted.exp()).sum(dim, keepdim=True)
    return shifted.gather(dim, index) - total.log(), exponentials, total


def _backward(gradient: Tensor, exponentials: Tensor, total: Tensor, dim: int, index: Tensor) -> Tensor:
    return torch.scatter_add(exponentials * (-gradient / total), dim, index, gradient)


# It also returns the softmax, as exponentials and their total, for its backward.
class_log_prob = define(
    "class_log_prob(Tensor logits, int dim, Tensor index) -> (Tensor, Tensor, Tensor)", _forward, _forward
)
class_log_prob_backward = define(
    "class_log_prob_backward(Tensor gradient, Tensor exponentials, Tensor total, int dim, Tensor index) -> Tensor",
    _backward,
    _backward,
)

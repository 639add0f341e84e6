"""Recurrent cells as plain ops. On CUDA torch calls fused kernels, which have no rules and cannot all be traced."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Bias = Tensor | None


def lstm_cell(input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Bias = None, b_hh: Bias = None) -> Any:
    hidden, cell = hx
    gates = F.linear(input, w_ih, b_ih) + F.linear(hidden, w_hh, b_hh)
    admit, keep, candidate, show = gates.chunk(4, 1)
    # Under autocast, CUDA's cell narrows its state too.
    cell = keep.sigmoid() * cell.to(gates.dtype) + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell


def gru_cell(input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Bias = None, b_hh: Bias = None) -> Tensor:
    new, old = F.linear(input, w_ih, b_ih).chunk(3, 1), F.linear(hx, w_hh, b_hh).chunk(3, 1)
    reset, update = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    return candidate + update * (hx.to(candidate.dtype) - candidate)


def _on_cuda(native: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    return lambda input, *args, **kwargs: (plain if input.is_cuda else native)(input, *args, **kwargs)


CELLS = {
    native: _on_cuda(native, plain) for native, plain in ((torch.lstm_cell, lstm_cell), (torch.gru_cell, gru_cell))
}

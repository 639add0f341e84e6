"""Picks the kernel for a matmul.

On x86, torch's float32 matmuls go to MKL, which uses AVX-512 on Intel's processors alone. On others that have it,
oneDNN, which torch also ships, is about twice as fast. The choice follows from the processor and the shapes, never
from a timing, so that replicas compute the same bits. `torch.backends.mkldnn.enabled = False` turns it off.
"""

from functools import cache

import torch
from torch import Tensor

from autopar.ops.host import untried
from autopar.torch_private import onednn_enabled, onednn_linear

_SMALLEST = 1 << 20  # multiplications; below that, oneDNN's set-up costs more than it saves
_THINNEST = 16
_FEW_ROWS = 4
LARGE_WEIGHT, STREAMED_WEIGHT = 1 << 16, 5 << 15  # elements from which `weight_matmul` pays: with few rows; with any
_TILE = 1 << 17  # elements of a result that stay in the cache until they are added to their place


@cache
def prefers_onednn() -> bool:
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not torch.backends.mkldnn.is_available():
        return False
    return "intel" not in str(torch.cpu.get_capabilities()["cpu_name"]).lower()


def _suits(left: Tensor, right: Tensor) -> bool:
    rows, inner = left.shape
    if rows < _THINNEST:
        return False
    large = rows * inner * right.shape[1] >= _SMALLEST and min(inner, right.shape[1]) >= _THINNEST
    return large and left.dtype is torch.float32 and left.is_cpu and prefers_onednn() and onednn_enabled()


def _dense(right: Tensor) -> Tensor:
    """Transposed, as oneDNN takes it. With gaps between its rows it would fall to a reference kernel."""
    weight = right.t()
    return weight if weight.is_contiguous() or right.is_contiguous() else right.contiguous().t()


def matmul(left: Tensor, right: Tensor) -> Tensor:
    if _suits(left, right):
        return onednn_linear(left, _dense(right), None, "none", [], "")
    return torch.mm(left, right)


def matmul_with_bias(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if bias.shape == right.shape[1:] and _suits(left, right):
        return onednn_linear(left, _dense(right), bias.contiguous(), "none", [], "")
    return torch.addmm(bias, left, right)


def weight_matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """With the few rows of `generate`, where the time goes into reading the weight and MKL's usual way is slow."""
    if left.dtype is torch.float32 and left.is_cpu and onednn_enabled():
        if 1 < left.shape[0] <= _FEW_ROWS and right.stride(0) == 1:
            result = torch.mm(right.t(), left.t()).t().contiguous()
            return result if bias is None else result.add_(bias)
        if right.numel() >= STREAMED_WEIGHT:
            result = onednn_linear(left, _dense(right), None, "none", [], "")
            return result if bias is None else result.add_(bias)
    return matmul(left, right) if bias is None else matmul_with_bias(bias, left, right)


def writes_directly(left: Tensor, total: torch.dtype) -> bool:
    """Whether a matmul can write its result in that type. CUDA's can widen half precision, in which they sum anyway."""
    widens = total is torch.float32 and left.dtype in (torch.bfloat16, torch.float16)
    return left.dtype is total or (widens and left.is_cuda and untried("matmul"))


def matmul_into(left: Tensor, right: Tensor, total: Tensor, overwrite: bool) -> None:
    """`total` may have a wider type than the operands."""
    if left.dtype is not total.dtype:
        if not writes_directly(left, total.dtype) or not left.shape[1]:
            (total.copy_ if overwrite else total.add_)(matmul(left, right))
        elif overwrite:
            torch.mm(left, right, out_dtype=total.dtype, out=total)
        else:
            torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
        return
    if not _suits(left, right):
        torch.mm(left, right, out=total) if overwrite else total.addmm_(left, right)
        return
    weight, write = _dense(right), Tensor.copy_ if overwrite else Tensor.add_
    step = max(_TILE // total.shape[1], 256)
    for rows, place in zip(left.split(step), total.split(step)) if len(total) > step else [(left, total)]:
        write(place, onednn_linear(rows, weight, None, "none", [], ""))

"""What passes between the host and a device within a step, without the host waiting for the device.

ids = upload(ids, device)           # the host goes on at once, and `ids` remembers its copy there
later = download(failed)            # ... later() waits only for the work that was queued before this line
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

from autopar.errors import ExecutionError, nearest

HOST_DEVICES = {"cpu"}
# The paths that only a GPU can run and that have not been run on one. `AUTOPAR_UNTRIED` turns them on.
UNTRIED = ("flash", "cudnn", "flex", "matmul", "grouped", "graphs")
_replayed = ContextVar("replayed", default=False)


def untried(name: str) -> bool:
    """Whether the user has turned that path on."""
    if not (text := os.environ.get("AUTOPAR_UNTRIED")):
        return False
    names = set(text.lower().replace(",", " ").split())
    for unknown in names - {*UNTRIED, "all"}:
        raise ExecutionError(f"AUTOPAR_UNTRIED has no {unknown!r}. Nearest: {nearest(unknown, [*UNTRIED, 'all'])}.")
    return name in names or "all" in names


def reads_values(device: torch.device) -> bool:
    """Whether the host can read a tensor there without waiting for a device."""
    return device.type in HOST_DEVICES


def may_use_values() -> bool:
    """Whether the host may choose kernels by a tensor's values. It may not in a step that will be replayed."""
    return not _replayed.get()


@contextmanager
def for_any_values() -> Iterator[None]:
    token = _replayed.set(True)
    try:
        yield
    finally:
        _replayed.reset(token)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`. A plain copy from the host would wait for all the work that the device has queued."""
    plain = tensor.is_cpu and type(tensor) is Tensor and tensor.layout == torch.strided
    if reads_values(device) or not plain or not may_use_values():  # a replay would read memory that is long reused
        return tensor.to(device)
    # Copied even if it is pinned already, since the caller may fill it again before the device has read it.
    staged = torch.empty_like(tensor, pin_memory=device.type == "cuda").copy_(tensor)
    moved = staged.to(device, non_blocking=True, copy=True)
    vars(moved)["on_host"] = staged
    return moved


def to_device(constant: Tensor, device: torch.device, dtype: torch.dtype | None = None, **_: object) -> Tensor:
    """`_to_copy` for a constant in the host's memory. One number travels as a kernel's argument."""
    constant = constant.to(dtype or constant.dtype)
    if constant.numel() == 1:
        return torch.full(constant.shape, constant.item(), dtype=constant.dtype, device=device)
    return upload(constant.clone(), device)


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host. The function returned waits for it."""
    if (known := vars(tensor).get("on_host")) is not None:
        return lambda: known
    copy, module = tensor.to("cpu", non_blocking=True, copy=True), torch.get_device_module(tensor.device)
    copied = module.Event()
    copied.record(module.current_stream(tensor.device))

    @cache
    def wait() -> Tensor:
        copied.synchronize()
        return copy

    return wait


def cloned(tensor: Tensor) -> Tensor:
    """A clone that still knows its copy on the host."""
    clone = tensor.clone()
    if "on_host" in vars(tensor):
        vars(clone)["on_host"] = vars(tensor)["on_host"]
    return clone

"""On a GPU, reads a training step's checks on values one call late, so that the host need not wait for the step.

All ranks have the same flags, so all raise in the same call. Saving a checkpoint reads them first.
"""

import atexit
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from autopar.capture.request import Key
from autopar.errors import ExecutionError
from autopar.ops.host import download

_LATE = (
    "This was in an earlier call, whose results and update are not valid. On a GPU a check is read late, so that the "
    "host does not wait for the device."
)
_unread: deque[tuple[list[str], Callable[[], Tensor]]] = deque()


def take_checks(outputs: dict[Key, Tensor], at_once: bool) -> None:
    """Reads the checks of earlier calls, and takes this one's out of its outputs."""
    flags = {name: outputs.pop((kind, name)) for kind, name in list(outputs) if kind == "check"}
    read_checks()
    if flags:
        _unread.append((list(flags), download(torch.stack([x.any() for x in flags.values()]))))
        if at_once:
            read_checks("")


@atexit.register
def read_checks(note: str = _LATE) -> None:
    while _unread:
        messages, flags = _unread.popleft()
        for message, failed in zip(messages, flags().tolist()):
            if failed:
                raise ExecutionError(f"{message} {note}".rstrip())

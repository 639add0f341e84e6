"""The mesh of real ranks."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from autopar.distributed.environment import start_process_group
from autopar.errors import PlanError
from autopar.ir.mesh import PIPELINE, Mesh, describe_mesh

DEFAULT_TIMEOUT = 600.0
# In a first step, each pipeline rank compiles its kernels only when its input comes, while all the others wait.
_FOR_A_STAGE = 120.0


class ProcessMesh(Mesh):
    """A mesh of real ranks. It starts the process group if there is none.

    `timeout` is how many seconds a rank waits for the others before it gives up: by default 600, or 120 for each
    pipeline rank if that is more.
    """

    def __init__(
        self,
        process_ids: Any = None,
        dim_names: Sequence[str] | None = None,
        *,
        timeout: float | timedelta | None = None,
        **sizes: int,
    ) -> None:
        super().__init__(*describe_mesh(process_ids, dim_names, sizes))
        if timeout is None:
            timeout = max(DEFAULT_TIMEOUT, _FOR_A_STAGE * self.size(PIPELINE))
        self.timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout < 1e9:
            raise PlanError(f"timeout={timeout!r} must be a number of seconds, above 0 and under 1e9.")
        if not dist.is_initialized():
            start_process_group(str(self), self.size(), self.timeout)
        if sorted(self.process_ids) != list(range(dist.get_world_size())):
            raise PlanError(
                f"The mesh ({self}) has {self.size()} ranks, and must hold each of the {dist.get_world_size()} "
                f"processes once. Change its sizes, or start {self.size()} processes."
            )

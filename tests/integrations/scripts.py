"""What the scripts in these tests share. Each runs twice on the same two ranks: under DDP, and on a mesh.

A mesh with one data rank gets twice the batch size per device, and so the same samples in each step.
"""

import os
import tempfile
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

from autopar import Strategy
from tests.reference import llama, whole
from tests.script import Launch

slow = pytest.mark.skipif(os.environ.get("AUTOPAR_SLOW") != "1", reason="set AUTOPAR_SLOW=1")
MESHES = {
    "dp": ({"dp": 2}, {"strategy": Strategy(zero=3)}),
    "tp": ({"tp": 2}, {}),
    "pp": ({"pp": 2}, {"strategy": Strategy(microbatches=2)}),
}
_quick, _slow = Launch(2), Launch(2)  # Importing the libraries takes longer than a case, so all files share these.


def on_two_ranks(case, launch=_quick):
    """Makes a test of a function that both ranks run, with a folder that they share."""
    registered = launch(_Case(case))

    def test():
        launch.check(registered)

    test.case = case
    return test


def slowly_on_two_ranks(case):
    return slow(on_two_ranks(case, _slow))


def offline(processes):
    """The process group exists, but Accelerate wants these variables all the same."""
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", TQDM_DISABLE="1")
    os.environ.update(LOCAL_WORLD_SIZE=str(processes), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")


class _Case:
    def __init__(self, function):
        self.module, self.__name__ = function.__module__, function.__name__

    def __call__(self):
        offline(2)
        with _shared_folder() as folder:
            getattr(__import__(self.module, fromlist=[""]), self.__name__).case(folder)


@contextmanager
def _shared_folder():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as own:
        dist.broadcast_object_list(names := [own])
        yield names[0]
        dist.barrier()


def small_llama(**config):
    return llama(bos_token_id=1, eos_token_id=2, pad_token_id=0, **config).float()


def per_device(mesh, size=2):
    return size if mesh is None or {"dp", "ep"} & mesh[0].keys() else 2 * size


def weights(model):
    return {name: whole(parameter).detach().clone() for name, parameter in model.named_parameters()}


def assert_same(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found, expected, rtol=10 * tolerance, atol=tolerance)


def logged(trainer, *names):
    return {name: [entry[name] for entry in trainer.state.log_history if name in entry] for name in names}

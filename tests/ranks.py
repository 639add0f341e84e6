"""Runs a test's function on real Gloo ranks over loopback.

def rank_sum(offset):                           # at module level, so that the ranks can import it
    total = torch.tensor(dist.get_rank() + offset)
    dist.all_reduce(total)
    return int(total)

assert run_ranks(rank_sum, 2, 10) == [21, 21]
"""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

# The server imports these once; each launch is then a fork. Optimizers import dynamo on first use, which takes seconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch", "torch._dynamo", "torch.distributed.checkpoint", "pytest", "autopar.api", "autopar.checkpoint"]
)


class RankError(AssertionError):
    """A rank raised or died. The message has its traceback."""


def _main(rank, world_size, folder, timeout, environment, work, pipe):
    try:
        os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
        os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
        torch.set_num_threads(1)
        function, args = pickle.loads(work)
        store = dist.FileStore(os.path.join(folder, "store"), world_size)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=timeout)
        )
        # Plain pickle copies tensors; the pipe's own pickler would share memory with a process about to end.
        message = pickle.dumps((True, function(*args)))
    except BaseException:
        message = pickle.dumps((False, traceback.format_exc()))
    pipe.send_bytes(message)
    pipe.poll(timeout)  # leaving early would break the connections of ranks that are still at work


def run_ranks(function, world_size, *args, timeout=120):
    """Each rank's result of `function(*args)`. Raises `RankError` if one fails, and `TimeoutError` if one hangs."""
    work, deadline = pickle.dumps((function, args)), time.monotonic() + timeout
    processes, pending, results = [], {}, {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(world_size):
                ours, theirs = _context.Pipe()
                settings = rank, world_size, folder, timeout, dict(os.environ), work, theirs
                process = _context.Process(target=_main, args=settings)
                process.start()
                processes.append(process)
                theirs.close()
                pending[ours] = rank
            while waiting := [pipe for pipe, rank in pending.items() if rank not in results]:
                ready = wait(waiting, max(deadline - time.monotonic(), 0))
                if not ready:
                    raise TimeoutError(f"Ranks {[pending[pipe] for pipe in waiting]} still ran after {timeout} s.")
                for pipe in ready:
                    results[pending[pipe]] = _receive(pipe, pending[pipe])
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()
    return [results[rank] for rank in range(world_size)]


def _receive(pipe, rank):
    try:
        succeeded, value = pickle.loads(pipe.recv_bytes())
    except EOFError:
        raise RankError(f"Rank {rank} died without a result.") from None
    if not succeeded:
        raise RankError(f"Rank {rank} failed:\n{value}")
    return value

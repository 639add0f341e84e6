"""Runs a generator on every rank, and passes on what rank 0 yields.

Under torchrun this process is one of the ranks. Otherwise it starts them on this host: they meet through a file, talk
over loopback, and end when it does, however it ends.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from autopar.cli.failures import describe
from autopar.errors import Error, ExecutionError

T = TypeVar("T")
MAX_LOCAL_RANKS = 16


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def on_ranks(
    work: Callable[[], Iterator[T]], count: int, timeout: float, preload: Sequence[str]
) -> Generator[T, None, None]:
    """`work` must pickle. The modules in `preload` are imported once, and not once a rank."""
    if under_torchrun():
        return _as_one_rank(work)
    if count > MAX_LOCAL_RANKS:
        raise Error(
            f"autopar starts at most {MAX_LOCAL_RANKS} ranks on this host, not {count}. Start more with torchrun, "
            "or run them all in one process with --fake."
        )
    return _launch(work, count, timeout, preload)


def _as_one_rank(work: Callable[[], Iterator[T]]) -> Generator[T, None, None]:
    import torch.distributed as dist

    yield from (event for event in work() if os.environ["RANK"] == "0")
    dist.barrier()
    dist.destroy_process_group()


def _launch(
    work: Callable[[], Iterator[T]], count: int, timeout: float, preload: Sequence[str]
) -> Generator[T, None, None]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["autopar.cli.startup", __name__, *preload])
    ranks: dict[Any, tuple[int, BaseProcess]] = {}
    with tempfile.TemporaryDirectory(prefix="autopar-") as folder, contextlib.ExitStack() as stack:
        for rank in range(count):
            ours, theirs = context.Pipe()
            settings = work, rank, count, os.path.join(folder, "store"), timeout, dict(os.environ), theirs
            process: BaseProcess = context.Process(target=_rank_main, args=settings)
            process.start()
            stack.callback(process.join)
            theirs.close()
            ranks[stack.enter_context(ours)] = rank, process
        # All are killed before any is waited for, so that none has time to complain of a lost peer.
        for _, process in ranks.values():
            stack.callback(process.kill)
        while ranks:
            messages = {pipe: _receive(pipe, *ranks[pipe]) for pipe in wait(list(ranks))}
            for pipe, (kind, value) in messages.items():
                if kind == "failed":
                    raise ExecutionError(f"Rank {ranks[pipe][0]} of {count} failed: {value}")
                if kind == "done":
                    del ranks[pipe]
                else:
                    yield value


def _receive(pipe: Any, rank: int, process: BaseProcess) -> tuple[str, Any]:
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        process.join()
    code = process.exitcode or 0
    how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    hint = " The system sends that when memory runs out: try a smaller batch." if code == -signal.SIGKILL else ""
    raise ExecutionError(f"Rank {rank} {how}, so the others were stopped.{hint}")


def _rank_main(
    work: Callable[[], Iterator[Any]],
    rank: int,
    count: int,
    store: str,
    timeout: float,
    environment: dict[str, str],
    pipe: Connection,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher answers Ctrl-C for all.
    watcher = threading.Thread(target=_end_with_launcher, args=(pipe,), daemon=True)
    watcher.start()
    os.environ.update(environment)
    try:
        _join_group(rank, count, store, timeout)
        for event in work():
            if rank == 0:
                pipe.send(("event", event))
        message: tuple[str, Any] = "done", None
    except BaseException as error:
        message = "failed", describe(error)
    sys.stdout.flush()
    with contextlib.suppress(ConnectionError):
        pipe.send(message)
    watcher.join()  # Leaving now would break the connections of the others, and hide which failure came first.


def _end_with_launcher(pipe: Connection) -> None:
    pipe.poll(None)  # The launcher sends nothing, so this returns when its end closes.
    os._exit(1)


def _join_group(rank: int, count: int, store: str, timeout: float) -> None:
    import torch
    import torch.distributed as dist

    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // count))
    if gpus := torch.cuda.device_count():
        if count > gpus:
            raise Error(f"{count} ranks need {count} GPUs, and this host has {gpus}. Use fewer ranks, or --fake.")
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "nccl" if gpus else "gloo",
        store=dist.FileStore(store, count),
        rank=rank,
        world_size=count,
        timeout=timedelta(seconds=timeout),
    )

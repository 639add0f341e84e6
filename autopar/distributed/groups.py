"""Makes autopar's own process groups. None of them connects until it is used.

Left alone, Gloo opens a socket to every other rank, and listens on whatever the host's name resolves to, which is often
loopback. Here it connects two ranks at their first message, and listens on the address by which this host reaches the
job's rendezvous. `GLOO_SOCKET_IFNAME` takes precedence.
"""

import atexit
import ipaddress
import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist

from autopar.distributed.host import patient_threads
from autopar.torch_private import gloo_options

GLOO, NCCL = "autopar_gloo", "nccl"
INTERFACE_ADVICE = (
    "If the ranks are on several hosts, Gloo may be listening on the wrong network interface: set GLOO_SOCKET_IFNAME "
    "on every host to the one that reaches the others, such as eth0 (`ip address` lists them)."
)
_LAST_TURN = 0.05  # seconds
_addresses: dict[Any, str] = {}  # by default group


def new_group(members: Sequence[Sequence[int]] | None, backend: str | None, timeout: float) -> Any:
    """The process group of whichever of `members` holds this rank, or of all ranks. Every rank must call it."""
    _register()
    options: dict[str, Any] = {"timeout": timedelta(seconds=timeout), "backend": backend}
    with unbound(), patient_threads():
        return dist.new_subgroups_by_enumeration(members, **options)[0] if members else dist.new_group(**options)


@contextmanager
def unbound() -> Iterator[None]:
    """Groups made within are as without `init_process_group(device_id=)`.

    With it, each new group makes an NCCL communicator at once, needed or not, and puts all its messages in one queue.
    """
    world: Any = dist.group.WORLD
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        yield
    finally:
        world.bound_device_id = bound


@cache
def _register() -> None:
    dist.Backend.register_backend(GLOO, _gloo, devices=["cpu"])
    # A Gloo thread needs the GIL to free its last collective's tensors. If Python has begun to shut down by then, the
    # process aborts. The threads cannot be joined while a model holds their group, so they are given time to finish.
    atexit.register(time.sleep, _LAST_TURN)


def _gloo(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        devices = [gloo.create_device(interface=name, lazy_init=True) for name in names.split(",")]
    else:
        if dist.group.WORLD not in _addresses:  # the first group is that of all ranks
            _addresses[dist.group.WORLD] = _own_address(store, rank, size)
        address = _addresses[dist.group.WORLD]
        devices = [gloo.create_device(address, lazy_init=True) if address else gloo.create_default_device(True)]
    return gloo(store, rank, size, gloo_options(devices, timeout))


def _own_address(store: Any, rank: int, size: int) -> str:
    """The address for Gloo to listen on; empty if the ranks met through a file, which says nothing of the network."""
    server = store
    while isinstance(server, dist.PrefixStore):
        server = server.underlying_store
    if not isinstance(server, dist.TCPStore):
        return ""
    address = _address_towards(server.host)
    if rank == size - 1:
        store.set("address", address)
    # The server's own host may know itself as loopback. If any rank is elsewhere, the last one is.
    return _address_towards(store.get("address").decode()) if ipaddress.ip_address(address).is_loopback else address


def _address_towards(host: str) -> str:
    # IPv4 first: a name often has an IPv6 address too, which only its own link can reach.
    family, kind, _, _, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # picks a route, and sends nothing
        return str(probe.getsockname()[0])

"""The hardware that a plan is made for. Sizes are in bytes and times in seconds; rates are per device and second.

cluster = Cluster.resolve("h100")
cluster.collective_seconds("all_reduce", parse_bytes("1GiB"), group_size=8, spans_hosts=False)
"""

import contextlib
import math
import os
import re
from pathlib import Path
from typing import Annotated, Literal, get_args

import torch
from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, TypeAdapter, field_validator

from autopar.distributed.environment import ranks_on_this_host
from autopar.errors import PlanError, nearest
from autopar.planner.files import read_json, write_json

CollectiveName = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send", "broadcast"]
Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_BYTE_SIZE = TypeAdapter(ByteSize)
_RESERVED_BYTES, _FRAGMENTATION = 5 << 29, 0.05


def parse_bytes(size: int | float | str) -> int:
    """A count of bytes from a number or from text such as "80GiB" or "1.5 GB"."""
    with contextlib.suppress(ValueError, OverflowError):
        text = str(int(size)) if isinstance(size, float) else str(size)
        # ByteSize reads a prefix of its text, and would take "1,5 GB" for one byte.
        if re.fullmatch(r"\s*\d*\.?\d+\s*[A-Za-z]*\s*", text):
            return int(_BYTE_SIZE.validate_python(text))
    raise PlanError(f"{size!r} is not a size. Write a count of bytes, or a number and a unit such as '80GiB'.")


def _bytes_field(size: int | float | str) -> int:
    try:
        return parse_bytes(size)
    except PlanError as error:
        raise ValueError(str(error)) from None


def _device_type(text: object) -> object:
    name = text.strip().lower() if isinstance(text, str) else text
    return "cuda" if name == "gpu" else name


class Link(BaseModel):
    """A message of n bytes takes `latency + n / bandwidth`. The bandwidth is one device's, in one direction."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    latency: Seconds
    bandwidth: Rate
    # A backend's collectives need not run at the speed of its plain messages; a measured one overrides this link.
    collectives: dict[CollectiveName, "Link"] = {}

    def __hash__(self) -> int:
        return hash((self.latency, self.bandwidth))


class Cluster(BaseModel):
    """Identical hosts of identical devices."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
    name: str = "custom"
    device_type: Annotated[Literal["cuda", "cpu"], BeforeValidator(_device_type)] = "cuda"
    devices_per_host: int = Field(gt=0)
    memory_bytes: Annotated[int, BeforeValidator(_bytes_field), Field(gt=0)]
    # Floating-point operations in a dense matmul, by the dtype's name, such as "bfloat16". MFU is a share of these.
    flops: dict[str, Rate] = Field(min_length=1)
    memory_bandwidth: Rate
    # The share of `flops` that a large matmul reaches.
    matmul_efficiency: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    # An op whose tensors fit `cache_bytes` moves them at `cache_bandwidth`.
    cache_bytes: int = Field(default=0, ge=0)
    cache_bandwidth: Rate | None = None
    # A matmul also reads and packs its matrices, which is why thin ones fall short of `flops`. Default: the memory's.
    matmul_bandwidth: Rate | None = None
    matmul_overhead_seconds: Seconds = 0.0  # beyond that of any op
    # The share of `flops` that fused attention reaches.
    attention_efficiency: float = Field(default=0.5, gt=0, allow_inf_nan=False)
    # Elements a second through exp, tanh and their kin, where that and not the bandwidth is the limit.
    transcendental_rate: Rate | None = None
    # Float32 elements a second through a fused AdamW update. Default: as the memory allows.
    update_rate: Rate | None = None
    op_overhead_seconds: Seconds
    # What a GPU's host takes to launch one op. The device works meanwhile, so the slower of the two counts.
    launch_seconds: Seconds = 0.0
    within_host: Link
    between_hosts: Link
    # The share of communication time that can hide behind independent compute.
    overlap: float = Field(default=0.0, ge=0, le=1)
    measured: bool = False

    @field_validator("flops")
    @classmethod
    def _check_dtypes(cls, flops: dict[str, float]) -> dict[str, float]:
        for name in flops:
            if str(vars(torch).get(name)) != f"torch.{name}":
                raise ValueError(f"{name!r} is not a dtype's full name, such as 'float32' or 'bfloat16'")
        return flops

    def __hash__(self) -> int:
        return hash((self.name, self.devices_per_host, self.memory_bytes, self.within_host, self.between_hosts))

    def save(self, path: str | os.PathLike[str]) -> None:
        write_json(path, self)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Cluster":
        return read_json(path, cls)

    @classmethod
    def resolve(cls, value: "Cluster | str | os.PathLike[str] | None") -> "Cluster":
        """The cluster that a user means by a `Cluster`, a preset's name, a JSON file, or None for this machine."""
        if value is None:
            return cls.local(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        if isinstance(value, Cluster):
            return value
        if isinstance(value, str) and value.lower() in PRESETS:
            return PRESETS[value.lower()]
        if isinstance(value, os.PathLike) or (
            isinstance(value, str) and (os.path.exists(value) or Path(value).suffix or os.sep in value)
        ):
            return cls.load(value)
        raise PlanError(
            f"cluster={value!r} is neither a preset nor a file. Give one of {', '.join(map(repr, PRESETS))}, "
            "a Cluster, or the JSON file that `autopar calibrate` writes."
        )

    @classmethod
    def local(cls, device: torch.device) -> "Cluster":
        """Hosts like this one, with ranks on such devices."""
        return _local_gpus(device) if device.type == "cuda" else _local_cpus()

    @property
    def usable_bytes(self) -> int:
        """What a plan may fill by default. A GPU also holds CUDA's context and NCCL's buffers, and fragments."""
        if self.device_type == "cpu":
            return self.memory_bytes
        return int(self.memory_bytes * (1 - _FRAGMENTATION) - min(_RESERVED_BYTES, self.memory_bytes / 5))

    def compute_rate(self, dtype: torch.dtype) -> float:
        """Operations a second in `dtype`; one that is not listed gets the slowest rate that is."""
        return self.flops.get(str(dtype).removeprefix("torch."), min(self.flops.values()))

    def collective_seconds(self, kind: str, bytes: float, group_size: int, spans_hosts: bool) -> float:
        """The time of one call, by `collective_traffic` over the slowest link that the group uses."""
        messages, sent = collective_traffic(kind, bytes, group_size)
        link = self.between_hosts if spans_hosts else self.within_host
        link = link.collectives.get(kind, link)  # type: ignore[call-overload]
        return messages * link.latency + sent / link.bandwidth


def collective_traffic(kind: str, bytes: float, group_size: int) -> tuple[int, float]:
    """How many latencies a collective waits for, and how many bytes each rank sends, with ring algorithms.

    `bytes` is the largest buffer on one rank: an all-gather's result, a reduce-scatter's or an all-to-all's input.
    A measured `Link` is the least-squares fit of times to these two figures.
    """
    if kind not in (kinds := get_args(CollectiveName)):
        raise PlanError(f"{kind!r} is not a collective. The nearest are {nearest(kind, kinds)}.")
    if group_size <= 1:
        return 0, 0.0
    if kind == "send":
        return 1, bytes
    if kind == "broadcast":  # A pipelined tree.
        return math.ceil(math.log2(group_size)), bytes
    rounds = (group_size - 1) * (2 if kind == "all_reduce" else 1)
    return rounds, rounds * bytes / group_size


# What one H200 reached in training steps. The other cards are taken to reach the same shares of their peaks.
_MATMUL_SHARE, _MEMORY_SHARE, _KERNEL_SECONDS, _LAUNCH_SECONDS = 0.78, 0.72, 3e-6, 40e-6
_NVLINK_SHARE, _NETWORK_SHARE = 0.8, 0.9  # assumed, as are the latencies and the overlap
_PCIE = Link(latency=5e-6, bandwidth=20e9)  # 16 lanes of PCIe 4.0, through the host


def _card(
    name: str,
    memory: str,
    teraflops: tuple[float, ...],
    gigabytes: float,
    attention: float,
    nvlink: int = 0,
    nic: int = 25,
) -> Cluster:
    """Eight to a host. `nvlink` is in GB/s, both directions together, and a card's share of the network in Gb/s."""
    half, single, double = (rate * 1e12 for rate in teraflops)
    return Cluster(
        name=name,
        devices_per_host=8,
        memory_bytes=parse_bytes(memory),
        flops={"bfloat16": half, "float16": half, "float32": single, "float64": double},
        matmul_efficiency=_MATMUL_SHARE,
        attention_efficiency=attention,
        memory_bandwidth=_MEMORY_SHARE * gigabytes * 1e9,
        op_overhead_seconds=_KERNEL_SECONDS,
        launch_seconds=_LAUNCH_SECONDS,
        within_host=Link(latency=2e-6, bandwidth=_NVLINK_SHARE * nvlink * 1e9 / 2) if nvlink else _PCIE,
        between_hosts=Link(latency=5e-6, bandwidth=_NETWORK_SHARE * nic * 1e9 / 8),
        overlap=0.8,
    )


# NVIDIA's peak figures: without sparsity, summing in float32, and float32 without TF32, as in PyTorch by default.
# torch's flash attention uses Ampere's instructions, so it reaches less of a newer card's peak. The H200's is measured.
PRESETS = {
    card.name: card
    for card in (
        _card("a100", "80GiB", (312, 19.5, 19.5), 2039, 0.6, nvlink=600, nic=200),
        _card("h100", "80GiB", (989.5, 67, 67), 3350, 0.31, nvlink=900, nic=400),
        _card("h200", "141GiB", (989.5, 67, 67), 4800, 0.31, nvlink=900, nic=400),
        _card("b200", "179GiB", (2250, 75, 37), 7700, 0.17, nvlink=1800, nic=400),
        _card("a100-40gb", "40GiB", (312, 19.5, 19.5), 1555, 0.6, nvlink=600, nic=200),
        _card("h100-pcie", "80GiB", (756, 51, 51), 2000, 0.31),
        _card("l40s", "45GiB", (362, 91.6, 1.4), 864, 0.5),
        _card("l4", "22.5GiB", (121, 30.3, 0.5), 300, 0.5),
        _card("a10", "22.5GiB", (125, 31.2, 0.5), 600, 0.5),
        _card("rtx-a6000", "48GiB", (155, 38.7, 0.6), 768, 0.6),
        _card("rtx-3090", "24GiB", (71, 35.6, 0.6), 936, 0.8),
        _card("rtx-4090", "24GiB", (165, 82.6, 1.3), 1008, 0.8),
        _card("rtx-5090", "32GiB", (209.5, 104.8, 1.6), 1792, 0.8),
    )
}
UNKNOWN = " (unknown: rates are an A100's)"


def _local_gpus(device: torch.device) -> Cluster:
    """The preset that the device's name mentions most fully, with this host's own count and memory.

    Any other card gets the A100's rates, and PCIe between devices, since most have no NVLink.
    """
    card = torch.cuda.get_device_properties(device)
    words = re.findall(r"[a-z0-9]+", card.name.lower())
    known = max((name for name in PRESETS if {*name.split("-")} <= {*words}), key=len, default=None)
    own: dict[str, object] = {
        "name": card.name if known else card.name + UNKNOWN,
        "devices_per_host": ranks_on_this_host() or torch.cuda.device_count(),
        "memory_bytes": card.total_memory,
    }
    if known is None or "pcie" in words or "nvl" in words:
        own["within_host"] = _PCIE
    return PRESETS[known or "a100"].model_copy(update=own)


def _local_cpus() -> Cluster:
    """Typical figures for one core a rank and Gloo. Nothing here varies between ranks or with the machine's load."""
    ranks = ranks_on_this_host()
    return Cluster(
        name="cpu",
        device_type="cpu",
        # Without torchrun, as on a fake mesh, any number of ranks stay on this host.
        devices_per_host=ranks or 2**20,
        memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (ranks or 1),
        flops={"bfloat16": 1e11, "float16": 5e10, "float32": 1e11, "float64": 5e10},
        memory_bandwidth=2e10,
        op_overhead_seconds=5e-6,
        within_host=Link(latency=1e-4, bandwidth=2e9),
        between_hosts=Link(latency=3e-4, bandwidth=5e8),
    )

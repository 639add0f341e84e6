"""Clusters, their cost formulas, and the reader of JSON files."""

import json
from types import SimpleNamespace

import pydantic
import pytest
import torch

from autopar.errors import PlanError
from autopar.planner import files
from autopar.planner.cost.cluster import PRESETS, Cluster, Link, parse_bytes

CLUSTER = Cluster(
    devices_per_host=4,
    memory_bytes="2GiB",
    flops={"float32": 10, "bfloat16": 40},
    memory_bandwidth=1,
    op_overhead_seconds=0,
    within_host=Link(latency=1, bandwidth=10),
    between_hosts=Link(latency=100, bandwidth=2, collectives={"all_gather": Link(latency=7, bandwidth=1)}),
)
FIELDS = CLUSTER.model_dump(mode="json")


@pytest.mark.parametrize(
    ("kind", "within", "between"),
    [
        ("all_reduce", 6 + 60, 600 + 300),
        ("all_gather", 3 + 30, 21 + 300),
        ("reduce_scatter", 3 + 30, 300 + 150),
        ("all_to_all", 3 + 30, 300 + 150),
        ("send", 1 + 40, 100 + 200),
        ("broadcast", 2 + 40, 200 + 200),
    ],
)
def test_collective_seconds(kind, within, between):
    assert CLUSTER.collective_seconds(kind, 400, 4, False) == within
    assert CLUSTER.collective_seconds(kind, 400, 4, True) == between
    assert CLUSTER.collective_seconds(kind, 400, 1, False) == 0


def test_an_unknown_collective_is_refused():
    with pytest.raises(PlanError, match="nearest are 'all_reduce'"):
        CLUSTER.collective_seconds("allreduce", 1, 2, False)


def test_compute_rate():
    assert [CLUSTER.compute_rate(dtype) for dtype in (torch.bfloat16, torch.int64)] == [40, 10]


def test_parse_bytes():
    sizes = ["80GiB", "1.5 GB", "3kib", "12", 7, 8e9]
    assert [parse_bytes(size) for size in sizes] == [80 * 2**30, 1_500_000_000, 3072, 12, 7, 8 * 10**9]


@pytest.mark.parametrize("size", ["", "lots", "80 gigs", "1,5 GB", "1 000 MB", "1.2.3GB", "-1", -1, float("inf"), None])
def test_what_is_not_a_size_is_refused(size):
    with pytest.raises(PlanError, match="not a size"):
        parse_bytes(size)


def test_resolve(tmp_path):
    path = tmp_path / "new" / "cluster.json"
    CLUSTER.save(path)
    assert list(path.parent.iterdir()) == [path]
    assert {Cluster.resolve(value) for value in (CLUSTER, path, str(path))} == {CLUSTER}
    assert Cluster.resolve("H100") is PRESETS["h100"]
    for value in ("h1000", 8):
        with pytest.raises(PlanError, match="'a100', 'h100', 'h200'"):
            Cluster.resolve(value)
    with pytest.raises(PlanError, match="No such file"):
        Cluster.resolve("absent.json")
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        CLUSTER.overlap = 1


def test_cpu_ranks_share_the_host_s_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    alone = Cluster.resolve(None)
    assert alone == Cluster.resolve(None) and not alone.measured
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert (Cluster.resolve(None).devices_per_host, Cluster.resolve(None).memory_bytes) == (4, alone.memory_bytes // 4)


def test_local_gpus_keep_their_own_count_and_memory(monkeypatch):
    device = SimpleNamespace(name="NVIDIA H100 NVL", total_memory=123)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: device)
    cluster = Cluster.resolve(None)
    assert (cluster.devices_per_host, cluster.memory_bytes, cluster.flops) == (2, 123, PRESETS["h100"].flops)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_spelling_does_not_change_a_file_s_meaning(tmp_path, encoding):
    path = tmp_path / "cluster.json"
    path.write_bytes(json.dumps(FIELDS, indent="\t", sort_keys=True).replace("\n", "\r\n").encode(encoding))
    assert Cluster.load(path) == CLUSTER


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b"\x80\x04\x95", "not valid JSON"),
        (json.dumps(FIELDS).encode()[:50], "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"version": 1, "version": 1}', "'version' appears twice"),
        (b"[]", "with a 'version'"),
        (FIELDS | {"version": 2}, "version is 2"),
        ({"version": 1}, "devices_per_host: Field required"),
        (FIELDS | {"overlaps": 1}, "overlaps: Extra"),
        (FIELDS | {"memory_bytes": "much"}, "memory_bytes: .* not a size"),
        (FIELDS | {"memory_bandwidth": float("nan")}, "memory_bandwidth"),
        (FIELDS | {"flops": {"bf16": 1}}, "'bf16' is not a dtype"),
        (FIELDS | {"within_host": {"latency": 0, "bandwidth": 0}}, "within_host.bandwidth"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_with_its_cause(tmp_path, content, cause):
    path = tmp_path / "cluster.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(PlanError, match=f"cluster.json.*{cause}"):
        Cluster.load(path)


def test_folders_and_oversized_files_are_refused(tmp_path, monkeypatch):
    CLUSTER.save(tmp_path / "cluster.json")
    for action in (Cluster.load, CLUSTER.save):
        with pytest.raises(PlanError, match="Is a directory"):
            action(tmp_path)
    monkeypatch.setattr(files, "SIZE_LIMIT", 100)
    for action in (Cluster.load, CLUSTER.save):
        with pytest.raises(PlanError, match="100"):
            action(tmp_path / "cluster.json")


def test_a_default_plan_leaves_room_on_the_card():
    assert 70 * 2**30 < Cluster.resolve("h100").usable_bytes <= 74 * 2**30


@pytest.mark.parametrize(
    ("name", "nvlink"), [("NVIDIA H100 80GB HBM3", True), ("NVIDIA H100 PCIe", False), ("NVIDIA RTX A1000", False)]
)
def test_the_local_card(name, nvlink, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name=name, total_memory=2**34))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    cluster = Cluster.local(torch.device("cuda"))
    assert (cluster.within_host.bandwidth > 1e11, cluster.devices_per_host, cluster.memory_bytes) == (nvlink, 4, 2**34)
    assert ("unknown" in cluster.name) == ("RTX" in name)


def test_a_device_type_is_cuda_or_cpu(tmp_path):
    fields = Cluster.resolve("h100").model_dump(mode="json")
    (path := tmp_path / "cluster.json").write_text(json.dumps(fields | {"device_type": " CPU"}))
    assert Cluster.load(path).device_type == "cpu"
    path.write_text(json.dumps(fields | {"device_type": "banana"}))
    with pytest.raises(PlanError, match=r"device_type.*'cuda' or 'cpu'"):
        Cluster.load(path)

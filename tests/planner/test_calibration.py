import pytest

import autopar
from autopar.planner.cost import calibration
from tests.planner.small import tokens, transformer
from tests.ranks import run_ranks


def test_fit_recovers_a_line_and_stays_positive():
    sizes = [1e3, 1e5, 1e7]
    assert calibration.fit([(2, n) for n in sizes], [2e-4 + n / 1e9 for n in sizes]) == pytest.approx([1e-4, 1e-9])
    assert min(calibration.fit([(2, n) for n in sizes], [3e-3, 2e-3, 1e-3])) > 0


def measure_and_plan():
    calibration._SECONDS, calibration._MESSAGES = 0.0, (1 << 10, 1 << 16)
    cluster = calibration.calibrate()
    # Left to their own figures, these ranks would plan apart.
    own = cluster.model_copy(update={"memory_bytes": 1}) if calibration.dist.get_rank() else cluster
    plan = autopar.compile(transformer(2), 2, cluster=own).prepare(*tokens())
    return cluster, plan.digest(), plan.explain()


def test_all_ranks_get_one_cluster_and_one_plan():
    first, second = run_ranks(measure_and_plan, 2, timeout=200)
    assert first == second
    cluster, _, text = first
    assert cluster.measured and cluster.devices_per_host == 2 and len(cluster.within_host.collectives) == 6
    assert "were measured" in text


def test_it_needs_a_process_group(monkeypatch):
    monkeypatch.setattr(calibration.dist, "is_initialized", lambda: False)
    with pytest.raises(autopar.Error, match="Start a process group"):
        calibration.calibrate()

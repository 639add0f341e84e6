"""Mistakes on the command line are named before any work is done."""

import sys

import pytest

from autopar.distributed import environment
from tests.cli.commands import SMALL, TOYS, attempt, refusal


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--mesh 2 --set 'w={[]:1}'", "--set 'w={[]:1}' cannot be read"),
        ("--mesh 2 --set 'w={{}}'", "cannot be read"),
        (f"--mesh 2 --set w={'-' * 9999}1", "cannot be read"),
        ("--mesh 2 --batch 999999999999m", "--batch '999999999999m' is too large"),
        ("--mesh 2 --sequence 999999999999", "--sequence '999999999999' is too large"),
        ("--mesh 2 --batch 16m --sequence 16m", "at most 4294967296 tokens"),
        ("--mesh pp=4096", "at most 256 ranks"),
    ],
    ids=lambda text: text[:40],
)
def test_a_value_that_cannot_work(flags, cause):
    assert cause in refusal(f"plan {SMALL} {flags}")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run {model} --fake --save {folder}/file", "is a file"),
        ("run {model} --save {folder}/file/within", "is a file"),
        ("plan {model} --save {folder}", "is a folder"),
        ("dump {model} --output {folder}/absent/graph.dot", "no folder"),
        ("calibrate --output {folder}", "is a folder"),
    ],
)
def test_a_result_that_would_be_lost_stops_the_command_at_its_start(line, cause, tmp_path):
    (tmp_path / "file").write_text("kept")
    assert cause in refusal(line.format(model=f"{TOYS}:reporting --set folder={tmp_path} --mesh 2", folder=tmp_path))
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"file": "kept"}  # no model was built


def test_a_misspelt_mesh_dimension_is_pointed_out():
    status, _, err = attempt(f"plan {TOYS}:plain --mesh tpp=2")
    assert status == 0 and "'tpp'" in err and "'tp'" in err
    assert not attempt(f"plan {TOYS}:plain --mesh tp=2").err


def test_a_rank_that_failed_does_not_wait_for_an_orderly_shutdown(monkeypatch):
    shutdowns = []
    monkeypatch.delattr(sys, "last_value", raising=False)
    monkeypatch.setattr(environment.dist, "is_initialized", lambda: True)
    monkeypatch.setattr(environment.dist, "destroy_process_group", lambda: shutdowns.append("orderly"))
    environment._stop()
    refusal(f"plan {SMALL} --mesh dp=0")
    environment._stop()
    assert shutdowns == ["orderly"]

import subprocess
import sys
from pathlib import Path


def test_a_seeded_part_matches_eager_mode_and_reaches_every_simplification_and_pass():
    """In a process of its own, because the reach is measured from the import of autopar on."""
    command = [sys.executable, "-m", "tests.fuzz", "--programs", "80", "--reach"]
    finished = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr

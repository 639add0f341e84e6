import subprocess
import sys
from pathlib import Path


def fuzz(*options):
    """In a process of its own, because the reach is measured from the import of autopar on."""
    command = [sys.executable, "-m", "tests.fuzz", *options]
    finished = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr


def test_padded_batches_match_eager_mode_with_their_dead_tokens_skipped():
    fuzz("--programs", "12", "--padded")


def test_a_seeded_part_matches_eager_mode_and_reaches_every_simplification_and_pass():
    fuzz("--programs", "80", "--reach")

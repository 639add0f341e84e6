"""The exceptions that autopar raises. Each says what the user wrote, why it cannot work, and what to write instead."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of every error that autopar raises on purpose."""


class CaptureError(Error):
    """The model does something that a traced graph cannot reproduce."""


class PlanError(Error):
    """A mesh, pin, strategy or saved plan cannot hold."""


class ScheduleError(Error):
    """A schedule's table is malformed, incomplete or would deadlock."""


class ExecutionError(Error):
    """A step failed, or the ranks disagree."""


class CheckpointError(Error):
    """A checkpoint is damaged or belongs to another model."""


class VerificationError(Error):
    """A step on a fake mesh differs from the same step on one device."""


def nearest(name: str, valid: Iterable[str]) -> str:
    """The valid names that most resemble `name`, quoted for a message."""
    return ", ".join(map(repr, difflib.get_close_matches(name, list(valid), n=3, cutoff=0))) or "none"

"""Checks the paths that a command will write, before it does the work whose result would be lost."""

import os
from pathlib import Path

from autopar.errors import Error


def check_file(text: str | None, flag: str) -> None:
    if text is None:
        return
    if (path := Path(text)).is_dir():
        raise Error(f"{flag} {text!r} is a folder. Give the name of a file.")
    if not path.exists():
        _check_within(path.parent, text, flag)
    elif not os.access(path, os.W_OK):
        raise Error(f"{flag} {text!r} is read-only. Give another path.")


def check_folder(text: str | None, flag: str) -> None:
    if text is not None:
        _check_within(Path(text), text, flag)


def _check_within(folder: Path, text: str, flag: str) -> None:
    """The folder need not exist yet."""
    existing = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    if not existing.is_dir():
        raise Error(f"{flag} {text!r} cannot be written: {str(existing)!r} is a file, not a folder. Give another path.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise Error(f"{flag} {text!r} cannot be written: {str(existing)!r} is read-only. Give another path.")

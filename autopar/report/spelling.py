"""Layouts and names as people read them."""

from collections.abc import Sequence
from typing import Any


def in_spec(spec: Sequence[Any]) -> str:
    """Such as "(dp, -, dp+tp)", which `--shard` reads."""
    return f"({', '.join('-' if e is None else e if isinstance(e, str) else '+'.join(e) for e in spec)})"


def printable(text: str) -> str:
    """A user's name with its line ends and terminal codes spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)

"""Reads the values of flags, in any case and with any spacing.

>>> parse_mesh("DP=2, tp = 4")
{'dp': 2, 'tp': 4}
>>> parse_count("8 K", "--sequence")
8192
"""

import ast
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from autopar.errors import Error, nearest

T = TypeVar("T")
MAX_COUNT = 1 << 24
_NAMED = ("dp", "tp", "pp", "cp", "ep", "dp_shard", "dp_replicate")  # the names that say what a dimension does
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20}
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def parse_count(text: str, flag: str) -> int:
    match = re.fullmatch(r"([0-9]{1,12})\s*([km]?)", text.strip().lower().replace("_", ""))
    if not match or not int(match[1]):
        raise Error(f"{flag} {text!r} is not a count. Write a whole number, 1 or more, such as 512 or 8k.")
    if (count := int(match[1]) * _UNITS[match[2]]) > MAX_COUNT:
        raise Error(f"{flag} {text!r} is too large. Write at most {MAX_COUNT >> 20}m.")
    return count


def parse_mesh(text: str) -> dict[str, int] | int:
    """Sizes by name, or a bare device count."""
    entries = re.split(r"[\s,]+", re.sub(r"\s*=\s*", "=", text.lower()).strip(" \t,"))
    if len(entries) == 1 and re.fullmatch(r"[0-9]+k?", entries[0]):
        return parse_count(entries[0], "--mesh")
    sizes: dict[str, int] = {}
    for entry in entries:
        name, equals, size = entry.partition("=")
        if not equals or not name.isidentifier() or name in ("timeout", "process_ids", "dim_names", "self"):
            raise Error(f"--mesh {text!r}: {entry!r} is not a name and a size. Write dp=2,tp=4 or a device count.")
        if name in sizes:
            raise Error(f"--mesh {text!r} has {name!r} twice. Give each dimension once.")
        sizes[name] = parse_count(size, f"--mesh {text!r}: the size of {name},")
    return sizes


def mesh_notes(text: str) -> list[str]:
    """A note for each unusual name in --mesh. Any name makes a mesh dimension, so a typo would pass unnoticed."""
    sizes = parse_mesh(text)
    return [
        f"note: {name!r} is a free mesh dimension, which the planner may use to shard anything. "
        f"If you meant one with a fixed role, the nearest names are {nearest(name, _NAMED)}."
        for name in (sizes if isinstance(sizes, dict) else ())
        if name not in _NAMED
    ]


def parse_pairs(texts: Iterable[str], flag: str, example: str, read: Callable[[str], T]) -> dict[str, T]:
    """NAME=VALUE flags by name. `read` raises `ValueError` for a value that it does not take."""
    pairs: dict[str, T] = {}
    for text in texts:
        name, equals, written = (part.strip() for part in text.partition("="))
        try:
            if not (name and equals):
                raise ValueError(text)
            value = read(written)
        except ValueError:
            raise Error(f"{flag} {text!r} cannot be read. Write it like {flag} '{example}'.") from None
        if pairs.setdefault(name, value) != value:
            raise Error(f"{flag} gives {name!r} two values, {pairs[name]!r} and {value!r}. Keep one of them.")
    return pairs


def read_spec(text: str) -> tuple[Any, ...]:
    """One entry a tensor dimension: "tp", "dp+tp", "-" or "None" for replicated, and "..." for open."""
    entries: list[Any] = []
    for entry in re.sub(r"[\s'\"]", "", text.lower()).strip("()[]").removesuffix(",").split(","):
        names = tuple(entry.split("+"))
        if entry in ("-", "_", "none", "..."):
            entries.append(... if entry == "..." else None)
        elif all(map(str.isidentifier, names)):
            entries.append(names if len(names) > 1 else entry)
        else:
            raise ValueError(entry)
    return tuple(entries)


def read_dimension(text: str) -> int | None:
    return None if text.lower() in ("-", "none") else int(text)


def read_literal(text: str) -> Any:
    """A Python or JSON literal, or else the text itself."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
    except (TypeError, MemoryError, RecursionError, OverflowError) as error:  # such as a list as a dictionary's key
        raise ValueError(text) from error


def read_recompute(text: str) -> bool | tuple[str, ...]:
    word = text.strip().lower()
    if word in ("true", "all", "false", "none"):
        return word in ("true", "all")
    return tuple(glob.strip() for glob in text.split(","))

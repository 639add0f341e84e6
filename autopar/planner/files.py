"""Reads and writes autopar's JSON files. Each holds one pydantic model that has an integer `version` with a default.

write_json("h100.json", cluster)
read_json("h100.json", Cluster) == cluster
"""

import json
import os
import uuid
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from autopar.errors import Error, PlanError

SIZE_LIMIT = 64 * 2**20
_OPEN_LEVELS = 3

Model = TypeVar("Model", bound=BaseModel)


def write_json(path: str | os.PathLike[str], value: BaseModel) -> None:
    """Replaces `path` only once the new text is complete, so that several ranks may write the same file."""
    failure = f"Cannot write the {type(value).__name__.lower()} file {os.fspath(path)!r}"
    content = _text(json.loads(value.model_dump_json())).encode() + b"\n"
    if len(content) > SIZE_LIMIT:
        raise PlanError(f"{failure}: its {len(content)} bytes exceed the {SIZE_LIMIT} that autopar reads back.")
    target = Path(path).resolve()
    draft = target.parent / f".{uuid.uuid4().hex}.json"
    try:
        # Renaming over a pipe or a device, such as /dev/stdout, would replace it.
        if Path(path).exists() and not Path(path).is_file():
            Path(path).write_bytes(content)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise PlanError(f"{failure}: {error.strerror}. Choose another path.") from None


def _text(value: Any, depth: int = 0) -> str:
    """One entry a line for the outer levels, so that a file is short and still compares well."""
    indent = "\n" + "  " * (depth + 1)
    if isinstance(value, dict) and value and depth < _OPEN_LEVELS:
        entries = (f"{json.dumps(key)}: {_text(item, depth + 1)}" for key, item in value.items())
        return "{" + indent + f",{indent}".join(entries) + indent[:-2] + "}"
    if isinstance(value, list) and value and isinstance(value[0], dict | list) and depth < _OPEN_LEVELS:
        return "[" + indent + f",{indent}".join(map(json.dumps, value)) + indent[:-2] + "]"
    return json.dumps(value)


def read_json(path: str | os.PathLike[str], model: type[Model]) -> Model:
    """The `model` in the file at `path`, or a `PlanError` that says what is wrong with the file."""
    kind = model.__name__.lower()

    def refusal(cause: str) -> PlanError:
        advice = f"Give a file that {model.__name__}.save wrote with this release of autopar."
        return PlanError(f"Cannot read the {kind} file {os.fspath(path)!r}: {cause}. {advice}")

    try:
        with open(path, "rb") as file:
            content = file.read(SIZE_LIMIT + 1)
    except OSError as error:
        raise refusal(str(error.strerror)) from None
    if len(content) > SIZE_LIMIT:
        raise refusal(f"it is larger than the limit of {SIZE_LIMIT} bytes")
    try:
        # Given bytes, `json` reads UTF-8, -16 and -32, with or without a byte order mark.
        fields = json.loads(content, object_pairs_hook=_unique_keys)
    except (ValueError, RecursionError) as error:
        raise refusal(f"it is not valid JSON ({error})") from None
    if not isinstance(fields, dict) or "version" not in fields:
        raise refusal("it is not a JSON object with a 'version'")
    version = model.model_fields["version"].default
    if fields["version"] != version:
        raise refusal(f"its version is {fields['version']!r:.40}, and this autopar reads version {version}")
    try:
        return model.model_validate_json(json.dumps(fields))
    except Error as error:
        raise refusal(str(error).rstrip(".")) from None
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, fault['loc'])) or kind}: {fault['msg']}" for fault in error.errors()]
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise refusal(f"it is not a valid {kind} ({'; '.join(faults[:3])}{more})") from None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """With a repeated key, the order of keys would change the meaning."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the key {key!r:.40} appears twice")
        fields[key] = value
    return fields

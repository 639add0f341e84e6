"""A `torch.distributed.checkpoint` folder that is replaced atomically and checked before it is read.

    .metadata                           which bytes of which file hold each box of each tensor
    autopar-<save>-__<rank>_0.distcp    one rank's data
    autopar-<checksum of .metadata>.json    the format's version, and each data file's size and checksum

Every save's files have names of their own, so renaming the new `.metadata` over the old one is the whole switch.
The old files are then removed, unless a load still reads them. Files that autopar did not write, such as a
tokenizer's, are left alone.
"""

import dataclasses
import hashlib
import io
import os
import pickle
import re
import shutil
import uuid
import warnings
import weakref
import zlib
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from pydantic import BaseModel, ValidationError
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from autopar.checkpoint.locks import mark_in_use, remove_unless_in_use, sole_writer
from autopar.checkpoint.ranks import Ranks
from autopar.checkpoint.stored import StoredTensor, box_at, stamp_of
from autopar.distributed.peers import peers
from autopar.errors import CheckpointError

VERSION = 1
METADATA = ".metadata"
_OURS = re.compile(r"autopar-[0-9a-f]{8,32}(\.json|\.draft|-__\d+_\d+\.distcp)")
_DAMAGED = "Use an earlier checkpoint, or copy this one again."

EntryKey = tuple[str, ...]  # an entry's place in the nested dictionary that stock tools give back


class _Versioned(BaseModel):
    version: int


class Digest(BaseModel):
    size: int
    crc32: int


class Manifest(_Versioned):
    files: dict[str, Digest]
    tied: list[list[str]]  # names that were one tensor


def digest_of(path: Path) -> Digest:
    size = checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return Digest(size=size, crc32=checksum)


def _manifest_name(metadata: bytes) -> str:
    return f"autopar-{zlib.crc32(metadata):08x}.json"


def write_folder(path: Path, entries: Mapping[EntryKey, Any], tied: list[list[str]], ranks: Ranks) -> None:
    """Each rank passes the entries that it writes; where several pass one, one of them writes it."""
    with sole_writer(path, ranks):
        draft = path / ranks.first(partial(_start_draft, path))
        try:
            ranks.together(partial(_check_shared, draft))
            _write_data(draft, {".".join(key): value for key, value in entries.items()}, ranks)
            own = f"__{ranks.rank}_*"
            written = ranks.together(lambda: ({file.name: digest_of(file) for file in draft.glob(own)}, list(entries)))
            files = {name: digest for digests, _ in written for name, digest in digests.items()}
            keys = {".".join(key): key for _, keys in written for key in keys}
            ranks.first(partial(_commit, path, draft, files, keys, tied))
        finally:
            if ranks.rank == 0:
                shutil.rmtree(draft, ignore_errors=True)


def _start_draft(path: Path) -> str:
    for abandoned in path.glob("autopar-*.draft"):
        if _OURS.fullmatch(abandoned.name):
            shutil.rmtree(abandoned, ignore_errors=True)
    draft = path / f"autopar-{uuid.uuid4().hex}.draft"
    draft.mkdir()
    return draft.name


def _check_shared(draft: Path) -> None:
    if not draft.is_dir():
        raise CheckpointError("it is not the folder that rank 0 sees. Give all ranks one path on a shared file system.")


def _write_data(draft: Path, entries: dict[str, Any], ranks: Ranks) -> None:
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    group = peers().host if ranks.size > 1 else None
    try:
        with warnings.catch_warnings(), peers().waiting() if group else nullcontext():
            warnings.filterwarnings("ignore", ".*in a single process")
            writer = dcp.FileSystemWriter(draft)
            dcp.save(entries, storage_writer=writer, planner=planner, process_group=group, no_dist=not group)
    except dcp.CheckpointException as error:  # every rank gets this one
        rank, (cause, _) = min(error.failures.items())
        if not isinstance(cause, Exception):
            raise cause from None
        raise CheckpointError(f"{ranks.failure} on rank {rank}: {cause}. Any earlier checkpoint is intact.") from error


def _commit(
    path: Path, draft: Path, files: dict[str, Digest], keys: dict[str, EntryKey], tied: list[list[str]]
) -> None:
    names = {name: f"{draft.stem}-{name}" for name in files}
    metadata = dcp.FileSystemReader(draft).read_metadata()
    places = {
        index: dataclasses.replace(place, relative_path=names[place.relative_path])
        for index, place in metadata.storage_data.items()
    }
    content = pickle.dumps(dataclasses.replace(metadata, storage_data=places, planner_data=keys))
    manifest = Manifest(version=VERSION, files={names[name]: files[name] for name in files}, tied=tied)
    for name, text in ((_manifest_name(content), manifest.model_dump_json(indent=2).encode()), (METADATA, content)):
        (draft / name).write_bytes(text)
        _flush(draft / name)
    names[_manifest_name(content)] = _manifest_name(content)
    for old, new in names.items():
        (draft / old).replace(path / new)
    _flush(path)
    old_files = [file for file in path.iterdir() if _OURS.fullmatch(file.name) and file.name not in names.values()]
    (draft / METADATA).replace(path / METADATA)
    _flush(path)
    _remove([file for file in old_files if file.is_file()])


def _remove(files: list[Path]) -> None:
    """A manifest that is in use stays, with the data that it lists, for a later save to remove."""
    manifests = [file for file in files if file.suffix == ".json"]
    in_use = "".join(file.read_text() for file in manifests if not remove_unless_in_use(file))
    for file in files:
        if file not in manifests and file.name not in in_use:
            file.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Folder:
    """The checkpoint that a folder has now, which stays readable through later saves for as long as this object lives.

    One that stock `dcp.save` wrote has no manifest, so only its files' lengths are checked.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        content, manifest = self._open()
        self.manifest = self._manifest(_manifest_name(content), manifest)
        self.version = hashlib.sha256(content).digest()  # each save writes a random name of its own there
        try:
            self.metadata: Metadata = pickle.loads(content)
            self.places = self.metadata.storage_data
        except Exception as error:
            raise CheckpointError(f"{METADATA!r} is damaged ({error}). {_DAMAGED}") from error
        if self.manifest is None and any(_OURS.fullmatch(place.relative_path) for place in self.places.values()):
            raise CheckpointError(f"{_manifest_name(content)!r} is missing. {_DAMAGED}")
        nested = self.metadata.planner_data or {}
        self.keys: dict[EntryKey, str] = {
            tuple(nested.get(name, [name])): name for name in self.metadata.state_dict_metadata
        }

    def _open(self) -> tuple[bytes, bytes | None]:
        """The metadata and its manifest, which is marked as in use."""
        earlier = None
        while True:
            with (self.path / METADATA).open("rb") as file:
                content, self.stamp = file.read(), (self.path.resolve(), stamp_of(os.fstat(file.fileno())))
            name = self.path / _manifest_name(content)
            with suppress(FileNotFoundError):
                manifest = name.open("rb")
                weakref.finalize(self, manifest.close)
                mark_in_use(manifest)
                if name.exists():
                    return content, manifest.read()
            if content == earlier:  # Otherwise a save may have replaced both in between.
                return content, None
            earlier = content

    def _manifest(self, name: str, text: bytes | None) -> Manifest | None:
        if text is None:
            if any(_OURS.fullmatch(other.name) for other in self.path.glob("autopar-*.json")):
                raise CheckpointError(f"{METADATA!r} is damaged: no manifest has its checksum. {_DAMAGED}")
            return None
        try:
            version = _Versioned.model_validate_json(text).version
            if version != VERSION:
                raise CheckpointError(
                    f"it has format version {version}, and this release of autopar reads version {VERSION}. "
                    "Load it with the release that saved it."
                )
            return Manifest.model_validate_json(text)
        except ValidationError as error:
            raise CheckpointError(f"{name!r} is damaged. {_DAMAGED}") from error

    def verify(self, share: slice) -> None:
        """Checks every file's length, and the checksums of a share of the files."""
        lengths: dict[str, int] = {}
        for place in self.places.values():
            lengths[place.relative_path] = max(lengths.get(place.relative_path, 0), place.offset + place.length)
        for name, length in sorted(lengths.items()):
            file = self.path / name
            if not file.is_file():
                raise CheckpointError(f"{name!r} is missing. {_DAMAGED}")
            if file.stat().st_size < length:
                raise CheckpointError(f"{name!r} has {file.stat().st_size} of its {length} bytes. {_DAMAGED}")
        for name in sorted(lengths)[share]:
            if self.manifest and digest_of(self.path / name) != self.manifest.files.get(name):
                raise CheckpointError(f"{name!r} is damaged: its checksum differs from the saved one. {_DAMAGED}")

    def under(self, *prefix: str) -> dict[EntryKey, Any]:
        """The entries below a key, by the rest of their keys. Tensors are read later, and other values at once."""
        found = ((key[len(prefix) :], name) for key, name in self.keys.items() if key[: len(prefix)] == prefix)
        return {key: self._entry(name) for key, name in found}

    def value(self, *key: str) -> Any:
        entry = self._entry(self.keys[key])
        return entry.read() if isinstance(entry, StoredTensor) else entry

    def _entry(self, name: str) -> Any:
        record = self.metadata.state_dict_metadata[name]
        if not isinstance(record, TensorStorageMetadata):
            return self._read(MetadataIndex(name), weights_only=False)
        pieces = [
            (box_at(chunk.offsets, chunk.sizes), partial(self._read, MetadataIndex(name, chunk.offsets), True))
            for chunk in record.chunks
        ]
        return StoredTensor(record.size, record.properties.dtype, pieces)

    def _read(self, index: MetadataIndex, weights_only: bool) -> Any:
        place = self.places[index]
        with (self.path / place.relative_path).open("rb") as file:
            window: Any = _Window(file, place.offset, place.length)
            return torch.load(window, map_location="cpu", weights_only=weights_only)


class _Window(io.RawIOBase):
    """Part of a file as a file, so that `torch.load` reads a tensor straight into its memory."""

    def __init__(self, file: io.BufferedReader, start: int, length: int) -> None:
        self.file, self.start, self.length = file, start, length
        file.seek(start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.file.tell() - self.start

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self.tell(), os.SEEK_END: self.length}[whence]
        return self.file.seek(self.start + origin + offset) - self.start

    def readinto(self, buffer: Any) -> int:
        return self.file.readinto(memoryview(buffer)[: max(self.length - self.tell(), 0)])

"""Opens the checkpoint at a path, and makes sure that it is the same one on all ranks.

Ranks may read separate copies, such as one on each host's disk. Ranks that see the same files share the work of
checking them.
"""

import itertools
from collections.abc import Hashable, Sequence
from functools import partial
from pathlib import Path

from autopar.checkpoint.folder import METADATA, Folder, digest_of
from autopar.checkpoint.pretrained import Safetensors, safetensors_files
from autopar.checkpoint.ranks import Ranks
from autopar.errors import CheckpointError


def open_checkpoint(path: Path, ranks: Ranks) -> Folder | Safetensors:
    earlier = None
    while True:
        source = ranks.each(partial(_open, path))
        paths, versions, copies = zip(*ranks.exchange((str(path), source.version, source.stamp)))
        # A save may have ended between two ranks' reads. Then the next round sees a change.
        if len(set(versions)) == 1 or versions == earlier:
            break
        earlier = versions
    _check_same(versions, paths, ranks)
    readers = [rank for rank, copy in enumerate(copies) if copy == copies[ranks.rank]]
    share = slice(readers.index(ranks.rank), None, len(readers))
    if isinstance(source, Folder):
        ranks.together(partial(source.verify, share))
    elif len(set(copies)) > 1:  # The format has no checksums, and two folders of one model differ in values alone.
        shares = ranks.together(lambda: [(each.size, each.crc32) for each in map(digest_of, source.files[share])])
        contents = {
            copy: sorted(itertools.chain(*(found for other, found in zip(copies, shares) if other == copy)))
            for copy in set(copies)
        }
        _check_same([tuple(contents[copy]) for copy in copies], paths, ranks)
    return source


def _open(path: Path) -> Folder | Safetensors:
    if (path / METADATA).is_file():
        return Folder(path)
    if files := safetensors_files(path):
        return Safetensors(files)
    cause = f"it has neither {METADATA!r} nor safetensors files" if path.exists() else "it does not exist"
    raise CheckpointError(
        f"{cause}. Give a folder that `autopar.save` or `save_pretrained` finished writing; "
        "`huggingface_hub.snapshot_download` gives one for a Hub name."
    )


def _check_same(contents: Sequence[Hashable], paths: Sequence[str], ranks: Ranks) -> None:
    for rank, content in enumerate(contents):
        if content != contents[0]:
            raise CheckpointError(
                f"{ranks.failure}: rank 0 finds one checkpoint at {paths[0]!r}, and rank {rank} a different one at "
                f"{paths[rank]!r}. Give all ranks the same folder, or exact copies of it."
            )

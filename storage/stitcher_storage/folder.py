"""`Folder`: the interface to where a store is kept. `Directory` and `Bucket` implement it."""

from __future__ import annotations

import contextlib
import errno
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, Self

from stitcher_storage.commit import Commit, InvalidCommit, NewerFormat
from stitcher_storage.errors import DamagedStore
from stitcher_storage.failures import as_os_errors
from stitcher_storage.forking import check_fork
from stitcher_storage.lazy_tensorstore import ts
from stitcher_storage.stamp import NOBODY

METADATA = "zarr.json"
COPY_FOLDER = "commit.copy"
COPY = f"{COPY_FOLDER}/{METADATA}"  # The same bytes as the root's.
LOCK = "writer.lock"

_UNFINISHED = ".__lock"  # Format 1 wrote a file under this suffix, then renamed it.

_GROUP = {"zarr_format": 3, "node_type": "group"}  # Other Zarr readers need these.
_NOT_DATA = {METADATA + _UNFINISHED, LOCK, COPY_FOLDER}
_LITTER = re.compile(
    r"\.DS_Store|\._.*|\.localized|Icon\r|__MACOSX|\.AppleDouble|\.apdisk|\.VolumeIcon\.icns"
    r"|\.Spotlight-V100|\.fseventsd|\.TemporaryItems|\.DocumentRevisions-V100|\.Trash(es|-\d+)?"
    r"|(eh)?Thumbs\.db|desktop\.ini|\$RECYCLE\.BIN|System Volume Information"
    r"|lost\+found|\.directory|\.nfs[0-9a-f]+|\.fuse_hidden[0-9a-f]+|\.snapshots?|@eaDir"
    r"|\.ipynb_checkpoints|\.(git)?keep|\.gitignore",
    re.IGNORECASE,
)


def is_litter(name: str) -> bool:
    """Whether this entry is clutter from an OS or a tool, such as `.DS_Store`."""
    return bool(_LITTER.fullmatch(name))


class _Unreadable(Exception):
    """A commit's file is damaged, or cannot be read from the disk."""


class Url(str):
    """The name of something in a bucket. Like a `Path`, it is joined with `/`."""

    def __truediv__(self, name: str) -> Url:
        return Url(f"{self}/{name}")


class Folder(ABC):
    """The folder of a store, or of several. Constructing one does no I/O."""

    path: Path | Url
    _parsed: tuple[bytes, Commit | None] = (b"", None)

    def __getstate__(self) -> dict[str, Any]:
        """A copy reopens the folder when it is first read."""
        return {k: v for k, v in vars(self).items() if k not in ("footers", "_kvstore")}

    @cached_property
    def footers(self) -> dict[str, Any]:
        """The cache in which `range_reads` keeps the footers of shards."""
        return {}

    @property
    def kvstore(self) -> ts.KvStore:
        check_fork()
        return self._kvstore

    def commit(self) -> Commit | None:
        """The commit on disk now, or `None` if the folder holds no store.

        If its file is missing or damaged, the copy is used.
        """
        try:
            commit = self._parse(METADATA)
        except _Unreadable as error:
            with contextlib.suppress(_Unreadable):
                if commit := self._parse(COPY):
                    return commit
            raise DamagedStore(
                f"{self.path / METADATA} is damaged, it has no sound copy, and all steps depend "
                f"on it: {error}"
            ) from error
        try:
            return commit or self._parse(COPY)
        except _Unreadable as error:
            raise DamagedStore(f"{self.path / COPY} is damaged, and is the only one.") from error

    def newest_commit(self) -> Commit | None:
        """Returns `commit`, or its copy if newer: a writer deletes files not in its commit."""
        if commit := self.commit():
            with contextlib.suppress(_Unreadable, DamagedStore, ValueError):
                copy = self._parse(COPY)
                if copy and copy.history != commit.history and copy.descends_from(commit.mark):
                    return copy
        return commit

    def damaged_commit_files(self) -> list[str]:
        """Returns the keys of those of the commit and its copy that are damaged or missing."""

        def is_sound(key: str) -> bool:
            with contextlib.suppress(_Unreadable, DamagedStore, RecursionError, ValueError):
                document = json.loads(self.read(key) or b"")
                return bool(self._parse(key)) and _GROUP.items() <= document.items()
            return False

        commit = self.commit()
        extents = commit.arrays.values() if commit else ()
        has_copy = any(NOBODY not in extent.trusted for extent in extents)  # Format 1 has none.
        keys = [METADATA, COPY] if has_copy else [METADATA]
        return [key for key in keys if not is_sound(key)]

    def publish(self, commit: Commit) -> None:
        """Writes the commit and its copy."""
        self.write(dict.fromkeys([METADATA, COPY], commit.to_file()))

    @property
    def has_page_cache(self) -> bool:
        """Whether `page_cache` can read its files."""
        return False

    @property
    def name(self) -> str:
        return PurePath(self.path).name

    def is_root(self) -> bool:
        """Whether this is a folder of stores, and not one itself."""
        return self.commit() is None and bool(self.stores())

    def stores(self) -> list[Self]:
        """This folder if it is a store, or else the stores in it, with "a2" before "a10"."""
        if self.commit():
            return [self]

        def order(store: Folder) -> str:
            return re.sub(r"\d+", lambda number: number[0].zfill(20), str(store.path))

        return sorted((child for child in self._children() if child.commit()), key=order)

    def finish(self, request: ts.Future[Any], key: str, nbytes: int | None = 0) -> Any:
        """The result of a request to `kvstore`, or else an `OSError`.

        Args:
            nbytes: About how many bytes it asks for, or `None` for a whole file of unknown size.
        """
        with as_os_errors(self.path / key, ranged=True):
            return request.result()

    def take_over(self) -> None:
        """Stops any earlier writer of a claimed folder, at the latest with the first commit."""
        return

    @abstractmethod
    def write(self, files: Mapping[str, bytes]) -> None:
        """Replaces each file atomically, in no fixed order. All are durable on return.

        Raises:
            StoreLocked: The store is no longer this writer's.
        """

    @abstractmethod
    def read(self, key: str) -> bytes | None:
        """A file of metadata, or `None` if there is none."""

    @abstractmethod
    def exists(self, key: str) -> bool:
        """Whether there is such a file."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """Lists the entries of a subfolder, except those that `is_litter` matches."""

    @abstractmethod
    def shard_sizes(self, keys: Iterable[str], chunks: int) -> list[int]:
        """The size of each shard of so many chunks, or 0 for one that is missing."""

    @abstractmethod
    def make_folders(self, names: Iterable[str]) -> None:
        """Creates subfolders so that they survive a power cut."""

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Deletes these files, where they exist."""

    @abstractmethod
    def claim(self) -> Commit | None:
        """Locks a store or an empty folder, and returns its commit. No file changes.

        Raises:
            FileExistsError: The folder holds something else. It is left untouched.
            StoreLocked: A living process holds the lock.
        """

    @abstractmethod
    def release(self) -> None:
        """Stops being the writer, if this object is."""

    @abstractmethod
    def _open(self) -> ts.KvStore:
        """The folder as a key-value store."""

    @abstractmethod
    def _children(self) -> list[Self]:
        """The subfolders that may be stores."""

    @cached_property
    def _kvstore(self) -> ts.KvStore:
        return self._open()

    def _parse(self, key: str) -> Commit | None:
        try:
            file, parsed = self.read(key), self._parsed
            if file is None:
                return None
            if not file or file != parsed[0]:
                parsed = self._parsed = (file, Commit.from_file(file))
        except NewerFormat as error:
            raise ValueError(f"{self.path / key} {error}.") from None
        except InvalidCommit as error:
            raise DamagedStore(f"{self.path / key} cannot be used: {error}") from error
        except ValueError as error:
            raise _Unreadable(error) from error
        except OSError as error:
            if error.errno in (errno.EIO, errno.ESTALE):
                raise _Unreadable(error) from error
            raise
        return parsed[1]

    def _commit_or_empty(self) -> Commit | None:
        commit = self.newest_commit()
        if commit is None and (others := set(self.names("")) - _NOT_DATA):
            raise FileExistsError(
                f"{self.path} is not empty and is not an episode store, so it was left "
                f"untouched: it holds {min(others)!r}. Choose a new or empty folder."
            )
        return commit

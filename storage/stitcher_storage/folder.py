"""What a store needs from the place that holds it. `Directory` and `Bucket` are such places."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, Self

from stitcher_storage.commit import Commit, NewerFormat
from stitcher_storage.errors import DamagedStore
from stitcher_storage.failures import finish
from stitcher_storage.forking import check_fork

if TYPE_CHECKING:
    import tensorstore as ts
else:
    from stitcher_storage import lazy_tensorstore as ts

METADATA = "zarr.json"
CACHE = {"cache_pool": {"total_bytes_limit": 2**26}}
LOST_AND_FOUND = "lost+found"  # At the top of a volume, for root alone to read.

_UNFINISHED = ".__lock"  # TensorStore writes a file under this suffix, then renames it.


class Url(str):
    """The name of something in a bucket, which grows by `/` as a `Path` does."""

    def __truediv__(self, name: str) -> Url:
        return Url(f"{self}/{name}")


class Folder(ABC):
    """The folder of a store, or of several. Making one reads and writes nothing."""

    path: Path | Url
    _parsed: tuple[bytes, Commit | None] = (b"", None)

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens the folder anew when it is first read."""
        return {k: v for k, v in vars(self).items() if k not in ("context", "_kvstore")}

    @cached_property
    def context(self) -> ts.Context:
        """Holds the bounded cache that all of the store's arrays share."""
        return ts.Context(CACHE)

    @property
    def kvstore(self) -> ts.KvStore:
        check_fork()
        return self._kvstore

    def commit(self) -> Commit | None:
        """The commit on disk now, or `None` if the folder holds no store."""
        try:
            file, parsed = self.read(METADATA), self._parsed
            if file is None:
                return None
            if not file or file != parsed[0]:
                parsed = self._parsed = (file, Commit.from_file(file))
        except NewerFormat as error:
            raise ValueError(f"{self.path / METADATA} {error}.") from None
        except ValueError as error:
            path = self.path / METADATA
            raise DamagedStore(f"{path} is damaged, and all steps depend on it: {error}") from error
        return parsed[1]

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

    def finish(self, request: ts.Future[Any], key: str, nbytes: int = 0) -> Any:
        """The result of a request to `kvstore` for about so many bytes, or else an `OSError`."""
        return finish(request, self.path / key)

    def write(self, files: Mapping[str, bytes]) -> None:
        """Replaces each file atomically, in no fixed order. All are durable on return."""
        writes = {key: self.kvstore.write(key, data) for key, data in files.items()}
        # Wait for all, so that no write is still under way when a failure frees the lock.
        for write in writes.values():
            write.exception()
        for key, write in writes.items():
            finish(write, self.path / key)

    @abstractmethod
    def read(self, key: str) -> bytes | None:
        """A file of metadata, or `None` if there is none."""

    @abstractmethod
    def exists(self, key: str) -> bool:
        """Whether there is such a file."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The entries of a subfolder."""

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
        """Becomes the one writer of a store or an empty folder, and gives its commit.

        Raises:
            FileExistsError: The folder holds something else. It is left untouched.
            StoreLocked: A living process holds the lock.
        """

    @abstractmethod
    def release(self) -> None:
        """Stops being the writer, if this object is."""

    @abstractmethod
    def _open(self) -> ts.KvStore:
        """The folder as a key-value store in `context`."""

    @abstractmethod
    def _children(self) -> list[Self]:
        """The subfolders that may be stores."""

    @cached_property
    def _kvstore(self) -> ts.KvStore:
        return self._open()

    def _commit_or_empty(self) -> Commit | None:
        commit = self.commit()
        if commit is None and set(self.names("")) - {METADATA + _UNFINISHED, LOST_AND_FOUND}:
            raise FileExistsError(
                f"{self.path} is not empty and is not an episode store, so it was left "
                "untouched. Choose a new or empty folder."
            )
        return commit

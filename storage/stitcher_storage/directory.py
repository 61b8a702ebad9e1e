"""A store's folder on a file system, with the writer's lock."""

from __future__ import annotations

import contextlib
import os
import warnings
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from stitcher_storage import page_cache
from stitcher_storage.commit import Commit
from stitcher_storage.errors import StoreLocked
from stitcher_storage.folder import LOST_AND_FOUND, METADATA, Folder
from stitcher_storage.forking import check_fork

if TYPE_CHECKING:
    import tensorstore as ts
else:
    from stitcher_storage import lazy_tensorstore as ts

_MAX_METADATA_BYTES = 2**27
_locked: weakref.WeakSet[Directory] = weakref.WeakSet()


class Directory(Folder):
    """A local folder. The kernel locks it for one writer."""

    _has_page_cache: bool | None = None

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.fspath(path):
            raise ValueError("path is empty. Name a folder for the store.")
        self.path = self._folder = Path(path).expanduser().resolve()
        self._lock: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds no lock."""
        return super().__getstate__() | {"_lock": None, "_has_page_cache": None}

    @property
    def has_page_cache(self) -> bool:
        if self._has_page_cache is None:
            self._has_page_cache = page_cache.is_available(self._folder / METADATA)
        return self._has_page_cache

    def read(self, key: str) -> bytes | None:
        try:
            if (path := self._folder / key).stat().st_size > _MAX_METADATA_BYTES:
                raise ValueError("it is too large to be metadata")
            return path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def exists(self, key: str) -> bool:
        return (self._folder / key).exists()

    def claim(self) -> Commit | None:
        check_fork()
        if self._folder.exists() and not self._folder.is_dir():
            raise FileExistsError(f"{self.path} is a file. A store needs a new or empty folder.")
        self.make_folders([""])
        self._take_lock()
        try:
            return self._commit_or_empty()
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        if self._lock is not None:
            import fcntl

            # Closing is not enough while a child process that is just starting shares the lock.
            with contextlib.suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_UN)
            self._close_lock()

    def make_folders(self, names: Iterable[str]) -> None:
        for name in names:
            for folder in reversed((self._folder / name, *(self._folder / name).parents)):
                if not folder.is_dir():
                    folder.mkdir(exist_ok=True)
                    parent = os.open(folder.parent, os.O_RDONLY)
                    try:
                        os.fsync(parent)
                    finally:
                        os.close(parent)

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            (self._folder / key).unlink(missing_ok=True)

    def names(self, folder: str) -> list[str]:
        try:
            return [entry.name for entry in (self._folder / folder).iterdir()]
        except FileNotFoundError:
            return []

    def shard_sizes(self, keys: Iterable[str], chunks: int) -> list[int]:
        sizes = []
        for key in keys:
            try:
                sizes.append((self._folder / key).stat().st_size)
            except FileNotFoundError:
                sizes.append(0)
        return sizes

    def _open(self) -> ts.KvStore:
        spec = {"driver": "file", "path": f"{self.path}/"}
        return ts.KvStore.open(spec, context=self.context).result()

    def _children(self) -> list[Self]:
        if not self._folder.is_dir():
            raise FileNotFoundError(
                f"{self.path} is not an episode store, or a folder of them. Give the `path` of an "
                "EpisodeBuffer."
            )
        children = []
        for child in filter(Path.is_dir, self._folder.iterdir()):
            if os.access(child, os.X_OK):
                children.append(type(self)(child))
            elif child.name != LOST_AND_FOUND:
                warnings.warn(
                    f"{child} is left out, since you have no permission to enter it. If it is a "
                    "store, change its permissions.",
                    stacklevel=1,
                )
        return children

    def _close_lock(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            os.close(lock)

    def _take_lock(self) -> None:
        import fcntl  # Only writing to disk needs POSIX.

        # The kernel holds a lock on the folder itself, and drops it when the process dies.
        self._lock = os.open(self._folder, os.O_RDONLY)
        _locked.add(self)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            raise StoreLocked(
                f"Another buffer is writing to {self.path}. Close it first, or read the store "
                "with stitcher.open."
            ) from None
        except OSError as error:
            warnings.warn(
                f"{self.path} cannot be locked ({error}). Make sure that it has one writer only.",
                stacklevel=1,
            )


def _forget_locks() -> None:
    """A forked worker shares its parent's locks, and would keep them after the parent died."""
    for directory in _locked:
        directory._close_lock()  # noqa: SLF001


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_locks)

"""A store's folder: durable writes, the writer's lock, and the current commit."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import warnings
import weakref
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, Self

from stitcher_storage.commit import Commit, NewerFormat
from stitcher_storage.errors import DamagedStore, StoreLocked
from stitcher_storage.forking import check_fork

if TYPE_CHECKING:
    import tensorstore as ts
else:
    from stitcher_storage import lazy_tensorstore as ts

METADATA = "zarr.json"
CACHE = {"cache_pool": {"total_bytes_limit": 2**26}}

_UNFINISHED = ".__lock"  # TensorStore writes a file under this suffix, then renames it.
_MAX_METADATA_BYTES = 2**27
_LOST_AND_FOUND = "lost+found"  # At the top of a volume, for root alone to read.
_locked: weakref.WeakSet[Directory] = weakref.WeakSet()


class Url(str):
    """The name of something in a bucket, which grows by `/` as a `Path` does."""

    def __truediv__(self, name: str) -> Url:
        return Url(f"{self}/{name}")


class Directory:
    """The folder of a store, or of several. Making one touches nothing on disk."""

    path: Path | Url
    _parsed: tuple[bytes, Commit | None] = (b"", None)

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.fspath(path):
            raise ValueError("path is empty. Name a folder for the store.")
        self.path = self._folder = Path(path).expanduser().resolve()
        self._lock: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds no lock, and opens the folder anew when it is first read."""
        state = {k: v for k, v in vars(self).items() if k not in ("context", "_kvstore")}
        return state | {"_lock": None}

    @cached_property
    def context(self) -> ts.Context:
        """Holds the bounded cache that all of the store's arrays share."""
        return ts.Context(CACHE)

    @property
    def kvstore(self) -> ts.KvStore:
        check_fork()
        return self._kvstore

    @cached_property
    def _kvstore(self) -> ts.KvStore:
        spec = {"driver": "file", "path": f"{self.path}/"}
        return ts.KvStore.open(spec, context=self.context).result()

    def commit(self) -> Commit | None:
        """The commit on disk now, or `None` if the folder holds no store."""
        path = self.path / METADATA
        try:
            file, parsed = self.read(METADATA), self._parsed
            if file is None:
                return None
            if not file or file != parsed[0]:
                parsed = self._parsed = (file, Commit.from_file(file))
        except NewerFormat as error:
            raise ValueError(f"{path} {error}.") from None
        except ValueError as error:
            raise DamagedStore(f"{path} is damaged, and all steps depend on it: {error}") from error
        return parsed[1]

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

        def order(store: Directory) -> str:
            return re.sub(r"\d+", lambda number: number[0].zfill(20), str(store.path))

        return sorted((child for child in self._children() if child.commit()), key=order)

    def read(self, key: str) -> bytes | None:
        """A file of metadata, or `None` if there is none."""
        try:
            if (self._folder / key).stat().st_size > _MAX_METADATA_BYTES:
                raise ValueError("it is too large to be metadata")
            return (self._folder / key).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def exists(self, key: str) -> bool:
        return (self._folder / key).exists()

    def claim(self) -> Commit | None:
        """Takes the writer's lock on a store or an empty folder, and gives its commit.

        Raises:
            FileExistsError: The folder holds something else. It is left untouched.
            StoreLocked: A living process holds the lock.
        """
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
        """Gives up the writer's lock, if this object holds it."""
        if self._lock is not None:
            import fcntl

            # Closing is not enough while a child process that is just starting shares the lock.
            with contextlib.suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_UN)
            self._close_lock()

    def make_folders(self, names: Iterable[str]) -> None:
        """Creates folders so that they survive a power cut."""
        for name in names:
            for folder in reversed((self._folder / name, *(self._folder / name).parents)):
                if not folder.is_dir():
                    folder.mkdir(exist_ok=True)
                    parent = os.open(folder.parent, os.O_RDONLY)
                    try:
                        os.fsync(parent)
                    finally:
                        os.close(parent)

    def write(self, files: Mapping[str, bytes]) -> None:
        """Replaces each file atomically, in no fixed order. All are durable on return."""
        writes = {key: self.kvstore.write(key, data) for key, data in files.items()}
        # Wait for all, so that no write is still under way when a failure frees the lock.
        for write in writes.values():
            write.exception()
        for key, write in writes.items():
            finish(write, self.path / key)

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            (self._folder / key).unlink(missing_ok=True)

    def names(self, folder: str) -> list[str]:
        """The entries of a folder."""
        try:
            return [entry.name for entry in (self._folder / folder).iterdir()]
        except FileNotFoundError:
            return []

    def shard_sizes(self, keys: Iterable[str], chunks: int) -> list[int]:
        """The size of each shard of so many chunks, or 0 for one that is missing."""
        sizes = []
        for key in keys:
            try:
                sizes.append((self._folder / key).stat().st_size)
            except FileNotFoundError:
                sizes.append(0)
        return sizes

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
            elif child.name != _LOST_AND_FOUND:
                warnings.warn(
                    f"{child} is left out, since you have no permission to enter it. If it is a "
                    "store, change its permissions.",
                    stacklevel=1,
                )
        return children

    def _commit_or_empty(self) -> Commit | None:
        commit = self.commit()
        if commit is None and set(self.names("")) - {METADATA + _UNFINISHED, _LOST_AND_FOUND}:
            raise FileExistsError(
                f"{self.path} is not empty and is not an episode store, so it was left "
                "untouched. Choose a new or empty folder."
            )
        return commit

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


def finish(future: ts.Future[Any], path: Path | Url) -> Any:
    """The result of an operation on a file. If it fails, the error is an `OSError`."""
    try:
        return future.result()
    except ValueError as error:
        raise os_error(error, path) or OSError(f"{path}: {_reason(error)}") from error


def os_error(error: object, path: Path | Url) -> OSError | None:
    """The error of the system or the network that TensorStore has wrapped in a `ValueError`."""
    code = re.search(r"\[os_error_code='(\w+)'\]", str(error))
    if code is None:
        unreachable = re.match(
            "ABORTED|DEADLINE|PERMISSION|UNAUTHENTICATED|UNAVAILABLE", str(error)
        )
        return OSError(f"{path} cannot be reached: {_reason(error)}") if unreachable else None
    number = int(code[1]) if code[1].isdigit() else getattr(errno, code[1], errno.EIO)
    return OSError(number, os.strerror(number), str(path))


def _reason(error: object) -> str:
    """TensorStore's message, without its list of source lines and specs."""
    return re.split(r" \[\w[\w ]*=", str(error))[0]


def _forget_locks() -> None:
    """A forked worker shares its parent's locks, and would keep them after the parent died."""
    for directory in _locked:
        directory._close_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_locks)

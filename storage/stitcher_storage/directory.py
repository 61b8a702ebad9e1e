"""A store's folder on a file system."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from stitcher_storage import page_cache
from stitcher_storage.commit import Commit
from stitcher_storage.folder import COPY_FOLDER, METADATA, Folder, is_litter
from stitcher_storage.forking import check_fork
from stitcher_storage.lazy_tensorstore import ts
from stitcher_storage.parallel import run_waiting
from stitcher_storage.syncing import sync_path, write_file
from stitcher_storage.writer_lock import WriterLock, is_gone

_MAX_METADATA_BYTES = 2**27


class Directory(Folder):
    """A folder on a local or a network file system.

    Args:
        options: A spec of TensorStore's `file` driver, which reads the shards. Writing follows its
            `file_io_sync`, and needs no locks.
    """

    _has_page_cache: bool | None = None

    def __init__(
        self, path: str | os.PathLike[str], options: Mapping[str, Any] | None = None
    ) -> None:
        if not os.fspath(path):
            raise ValueError("path is empty. Name a folder for the store.")
        self.path = self._folder = Path(path).expanduser().resolve()
        self._options = options or {}
        self._lock: WriterLock | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds no lock."""
        return super().__getstate__() | {"_lock": None, "_has_page_cache": None}

    @property
    def has_page_cache(self) -> bool:
        if self._has_page_cache is None:
            own_way = "file_io_mode" in {*self._options, *self._options.get("context", {})}
            self._has_page_cache = not own_way and page_cache.is_available(self._folder / METADATA)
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
        self._lock = WriterLock(self._folder)
        try:
            return self._commit_or_empty()
        except BaseException:
            self.release()
            raise

    def take_over(self) -> None:
        if self._lock is None:
            self.claim()
        assert self._lock
        if self._lock.private is None:
            self._lock.take_over()
            self.make_folders([COPY_FOLDER])

    def release(self) -> None:
        lock, self._lock = self._lock, None
        if lock:
            lock.release()

    def make_folders(self, names: Iterable[str]) -> None:
        if self._lock:
            self._lock.check()
        for name in names:
            for folder in reversed((self._folder / name, *(self._folder / name).parents)):
                if not folder.is_dir():
                    folder.mkdir(exist_ok=True)
                    self._sync(folder.parent)

    def write(self, files: Mapping[str, bytes]) -> None:
        def replace_file(key: str, staged: str) -> None:
            write_file(staged, files[key], sync=self._syncs)
            os.replace(staged, target := f"{self._folder}/{key}")  # noqa: PTH105
            self._sync(target.rpartition("/")[0])

        self._for_each(list(files), replace_file)

    def delete(self, keys: Iterable[str]) -> None:
        def delete_file(key: str, staged: str) -> None:
            try:
                (self._folder / key).replace(staged)
            except FileNotFoundError:
                self._held.check()
            else:
                Path(staged).unlink()

        self._for_each(list(keys), delete_file)

    def names(self, folder: str) -> list[str]:
        try:
            return [x.name for x in (self._folder / folder).iterdir() if not is_litter(x.name)]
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
        spec = {**self._options, "driver": "file", "path": f"{self.path}/"}
        return ts.KvStore.open(spec).result()

    def _children(self) -> list[Self]:
        if not self._folder.is_dir():
            raise FileNotFoundError(
                f"{self.path} is not an episode store, or a folder of them. Give the `path` of an "
                "EpisodeBuffer."
            )
        children = []
        for child in filter(Path.is_dir, (self._folder / name for name in self.names(""))):
            if os.access(child, os.X_OK):
                children.append(type(self)(child, self._options))
            else:
                warnings.warn(
                    f"{child} is left out, since you have no permission to enter it. If it is a "
                    "store, change its permissions.",
                    stacklevel=1,
                )
        return children

    @property
    def _held(self) -> WriterLock:
        assert self._lock, "only a folder that was taken over may be changed"
        return self._lock

    @property
    def _syncs(self) -> bool:
        sync = self._options.get("file_io_sync", "file_io_sync")
        if isinstance(sync, str):  # The name of a resource in the spec's context.
            sync = self._options.get("context", {}).get(sync, True)
        return sync is not False

    def _sync(self, folder: Path | str) -> None:
        if self._syncs:
            sync_path(folder)

    def _for_each(self, keys: Sequence[str], change: Callable[[str, str], None]) -> None:
        """Changes files in parallel, each through a staging path in the writer's private folder."""

        def run(key: str, staged: str) -> None:
            try:
                change(key, staged)
            except OSError as error:
                if is_gone(error):
                    self._held.check()
                if error.errno is None:
                    raise
                raise OSError(error.errno, error.strerror, str(self._folder / key)) from error

        if keys:
            private = self._held.fence()
            run_waiting([partial(run, key, f"{private}/{i}") for i, key in enumerate(keys)])

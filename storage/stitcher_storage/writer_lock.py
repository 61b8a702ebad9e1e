"""Ensures that a folder has one writer, even where file locks do not work.

Locks turn a second writer away, where they work. The *fence* always works. Each writer has a
private folder, through which it moves every file that it writes or deletes. A new writer removes
the private folders of all others, so the file system itself refuses whatever those still try. The
same happens to a writer whose store was moved or removed.
"""

import contextlib
import errno
import os
import re
import shutil
import uuid
import weakref
from pathlib import Path

from stitcher_storage.commit import group_file
from stitcher_storage.errors import StoreLocked
from stitcher_storage.folder import LOCK, METADATA
from stitcher_storage.syncing import BINARY

try:
    import fcntl
except ImportError:  # As on Windows, which then has the fence alone.
    fcntl = None  # type: ignore[assignment]

_PRIVATE = re.compile(r"[0-9a-f]{32}")
_ATTEMPTS = 100  # Tries at removing a folder whose writer is still adding files to it.
_GROUP = group_file({})  # Zarr readers warn of a folder that is no group.
_held: "weakref.WeakSet[WriterLock]" = weakref.WeakSet()


class WriterLock:
    """Takes a store's file locks, and changes nothing. `take_over` then sets up the fence.

    Attributes:
        private: This writer's own folder, once it has taken over.
    """

    def __init__(self, store: Path) -> None:
        self._store, self._file = store, store / LOCK / METADATA
        self.private: Path | None = None
        self._descriptors: list[int] = []
        self._locked_file: int | None = None
        _held.add(self)
        try:
            # Writers of format 1 lock only the folder. Windows cannot open a folder.
            self._identity = os.fstat(self._lock(store, os.O_RDONLY)) if fcntl else store.stat()
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                # On NFS and Lustre, other machines see this file's lock.
                self._locked_file = self._lock(self._file, os.O_RDWR)
        except BaseException:
            self.release()
            raise

    def take_over(self) -> None:
        """From now on, no earlier writer can change the store."""
        self._file.parent.mkdir(exist_ok=True)
        if self._locked_file is None:
            self._locked_file = self._lock(self._file, os.O_RDWR | os.O_CREAT)
        with os.fdopen(self._locked_file, "r+b", closefd=False) as file:
            if file.read(len(_GROUP) + 1) != _GROUP:
                file.seek(0)
                file.write(_GROUP)
                file.truncate()
        # Create ours first: of two writers that start at once, at least one then sees the other.
        private = self.private = self._file.parent / uuid.uuid4().hex
        private.mkdir()
        try:
            (private / METADATA).write_bytes(_GROUP)
        finally:
            self.check()
        for other in private.parent.iterdir():
            if other != private and _PRIVATE.fullmatch(other.name):
                self._remove(other)

    def fence(self) -> Path:
        """Returns the private folder. Raises `StoreLocked` if the store was moved or removed."""
        assert self.private
        try:
            same_store = os.path.samestat(self._identity, self._store.stat())
        except OSError as error:
            if not is_gone(error):
                raise
            same_store = False
        if not same_store:
            raise StoreLocked(
                f"{self._store} was moved, removed or replaced while this buffer was writing to "
                "it, so the buffer has stopped. A store that was moved is whole up to its last "
                "commit: resume it at its new path."
            )
        return self.private

    def check(self) -> None:
        """Raises `StoreLocked` if the store is no longer ours."""
        if not self.fence().is_dir():
            raise StoreLocked(
                f"Another buffer has taken over {self._store}, or its files were removed, so this "
                "one has stopped. A store has one writer."
            )

    def release(self) -> None:
        if self.private and self._descriptors:
            shutil.rmtree(self.private, ignore_errors=True)
        for descriptor in self._descriptors if fcntl else ():
            # Closing is not enough while a child process that is just starting shares the lock.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        self.forget()

    def forget(self) -> None:
        """Closes the locked files. The OS drops a lock when no process has its file open."""
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _lock(self, path: Path, flags: int) -> int:
        self._descriptors.append(descriptor := os.open(path, flags | BINARY, 0o666))
        try:
            if fcntl:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._in_use() from None
        except OSError:
            pass  # This file system has no locks.
        return descriptor

    def _remove(self, private: Path) -> None:
        """Deletes another writer's folder. On NFS, that writer could still use a renamed one."""
        for _ in range(_ATTEMPTS):
            shutil.rmtree(private, ignore_errors=True)
            if not private.exists():
                return
        try:
            shutil.rmtree(private)
        except PermissionError:
            raise
        except OSError as error:
            raise self._in_use() from error

    def _in_use(self) -> StoreLocked:
        return StoreLocked(
            f"Another buffer is writing to {self._store}. Close it first, or read the store with "
            "stitcher.open."
        )


def is_gone(error: OSError) -> bool:
    """Whether an error says that a file or its folder is no longer there."""
    return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


def _forget_locks() -> None:
    """A forked worker shares its parent's locks, and would keep them after the parent died."""
    for lock in _held:
        lock.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_locks)

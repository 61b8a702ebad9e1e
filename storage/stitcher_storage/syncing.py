"""Makes files and folders survive a power cut, on each kind of system."""

import errno
import os

try:
    import fcntl
except ImportError:  # As on Windows.
    fcntl = None  # type: ignore[assignment]

BINARY = getattr(os, "O_BINARY", 0)  # Without it, Windows changes the line ends in any file.
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY)


def write_file(path: str, data: bytes, *, sync: bool) -> None:
    """Writes a file in as few system calls as possible, since each releases the GIL."""
    at_once = getattr(os, "O_SYNC", 0) if sync and not hasattr(fcntl, "F_FULLFSYNC") else 0
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | BINARY | at_once, 0o666)
    try:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(descriptor, rest) :]
        if sync and not at_once:
            _sync(descriptor)
    finally:
        os.close(descriptor)


def sync_path(path: str | os.PathLike[str]) -> None:
    """Makes a file's bytes, or a folder's entries, durable."""
    if fcntl is None and os.path.isdir(path):  # noqa: PTH112
        return  # Windows opens no folder, and syncs only a file that is open for writing.
    descriptor = os.open(path, os.O_RDWR if fcntl is None else os.O_RDONLY)
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


def _sync(descriptor: int) -> None:
    """Syncs with `F_FULLFSYNC` where it exists: macOS's `fsync` stops at the drive's cache."""
    if (full := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(descriptor, full)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # Network file systems refuse it.
                raise
    os.fsync(descriptor)

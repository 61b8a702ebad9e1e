"""The files of an array that the kernel may read directly, from Linux's page cache.

The kernel opens a file anew for each batch, and reads it only if it still has the stamp that was
checked here. TensorStore reads whatever is not cached, many chunks at a time. From a warm disk, a
batch of 256 Craftax rows takes five times as long that way.
"""

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple, Self

from stitcher_storage import kernel

_NOWAIT = getattr(os, "RWF_NOWAIT", 0)


def is_available(file: Path) -> bool:
    """Whether this file's file system can read without waiting, as ext4 can and tmpfs cannot."""
    if not _NOWAIT:
        return False
    try:
        with file.open("rb") as opened, contextlib.suppress(BlockingIOError):
            os.preadv(opened.fileno(), [bytearray(1)], 0, _NOWAIT)
    except (OSError, NotImplementedError):
        return False
    return True


class KnownFile(NamedTuple):
    """A file whose index has passed its checksum. That index stays in memory."""

    stamp: bytes
    for_kernel: kernel.Pointer


class KnownFiles(NamedTuple):
    """An immutable set of checked files, by shard number, which threads share."""

    files: Mapping[int, KnownFile] = {}
    for_kernel: kernel.Shards = kernel.NO_SHARDS

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy starts empty: the pointers are this process's."""
        return KnownFiles, ()

    @classmethod
    def of(cls, files: Mapping[int, KnownFile]) -> Self:
        numbers = sorted(files)
        return cls(files, kernel.Shards.of([files[i].for_kernel for i in numbers], numbers))

    def without(self, shards: Collection[int]) -> Self:
        kept = {i: file for i, file in self.files.items() if i not in shards}
        return self if len(kept) == len(self.files) else self.of(kept)

"""Takes chunks straight from Linux's page cache. TensorStore reads whatever is not there.

With TensorStore alone, a batch from a warm disk takes a third longer. No call here waits for a
disk to send data, so none lets go of the GIL, which a busy thread would then keep for 5 ms.
"""

import contextlib
import ctypes
import functools
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stitcher_storage.shard import ENTRY_BYTES, Part, index_bytes, is_intact
from stitcher_storage.stamp import STAMP_BYTES

_NOWAIT = getattr(os, "RWF_NOWAIT", 0)
_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_CLOEXEC", 0)
_ENTRY = struct.Struct("<QQ")
_MOST_BYTES = 2**17  # Of one read. For a longer chunk, TensorStore's overhead is slight.
_GAP_ENTRIES = 512  # Reading past so many entries of an index costs as much as another call.
_MOST_CHECKED = 2**16

_checked: dict[bytes, int] = {}  # Where each file's index began when it passed its checksum.


def is_available(file: Path) -> bool:
    """Whether this file's file system can read without waiting, as ext4 can and tmpfs cannot."""
    if not (_NOWAIT and hasattr(_libc(), "preadv2")):
        return False
    try:
        with file.open("rb") as opened, contextlib.suppress(BlockingIOError):
            os.preadv(opened.fileno(), [bytearray(1)], 0, _NOWAIT)
    except OSError:
        return False
    return True


class CacheReader:
    """Reads from a store's shards of `chunks` chunks. It is for one thread."""

    def __init__(self, store: object, chunks: int) -> None:
        self._store = os.fsencode(f"{store}/")
        self._libc, self._index_bytes = _libc(), index_bytes(chunks)
        self._memory: Any = (ctypes.c_char * _MOST_BYTES).from_buffer(
            np.empty(_MOST_BYTES, np.uint8).data
        )
        self._vector = (ctypes.c_size_t * 2)(ctypes.addressof(self._memory))

    def read(self, key: str, entries: Sequence[int]) -> Part | None:
        """A shard's chunks at these places, which ascend. One that is not at hand is empty."""
        path = self._store + key.encode()
        if (file := self._libc.open(path, _FLAGS)) < 0:
            return None
        try:
            index = self._libc.lseek(file, 0, os.SEEK_END) - self._index_bytes
            if not self._has_intact_index(file, path, index):
                return None
            ranges = [*self._look_up(file, index, entries), (index - STAMP_BYTES, STAMP_BYTES)]
            frames = self._read(file, ranges)
            return Part(stamp, frames) if (stamp := frames.pop()) else None
        finally:
            self._libc.close(file)

    def _has_intact_index(self, file: int, path: bytes, index: int) -> bool:
        if _checked.get(path) == index:
            return True
        if not is_intact(*self._read(file, [(index, self._index_bytes)])):
            return False
        if len(_checked) >= _MOST_CHECKED:
            _checked.clear()
        _checked[path] = index
        return True

    def _look_up(self, file: int, index: int, entries: Sequence[int]) -> list[tuple[int, int]]:
        """The offset and the length of each chunk, by the index that begins at `index`."""
        first, span = entries[0], entries[-1] + 1 - entries[0]
        if span > _GAP_ENTRIES * len(entries):
            found = self._read(file, [(index + i * ENTRY_BYTES, ENTRY_BYTES) for i in entries])
            return [_ENTRY.unpack(entry) if entry else (0, 0) for entry in found]
        (part,) = self._read(file, [(index + first * ENTRY_BYTES, span * ENTRY_BYTES)])
        if not part:
            return [(0, 0)] * len(entries)
        return [_ENTRY.unpack_from(part, (i - first) * ENTRY_BYTES) for i in entries]

    def _read(self, file: int, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """For each offset and length, all of those bytes or none."""
        read, vector, memory, found = self._libc.preadv2, self._vector, self._memory, []
        for offset, size in ranges:
            vector[1] = size
            fits = size <= _MOST_BYTES and 0 <= offset < 2**31
            whole = fits and read(file, vector, 1, offset, _NOWAIT) == size
            found.append(memory[:size] if whole else b"")
        return found


@functools.cache
def _libc() -> ctypes.PyDLL:
    libc, number = ctypes.PyDLL(None), ctypes.c_int
    if hasattr(libc, "preadv2"):
        libc.preadv2.argtypes = [number, ctypes.c_void_p, number, ctypes.c_long, number]
        libc.lseek.argtypes, libc.lseek.restype = [number, ctypes.c_long, number], ctypes.c_long
    return libc

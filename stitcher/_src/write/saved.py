"""Logs of NumPy arrays in a store, for the bulky part of what a checkpoint saves.

A log is an ordinary array of bytes, so it has the store's checksums and commits. A record begins
at a row. It is a series of `.npy` files: the names of its arrays, then each array.
"""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from numpy.lib import format as npy

from stitcher._src.base.arrays import HostArray, NamedArrays
from stitcher._src.index.names import SAVED
from stitcher_storage import Array, DamagedStore, Layout, Store, floor_pow2

_ROW_BYTES = 2**14
_ROWS_AT_ONCE = 2**10  # It bounds the memory of writing and of reading.
# Each commit rewrites the open shard, and a replaced log is freed a shard at a time.
_SHARDS, _FEWEST_SHARD_ROWS, _MOST_SHARD_ROWS = 16, 4, 2**10


class Log:
    """The records in the array `saved/<name>`. Only the store's writer may change them."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, SAVED + name

    @property
    def nbytes(self) -> int:
        """The size of the records before compression."""
        array = self._store.arrays.get(self._name)
        return (array.stop - array.start) * _ROW_BYTES if array else 0

    def read(self) -> Iterator[NamedArrays]:
        """The records, oldest first. It raises `DamagedStore` at one that is not intact."""
        if not self.nbytes:
            return
        file = _Reading(self._store.arrays[self._name])
        while not file.is_at_end:
            try:
                names = npy.read_array(file, allow_pickle=False).tolist()
                record = {name: npy.read_array(file, allow_pickle=False) for name in names}
            except (TypeError, ValueError) as error:
                raise DamagedStore(f"{self._name} holds no valid record: {error}") from error
            file.end_row()
            yield record

    def append(self, record: Mapping[str, HostArray]) -> None:
        """Adds a record to a log that `replace` has begun."""
        file = _Writing(self._store, self._name)
        for array in (np.array(list(record), str), *record.values()):
            npy.write_array(file, array, allow_pickle=False)
        file.end_row()

    def replace(self, records: Iterable[Mapping[str, HostArray]], expected_bytes: int) -> None:
        """Evicts all records, and appends these. The first to be written creates the array."""
        if array := self._store.arrays.get(self._name):
            self._store.evict({self._name: array.stop})
        for record in records:
            if self._name not in self._store.arrays:
                self._store.add_array(self._name, _layout(expected_bytes))
            self.append(record)


def _layout(expected_bytes: int) -> Layout:
    rows = floor_pow2(expected_bytes // (_SHARDS * _ROW_BYTES))
    return Layout(
        ("block",),
        "uint8",
        (_ROW_BYTES,),
        lanes=1,
        chunk_rows=1,
        chunk_lanes=1,
        shard_rows=min(max(rows, _FEWEST_SHARD_ROWS), _MOST_SHARD_ROWS),
        shard_lanes=1,
        zstd_level=1,
    )


class _Writing:
    """The end of a log, as a file."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name, self._pending = store, name, b""

    def write(self, data: bytes) -> None:
        self._pending += data
        if len(self._pending) >= _ROWS_AT_ONCE * _ROW_BYTES:
            self._append_whole_rows()

    def end_row(self) -> None:
        self._pending += bytes(-len(self._pending) % _ROW_BYTES)
        self._append_whole_rows()

    def _append_whole_rows(self) -> None:
        size = len(self._pending) - len(self._pending) % _ROW_BYTES
        rows = np.frombuffer(self._pending, np.uint8, size).reshape(-1, _ROW_BYTES)
        self._store.append({self._name: [rows]})
        self._pending = self._pending[size:]


class _Reading:
    """A log from its start, as a file. A read may give fewer bytes than were asked for."""

    def __init__(self, array: Array) -> None:
        self._array, self._next_row = array, array.start
        self._unread = np.zeros(0, np.uint8)

    @property
    def is_at_end(self) -> bool:
        return not len(self._unread) and self._next_row == self._array.stop

    def read(self, size: int = _ROW_BYTES, /) -> bytes:
        if not len(self._unread) and not self.is_at_end:
            stop = min(self._next_row + _ROWS_AT_ONCE, self._array.stop)
            self._unread = self._array.read_range(self._next_row, stop).ravel()
            self._next_row = stop
        data, self._unread = self._unread[:size], self._unread[size:]
        return data.tobytes()

    def end_row(self) -> None:
        self._unread = self._unread[len(self._unread) % _ROW_BYTES :]

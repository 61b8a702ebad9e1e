"""An array in a file, which is read from its first row to its last, a block at a time."""

import errno
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stitcher._src.base.arrays import DType, HostArray, PyTree

BLOCK_BYTES = 2**20
MAX_BLOCK_BYTES = 2**28
MAX_BLOCK_CHUNKS = 256  # Along the rows. Zarr holds over 2 kB for each chunk of a read.


@dataclass(frozen=True)
class Column:
    """An array of which nothing has been read yet.

    Attributes:
        blocks: Starts a new pass over its rows.
        problem: Why it cannot be read, if it cannot. This is reported only if the array is needed.
    """

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: DType
    blocks: Callable[[], Iterator[HostArray]]
    problem: str | None = None

    @property
    def has_numbers(self) -> bool:
        return bool(self.dtype.kind in "biufc" or jnp.issubdtype(self.dtype, jnp.number))

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.name} {self.dtype.name}{list(self.shape)}"


def block_rows(row_bytes: int) -> int:
    return max(1, BLOCK_BYTES // max(1, row_bytes))


def chunked_rows(shape: Sequence[int], chunks: Sequence[int] | None, dtype: DType) -> int:
    """Returns the rows per block: whole chunks, each decoded once, unless they are too large."""
    row_bytes = max(1, math.prod(shape[1:]) * dtype.itemsize)
    if not chunks:
        return block_rows(row_bytes)
    limit = max(MAX_BLOCK_BYTES, math.prod(chunks) * dtype.itemsize, row_bytes) // row_bytes
    count = min(MAX_BLOCK_CHUNKS, max(1, block_rows(row_bytes) // chunks[0]))
    return min(limit, count * chunks[0])


def sliced(path: Path, name: str, array: Any) -> Column:
    """The column of an array of NumPy, h5py or Zarr."""

    def blocks() -> Iterator[HostArray]:
        if not array.shape:
            return iter([np.atleast_1d(array[()])])
        size = chunked_rows(array.shape, getattr(array, "chunks", None), array.dtype)
        return (array[start : start + size] for start in range(0, array.shape[0], size))

    return Column(path, name, array.shape or (), array.dtype, blocks)


def joined(parts: Sequence[Column], like: Column) -> Column:
    """Concatenates the rows of several columns, with the name and dtype of `like`."""
    shape = (sum(part.shape[0] for part in parts), *like.shape[1:])
    return replace(like, shape=shape, blocks=lambda: (x for part in parts for x in part.blocks()))


@contextmanager
def parsing(what: object) -> Iterator[None]:
    """Turns the many errors that parsers and codecs raise for bad bytes into one `ValueError`."""
    try:
        yield
    except Exception as error:
        full = isinstance(error, OSError) and error.errno == errno.ENOSPC
        if full or isinstance(error, MemoryError | PermissionError | ImportError):
            raise
        cause = str(error).partition(" [source")[0] or type(error).__name__
        raise ValueError(
            f"{what} cannot be read ({cause}). If it is damaged or cut short, copy or download it "
            "again."
        ) from error


class _Cursor:
    def __init__(self, column: Column) -> None:
        self.column, self._blocks = column, column.blocks()
        self._block: HostArray = np.empty(0)

    def take(self, count: int) -> HostArray:
        column, done = self.column, 0
        rows = np.empty((count, *column.shape[1:]), column.dtype.newbyteorder("="))
        while done < count:
            if not len(self._block):
                self._block = np.empty(0)  # Frees the last block before the next is read.
                with parsing(f"{column.name} in {column.path}"):
                    self._block = next(self._blocks)
            size = min(count - done, len(self._block))
            rows[done : done + size] = self._block[:size].reshape(size, *rows.shape[1:])
            self._block, done = self._block[size:], done + size
        return rows


class Rows:
    """One pass over a tree of columns."""

    def __init__(self, columns: PyTree) -> None:
        leaves, self._structure = jax.tree.flatten(columns)
        self._cursors = [_Cursor(column) for column in leaves]

    def take(self, count: int) -> PyTree:
        """The next rows, as new arrays in C order and the native byte order."""
        return jax.tree.unflatten(self._structure, [x.take(count) for x in self._cursors])

    def skip(self, count: int) -> None:
        for cursor in self._cursors:
            size = block_rows(cursor.column.row_bytes)
            for start in range(0, count, size):
                cursor.take(min(size, count - start))


def in_blocks(columns: PyTree) -> Iterator[tuple[int, PyTree]]:
    """Yields `(first row, block)` over a tree of columns of equal length."""
    leaves, rows = jax.tree.leaves(columns), Rows(columns)
    total, size = leaves[0].shape[0], block_rows(max(16, sum(x.row_bytes for x in leaves)))
    for start in range(0, total, size):
        yield start, rows.take(min(size, total - start))


def whole(columns: PyTree) -> PyTree:
    return jax.tree.map(lambda column: _Cursor(column).take(column.shape[0]), columns)

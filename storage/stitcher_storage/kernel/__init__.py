"""The compiled kernel, which encodes LZ4 chunks and gathers single rows out of them.

Only this module passes it pointers. All but brief calls release the GIL.
"""

import ctypes
import struct
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stitcher_storage import parallel
from stitcher_storage.kernel import library
from stitcher_storage.layout import MAX_ROWS, Ints, Layout, Mask

FRAME_BYTES, SLACK = 28, 64  # As in kernel.h.
OUTSIDE = 4  # The reason that `gather` gives for skipping a row that the array does not have.

_ALIGNMENT = 64  # JAX's CPU back end uses memory with this alignment without a copy.
_LAYOUT, _SHARD, _ROWS, _READ = (struct.Struct(f"{words}q") for words in (7, 7, 7, 8))
# The cost of a row, in units of decoded bytes: finding its chunk, and reading that from a file.
_ROW_WORK, _FILE_WORK = 2**11, 2**15
_THREAD_WORK = 2**21  # About 0.2 ms. For less, starting a thread gains nothing.
# About 1 ms. A shorter call holds the GIL, which saves a batch 10 ms beside a busy Python thread.
_BRIEF_WORK = 2**24

_lib, _brief = library.load(), library.load(ctypes.PyDLL)


class Pointer(NamedTuple):
    """The bytes of some C structs, and the objects that they point into, which must stay alive."""

    data: bytes
    targets: object


class Shards(NamedTuple):
    """A C array of shards, in rising order."""

    table: NDArray[np.int64]
    address: int
    targets: object

    @classmethod
    def of(cls, shards: Sequence[Pointer], numbers: Sequence[int]) -> Self:
        data = bytearray().join([shard.data for shard in shards])
        table = np.frombuffer(data, np.int64).reshape(len(shards), _SHARD.size // 8)
        table[:, 0] = numbers
        return cls(table, _address(table), shards)


NO_SHARDS = Shards(np.zeros((0, 0), np.int64), 0, None)


class Read(NamedTuple):
    """`out = array[rows, lanes]`, with zeros outside the mask `where`.

    Attributes:
        array: The array, from `describe_array`.
        files: Those of the array's files that the kernel may read.
        out: The result, C-ordered, with one row for each of `rows`.
    """

    layout: Layout
    array: Pointer
    files: Shards
    rows: Ints
    lanes: Ints | None
    where: Mask | None
    out: NDArray[Any]


def describe_shard(index: memoryview, size: int, body: memoryview) -> Pointer:
    """Describes a shard in memory, whose chunks are the first `size` bytes of `body`."""
    return Pointer(
        _SHARD.pack(0, 0, MAX_ROWS, _address(index), size, _address(body), 0), (index, body)
    )


def describe_file(path: bytes, index: bytes, size: int, stamp: bytes, real: range) -> Pointer:
    """Describes a shard's file, which is read only if `stamp` follows `size` bytes of chunks."""
    path += b"\0"
    places = _address(index), size, _address(stamp), _address(path)
    return Pointer(_SHARD.pack(0, real.start, real.stop, *places), (path, index, stamp))


def describe_array(
    layout: Layout, rows: range, memory_start: int, shards: Shards, tail: NDArray[Any]
) -> Pointer:
    """Describes an array whose rows from `memory_start` on are in `shards`, and then in `tail`."""
    tail = np.ascontiguousarray(tail)
    bounds = rows.start, memory_start, rows.stop - len(tail), rows.stop
    places = _ROWS.pack(*bounds, _address(tail), shards.address, len(shards.table))
    return Pointer(_layout(layout) + places, (shards, tail))


def empty_rows(layout: Layout, count: int) -> NDArray[Any]:
    """Allocates `count` rows, aligned so that JAX can use them without a copy."""
    return aligned((count, *layout.row_shape), layout.dtype, count * layout.row_bytes)


def aligned(shape: tuple[int, ...], dtype: str, nbytes: int) -> NDArray[Any]:
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def gather(reads: Sequence[Read]) -> list[NDArray[np.uint8]] | None:
    """Does all these reads in one call, on as many cores as the work justifies.

    Returns:
        `None` if every row was read. Otherwise, for each read, why each row was skipped, or 0.
    """
    counts = [len(read.rows) for read in reads]
    left = np.zeros(sum(counts), np.uint8)
    structs, held, left_at = list[bytes](), [], _address(left)
    for (layout, array, files, rows, lanes, where, out), count in zip(reads, counts, strict=True):
        assert out.flags.c_contiguous
        assert out.nbytes == count * layout.row_bytes
        held.append([_column(rows, count), _column(lanes, count), _column(where, count, np.bool_)])
        places = *map(_address, held[-1]), _address(out), left_at
        structs += array.data, _READ.pack(files.address, len(files.table), count, *places)
        left_at += count

    work = sum(map(_work, reads))
    threads = min(work // _THREAD_WORK, parallel.cores(), max(counts)) or 1
    room = _brief.gather_scratch(max(counts), max(read.layout.chunk_bytes for read in reads))
    scratch = np.empty(threads * room, np.uint8)
    is_brief = work <= _BRIEF_WORK and not any(len(read.files.table) for read in reads)
    lib = _brief if is_brief else _lib
    if lib.gather(b"".join(structs), len(reads), threads, _address(scratch), room):
        return np.split(left, np.cumsum(counts)[:-1])
    return None


def fetch(files: Shards, shards: Ints, entries: Ints) -> list[memoryview]:
    """Reads these chunks from files, in any codec. One that is not in the page cache is empty."""
    chunks, sizes = np.stack([shards, entries], -1, dtype=np.int64), np.empty(len(shards), np.int64)
    ask = partial(_lib.fetch, files.address, len(files.table), _address(chunks), len(chunks))
    ask(_address(sizes), None, 0)
    out = np.empty(sizes.sum(), np.uint8)
    ask(_address(sizes), _address(out), len(out))
    return _split(out, np.cumsum(sizes))


def encode(layout: Layout, rows: Sequence[NDArray[Any]], columns: slice) -> list[memoryview]:
    """Compresses these columns of chunks, in C order. The pieces of `rows` have all lanes."""
    step_bytes = layout.lanes * layout.row_bytes
    rows = [np.ascontiguousarray(piece) for piece in rows]
    assert all(piece.nbytes == len(piece) * step_bytes for piece in rows)
    assert (columns.stop - 1) * layout.chunk_lanes < layout.lanes
    steps = np.concatenate([_address(x) + step_bytes * np.arange(len(x)) for x in rows])
    down, wide = len(steps) // layout.chunk_rows, columns.stop - columns.start
    ends = np.empty(down * wide, np.int64)
    out = np.empty(len(ends) * (layout.chunk_bytes + FRAME_BYTES), np.uint8)
    scratch = np.empty(_brief.encode_scratch(_layout(layout)), np.uint8)
    places = map(_address, (out, ends, scratch))
    _lib.encode(_layout(layout), _address(steps), down, columns.start, wide, *places)
    return _split(out[: ends[-1]].copy(), ends)  # The copy frees the unused room.


def decode(layout: Layout, frames: Sequence[bytes | memoryview], out: NDArray[np.uint8]) -> bool:
    """Checks chunks and decodes them into `out`, in order. Returns `False` at a damaged one."""
    assert out.flags.c_contiguous
    assert len(out) >= len(frames) * layout.chunk_bytes + SLACK
    sizes = np.fromiter(map(len, frames), np.int64, len(frames))
    arguments = b"".join(frames), _address(sizes), len(frames), _address(out)
    return bool(_lib.decode(_layout(layout), *arguments))


def _work(read: Read) -> int:
    finding = _FILE_WORK if len(read.files.table) else _ROW_WORK
    return len(read.rows) * (finding + read.layout.chunk_bytes // 2)


def _layout(x: Layout) -> bytes:
    sizes = x.chunk_rows, x.chunk_lanes, x.shard_rows, x.shard_lanes
    return _LAYOUT.pack(x.row_bytes, x.lanes, *sizes, x.planes)


def _column(values: NDArray[Any] | None, count: int, dtype: type = np.int64) -> NDArray[Any] | None:
    if values is None:
        return None
    assert values.shape == (count,)
    return np.ascontiguousarray(values, dtype)


def _address(x: NDArray[Any] | bytes | memoryview | None) -> int:
    if x is None:
        return 0
    return (x if isinstance(x, np.ndarray) else np.frombuffer(x, np.uint8)).ctypes.data


def _split(data: NDArray[np.uint8], ends: Ints) -> list[memoryview]:
    view = data.data
    return [view[start:stop] for start, stop in pairwise([0, *ends.tolist()])]

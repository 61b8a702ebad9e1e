"""An immutable array that grows by returning a new one, so that readers need no lock."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stitcher_storage import decoding, encoding, kernel
from stitcher_storage.errors import DamagedStore
from stitcher_storage.files import ShardFiles
from stitcher_storage.gathering import gather
from stitcher_storage.layout import Ints, Layout, Mask
from stitcher_storage.parallel import run_all, run_waiting
from stitcher_storage.pieces import Pieces, cut
from stitcher_storage.shard import Shard, footer_bytes
from stitcher_storage.stamp import Stamp


@dataclass(frozen=True, eq=False)
class Array:
    """The rows `start:stop` of a Zarr array. From old to new: in `files`, `shards` and `tail`.

    Attributes:
        files: The shards on disk, for the blocks before `resident`. `None` in RAM.
        file_sizes: The sizes of those shards, where a writer has counted them.
        resident: The first block that is in memory.
        shards: The compressed chunks from that block on, in the order of `Layout.keys`.
        tail: The last rows, raw, which do not fill a chunk yet.
        encoded_tail: The same rows as padded chunks, once `settled` has made them.
        first_real: Earlier rows in `shards` may be padding: they were evicted before it was opened.
    """

    layout: Layout
    start: int
    stop: int
    tail: NDArray[Any]
    files: ShardFiles | None = None
    file_sizes: tuple[int, ...] = ()
    resident: int = 0
    shards: tuple[Shard, ...] = ()
    encoded_tail: tuple[Shard, ...] = ()
    first_real: int = 0

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "for_kernel"}

    @classmethod
    def empty(cls, layout: Layout, files: ShardFiles | None = None) -> Self:
        return cls(
            layout, 0, 0, np.zeros((0, layout.lanes, *layout.row_shape), layout.dtype), files
        )

    @classmethod
    def on_disk(cls, files: ShardFiles, start: int, stop: int) -> Self:
        """Returns a read-only array, which keeps no rows in memory."""
        resident = files.layout.blocks(start, stop).stop
        return replace(cls.empty(files.layout, files), start=start, stop=stop, resident=resident)

    def reopened(self, keep_from: int) -> Self:
        """Returns this on-disk array with its last, open block in memory, so that it can grow.

        Args:
            keep_from: The first row that the block must keep. It may be one that is evicted.
        """
        assert self.files
        layout = self.layout
        resident = self.stop // layout.shard_rows
        real = max(resident * layout.shard_rows, keep_from)
        first = real - real % layout.chunk_rows
        rows = np.zeros((self.stop - first, layout.lanes, *layout.row_shape), layout.dtype)
        if real < self.stop:
            rows[real - first :] = self.files.read_range(real, self.stop)
        return replace(self, stop=first, resident=resident, first_real=real).append([rows])

    def in_ram(self) -> Self:
        """A copy of this array on disk that holds all its rows in memory, and can grow."""
        assert self.files
        copy, rows = self.reopened(self.start), range(self.start, self.stop)
        first, across = self.start // self.layout.shard_rows, self.layout.shards_across
        full = range(first * across, copy.resident * across)
        shards = (*run_waiting([partial(self.files.load, i, rows) for i in full]), *copy.shards)
        return replace(copy, files=None, resident=first, shards=shards, first_real=self.start)

    def append(self, pieces: Pieces) -> Self:
        """Returns the array with more rows. It keeps no reference to the C-ordered `pieces`."""
        layout = self.layout
        pieces = [p.reshape(len(p), layout.lanes, *layout.row_shape) for p in pieces if len(p)]
        if not pieces:
            return self
        first, stop = self.stop - len(self.tail), self.stop + sum(map(len, pieces))
        pieces, filled = [self.tail, *pieces], stop - stop % layout.chunk_rows - first
        shards = self.shards
        if full := cut(pieces, 0, filled):
            new = encoding.encode(layout, first, full)
            done = (first // layout.shard_rows - self.resident) * layout.shards_across
            for column, shard in enumerate(shards[done:]):
                new[column] = shard.extended(new[column])
            whole = (stop // layout.shard_rows - first // layout.shard_rows) * layout.shards_across
            shards = (*shards[:done], *(shard.sealed() for shard in new[:whole]), *new[whole:])
        tail = np.concatenate([self.tail[:0], *cut(pieces, filled, stop - first)])
        return replace(self, stop=stop, shards=shards, tail=tail, encoded_tail=())

    def drop_before(self, start: int) -> Self:
        """Returns the array without the rows before `start`, or the shards that held only those."""
        if start <= self.start:
            return self
        block, across = start // self.layout.shard_rows, self.layout.shards_across
        resident = max(block, self.resident)
        if self.files and block > self.start // self.layout.shard_rows:
            self.files.forget(range(block))
        return replace(
            self,
            start=start,
            file_sizes=self.file_sizes[len(self.file_sizes) - (resident - block) * across :],
            resident=resident,
            shards=self.shards[(resident - self.resident) * across :],
        )

    def spill(self, name: str, writer: str) -> tuple[Self, dict[str, bytes]]:
        """Returns the array without its full shards in memory, and the files to write for them."""
        full = self.stop // self.layout.shard_rows
        if full == self.resident:
            return self, {}
        files = dict(self.resident_files(name, writer, range(self.resident, full)))
        sizes = (*self.file_sizes, *map(len, files.values()))
        rest = self.shards[len(files) :]
        return replace(self, file_sizes=sizes, resident=full, shards=rest), files

    def settled(self) -> Self:
        """Returns the array with `encoded_tail` filled in."""
        if self.encoded_tail or not len(self.tail):
            return self
        missing = self.layout.chunk_rows - len(self.tail)
        padding = np.zeros((missing, *self.tail.shape[1:]), self.tail.dtype)
        shards = encoding.encode(self.layout, self.stop - len(self.tail), [self.tail, padding])
        return replace(self, encoded_tail=tuple(shards))

    def resident_files(
        self, name: str, writer: str, blocks: range | None = None
    ) -> Iterator[tuple[str, bytes]]:
        """The key and the stamped bytes of each shard in memory, or in some blocks of those."""
        layout, across = self.layout, self.layout.shards_across
        held = range(self.resident, layout.blocks(0, self.stop).stop)
        for block in held if blocks is None else blocks:
            start, stop = block * layout.shard_rows, (block + 1) * layout.shard_rows
            stamp = Stamp(writer, max(start, self.first_real), min(stop, self.stop))
            tails = self.settled().encoded_tail if stop > self.stop else ()
            for column in range(across):
                key, i = f"{name}/{layout.key(block, column)}", (block - held[0]) * across + column
                shard = self.shards[i] if i < len(self.shards) else Shard.empty(layout.shard_chunks)
                yield key, shard.to_file(stamp.to_bytes(key), then=tails[column] if tails else None)

    @cached_property
    def nbytes(self) -> int:
        """The bytes held: shards, their indexes and the raw tail."""
        layout = self.layout
        resident = (layout.blocks(0, self.stop).stop - self.resident) * layout.shards_across
        chunks = sum(shard.size for shard in self.shards) + self.tail.nbytes
        return sum(self.file_sizes) + chunks + resident * footer_bytes(layout.shard_chunks)

    @property
    def stored_bytes(self) -> int:
        """`nbytes`, but with the tail at its encoded size where that is known and smaller."""
        encoded = sum(shard.size for shard in self.encoded_tail) or self.tail.nbytes
        return self.nbytes - max(0, self.tail.nbytes - encoded)

    def read_range(self, start: int, stop: int) -> NDArray[Any]:
        """The rows `start:stop` of all lanes, as `[rows, lanes, *row_shape]`."""
        layout = self.layout
        if self.files and self.start <= start < stop <= min(self.stop, self._filed_stop):
            return self.files.read_range(start, stop)
        cells = np.divmod(np.arange(start * layout.lanes, stop * layout.lanes), layout.lanes)
        return self.read(*cells).reshape(-1, layout.lanes, *layout.row_shape)

    def read(
        self, rows: Ints, lanes: Ints | None = None, where: Mask | None = None
    ) -> NDArray[Any]:
        """Gathers `array[rows, lanes]` into a new array, with zeros outside the mask `where`.

        Raises:
            IndexError: A row is not in `start:stop`.
            Evicted: The writer has deleted a row's file since this `Array` was made.
            DamagedStore: A row cannot be read intact.
        """
        return read_all([Cells(self, rows, lanes, where)])[0]

    @cached_property
    def for_kernel(self) -> kernel.Pointer:
        layout, first = self.layout, self.resident * self.layout.shards_across
        numbers = range(first, first + len(self.shards))
        shards = kernel.Shards.of([shard.for_kernel for shard in self.shards], numbers)
        rows = range(self.start, self.stop)
        return kernel.describe_array(layout, rows, self._filed_stop, shards, self.tail)

    def _read_zstd(self, rows: Ints, lanes: Ints | None, where: Mask | None) -> NDArray[Any]:
        layout, lanes = self.layout, np.zeros_like(rows) if lanes is None else lanes
        wanted = rows if where is None else rows[where]
        if not len(wanted):
            return np.zeros((len(rows), *layout.row_shape), layout.dtype)
        low, high = int(wanted.min()), int(wanted.max())
        if low < self.start or high >= self.stop:
            raise self._lacks(wanted)
        if len(wanted) < len(rows):
            rows = np.where(np.asarray(where), rows, -1)

        tail_start, filed_stop = self.stop - len(self.tail), self._filed_stop
        if self.files and low >= 0 and high < filed_stop and len(wanted) == len(rows):
            return self.files.read(rows, lanes)
        out = gather(layout, rows, lanes, self._frames)
        if high >= tail_start:
            (at,) = np.nonzero(rows >= tail_start)
            out[at] = self.tail[rows[at] - tail_start, lanes[at]]
        if self.files and low < filed_stop:
            (at,) = np.nonzero((rows >= 0) & (rows < filed_stop))
            out[at] = self.files.read(rows[at], lanes[at])
        return out

    def _read_left(self, read: kernel.Read, reasons: NDArray[np.uint8]) -> None:
        """Reads the rows that the kernel skipped, or raises the reason that they cannot be read."""
        at = np.flatnonzero(reasons)
        rows, lanes = read.rows[at], np.zeros_like(at) if read.lanes is None else read.lanes[at]
        if (reasons == kernel.OUTSIDE).any():
            raise self._lacks(rows)
        if not self.files or rows.max() >= self._filed_stop:
            raise DamagedStore("a chunk in memory cannot be decoded")
        read.out[at] = self.files.read(rows, lanes)

    def _lacks(self, rows: Ints) -> IndexError:
        return IndexError(
            f"rows {rows.min()} to {rows.max()} are not all in {self.start}:{self.stop}"
        )

    @property
    def _filed_stop(self) -> int:
        return self.resident * self.layout.shard_rows

    def _frames(self, chunks: Ints) -> decoding.Frames:
        """The bytes of zstd chunks. Those that are not in the shards in memory are zeros."""
        layout, shards = self.layout, self.shards
        wide = layout.chunks_wide
        chunks = chunks - self._filed_stop // layout.chunk_rows * wide
        held = (self.stop - len(self.tail) - self._filed_stop) // layout.chunk_rows * wide
        which, entry = layout.find_chunks(chunks)
        zeros = decoding.zero_frame(layout.chunk_bytes)
        return [
            (shard := shards[i]).body[(at := shard.index[2 * j]) : at + shard.index[2 * j + 1]]
            if 0 <= chunk < held
            else zeros
            for chunk, i, j in zip(chunks.tolist(), which.tolist(), entry.tolist(), strict=True)
        ]


class Cells(NamedTuple):
    """The arguments of one `Array.read`."""

    array: Array
    rows: Ints
    lanes: Ints | None = None
    where: Mask | None = None


def read_all(wanted: Sequence[Cells]) -> list[NDArray[Any]]:
    """`Array.read` for each. One call of the kernel serves all the arrays in LZ4."""
    reads, jobs, nbytes = dict[int, kernel.Read](), [], 0
    for i, (array, rows, lanes, where) in enumerate(wanted):
        layout = array.layout
        if layout.codec == "lz4":
            files = array.files.for_kernel if array.files else kernel.NO_SHARDS
            out = kernel.empty_rows(layout, len(rows))
            reads[i] = kernel.Read(layout, array.for_kernel, files, rows, lanes, where, out)
        else:
            jobs.append(partial(array._read_zstd, rows, lanes, where))
            nbytes = max(nbytes, len(rows) * layout.chunk_bytes)
    if reads and (left := kernel.gather(list(reads.values()))):
        for (i, read), reasons in zip(reads.items(), left, strict=True):
            if reasons.any():
                wanted[i].array._read_left(read, reasons)
    from_zstd = iter(run_all(jobs, nbytes=nbytes) if jobs else ())
    return [reads[i].out if i in reads else next(from_zstd) for i in range(len(wanted))]

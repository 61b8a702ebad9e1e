"""An append-only array as an immutable value: whoever holds one can read it with no lock."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stitcher_storage import decoding, encoding
from stitcher_storage.files import ShardFiles
from stitcher_storage.gathering import gather
from stitcher_storage.layout import Ints, Layout
from stitcher_storage.pieces import Pieces, cut, join
from stitcher_storage.shard import Shard, index_bytes

_COPY_BYTES = 2**25  # Of raw rows at once.


@dataclass(frozen=True, eq=False)
class Array:
    """The rows `start:stop` of a Zarr array. From old to new, they lie in three places.

    Attributes:
        files: The shards on disk, for the blocks before `resident`. `None` in RAM.
        file_sizes: The sizes of those shards, where a writer has counted them.
        resident: The first block that is in memory.
        shards: The compressed chunks from that block on, in the order of `Layout.keys`.
        tail: The last rows, raw, which do not fill a chunk yet.
        encoded_tail: The same rows as padded chunks, once `settled` has made them.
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

    @classmethod
    def empty(cls, layout: Layout, files: ShardFiles | None = None) -> Self:
        return cls(
            layout, 0, 0, np.zeros((0, layout.lanes, *layout.row_shape), layout.dtype), files
        )

    @classmethod
    def on_disk(cls, files: ShardFiles, start: int, stop: int) -> Self:
        """An array for reading alone, which keeps nothing in memory."""
        resident = files.layout.blocks(start, stop).stop
        return replace(cls.empty(files.layout, files), start=start, stop=stop, resident=resident)

    def reopened(self, file_sizes: Sequence[int]) -> Self:
        """This array on disk with its last, open block in memory, so that it can grow."""
        layout = self.layout
        resident = self.stop // layout.shard_rows
        first = max(resident * layout.shard_rows, self.start - self.start % layout.chunk_rows)
        held = np.arange(max(first, self.start), self.stop)
        rows = np.zeros((self.stop - first, layout.lanes, *layout.row_shape), layout.dtype)
        if len(held):
            rows[-len(held) :] = self.read_range(held[0], self.stop)
        closed = replace(self, stop=first, resident=resident, file_sizes=tuple(file_sizes))
        return closed.append([rows])

    def in_ram(self) -> "Array":
        """A copy that holds all its rows in memory, and can grow."""
        layout = self.layout
        block = self.start // layout.shard_rows
        copy = replace(
            Array.empty(layout), start=self.start, stop=block * layout.shard_rows, resident=block
        )
        step = max(1, _COPY_BYTES // (layout.lanes * layout.row_bytes))
        while copy.stop < self.start:  # The evicted part of the first shard.
            shape = (min(step, self.start - copy.stop), layout.lanes, *layout.row_shape)
            copy = copy.append([np.zeros(shape, layout.dtype)])
        while copy.stop < self.stop:
            rows = self.read_range(copy.stop, min(copy.stop + step, self.stop))
            copy = copy.append([np.ascontiguousarray(rows)])
        return copy

    def append(self, pieces: Pieces) -> Self:
        """This array with more rows. It keeps no reference to the C-ordered `pieces`."""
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
        tail = join([self.tail[:0], *cut(pieces, filled, stop - first)])
        return replace(self, stop=stop, shards=shards, tail=tail, encoded_tail=())

    def drop_before(self, start: int) -> Self:
        """This array without the rows before `start`, or the shards that held only those."""
        if start <= self.start:
            return self
        block, across = start // self.layout.shard_rows, self.layout.shards_across
        resident = max(block, self.resident)
        return replace(
            self,
            start=start,
            file_sizes=self.file_sizes[len(self.file_sizes) - (resident - block) * across :],
            resident=resident,
            shards=self.shards[(resident - self.resident) * across :],
        )

    def spill(self) -> tuple[Self, dict[str, bytes]]:
        """This array without its full shards in memory, and the files to write in their place."""
        blocks = range(self.resident, self.stop // self.layout.shard_rows)
        files = {
            k: s.to_file() for k, s in zip(self.layout.keys(blocks), self.shards, strict=False)
        }
        if not files:
            return self, files
        sizes = (*self.file_sizes, *map(len, files.values()))
        rest = self.shards[len(files) :]
        return replace(self, file_sizes=sizes, resident=blocks.stop, shards=rest), files

    def settled(self) -> Self:
        """This array with its tail encoded as well."""
        if self.encoded_tail or not len(self.tail):
            return self
        missing = self.layout.chunk_rows - len(self.tail)
        padding = np.zeros((missing, *self.tail.shape[1:]), self.tail.dtype)
        shards = encoding.encode(self.layout, self.stop - len(self.tail), [self.tail, padding])
        return replace(self, encoded_tail=tuple(shards))

    def resident_files(self) -> Iterator[tuple[str, bytes]]:
        """The name and the bytes of every shard in memory, with the tail."""
        keys = self.layout.keys(range(self.resident, self.layout.blocks(0, self.stop).stop))
        tails = self.settled().encoded_tail
        tail_of = dict(zip(keys[len(keys) - len(tails) :], tails, strict=True))
        for i, key in enumerate(keys):
            shard = (
                self.shards[i] if i < len(self.shards) else Shard.empty(self.layout.shard_chunks)
            )
            yield key, shard.to_file(then=tail_of.get(key))

    @cached_property
    def nbytes(self) -> int:
        """The bytes held: shards, their indexes and the raw tail."""
        layout = self.layout
        resident = (layout.blocks(0, self.stop).stop - self.resident) * layout.shards_across
        chunks = sum(shard.size for shard in self.shards) + self.tail.nbytes
        return sum(self.file_sizes) + chunks + resident * index_bytes(layout.shard_chunks)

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
        self, rows: Ints, lanes: Ints | None = None, where: NDArray[np.bool_] | None = None
    ) -> NDArray[Any]:
        """Gathers `array[rows, lanes]` into a new array, with zeros outside the mask `where`.

        Raises:
            IndexError: A row is not in `start:stop`.
            Evicted: The writer has deleted a row's file since this value was made.
            DamagedStore: A row cannot be read intact.
        """
        layout, lanes = self.layout, np.zeros_like(rows) if lanes is None else lanes
        wanted = rows if where is None else rows[where]
        if not len(wanted):
            return np.zeros((len(rows), *layout.row_shape), layout.dtype)
        low, high = int(wanted.min()), int(wanted.max())
        if low < self.start or high >= self.stop:
            raise IndexError(f"rows {low} to {high} are not all in {self.start}:{self.stop}")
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

    @property
    def _filed_stop(self) -> int:
        return self.resident * self.layout.shard_rows

    def _frames(self, chunks: Ints) -> list[bytes | bytearray]:
        """The compressed bytes of chunks. Those that are not in the shards in memory are zeros."""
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

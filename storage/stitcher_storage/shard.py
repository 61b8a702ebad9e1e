"""One Zarr shard in memory: compressed chunks, and the index that finds them."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
from numcodecs.checksum32 import CRC32C
from numpy.typing import NDArray

from stitcher_storage import kernel
from stitcher_storage.stamp import STAMP_BYTES

_ABSENT = 2**64 - 1
ENTRY_BYTES = 16
_CRC_BYTES = 4
_CRC = CRC32C(location="end")


def index_bytes(chunks: int) -> int:
    """The size of the index at the end of a shard file."""
    return chunks * ENTRY_BYTES + _CRC_BYTES


def footer_bytes(chunks: int) -> int:
    """The size of the stamp and the index."""
    return STAMP_BYTES + index_bytes(chunks)


def split_footer(file: bytes, chunks: int) -> tuple[bytes, bytes]:
    """Returns the stamp's bytes and the index at a file's end. A damaged index comes as empty."""
    index = file[-index_bytes(chunks) :]
    stamp = file[-footer_bytes(chunks) : -index_bytes(chunks)]
    if len(index) == index_bytes(chunks):
        with contextlib.suppress(RuntimeError, ValueError):
            _CRC.decode(index)
            return stamp, index
    return stamp, b""


class Part(NamedTuple):
    """Some chunks, and the stamp of the very file that they came from. A chunk may be empty."""

    stamp: bytes
    frames: list[bytes]


@dataclass(frozen=True, eq=False)
class Shard:
    """A shard, whole or in part.

    Attributes:
        body: Its first `size` bytes are the chunks. They never move or change, since the kernel
            may be reading them. A growing shard writes into the room behind them.
        index: Chunk `i` lies at offset `index[2 * i]` and has length `index[2 * i + 1]`.
        filled: The bytes of `body` in use, in a list that all shards of that `body` share.
    """

    body: memoryview
    size: int
    index: memoryview
    filled: list[int] = field(default_factory=lambda: [0])

    @classmethod
    def empty(cls, chunks: int) -> Self:
        return cls(memoryview(b""), 0, memoryview(b"\xff" * (chunks * ENTRY_BYTES)).cast("Q"))

    @classmethod
    def of(cls, box: Sequence[Sequence[Any]], top: int, shape: tuple[int, int]) -> Self:
        """Builds a shard of `shape` chunks, with the grid `box` at its left from row `top` on."""
        frames = list(chain.from_iterable(box))
        sizes = np.fromiter(map(len, frames), np.uint64, len(frames))
        index = np.full((*shape, 2), _ABSENT, np.uint64)
        entries = np.array([np.cumsum(sizes) - sizes, sizes]).T.reshape(len(box), -1, 2)
        index[top : top + len(box), : entries.shape[1]] = entries
        body = memoryview(b"".join(frames))
        return cls(body, len(body), memoryview(index.tobytes()).cast("Q"))

    @classmethod
    def from_file(cls, file: bytes, chunks: int) -> Self:
        """The shard in a file whose index is intact."""
        index = np.frombuffer(file[-index_bytes(chunks) : -_CRC_BYTES], np.uint64)
        size = min(_body_bytes(index), len(file))
        return cls(memoryview(file[:size]), size, memoryview(index.tobytes()).cast("Q"))

    def to_file(self, stamp: bytes, *, then: "Shard | None" = None) -> bytes:
        """This shard as a file, with the chunks of `then` after its own."""
        if then is None:
            return b"".join((self.body[: self.size], stamp, _CRC.encode(self.index)))
        index = _CRC.encode(self._index_with(then))
        return b"".join((self.body[: self.size], then.body[: then.size], stamp, index))

    def extended(self, more: "Shard") -> "Shard":
        """This shard with the chunks of `more` added, in time proportional to those."""
        if not self.size:
            return more
        body, filled, size = self.body, self.filled, self.size + more.size
        if size > len(body) or filled[0] != self.size:
            body, filled = np.empty(size + size // 2, np.uint8).data, [0]
            body[: self.size] = self.body[: self.size]
        body[self.size : size], filled[0] = more.body[: more.size], size
        return Shard(body, size, self._index_with(more), filled)

    def sealed(self) -> "Shard":
        """The same shard without room to grow."""
        if len(self.body) == self.size:
            return self
        return Shard(memoryview(self.body[: self.size].tobytes()), self.size, self.index)

    @cached_property
    def for_kernel(self) -> kernel.Pointer:
        return kernel.describe_shard(self.index, self.size, self.body)

    def _index_with(self, more: "Shard") -> memoryview:
        ours, theirs = (np.frombuffer(s.index, np.uint64).reshape(-1, 2) for s in (self, more))
        moved = theirs + np.array([self.size, 0], np.uint64)
        return memoryview(np.where(theirs == _ABSENT, ours, moved).tobytes()).cast("Q")


def file_size(index: bytes) -> int:
    """The size of the stamped shard that ends in this index, or 0 if there is none."""
    if not index:
        return 0
    return _body_bytes(np.frombuffer(index[:-_CRC_BYTES], "<u8")) + STAMP_BYTES + len(index)


def _body_bytes(index: NDArray[np.uint64]) -> int:
    offsets, lengths = index.reshape(-1, 2).T
    return int((offsets + lengths)[lengths != _ABSENT].max(initial=0))

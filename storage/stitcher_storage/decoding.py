"""Decodes whole chunks to rows, thousands of chunks in a call.

A thread that releases the GIL can wait 5 ms to get it back, so frames are joined for one call.
"""

import functools
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numcodecs import Zstd
from numpy.typing import NDArray

from stitcher_storage import kernel, parallel
from stitcher_storage.errors import DamagedStore
from stitcher_storage.layout import Layout

Frames: TypeAlias = Sequence[bytes | memoryview]

_ZSTD = Zstd(level=1)

# numcodecs does not say how much it decoded. This marker is decoded last, and must land at the end.
_END = os.urandom(kernel.SLACK)
_END_FRAME = _ZSTD.encode(_END)


@functools.lru_cache(maxsize=1024)
def zero_frame(nbytes: int) -> bytes:
    """A zstd chunk of zeros."""
    return bytes(_ZSTD.encode(np.zeros(nbytes, np.uint8)))


def decode(layout: Layout, frames: Frames) -> NDArray[Any]:
    """Decodes chunks into a new array `[chunk, chunk_rows, chunk_lanes, *row_shape]`.

    Raises:
        DamagedStore: A frame is empty, fails its checksum or has the wrong length. Any of
            these would otherwise shift every later row.
    """
    out = _allocate(len(frames) * layout.chunk_bytes)
    _decode_into(layout, out, frames)
    return _as_chunks(layout, out)


def decode_in_place(layout: Layout, frames: Frames) -> NDArray[Any]:
    """`decode` on several cores, for a caller who wants all of every chunk."""
    size, cuts = layout.chunk_bytes, parallel.parts(len(frames), layout.chunk_bytes)
    if len(cuts) == 1 or size < len(_END):
        return decode(layout, frames)
    out = _allocate(len(frames) * size)

    def fill(part: slice) -> None:
        # A decoder writes past its end, onto this part's last chunk. So decode that one afterwards.
        last = part.stop - 1
        room = out[part.start * size : last * size + len(_END)]
        _decode_into(layout, room, frames[part.start : last])
        alone = _allocate(size)
        _decode_into(layout, alone, [frames[last]])
        out.data[last * size : part.stop * size] = alone.data[:size]

    parallel.run_all([functools.partial(fill, part) for part in cuts], nbytes=out.size)
    return _as_chunks(layout, out)


def _allocate(size: int) -> NDArray[np.uint8]:
    """Allocates `size` bytes, plus room for what a decoder writes past the end."""
    return kernel.aligned((size + len(_END),), "uint8", size + len(_END))


def _decode_into(layout: Layout, out: NDArray[np.uint8], frames: Frames) -> None:
    if not all(frames):
        raise DamagedStore("a chunk is missing from its shard's index")
    if layout.codec == "lz4":
        if not kernel.decode(layout, frames, out):
            raise DamagedStore("a chunk fails its checksum, or cannot be decoded")
        return
    end = out[-len(_END) :]
    end[:] = 0
    try:
        _ZSTD.decode(b"".join([*frames, _END_FRAME]), out)
    except (RuntimeError, ValueError) as error:
        raise DamagedStore(f"a chunk cannot be decoded: {error}") from error
    if end.tobytes() != _END:
        raise DamagedStore("a chunk is shorter than its layout says")


def _as_chunks(layout: Layout, out: NDArray[np.uint8]) -> NDArray[Any]:
    shape = (layout.chunk_rows, layout.chunk_lanes, *layout.row_shape)
    data = out[: -len(_END)]
    if layout.planes and layout.codec == "lz4":
        planes = data.reshape(-1, layout.chunk_lanes * layout.row_bytes, layout.chunk_rows)
        data = planes.swapaxes(1, 2).ravel()
    values = data.view(layout.dtype)
    if layout.is_transposed:
        return values.reshape(-1, *shape[::-1]).transpose(0, *range(len(shape), 0, -1))
    return values.reshape(-1, *shape)

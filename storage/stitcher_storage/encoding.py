"""Compresses rows into the chunks of shards, on every core.

A thread that releases the GIL can wait 5 ms to get it back, so a call compresses thousands of
chunks. With zstd they share one context, which takes as long to make as a chunk to compress.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from stitcher_storage import kernel, parallel, pieces
from stitcher_storage.layout import Layout
from stitcher_storage.pieces import Pieces
from stitcher_storage.shard import Shard

FRAME_BYTES = {"lz4": kernel.FRAME_BYTES, "zstd": 13}  # What a chunk takes besides its content.


def encode(layout: Layout, start: int, rows: Pieces) -> list[Shard]:
    """Compresses whole chunks of rows, from `start` on.

    Returns:
        Every shard that these rows touch, in the order of `Layout.keys`, with their chunks only.
    """
    down, wide = sum(map(len, rows)) // layout.chunk_rows, -(-layout.lanes // layout.chunk_lanes)
    nbytes = down * wide * layout.chunk_bytes
    bands, columns = parallel.parts(down, wide * layout.chunk_bytes), [slice(0, wide)]
    if len(bands) == down:
        columns = parallel.parts(wide, layout.chunk_bytes, among=down)
    jobs = [partial(_encode_box, layout, rows, band, at) for band in bands for at in columns]
    frames = list(chain.from_iterable(parallel.run_all(jobs, nbytes=nbytes)))
    grid = [frames[i : i + wide] for i in range(0, len(frames), wide)]

    shards, first = [], start // layout.chunk_rows
    tall, across = layout.shard_rows // layout.chunk_rows, layout.chunks_across
    for top in range(-(first % tall), down, tall):
        block = grid[max(top, 0) : top + tall]
        for left in range(0, layout.chunks_wide, across):
            box = [row[left : left + across] for row in block]
            shards.append(Shard.of(box, max(-top, 0), (tall, across)))
    return shards


def content_bytes(layout: Layout, chunks: NDArray[Any]) -> int:
    """Returns the compressed size of one lane's `[chunk, rows, ...]`, without frame overhead."""
    count, length, row_shape = len(chunks), chunks.shape[1], chunks.shape[2:]
    sizes: dict[str, Any] = {"row_shape": row_shape, "chunk_rows": length}
    sizes |= {"shard_rows": count * length, "lanes": 1, "chunk_lanes": 1, "shard_lanes": 1}
    trial = replace(layout, dtype=chunks.dtype.name, **sizes)
    (shard,) = encode(trial, 0, [chunks.reshape(-1, 1, *row_shape).copy()])
    return shard.size - count * FRAME_BYTES[layout.codec]


def _encode_box(layout: Layout, rows: Pieces, band: slice, columns: slice) -> Sequence[Any]:
    """Compresses the chunks `[band, columns]` of these rows, in C order."""
    down, wide = band.stop - band.start, columns.stop - columns.start
    lanes = slice(columns.start * layout.chunk_lanes, columns.stop * layout.chunk_lanes)
    rows = pieces.cut(rows, band.start * layout.chunk_rows, band.stop * layout.chunk_rows)
    if layout.codec == "lz4":
        return kernel.encode(layout, rows, columns)
    rows = [piece[:, lanes] for piece in rows]
    if layout.chunk_is_row:  # The rows are already in chunk order.
        return [frame for x in rows for frame in _zstd(layout, x, np.arange(len(x) * wide))]
    by_column = []
    for piece in rows:
        if missing := -piece.shape[1] % layout.chunk_lanes:
            padding = np.zeros((len(piece), missing, *layout.row_shape), layout.dtype)
            piece = np.concatenate([piece, padding], axis=1)
        by_column.append(piece.reshape(len(piece), wide, -1).swapaxes(0, 1))
    chunks = np.empty((wide, down * layout.chunk_rows, by_column[0].shape[-1]), layout.dtype)
    np.concatenate(by_column, axis=1, out=chunks)
    if layout.planes:
        chunks = chunks.reshape(-1, layout.chunk_rows, layout.chunk_lanes, *layout.row_shape)
        chunks = np.ascontiguousarray(chunks.transpose(0, *range(chunks.ndim - 1, 0, -1)))
    return _zstd(layout, chunks, np.arange(wide * down).reshape(wide, down).T)


def _zstd(layout: Layout, array: NDArray[Any], order: NDArray[np.int64]) -> Sequence[Any]:
    """Cuts a C-ordered array into chunks, and compresses those listed in `order` with zstd."""
    zstd = zstandard.ZstdCompressor(layout.zstd_level, write_checksum=True)
    size = layout.chunk_bytes
    data, starts = array.reshape(-1).view(np.uint8).data, order.ravel() * size
    if "multi_compress_to_buffer" not in zstandard.backend_features:  # Built on a system's zstd.
        return [zstd.compress(data[start : start + size]) for start in starts.tolist()]
    spans = np.array([starts, np.full_like(starts, size)]).T.tobytes()
    frames: Any = zstd.multi_compress_to_buffer(zstandard.BufferWithSegments(data, spans))
    return list(frames)

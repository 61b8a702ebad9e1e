"""Picks rows out of whole chunks: zstd chunks, and LZ4 chunks that the kernel skipped."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitcher_storage import decoding, kernel
from stitcher_storage.layout import Ints, Layout
from stitcher_storage.parallel import parts, run_all


def gather(
    layout: Layout, rows: Ints, lanes: Ints, frames_of: Callable[[Ints], decoding.Frames]
) -> NDArray[Any]:
    """`array[rows, lanes]`, as a new array.

    Args:
        frames_of: Returns the bytes of chunks, given their numbers from `Layout.chunk_of`.
    """
    chunks = layout.chunk_of(rows, lanes)
    if layout.chunk_is_row:
        return decoding.decode_in_place(layout, frames_of(chunks))[:, 0, 0]
    row, lane = _remainder(rows, layout.chunk_rows), _remainder(lanes, layout.chunk_lanes)
    distinct, slot = np.unique(chunks, return_inverse=True)
    frames = frames_of(distinct)
    out = kernel.empty_rows(layout, len(rows))
    cuts = parts(len(frames), layout.chunk_bytes)
    # Where most of each chunk is wanted, all of them together take little more room than `out`.
    if len(cuts) == 1 or len(frames) * layout.chunk_bytes <= 2 * out.nbytes:
        return _pick(layout, decoding.decode_in_place(layout, frames), slot, row, lane, out)

    def decode_part(part: slice) -> None:
        (at,) = np.nonzero((slot >= part.start) & (slot < part.stop))
        decoded = decoding.decode(layout, frames[part])
        out[at] = _pick(layout, decoded, slot[at] - part.start, row[at], lane[at])

    run_all([partial(decode_part, part) for part in cuts], nbytes=len(frames) * layout.chunk_bytes)
    return out


def gather_range(
    layout: Layout, rows: range, frames_of: Callable[[Ints], decoding.Frames]
) -> NDArray[Any]:
    """`array[rows]`, of all lanes."""
    first = rows.start - rows.start % layout.chunk_rows
    tops = np.arange(first, rows.stop, layout.chunk_rows)
    chunks = layout.chunk_of(tops[:, None], np.arange(0, layout.lanes, layout.chunk_lanes))
    decoded = decoding.decode_in_place(layout, frames_of(chunks.ravel()))
    grid = decoded.reshape(*chunks.shape, *decoded.shape[1:]).swapaxes(1, 2)
    values = grid.reshape(len(tops) * layout.chunk_rows, -1, *layout.row_shape)
    return np.ascontiguousarray(values[rows.start - first : rows.stop - first, : layout.lanes])


def _pick(
    layout: Layout,
    chunks: NDArray[Any],
    chunk: Ints,
    row: Ints,
    lane: Ints,
    out: NDArray[Any] | None = None,
) -> NDArray[Any]:
    """`chunks[chunk, row, lane]`. NumPy is faster with one index than with three."""
    cells = layout.chunk_rows * layout.chunk_lanes
    if not layout.is_transposed:
        cell = chunk * cells + row * layout.chunk_lanes + lane
        return chunks.reshape(-1, *layout.row_shape).take(cell, axis=0, out=out, mode="clip")
    stored = chunks.transpose(0, *range(chunks.ndim - 1, 0, -1))
    columns = np.arange(0, stored[0].size, cells).reshape(layout.row_shape[::-1]).T
    first = chunk * stored[0].size + lane * layout.chunk_rows + row
    return stored.take(np.add.outer(first, columns), out=out, mode="clip")


def _remainder(values: Ints, divisor: int) -> Ints:
    """`values % divisor`. NumPy vectorizes a division, but not a remainder."""
    return values - values // divisor * divisor

"""What each of a store's arrays would cost, measured by storing a sample of it in RAM.

Arrays without lanes are chunked as in `write/layouts.py`.
"""

import math
import time
from typing import NamedTuple, cast

import numpy as np

from stitcher._src.base.arrays import HostArray, Ints
from stitcher._src.base.bits import to_words
from stitcher._src.index.chunking import Chunking, FirstRows, choose_chunks
from stitcher._src.index.episode_index import EpisodeIndex, EpisodeRanges
from stitcher._src.packing.parts import Packing
from stitcher._src.relabel.relabeler import Relabeler
from stitcher._src.relabel.strategies import Name, goal_times
from stitcher_storage import Array, Layout, floor_pow2
from stitcher_storage.layout import Codec

BATCH = 256
_PACK_BYTES, _READ_BYTES = 2**24, 2**24  # The most to pack at once, and to decode for a timing.
_EPISODES, _REMAPS = 1024, 2**13


class Cost(NamedTuple):
    """An array's bytes per step of one lane, and its time to read `BATCH` rows."""

    bytes_a_step: float
    read_seconds: float


def stored_rows(values: HostArray, packing: Packing | None, leading: int) -> HostArray | None:
    """Returns `values` as stored, keeping `leading` axes, or `None` if a row does not fit."""
    if packing is None:
        in_zarr = issubclass(values.dtype.type, np.number | np.bool_)
        return values if in_zarr else np.asarray(to_words(values))
    pieces = []
    for words in in_pieces(values, leading):
        data, misfit_column = packing.pack(words, values.dtype)
        if misfit_column.any():
            return None
        pieces.append(data)
    return np.concatenate(pieces).reshape(*values.shape[:leading], -1)


def in_pieces(values: HostArray, leading: int) -> list[HostArray]:
    """Splits the rows into blocks of words `[N, width]`, of about `_PACK_BYTES` each."""
    words = np.reshape(to_words(values), (math.prod(values.shape[:leading]), -1))
    return np.array_split(words, min(values.nbytes // _PACK_BYTES + 1, len(words)))


def step_costs(runs: HostArray, lengths: list[int], *, padded: bool = False) -> dict[int, Cost]:
    """Measures stored rows `[steps, runs, ...]` for each `chunk_steps`, in their default codec."""
    (steps, lanes), first = runs.shape[:2], [FirstRows(runs, padded)]
    costs, measured = {}, dict[Layout, Cost]()
    for length in lengths:
        (layout,) = choose_chunks(first, Chunking(steps=length), max_rows=steps, held_rows=steps)
        if layout not in measured:  # Small rows, and very large ones, leave little choice.
            array = Array.empty(layout).append([runs])
            measured[layout] = Cost(array.nbytes / (steps * lanes), _read_seconds(array))
        costs[length] = measured[layout]
    return costs


def final_bytes(rows: HostArray) -> float:
    """Returns the compressed bytes of one final observation, measured on these stored rows."""
    return _list_bytes(rows, 16, planes=False)


def episode_bytes(lengths: Ints, lanes: int) -> tuple[float, float]:
    """Returns one episode's bytes in the episode table, and in the index that is held in RAM."""
    rng = np.random.default_rng(0)
    length = rng.choice(lengths, (max(_EPISODES // lanes, 2), lanes))
    stop = length.cumsum(axis=0).ravel()
    order = np.argsort(stop, kind="stable")[:_EPISODES]
    stop, length, ones = stop[order], length.ravel()[order], np.ones_like(order)
    ranges = EpisodeRanges(order % lanes, stop - length, stop, ones, ones, ones.cumsum(), 0 * ones)
    index = EpisodeIndex().append(ranges).memory.nbytes / len(order)
    return _list_bytes(np.array(ranges).T, 64, planes=True), index


def remap_bytes(lengths: Ints, relabel: Relabeler) -> float:
    """Returns the bytes of one step's remaps. Other relabelers count as `Hindsight`'s "future"."""
    rng, name = np.random.default_rng(0), relabel.strategy_name
    length = rng.choice(lengths, max(_REMAPS // int(lengths.mean()), 16))
    start = np.cumsum(length) - length
    total = int(length.sum())
    rows = np.arange(0, total, max(total // _REMAPS, 1))[:, None]
    episode = np.searchsorted(start, rows, side="right") - 1
    first, last = start[episode], (start + length)[episode]
    strategy = cast(Name, name if name in ("final", "episode") else "future")
    goals = goal_times(strategy, rows, first, first, last, rng.random((len(rows), relabel.k)))
    offsets = np.asarray(goals - rows, "<i4")
    return _list_bytes(offsets[..., None].view(np.uint8), 128, planes=True, codec="lz4")


def _list_bytes(rows: HostArray, chunk_rows: int, *, planes: bool, codec: Codec = "zstd") -> float:
    """Returns the stored bytes per row of an array with no lanes."""
    count = floor_pow2(len(rows))
    layout = Layout.for_list(
        "row",
        rows.dtype.name,
        rows.shape[1:],
        chunk_rows=chunk_rows,
        max_rows=count,
        planes=planes,
        codec=codec,
    )
    return Array.empty(layout).append([np.ascontiguousarray(rows[:count])]).nbytes / count


def _read_seconds(array: Array) -> float:
    """Estimates the time to read `BATCH` rows, each from its own chunk, as in a large store."""
    layout = array.layout
    across = -(-layout.lanes // layout.chunk_lanes)
    chunks = array.stop // layout.chunk_rows * across
    count = min(BATCH, chunks, max(_READ_BYTES // layout.chunk_bytes, 2))
    down, side = np.divmod(np.random.default_rng(0).choice(chunks, count, replace=False), across)
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        array.read(down * layout.chunk_rows, side * layout.chunk_lanes)
        seconds.append(time.perf_counter() - start)
    return min(seconds) * BATCH / count

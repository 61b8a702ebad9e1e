"""Chooses a leaf's packing from some of its rows, by compressing them as a store would.

It uses NumPy alone, since it may run inside a callback.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from stitcher._src.base.arrays import DType, HostArray
from stitcher._src.base.bits import to_words
from stitcher._src.packing.candidates import Sample, candidates, whole_row
from stitcher._src.packing.parts import Bits, Packing, Raw
from stitcher._src.packing.patched import Patched, slot_bytes
from stitcher_storage import Layout, encoding
from stitcher_storage.shard import ENTRY_BYTES

MIN_ROW_BYTES = 64  # Smaller rows share their chunks with other lanes, which serves them better.
_MAX_CELLS, _MAX_ROWS = 2**21, 2**12  # Of the sample.
_MAX_WIDTH, _STRIPS = 2**19, 64  # A wider row is judged by some strips of it.
_CHUNK_OVERHEAD = encoding.FRAME_BYTES["zstd"] + ENTRY_BYTES
_WIDTH_COST = 1 / 128  # The cost of a byte of row width, in stored bytes: draws decode and send it.
_FIRST_GAIN, _FURTHER_GAIN = 0.9, 0.97  # To beat no packing; to beat an earlier candidate.


class _Cost(NamedTuple):
    """The bytes of one row: `stored` after compression, and `width` before."""

    stored: float
    width: int

    @property
    def total(self) -> float:
        return self.stored + _WIDTH_COST * self.width


def plan(rows: HostArray, chunk_steps: int | None = None) -> Patched | None:
    """Chooses a leaf's packing from its first rows `[T, B, ...]`. `None` if none saves enough."""
    dtype, width = rows.dtype, math.prod(rows.shape[2:])
    if dtype.kind == "c" or not rows.size or width * dtype.itemsize < MIN_ROW_BYTES:
        return None
    with np.errstate(all="ignore"):
        sample = _sample(rows)
        if sample.width < width:
            return _choose(whole_row(sample), sample, width, chunk_steps)
        return _choose(candidates(sample, rows.shape[2:]), sample, width, chunk_steps)


def most_outliers(packing: Packing, words: HostArray, dtype: DType) -> int:
    """Returns the largest number of outliers in any of the rows `[N, width]`."""
    restored = packing.decode(packing.encode(words, dtype), words.shape[1], dtype)
    return int(np.count_nonzero(restored != words, axis=1).max())


def with_slots(packing: Packing, outliers: int, width: int, dtype: DType) -> Patched:
    """Wraps `packing` with slots for twice the most `outliers` seen in a row, plus some spare."""
    if isinstance(packing, Raw) or (isinstance(packing, Bits) and dtype == np.bool_):
        return Patched(packing, 1)  # Every value fits.
    spare = packing.nbytes(width, dtype) // (8 * slot_bytes(width, dtype))
    return Patched(packing, min(2 * outliers + min(max(spare, 8), 256), width))


def _sample(rows: HostArray) -> Sample:
    """Samples runs of consecutive steps, from random lanes and times."""
    (steps, lanes), width = rows.shape[:2], math.prod(rows.shape[2:])
    count = min(max(_MAX_CELLS // min(width, _MAX_WIDTH), 1), _MAX_ROWS)
    length = min(steps, count, max(count // 16, 8))
    places = steps // length * lanes
    picks = np.random.default_rng(0).choice(places, min(count // length, places), replace=False)
    strips = [slice(None)]
    if width > _MAX_WIDTH:
        size = _MAX_WIDTH // _STRIPS
        strips = [slice(at, at + size) for at in np.linspace(0, width - size, _STRIPS, dtype=int)]
    pieces = []
    for block, lane in zip(*np.divmod(np.sort(picks), lanes), strict=True):
        run = rows[block * length : (block + 1) * length, lane].reshape(length, width)
        pieces.append(np.concatenate([run[:, strip] for strip in strips], axis=1))
    values = np.concatenate(pieces)
    return Sample(np.asarray(to_words(values)), values.dtype, len(picks))


def _choose(
    packings: Iterable[Packing], sample: Sample, width: int, chunk_steps: int | None
) -> Patched | None:
    words, dtype, scale = sample.words, sample.dtype, width / sample.width
    plain = _cost(words, scale, chunk_steps, padded=False)
    best, bar = None, _FIRST_GAIN * plain.total
    for packing in dict.fromkeys(packings):
        outliers = most_outliers(packing, words, dtype)
        if 8 * outliers > sample.width:
            continue
        trial = with_slots(packing, outliers, sample.width, dtype)
        cost = _cost(np.asarray(trial.encode(words, dtype)), scale, chunk_steps, padded=True)
        if cost.total <= bar and cost.stored <= plain.stored:
            best = with_slots(packing, math.ceil(outliers * scale), width, dtype)
            bar = _FURTHER_GAIN * cost.total
    return best


def _cost(rows: HostArray, scale: float, chunk_steps: int | None, *, padded: bool) -> _Cost:
    """Estimates a row's cost. Runs follow each other in a chunk, as a lane's episodes do.

    Args:
        scale: How many times as wide the real rows are.
    """
    width = round(rows[0].nbytes * scale)
    layout = Layout.for_lanes(
        "uint8", (min(width, 2**24),), 1, max_rows=2**12, chunk_rows=chunk_steps, padded=padded
    )
    length = layout.chunk_rows
    whole, rest = np.split(rows, [len(rows) - len(rows) % length])
    chunks = whole.reshape(-1, length, rows.shape[1]), rest[None]
    content = sum(encoding.content_bytes(layout, x) for x in chunks if x.size)
    return _Cost(scale * content / len(rows) + _CHUNK_OVERHEAD / length, width)

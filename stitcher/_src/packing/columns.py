"""Selects fixed columns of a row. Regular patterns use slices, six times as fast in XLA."""

from typing import NamedTuple

import numpy as np

from stitcher._src.base.arrays import Array, Ints, namespace

_MOST_RUNS_A_TILE, _MOST_PATTERNS = 8, 16


class _Pattern(NamedTuple):
    """The same `runs` of columns in each of `count` tiles of `size` columns, from `start` on."""

    start: int
    size: int
    count: int  # type: ignore[assignment]  # It hides `tuple.count`.
    runs: list[slice]


def take_columns(x: Array, columns: Ints) -> Array:
    """`x[..., columns]`."""
    xp, lead = namespace(x), x.shape[:-1]
    if isinstance(x, np.ndarray) or not (patterns := _patterns(columns)):
        return xp.take(x, columns, axis=-1, mode="clip")
    pieces = []
    for start, size, count, runs in patterns:
        tiles: Array = x[..., start : start + size * count]
        tiles = xp.pad(tiles, [(0, 0)] * len(lead) + [(0, size * count - tiles.shape[-1])])
        taken = xp.concatenate([tiles.reshape(*lead, count, size)[..., run] for run in runs], -1)
        pieces.append(taken.reshape(*lead, count * taken.shape[-1]))
    return xp.concatenate(pieces, -1)


def _patterns(columns: Ints) -> list[_Pattern] | None:
    """Splits `columns` into consecutive patterns. Returns `None` if that takes too many."""
    firsts = np.flatnonzero(np.diff(columns, prepend=columns[0]) != 1)
    starts, lengths = columns[firsts], np.diff(firsts, append=len(columns))
    patterns: list[_Pattern] = []
    while len(starts) and len(patterns) < _MOST_PATTERNS:
        options = (_leading(starts, lengths, n) for n in range(1, _MOST_RUNS_A_TILE + 1))
        patterns.append(
            best := max(filter(None, options), key=lambda x: (x.count - 1) * len(x.runs))
        )
        starts, lengths = (x[best.count * len(best.runs) :] for x in (starts, lengths))
    return None if len(starts) else patterns


def _leading(starts: Ints, lengths: Ints, n: int) -> _Pattern | None:
    """Returns the pattern whose tile is the first `n` runs, repeated as often as it recurs."""
    offsets = starts[:n] - starts[0]
    if len(starts) < n or offsets.min() < 0:
        return None
    runs = [slice(int(at), int(at + length)) for at, length in zip(offsets, lengths, strict=False)]
    span = max(run.stop for run in runs)
    size = max(int(starts[n] - starts[0]), span) if len(starts) > n else span
    repeats = (starts[n:] - starts[:-n] == size) & (lengths[n:] == lengths[:-n])
    return _Pattern(int(starts[0]), size, 1 + int(np.append(repeats, False).argmin()) // n, runs)

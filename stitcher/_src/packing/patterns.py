"""Finds what a few rows have in common: a period, one-hot groups, or a grid of values."""

import math
from collections.abc import Iterator

import numpy as np

from stitcher._src.base.arrays import DType, Floats, HostArray, Mask
from stitcher._src.base.bits import to_words
from stitcher._src.packing.numbers import Grid, Integers

MAX_PERIOD, MIN_TILES = 1024, 4
_PERIOD_COLUMNS, _PROBED_VALUES = 2**16, 2**13
_SIGMAS = 5.0  # A period must stand out from chance by so many standard deviations.
_DIVISORS = (255, 10, 100, 256, 1000, 127, 15, 20, 50, 3, 6, 7, 9, 12)
_STRAYS = 0.02  # The share of values that may be off a grid.


def runs(mask: Mask) -> list[range]:
    """The stretches of true columns."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(map(range, edges[::2], edges[1::2]))


def find_period(profile: Floats) -> int | None:
    """Returns the period, in columns, of a row's `profile` `[width]`, or `None` if it has none.

    Folded at the right period, like columns add up. By chance alone, the variance that a fold
    explains is chi-squared, so periods are compared by their standard deviations above that.
    """
    profile = profile[:_PERIOD_COLUMNS] - profile[:_PERIOD_COLUMNS].mean()
    if not (variance := float(profile.var())):
        return None
    best, score = None, _SIGMAS
    for period in range(2, min(len(profile) // MIN_TILES, MAX_PERIOD) + 1):
        count = len(profile) // period
        sums = profile[: count * period].reshape(count, period).sum(axis=0)
        explained = float(sums.var()) * period / count / variance
        if (sigmas := (explained - period + 1) / math.sqrt(2 * period - 2)) > score:
            best, score = period, sigmas
    return best


def one_hot_groups(ones: Mask) -> Iterator[range]:
    """The stretches of columns in which no row of `[N, width]` has two ones, and most have one.

    A group begins and ends with columns that were seen to be 1. Its neighbouring columns may not
    belong to it, and including them wrongly would turn each of their ones into an outlier.
    """
    counts = np.count_nonzero(ones, axis=0)
    columns = np.flatnonzero(counts)
    marks = np.packbits(np.ascontiguousarray(ones[:, columns].T), axis=1)
    group: list[int] = []
    taken = 0
    for column, mark in zip(columns.tolist(), marks, strict=True):
        rows = int.from_bytes(mark.tobytes())
        if rows & taken:
            yield from _if_full(group, taken, len(ones))
            group, taken = [], 0
        group.append(column)
        taken |= rows
    yield from _if_full(group, taken, len(ones))


def _if_full(group: list[int], taken: int, rows: int) -> Iterator[range]:
    """Yields the group unless it is rarely set (so disjoint by chance) or fits a byte as bits."""
    if len(group) > 1 and group[-1] - group[0] >= 8 and taken.bit_count() >= 0.75 * rows:
        yield range(group[0], group[-1] + 1)


def find_levels(words: HostArray, dtype: DType) -> list[Integers | Grid]:
    """The parts, with no width, that nearly all these values fit. The widest comes first."""
    words = words[(words != 0) & (words != to_words(np.ones(1, dtype))[0])]
    if not len(words):
        return []
    words = words[np.random.default_rng(0).integers(0, len(words), _PROBED_VALUES)]
    values = words.view(dtype).astype(np.float64)
    for divisor in (1, *(() if dtype.kind in "iu" else _DIVISORS)):
        levels = np.rint(values * divisor)
        levels = levels[np.abs(levels) < 2**16]
        for multiply in (False, True) if divisor > 1 and len(levels) else (False,):
            parts = [
                Integers(bits=bits, low=low)
                if divisor == 1
                else Grid(bits=bits, low=low, divisor=divisor, multiply=multiply)
                for bits, low in _ranges(levels, dtype)
            ]
            if parts and _misfit_share(parts[0], words, dtype) <= _STRAYS:
                return parts
    return []


def _ranges(levels: HostArray, dtype: DType) -> list[tuple[int, int]]:
    """Returns the `(bits, low)` pairs to try. Fewer than eight bits must leave room to grow."""
    if not len(levels):
        return []
    least, most = np.quantile(levels, [_STRAYS / 4, 1 - _STRAYS / 4], method="nearest")
    found = []
    for bits in (16, 8, 4):
        low, room = -(2 ** (bits - 1)) if least < 0 else 0, 0.75 if bits < 8 else 1
        if bits < 8 * dtype.itemsize and room * low <= least and most < room * (low + 2**bits):
            found.append((bits, low))
    return found[1:] if len(found) > 1 and found[0][0] == 16 else found


def _misfit_share(part: Integers | Grid, words: HostArray, dtype: DType) -> float:
    return float(np.mean(part.decode(part.encode(words, dtype), len(words), dtype) != words))

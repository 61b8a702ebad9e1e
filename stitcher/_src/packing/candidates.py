"""Proposes packings for a leaf, from a few of its rows. `planning` chooses among them.

Early rows show little: a column that is all zeros may be a flag, or a count that has yet to rise.
So columns count as binary only in large groups. Isolated ones are kept raw, which costs almost
nothing while they stay zero.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stitcher._src.base.arrays import DType, HostArray, Mask
from stitcher._src.base.bits import to_words
from stitcher._src.packing import patterns
from stitcher._src.packing.parts import Bits, Concat, OneHot, Packing, Raw, Repeat
from stitcher._src.packing.reorder import Reorder
from stitcher._src.packing.sparse import Sparse

_FEW_COLUMNS = 64  # Up to this many columns are simply kept raw.
_MIN_BINARY_RUN = 16
_MAX_PARTS, _MAX_MOVED_RUNS = 32, 256  # They bound the description, and the time to compile.
_RARE = 1 / 64  # A flag that so few tiles have takes less room in a list than as a bit of each.
_MIN_WITNESSES = 16  # The independent rows or tiles that must agree on a one-hot group.


@dataclass(frozen=True)
class Sample:
    """A sample of a leaf: several runs of consecutive rows, concatenated.

    Attributes:
        words: `[N, width]`.
        runs: The number of runs. Rows within a run are correlated, so they are weak evidence.
        repeats: If the rows are tiles, the number of tiles in one row of the leaf.
    """

    words: HostArray
    dtype: DType
    runs: int
    repeats: int = 1

    @property
    def width(self) -> int:
        return int(self.words.shape[1])

    @cached_property
    def ones(self) -> Mask:
        return np.equal(self.words, to_words(np.ones(1, self.dtype))[0])

    @cached_property
    def others(self) -> Mask:
        """The values that are neither 0 nor 1."""
        return np.asarray((self.words != 0) & ~self.ones)

    @cached_property
    def seen(self) -> Mask:
        """`[width]`: the columns that have had a one."""
        return np.asarray(self.ones.any(axis=0))

    @cached_property
    def numeric(self) -> Mask:
        """`[width]`: the columns that are often neither 0 nor 1. Rare such values are outliers."""
        return np.asarray(8 * np.count_nonzero(self.others, axis=0) >= len(self.words))

    def columns(self, which: range | Mask) -> "Sample":
        at = slice(which.start, which.stop) if isinstance(which, range) else which
        return replace(self, words=self.words[:, at])

    def tiles(self, period: int) -> "Sample":
        """Each tile as a row."""
        count = self.width // period
        return Sample(self.words.reshape(-1, period), self.dtype, self.runs * count, count)


def whole_row(sample: Sample) -> Iterator[Packing]:
    """Yields the packings that treat all columns alike, and have no `width`."""
    yield from patterns.find_levels(sample.words, sample.dtype)
    if sample.dtype.itemsize == 1:
        yield Raw()  # Its only gain is that of longer chunks.
    if _mostly_binary(sample):
        yield Bits()


def candidates(sample: Sample, row_shape: tuple[int, ...]) -> Iterator[Packing]:
    """Yields packings, ordered from the fewest assumptions about later rows to the most."""
    period = row_shape[-1] if len(row_shape) > 1 else 0
    if not 2 <= period <= min(patterns.MAX_PERIOD, sample.width // patterns.MIN_TILES):
        period = (
            patterns.find_period(sample.ones.mean(axis=0) - sample.others.mean(axis=0) / 8) or 0
        )
    body = _tiled_columns(sample, period) if period else None
    if body and len(body) < sample.width:
        # Bits() would fit the columns around the tiles now, and make outliers of them later.
        yield from (x for x in whole_row(sample) if not isinstance(x, Bits))
    else:
        yield from whole_row(sample)
        yield from _by_column(sample, is_flat=len(row_shape) == 1)
    if body:
        before, after = range(body.start), range(body.stop, sample.width)
        sides = [[_plain(sample.columns(side))] if side else [] for side in (before, after)]
        for part in _tiled(sample.columns(body), period):
            yield _joined([*sides[0], part, *sides[1]])
    elif _mostly_binary(sample):
        yield from _sparse(sample)


def _mostly_binary(sample: Sample) -> bool:
    """Whether it is bool, or has some ones and few other nonzeros. All zeros does not count."""
    if sample.dtype == bool:
        return True
    return bool(sample.ones.any() and 16 * np.count_nonzero(sample.others) <= sample.words.size)


def _tiled_columns(sample: Sample, period: int) -> range | None:
    """The longest stretch of whole tiles that agree on which of their columns are binary."""
    count = sample.width // period
    usual = sample.numeric[: count * period].reshape(count, period).mean(axis=0) >= 0.25
    odd = sample.numeric & ~np.resize(usual, sample.width)
    run = max(patterns.runs(~odd), key=len, default=range(0))
    size = len(run) // period * period
    if 4 * size < 3 * sample.width:
        return range(sample.width) if sample.width % period == 0 else None
    at_end = run.start > 0 and run.stop == sample.width
    return range(run.stop - size, run.stop) if at_end else range(run.start, run.start + size)


def _tiled(sample: Sample, period: int) -> Iterator[Packing]:
    """Yields packings for a row of tiles, with and without one-hot groups."""
    tiles, count = sample.tiles(period), sample.width // period
    if not _mostly_binary(binary := tiles.columns(~tiles.numeric)):
        return
    if binary.width == period:
        yield Bits(sample.width)
    for tile in _grouped(tiles, tiles.numeric):
        yield Repeat(count, tile)
    if binary.width == period:
        yield from _rare_flags_listed(tiles)
        yield from _sparse(sample)


def _rare_flags_listed(tiles: Sample) -> Iterator[Packing]:
    """One-hot groups as planes, common flags as bits, and the rare flags of all tiles as a list.

    The list has room for a one on every tile, since a later level may be all of unseen kinds.
    """
    count, period = tiles.repeats, tiles.width
    groups, rare = _groups(tiles, tiles.numeric), tiles.ones.mean(axis=0) < _RARE
    flags = np.ones(period, bool)
    for group in groups:
        flags[group] = False
    common, rare = np.flatnonzero(flags & ~rare).tolist(), rare & flags
    if not (rare.any() and 0 < count * len(groups) <= _MAX_MOVED_RUNS):
        return
    most = int(tiles.ones[:, rare].reshape(-1, count * rare.sum()).sum(axis=1).max())
    starts = range(0, count * period, period)
    first = [range(at + group.start, at + group.stop) for at in starts for group in groups]
    first += [range(column, starts.stop, period) for column in common]
    parts: list[Packing] = [Repeat(count, _joined([OneHot(len(group)) for group in groups]))]
    parts += [Bits(count * len(common))] if common else []
    yield Reorder(first, Concat(*parts, Sparse(count * int(rare.sum()), ones=count + most)))


def _by_column(sample: Sample, *, is_flat: bool) -> Iterator[Packing]:
    """Yields packings for untiled rows: long binary stretches, or a few scattered numbers."""
    numeric, seen = sample.numeric.copy(), sample.seen
    stretches = patterns.runs(~numeric)
    if not (seen & ~numeric).any() or len(stretches) > _MAX_MOVED_RUNS:
        return
    if len(stretches) > 2:
        # A moving sprite also gives scattered numeric columns, but different ones in each row.
        steady = np.count_nonzero(sample.others.mean(axis=0) >= 0.5)
        ever = np.count_nonzero(sample.others.any(axis=0))
        if not is_flat or sample.runs < 4 or steady < 0.9 * ever:
            return
    else:
        for run in stretches:
            lit = run.start + np.flatnonzero(seen[run.start : run.stop])
            if len(run) < _MIN_BINARY_RUN or not len(lit):
                numeric[run.start : run.stop] = True
                continue
            # Zeros that border on numbers are likely to be numbers too.
            if run.start > 0:
                numeric[run.start : min(lit[0], run.start + _FEW_COLUMNS)] = True
            if run.stop < sample.width:
                numeric[max(lit[-1] + 1, run.stop - _FEW_COLUMNS) : run.stop] = True
    if not numeric.all():
        yield from _grouped(sample, numeric)


def _grouped(sample: Sample, numeric: Mask) -> Iterator[Packing]:
    """Yields a packing with the binary columns as bits, then one with any one-hot groups too."""
    yield _arranged(sample, numeric, [])
    if groups := _groups(sample, numeric):
        yield _arranged(sample, numeric, groups)


def _groups(sample: Sample, numeric: Mask) -> list[range]:
    """The one-hot groups that enough rows agree on, unless they are too many."""
    if sample.runs < _MIN_WITNESSES:
        return []
    # With no tiles, a row's first few ones would pass for a group, with most columns unseen.
    seen = sample.seen | (sample.repeats > 1)
    groups = [
        group
        for group in patterns.one_hot_groups(sample.ones & ~numeric)
        if not numeric[group].any() and seen[group].mean() >= 0.5
    ]
    return groups if len(groups) <= _MAX_PARTS else []


def _arranged(sample: Sample, numeric: Mask, groups: list[range]) -> Packing:
    """Lays parts out in column order, unless grouping similar columns saves enough bytes."""
    binary = ~numeric
    for group in groups:
        binary[group.start : group.stop] = False
    numbers, flags = patterns.runs(numeric), patterns.runs(binary)
    hot: list[Packing] = [OneHot(len(group)) for group in groups]
    rest = [_plain(sample.columns(numeric))] if numbers else []
    rest += [Bits(int(binary.sum()))] if flags else []
    gathered = _joined([*hot, *rest])
    if len(spans := [*groups, *numbers, *flags]) <= _MAX_PARTS:
        parts = [
            *hot,
            *(_plain(sample.columns(x)) for x in numbers),
            *(Bits(len(x)) for x in flags),
        ]
        in_place = _joined([parts[i] for i in np.argsort([span.start for span in spans])])
        sizes = [x.nbytes(sample.width, sample.dtype) for x in (in_place, gathered)]
        if sizes[0] <= 1.1 * sizes[1]:
            return in_place
    return Reorder([*groups, *_briefly(numbers)], gathered)


def _briefly(spans: list[range]) -> list[int | range]:
    """Returns the same columns compactly: evenly spaced single columns become one range."""
    steps = np.unique(np.diff([span.start for span in spans]))
    if len(steps) == 1 and all(len(span) == 1 for span in spans):
        return [range(spans[0].start, spans[-1].stop, int(steps[0]))]
    return [span if len(span) > 1 else span.start for span in spans]


def _sparse(sample: Sample) -> Iterator[Packing]:
    """Yields a `Sparse` with spare room, unless a long row would take twice the bytes of `Bits`."""
    most = int(np.count_nonzero(sample.ones, axis=1).max())
    part = Sparse(sample.width, ones=most + max(most // 2, 32))
    if part.nbytes(sample.width, sample.dtype) <= max(sample.width // 4, 256):
        yield part


def _plain(sample: Sample) -> Packing:
    """One part for all these columns."""
    if sample.dtype == bool:
        return Bits(sample.width)
    if sample.width * sample.repeats > _FEW_COLUMNS:
        if levels := patterns.find_levels(sample.words, sample.dtype):
            return replace(levels[0], width=sample.width)
        if sample.width > 4 * _FEW_COLUMNS and _mostly_binary(sample) and not sample.numeric.any():
            return Bits(sample.width)
    return Raw(sample.width)


def _joined(parts: list[Packing]) -> Packing:
    return Concat(*parts) if len(parts) > 1 else parts[0]

"""How a store keeps the outliers of a `Patched` leaf: in its rows' slots, and then in a list.

The list is made of *pages*: a time step, then 16 slots. A row that overflows has a *link* to its
pages in its first bytes. Reading puts them back behind the row's own slots, which makes it wider.
"""

import bisect
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from stitcher._src.base.arrays import HostArray, Ints
from stitcher._src.base.bits import to_words
from stitcher._src.base.ranges import expand
from stitcher._src.index.schema import Leaf
from stitcher._src.packing.patched import LINK_BYTES, count_outliers, encode_whole
from stitcher_storage import Array, DamagedStore

_PAGE_SLOTS = 16
_TIME = np.dtype("<u4")  # The last step of the segment that a page came with.
_LINK = np.dtype([("first", "<u8"), ("pages", "<u4")])
_BLOCK_BYTES = 2**20  # Bounds NumPy's scratch memory, and the rows that one overflow widens.
_POOR_SHARE = 0.25  # Of a segment's rows.


class Tally(NamedTuple):
    """Counts of the outliers that a store has seen in one leaf.

    Attributes:
        total: How many outliers were added, including evicted ones.
        last_needed: Maps a number of slots to the last time step at which a row may have needed
            that many. It has at most one entry for each power of two.
    """

    total: int = 0
    last_needed: Mapping[int, int] = {}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        needed = {int(slots): int(time) for slots, time in entry["last_needed"]}
        return cls(int(entry["total"]), needed)

    def to_json(self) -> dict[str, Any]:
        return {"total": self.total, "last_needed": sorted(map(list, self.last_needed.items()))}

    def after(self, leaf: Leaf, counts: Ints, time: int) -> "Tally":
        """Returns the tally after more rows, with `counts` outliers and no newer than `time`."""
        most, needed = int(counts.max(initial=0)), self.last_needed
        if most > leaf.slots:
            alike = [n for n in needed if (n - 1).bit_length() == (most - 1).bit_length()]
            needed = {n: needed[n] for n in needed if n not in alike} | {max([most, *alike]): time}
        return Tally(self.total + int(counts.sum()), needed)

    def slots(self, oldest_step: int, least: int) -> int:
        """Returns a number of slots that is enough for every row from `oldest_step` on.

        Above `least` it is a power of two, since each new width causes a recompilation.
        """
        most = max((n for n, time in self.last_needed.items() if time >= oldest_step), default=0)
        return least if most <= least else 1 << (most - 1).bit_length()


class Outliers(NamedTuple):
    """The outliers in some new rows of a leaf.

    Attributes:
        counts: `[N]`: how many each row has.
        overflow: `uint8[M, bytes]`: the further slots of the M rows that have too many.
    """

    leaf: Leaf
    counts: Ints
    overflow: HostArray

    def complaint(self) -> str | None:
        """Returns a warning if many rows overflow, or their outliers take half a raw row's size."""
        leaf, counts = self.leaf, self.counts
        poor = counts > min(leaf.slots, max(leaf.raw_bytes // 2 // leaf.slot_bytes, 1))
        if np.count_nonzero(poor) <= _POOR_SHARE * len(counts):
            return None
        return (
            f"The {'plan' if leaf.auto else 'packing'} of {leaf.label} has too many outliers: "
            f"{poor.mean():.0%} of a segment's rows had {counts[poor].mean():,.0f} outliers on "
            f"average, and a row has {leaf.slots:,} slots. Nothing is lost, but it costs bytes and "
            "time. For the next run, take a packing from stitcher.advise(buffer.episodes)."
        )


def page_bytes(leaf: Leaf) -> int:
    return _TIME.itemsize + _PAGE_SLOTS * leaf.slot_bytes


def pack_rows(leaf: Leaf, raw: HostArray) -> tuple[HostArray, Outliers]:
    """Packs raw rows `[N, ...]` on the host, and then calls `split`."""
    assert leaf.patched
    words = np.asarray(to_words(raw)).reshape(len(raw), math.prod(leaf.shape))
    size = max(_BLOCK_BYTES // leaf.raw_bytes, 1)
    blocks = (words[start : start + size] for start in range(0, len(words), size))
    return split(leaf, [encode_whole(leaf.patched, block, leaf.host_dtype) for block in blocks])


def split(leaf: Leaf, blocks: Sequence[HostArray]) -> tuple[HostArray, Outliers]:
    """Splits blocks `[N, bytes]` of any widths into rows of the stored width, and `Outliers`."""
    assert leaf.patched
    (nbytes,), width = leaf.stored_shape, math.prod(leaf.shape)
    blocks = blocks or [leaf.stored_zeros(0)]
    counts = [count_outliers(leaf.patched, x, width, leaf.host_dtype) for x in blocks]
    most = max(x.shape[1] for x in blocks) - nbytes
    overflow = [
        with_width(x[n > leaf.slots, nbytes:], max(most, 0))
        for x, n in zip(blocks, counts, strict=True)
    ]
    rows = [with_width(x, nbytes) for x in blocks]
    outliers = Outliers(leaf, np.concatenate(counts), np.concatenate(overflow))
    return np.concatenate(rows) if rows[1:] else rows[0], outliers


def mended(
    rows: HostArray, found: Outliers, at: Ints, raw: HostArray
) -> tuple[HostArray, Outliers]:
    """Returns `split`'s result with the rows `at`, whose slots ran out, repacked from `raw`."""
    again, outliers = pack_rows(found.leaf, raw)
    rows, counts = rows.copy(), found.counts.copy()
    rows[at], counts[at] = again, outliers.counts
    return rows, outliers._replace(counts=counts)


def take_in(
    segments: Iterable[tuple[int, Mapping[str, Outliers]]],
    tallies: Mapping[str, Tally],
    rows: dict[str, list[HostArray]],
    arrays: Mapping[str, Array],
) -> dict[str, Tally]:
    """Returns the tallies updated with the outliers of some new segments.

    Args:
        segments: The last time step of each, and its outliers by the name of their array.
        rows: What is about to be appended to the `arrays`, one piece per segment. It is modified:
            pages of overflowing outliers are added, and rows get their links to them.
    """
    tallies = dict(tallies)
    for i, (time, outliers) in enumerate(segments):
        for name, found in outliers.items():
            leaf = found.leaf
            if found.counts.any():
                tallies[leaf.name] = tallies.get(leaf.name, Tally()).after(leaf, found.counts, time)
            if len(found.overflow):
                pages = rows.setdefault(leaf.patches_array, [])
                first = arrays[leaf.patches_array].stop + sum(map(len, pages))
                rows[name][i], new = _to_pages(rows[name][i], found, first, time)
                pages.append(new)
    return tallies


def _to_pages(
    rows: HostArray, found: Outliers, first_page: int, time: int
) -> tuple[HostArray, HostArray]:
    """A copy of the rows with their links, and the pages to append at `first_page`."""
    leaf = found.leaf
    at, size = np.flatnonzero(found.counts > leaf.slots), _PAGE_SLOTS * leaf.slot_bytes
    counts = -((leaf.slots - found.counts[at]) // _PAGE_SLOTS)
    links = np.empty(len(at), _LINK)
    links["first"], links["pages"] = first_page + np.cumsum(counts) - counts, counts
    rows = rows.copy()
    rows.reshape(-1, rows.shape[-1])[at, :LINK_BYTES] = links[:, None].view(np.uint8)

    slots = with_width(found.overflow, int(counts.max()) * size).reshape(len(at), -1, size)
    slots = slots[expand(np.zeros_like(counts), counts)]
    times = np.full((len(slots), 1), time, _TIME).view(np.uint8)
    return rows, np.concatenate([times, slots], axis=1)


def with_overflow(leaf: Leaf, rows: HostArray, pages: Array) -> HostArray:
    """Returns stored rows `[N, bytes]`, widened to include the outliers from their pages."""
    if pages.start == pages.stop and not rows[:, :LINK_BYTES].any():
        return rows
    links = np.ascontiguousarray(rows[:, :LINK_BYTES]).view(_LINK)[:, 0]
    if not len(at := np.flatnonzero(links["pages"])):
        return rows
    first, counts = (links[name][at].astype(np.int64) for name in ("first", "pages"))
    most = -(-math.prod(leaf.shape) // _PAGE_SLOTS)
    if counts.max() > most or first.min() < pages.start or (first > pages.stop - counts).any():
        raise DamagedStore(f"A row of {leaf.label} links to outliers that the store lacks.")
    size, (row, page) = _PAGE_SLOTS * leaf.slot_bytes, expand(first, first + counts)
    overflow = np.zeros((len(rows), int(counts.max()), size), np.uint8)
    overflow[at[row], page - first[row]] = pages.read(page)[:, _TIME.itemsize :]
    whole = np.concatenate([rows, overflow.reshape(len(rows), -1)], axis=1)
    whole[:, :LINK_BYTES] = 0
    return whole


def first_page_from(pages: Array, oldest_step: int) -> int:
    """The first page that a row from that step on may link to."""

    def is_needed(page: int) -> bool:
        try:
            return bool(pages.read(np.array([page]))[0, :4].view(_TIME)[0] >= oldest_step)
        except DamagedStore:  # Damage must not stop the writer. A later search gets past it.
            return True

    return pages.start + bisect.bisect_left(range(pages.start, pages.stop), True, key=is_needed)


def with_width(rows: HostArray, nbytes: int) -> HostArray:
    """Patched rows `[N, bytes]` with empty slots added or taken away."""
    if (missing := nbytes - rows.shape[1]) > 0:
        return np.pad(rows, [(0, 0), (0, missing)])
    return np.ascontiguousarray(rows[:, :nbytes])

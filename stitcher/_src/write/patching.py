"""The writer's share of `Patched` leaves: plans them, and keeps what overflows a row's slots."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stitcher._src.base.arrays import HostArray, Ints
from stitcher._src.base.bits import to_words
from stitcher._src.index.patches import Exceptions, with_width
from stitcher._src.index.schema import Leaf, Schema
from stitcher._src.packing import planning
from stitcher._src.packing.packed import Value
from stitcher._src.packing.patched import slot_bytes

_BLOCK_BYTES = 2**20  # NumPy packs Craftax rows in half the time if they stay in the cache.
_POOR_SHARE = 0.25


def planned(schema: Schema, steps: Sequence[Value], chunk_steps: int | None) -> Schema:
    """The schema with a plan for each `"auto"` leaf, from a segment. It waits for that."""
    pairs = zip(schema.leaves, steps, strict=True)
    return schema.with_plans(
        {x.name: planning.plan(np.asarray(rows), chunk_steps) for x, rows in pairs if x.auto}
    )


def pack_on_host(leaf: Leaf, raw: HostArray) -> list[HostArray]:
    """Rows `[N, ...]` with all their exceptions, in blocks that are each as wide as they need."""
    assert leaf.patched
    size, blocks = max(_BLOCK_BYTES // leaf.raw_bytes, 1), []
    for start in range(0, len(raw), size):
        words = to_words(np.ascontiguousarray(raw[start : start + size]))
        words = words.reshape(len(words), -1)
        data, misfits = leaf.patched.try_base(words, leaf.host_dtype)
        most = max(int(np.count_nonzero(misfits, axis=-1).max()), leaf.slots)
        packing = replace(leaf.patched, slots=most)
        blocks.append(np.asarray(packing.patch(words, data, misfits, leaf.host_dtype)[0]))
    return blocks


def split(leaf: Leaf, blocks: Sequence[HostArray]) -> tuple[HostArray, Exceptions]:
    """Rows `[N, bytes]` of any widths as the store keeps them, and their exceptions."""
    assert leaf.patched
    (nbytes,), width = leaf.stored_shape, math.prod(leaf.shape)
    blocks = blocks or [leaf.stored_zeros(0)]
    counts = [leaf.patched.count(x, width, leaf.host_dtype) for x in blocks]
    most = max(x.shape[1] for x in blocks) - nbytes
    overflow = [
        with_width(x[n > leaf.slots, nbytes:], max(most, 0))
        for x, n in zip(blocks, counts, strict=True)
    ]
    rows = [with_width(x, nbytes) for x in blocks]
    exceptions = Exceptions(np.concatenate(counts), np.concatenate(overflow))
    return np.concatenate(rows) if rows[1:] else rows[0], exceptions


def mended(
    leaf: Leaf, rows: HostArray, found: Exceptions, at: Ints, raw: HostArray
) -> tuple[HostArray, Exceptions]:
    """What `split` gave, with the rows `at`, whose slots ran out, packed again from `raw`."""
    again, exceptions = split(leaf, pack_on_host(leaf, raw))
    rows, counts = rows.copy(), found.counts.copy()
    rows[at], counts[at] = again, exceptions.counts
    return rows, Exceptions(counts, exceptions.overflow)


def complaint(leaf: Leaf, counts: Ints) -> str | None:
    """A warning, if many of a segment's rows overflow, or are mostly exceptions."""
    size = slot_bytes(math.prod(leaf.shape), leaf.host_dtype)
    poor = counts > min(leaf.slots, max(leaf.raw_bytes // 2 // size, 1))
    if np.count_nonzero(poor) <= _POOR_SHARE * len(counts):
        return None
    return (
        f"The {'plan' if leaf.auto else 'packing'} of {leaf.label} has stopped paying: "
        f"{poor.mean():.0%} of a segment's rows had {counts[poor].mean():,.0f} exceptions on "
        f"average, and a row has {leaf.slots:,} slots. Nothing is lost, but it costs bytes and "
        "time. For the next run, take a packing from stitcher.advise(buffer.episodes)."
    )

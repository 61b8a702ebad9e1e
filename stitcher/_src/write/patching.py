"""The writer's share of `Patched` leaves: plans them, and keeps what overflows a row's slots."""

import math
from collections.abc import Sequence

import numpy as np

from stitcher._src.base.arrays import HostArray, Ints
from stitcher._src.base.bits import to_words
from stitcher._src.index.patches import Exceptions, with_width
from stitcher._src.index.schema import Leaf, Schema
from stitcher._src.packing import planning
from stitcher._src.packing.packed import Value
from stitcher._src.packing.patched import count_exceptions, encode_whole

_BLOCK_BYTES = 2**20  # It bounds NumPy's scratch memory, and the rows that one odd row widens.


def planned(schema: Schema, steps: Sequence[Value], chunk_steps: int | None) -> Schema:
    """The schema with a plan for each `"auto"` leaf, from a segment. It waits for that."""
    pairs = zip(schema.leaves, steps, strict=True)
    return schema.with_plans(
        {x.name: planning.plan(np.asarray(rows), chunk_steps) for x, rows in pairs if x.auto}
    )


def pack_on_host(leaf: Leaf, raw: HostArray) -> list[HostArray]:
    """Rows `[N, ...]` with all their exceptions, in blocks that are each as wide as they need."""
    assert leaf.patched
    words = np.asarray(to_words(raw)).reshape(len(raw), math.prod(leaf.shape))
    size = max(_BLOCK_BYTES // leaf.raw_bytes, 1)
    blocks = (words[start : start + size] for start in range(0, len(words), size))
    return [encode_whole(leaf.patched, block, leaf.host_dtype) for block in blocks]


def split(leaf: Leaf, blocks: Sequence[HostArray]) -> tuple[HostArray, Exceptions]:
    """Rows `[N, bytes]` of any widths as the store keeps them, and their exceptions."""
    assert leaf.patched
    (nbytes,), width = leaf.stored_shape, math.prod(leaf.shape)
    blocks = blocks or [leaf.stored_zeros(0)]
    counts = [count_exceptions(leaf.patched, x, width, leaf.host_dtype) for x in blocks]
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

"""Chooses the chunks and shards of each of a store's arrays."""

import math
from collections.abc import Sequence
from dataclasses import replace

from stitcher._src.base.arrays import HostArray
from stitcher._src.index.chunking import FirstRows, choose_chunks
from stitcher._src.index.episode_index import COLUMNS
from stitcher._src.index.names import (
    ARRIVALS,
    EPISODES,
    REMAPS,
    SEGMENTS,
    STRIPS,
)
from stitcher._src.index.patches import page_bytes
from stitcher._src.index.schema import Schema
from stitcher._src.write.settings import Settings
from stitcher_storage import Layout, floor_pow2
from stitcher_storage.layout import Codec

_MIN_SHARD_STEPS = 16  # Shorter chunks compress badly, so a tiny buffer overshoots instead.
_STEPS_PER_EPISODE = 64  # Only sizes shards: a wrong guess means more files, or a larger last one.
_STEPS_PER_SEGMENT = 8  # This too only sizes shards.
_LIKELY_LANES = 8  # With uneven lanes, the first segment may have only one lane.
_STRIP_STEPS, _STRIP_BYTES = 64, 2**16  # A strip reaches one of these sizes, if there is room.


def choose_layouts(
    schema: Schema, settings: Settings, first: Sequence[HostArray]
) -> dict[str, Layout]:
    """Returns each array's layout. A shard, the unit of eviction, is at most 1/8 of the buffer.

    Args:
        first: The stored rows of each leaf in the first segment.
    """
    lanes, relabel, remap = schema.lanes, settings.relabel, settings.remap_dtype
    steps = max(settings.capacity // lanes // 8, _MIN_SHARD_STEPS)
    rows = max(settings.capacity // 8, 1024)
    episodes = max(rows // _STEPS_PER_EPISODE, 64)
    segments = steps // _STEPS_PER_SEGMENT
    remap_shape = (relabel.k, remap.itemsize) if relabel and remap is not None else None
    if settings.max_bytes:
        # How well the data will compress is not known yet, so assume that it will not.
        share = settings.max_bytes // 8
        step_bytes = sum(leaf.stored_bytes for leaf in schema.leaves)
        steps = min(steps, share // (step_bytes * lanes))
        rows = min(rows, share // (step_bytes + math.prod(remap_shape or [0])))
        episodes = min(episodes, share // (step_bytes + 8 * COLUMNS))
        state_bytes = sum(leaf.stored_bytes for leaf in schema.state.leaves)
        segments = min(segments, share // ((step_bytes + state_bytes) * lanes))

    chosen = choose_chunks(
        [FirstRows(x, bool(leaf.patched)) for leaf, x in zip(schema.leaves, first, strict=True)],
        settings.chunking,
        max_rows=steps,
        held_rows=settings.capacity // lanes,
        other_bytes=remap_shape[0] if remap_shape else 0,  # About one byte for each goal.
    )
    layouts = dict(zip([x.steps_array for x in schema.leaves], chosen, strict=True))
    # Lists that sampling reads use LZ4 too. Lists that are only loaded on opening use zstd.
    drawn: Codec = "zstd" if settings.codec == "zstd" else "lz4"
    for leaf in schema.final_leaves:
        shape, dtype = leaf.stored_shape, leaf.stored_dtype
        codec = layouts[leaf.steps_array].codec
        layouts[leaf.final_array] = Layout.for_list(
            "ending", dtype.name, shape, chunk_rows=16, max_rows=episodes, codec=codec
        )
    for leaf in (leaf for leaf in schema.leaves if leaf.patched):
        pages = min(rows, (settings.max_bytes or 2**62) // 8 // page_bytes(leaf))
        layouts[leaf.patches_array] = Layout.for_list(
            "page", "uint8", (page_bytes(leaf),), chunk_rows=128, max_rows=pages, codec=drawn
        )
    for leaf in schema.state.leaves:
        shape, dtype = leaf.stored_shape, leaf.stored_dtype
        layout = Layout.for_lanes(dtype.name, shape, lanes, max_rows=segments, codec=drawn)
        layouts[leaf.recurrent_array] = replace(layout, dims=("segment", "lane"))
    if schema.state.leaves:
        layouts[SEGMENTS] = Layout.for_list(
            "segment", "int64", (), chunk_rows=64, max_rows=max(segments, 64)
        )
    layouts[EPISODES] = Layout.for_list(
        "episode", "int64", (COLUMNS,), chunk_rows=64, max_rows=episodes, planes=True
    )
    if remap_shape:
        layouts[REMAPS] = Layout.for_list(
            "remap", "uint8", remap_shape, chunk_rows=128, max_rows=rows, planes=True, codec=drawn
        )
    return layouts


def uneven_layouts(
    schema: Schema, settings: Settings, even: Sequence[Layout]
) -> tuple[int, dict[str, Layout]]:
    """The steps of a strip, and the arrays that a store gains when its lanes become uneven.

    Args:
        even: The layout of each leaf's steps. Its strips get the same codec, and chunks as long.
    """
    lanes, step_bytes = max(schema.lanes, _LIKELY_LANES), sum(x.row_bytes for x in even)
    rows = max(settings.capacity // 8, _MIN_SHARD_STEPS * lanes)
    if settings.max_bytes:
        rows = min(rows, settings.max_bytes // 8 // (step_bytes + 4))
    chunks = [layout.chunk_rows for layout in even if not layout.planes]
    steps = max([min(_STRIP_STEPS, _STRIP_BYTES // step_bytes), *chunks])
    steps = floor_pow2(min(steps, rows // lanes))
    layouts = {
        ARRIVALS: Layout.for_list(
            "arrival", "int32", (), chunk_rows=1024, max_rows=rows, planes=True
        ),
        STRIPS: Layout.for_list(
            "strip", "int32", (2,), chunk_rows=128, max_rows=max(rows // steps, 16), planes=True
        ),
    }
    for leaf, like in zip(schema.leaves, even, strict=True):
        for name, most in (leaf.strips_array, rows), (leaf.tails_array, steps * lanes):
            layout = Layout.for_lanes(
                like.dtype,
                like.row_shape,
                1,
                max_rows=most,
                chunk_rows=like.chunk_rows if like.planes else min(like.chunk_rows, steps),
                padded=bool(leaf.patched),
                codec=like.codec,
            )
            layouts[name] = replace(layout, dims=("row",), zstd_level=like.zstd_level)
    return steps, layouts

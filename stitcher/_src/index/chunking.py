"""Chooses each leaf's codec and chunk length, by compressing its first rows in both codecs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from stitcher._src.base.arrays import HostArray
from stitcher_storage import Layout, encoding
from stitcher_storage.layout import Codec
from stitcher_storage.shard import ENTRY_BYTES

CodecChoice: TypeAlias = Literal["auto", "lz4", "zstd"]

# LZ4 may add this share to the bytes that a step takes in zstd's usual chunks.
_MOST_EXTRA = 0.15
# A run's first few steps change less than later ones. A trial on them would deny Craftax LZ4,
# although it keeps within that share, so a short trial always allows a few extra bytes. Tiny steps,
# such as MinAtar's, get no allowance: their first rows make LZ4 look better than it is.
_FEW_STEPS, _ALLOWED_AFTER_FEW, _TINY_STEP = 32, 3, 8
# A chunk twice as long is slower to draw from, so it must save this share and these bytes a step.
_WORTH_DOUBLING = {"lz4": (0.1, 6), "zstd": (0.05, 0)}
_LONGEST_STEPS, _LONGEST_BYTES = 256, 160 * 2**10
_SMALL_ROW_STEPS = 128  # With `codec="zstd"`, which also uses a higher level for short rows.
_HARD_LEVEL, _HARD_ROW_BYTES = 7, 2**12
_TRIAL_ROWS, _TRIAL_BYTES = 512, 2**22
_SLOW_SCENE = {"lz4": 16, "zstd": 24}  # A chunk's first row costs as much as so many later ones.


class Chunking(NamedTuple):
    """The arguments `codec` and `chunk_steps` of a buffer."""

    codec: CodecChoice = "auto"
    steps: int | None = None


class FirstRows(NamedTuple):
    """A leaf's first rows `[T, B, ...]` as they are stored, and whether they are `Patched`."""

    rows: HostArray
    padded: bool


class _Option(NamedTuple):
    layout: Layout
    bytes_a_step: float


def choose_chunks(
    leaves: Sequence[FirstRows],
    chunking: Chunking,
    *,
    max_rows: int,
    held_rows: int,
    other_bytes: int = 0,
) -> list[Layout]:
    """A layout for each leaf. By default it has LZ4, unless that would make a step much larger.

    Args:
        max_rows: The most steps that a shard may span.
        held_rows: The steps that the full buffer holds of each lane.
        other_bytes: About what a step takes besides these leaves.
    """

    def options(codec: Codec) -> list[list[_Option]]:
        layouts = (_layouts(leaf, codec, chunking, max_rows) for leaf in leaves)
        return [_estimate(x.rows, own, held_rows) for x, own in zip(leaves, layouts, strict=True)]

    if chunking.codec == "zstd":
        return [_harder(_worth_it(lengths)[0].layout) for lengths in options("zstd")]
    chosen = list(map(_worth_it, options("lz4")))
    if chunking.codec == "auto":
        plain = [lengths[0] for lengths in options("zstd")]
        total = other_bytes + sum(option.bytes_a_step for option in plain)
        least = _ALLOWED_AFTER_FEW if len(leaves[0].rows) <= _FEW_STEPS else 0
        allowed = max(_MOST_EXTRA * total, least) if total > _TINY_STEP else 0
        extra = [a[0].bytes_a_step - b.bytes_a_step for a, b in zip(chosen, plain, strict=True)]
        while sum(extra) > allowed:  # The costliest leaf gets longer chunks, or else zstd.
            i = extra.index(max(extra))
            chosen[i] = chosen[i][1:] or [plain[i]]
            extra[i] = chosen[i][0].bytes_a_step - plain[i].bytes_a_step
    return [lengths[0].layout for lengths in chosen]


def _layouts(leaf: FirstRows, codec: Codec, chunking: Chunking, max_rows: int) -> list[Layout]:
    """Returns a leaf's candidate layouts: the default chunk length, and then longer ones."""
    (_, lanes, *shape), padded = leaf.rows.shape, leaf.padded
    kind = leaf.rows.dtype.name, tuple(shape), lanes

    def layout(steps: int | None) -> Layout:
        return Layout.for_lanes(
            *kind, max_rows=max_rows, chunk_rows=steps, padded=padded, codec=codec
        )

    usual = layout(chunking.steps)
    if chunking.steps or usual.planes:
        return [layout(_SMALL_ROW_STEPS) if chunking == Chunking("zstd") else usual]
    most = min(max_rows, _LONGEST_STEPS, _LONGEST_BYTES // usual.row_bytes)
    return [usual, *(layout(2**i) for i in range(usual.chunk_rows.bit_length(), most.bit_length()))]


def _estimate(rows: HostArray, layouts: list[Layout], held_rows: int) -> list[_Option]:
    """Estimates each layout's bytes a step. Omits long chunks whose raw tail would be too big."""
    first, further = _trial(rows, layouts[-1])
    overhead, options = encoding.FRAME_BYTES[layouts[0].codec] + ENTRY_BYTES, list[_Option]()
    for x in layouts:
        size = (overhead / x.chunk_lanes + first + (x.chunk_rows - 1) * further) / x.chunk_rows
        waiting = x.chunk_rows / 2 * x.row_bytes  # Rows stay raw until they fill a chunk.
        if len(options) < 2 or waiting <= size * held_rows:
            options.append(_Option(x, size))
    return options


def _trial(rows: HostArray, layout: Layout) -> tuple[float, float]:
    """Measures the compressed bytes of a lane's first row in a chunk, and of each further row.

    A short run of steps would hide what zstd gains from knowing which bytes are common. So the
    runs of several lanes share a chunk, as a lane's episodes do.
    """
    steps = min(len(rows), layout.chunk_rows, _TRIAL_ROWS)
    if steps == 1 and layout.planes:  # So few bytes would show only the codecs' overheads.
        return 1, 1
    count = max(min(_TRIAL_ROWS, _TRIAL_BYTES // layout.row_bytes) // steps, 1)
    runs = np.ascontiguousarray(rows[:steps, :count].swapaxes(0, 1))
    together = min(max(layout.chunk_rows * layout.chunk_lanes // steps, 1), len(runs))
    runs = runs[: len(runs) - len(runs) % together]

    def size(runs: HostArray, together: int) -> float:
        chunks = runs.reshape(len(runs) // together, -1, *layout.row_shape)
        return encoding.content_bytes(layout, chunks) / len(runs)

    first = size(runs[:, :1], together if layout.planes else 1)
    if steps > 1:
        return first, max(size(runs, together) - size(runs[:, :1], together), 0) / (steps - 1)
    # One step says nothing about change. A row that compresses well is assumed to change slowly.
    return first, first / _SLOW_SCENE[layout.codec] if 2 * first < layout.row_bytes else first


def _worth_it(lengths: list[_Option]) -> list[_Option]:
    """Drops the shortest options for as long as doubling the chunk length saves enough."""
    share, least = _WORTH_DOUBLING[lengths[0].layout.codec]
    for i, ((_, short), (_, long)) in enumerate(pairwise(lengths)):
        if short - long < max(share * short, least):
            return lengths[i:]
    return lengths[-1:]


def _harder(layout: Layout) -> Layout:
    is_short = layout.row_bytes <= _HARD_ROW_BYTES
    return replace(layout, zstd_level=_HARD_LEVEL) if is_short else layout

"""Chooses each leaf's codec and chunk length, by compressing its first rows in both codecs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

from stitcher._src.base.arrays import HostArray
from stitcher_storage import Layout, encoding
from stitcher_storage.layout import Codec
from stitcher_storage.shard import ENTRY_BYTES

CodecChoice: TypeAlias = Literal["auto", "lz4", "zstd"]

_MOST_EXTRA = 1.1  # LZ4 may make a step so many times as large as zstd in short chunks would.
_WORTH_DOUBLING = {"lz4": 0.8, "zstd": 0.93}  # A longer chunk is slower, so it must shrink so far.
_LONGEST_STEPS, _LONGEST_BYTES = 256, 160 * 2**10
_SMALLEST_STEPS = 128  # Of small rows, with `codec="zstd"`.
_HARD_LEVEL, _HARD_ROW_BYTES = 7, 2**12  # Longer rows would take too long to add at that level.
_SAMPLE_STEPS, _SAMPLE_CHUNKS, _SAMPLE_BYTES = 32, 32, 2**22
_FRAME_BYTES = {"lz4": 28, "zstd": 13}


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
    leaves: Sequence[FirstRows], chunking: Chunking, *, max_rows: int, held_rows: int
) -> list[Layout]:
    """A layout for each leaf. By default it has LZ4, unless that would make a step much larger.

    Args:
        max_rows: The most steps that a shard may span.
        held_rows: The steps that the full buffer holds of each lane.
    """

    def options(codec: Codec) -> list[list[_Option]]:
        return [_options(leaf, codec, chunking, max_rows, held_rows) for leaf in leaves]

    if chunking.codec == "zstd":
        return [_harder(lengths[_last_worth_it(lengths)].layout) for lengths in options("zstd")]
    plain = [lengths[0] for lengths in options("zstd")]
    chosen = [_shortest_near(*pair) for pair in zip(options("lz4"), plain, strict=True)]
    extra = [a.bytes_a_step - b.bytes_a_step for a, b in zip(chosen, plain, strict=True)]
    allowed = (_MOST_EXTRA - 1) * sum(option.bytes_a_step for option in plain)
    while chunking.codec == "auto" and sum(extra) > allowed:
        worst = extra.index(max(extra))
        chosen[worst], extra[worst] = plain[worst], 0
    return [option.layout for option in chosen]


def _options(
    leaf: FirstRows, codec: Codec, chunking: Chunking, max_rows: int, held_rows: int
) -> list[_Option]:
    """The chunks that a leaf may have, from short to long, with the bytes to expect of each."""
    (_, lanes, *shape), dtype = leaf.rows.shape, leaf.rows.dtype.name

    def layout(steps: int | None) -> Layout:
        limits = {"max_rows": max_rows, "chunk_rows": steps}
        return Layout.for_lanes(
            dtype, tuple(shape), lanes, padded=leaf.padded, codec=codec, **limits
        )

    layouts = [last := layout(chunking.steps)]
    if last.planes and chunking == Chunking("zstd"):
        layouts = [layout(_SMALLEST_STEPS)]
    while not (chunking.steps or last.planes) and 2 * last.chunk_rows <= min(
        max_rows, _LONGEST_STEPS
    ):
        if 2 * last.chunk_bytes > _LONGEST_BYTES:
            break
        layouts.append(last := layout(2 * last.chunk_rows))
    first, further = _trial(leaf.rows, layouts[-1])
    overhead = _FRAME_BYTES[codec] + ENTRY_BYTES

    def bytes_a_step(x: Layout) -> float:
        chunk = overhead / x.chunk_lanes + first + (x.chunk_rows - 1) * further
        waiting = (x.chunk_rows - 1) / 2 * x.row_bytes  # Rows stay raw until they fill a chunk.
        return chunk / x.chunk_rows + waiting / held_rows

    return [_Option(x, bytes_a_step(x)) for x in layouts]


def _trial(rows: HostArray, layout: Layout) -> tuple[float, float]:
    """The bytes of a lane's first row in a chunk, and of each further one."""
    steps = min(len(rows), _SAMPLE_STEPS, max(layout.chunk_rows, 1))
    chunks = min(max(_SAMPLE_BYTES // (steps * layout.row_bytes), 1), _SAMPLE_CHUNKS)
    lanes = min(chunks * layout.chunk_lanes, layout.lanes)
    wide = -(-lanes // layout.chunk_lanes)

    def size(steps: int) -> float:
        sizes = {"chunk_rows": steps, "shard_rows": steps, "shard_lanes": wide * layout.chunk_lanes}
        (shard,) = encoding.encode(
            replace(layout, lanes=lanes, **sizes), 0, [rows[:steps, :lanes].copy()]
        )
        return (shard.size - wide * _FRAME_BYTES[layout.codec]) / lanes

    first = size(1)
    if steps > 1:
        return first, max(size(steps) - first, 0) / (steps - 1)
    # One step shows nothing of the next. A row that compresses well is taken for a slow scene.
    return first, first / 16 if 2 * first < layout.row_bytes else first


def _last_worth_it(lengths: list[_Option]) -> int:
    """The place of the longest chunk up to which each doubling pays."""
    share, i = _WORTH_DOUBLING[lengths[0].layout.codec], 0
    while i + 1 < len(lengths) and lengths[i + 1].bytes_a_step <= share * lengths[i].bytes_a_step:
        i += 1
    return i


def _shortest_near(lengths: list[_Option], plain: _Option) -> _Option:
    """From that one on, the first that is hardly larger than `plain`, or else that one."""
    lengths = lengths[_last_worth_it(lengths) :]
    near = (x for x in lengths if x.bytes_a_step <= _MOST_EXTRA * plain.bytes_a_step)
    return next(near, lengths[0])


def _harder(layout: Layout) -> Layout:
    return (
        replace(layout, zstd_level=_HARD_LEVEL) if layout.row_bytes <= _HARD_ROW_BYTES else layout
    )

"""How much a store holds: in all, and array by array. Nothing here imports JAX."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import stitcher_storage as storage
from stitcher._src.index.names import (
    EPISODES,
    LeafArray,
    is_saved,
    leaf_arrays,
)
from stitcher._src.index.schema import DerivedLeaf, Leaf
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.index.strips import Strips

DERIVED = "derived"


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Counts over all lanes of the rows written so far. Call `wait()` to include queued segments.

    Attributes:
        steps: The rows held.
        transitions: The rows that can be sampled: `len(buffer)`.
        episodes: The finished episodes held.
        pending_steps: The rows held of episodes that are still running.
        added_steps: All rows so far, held or evicted.
        evicted_unfinished_steps: The rows that were evicted before their episode ended.
        raw_bytes: The rows, final observations and recurrent states held, as plain arrays.
        stored_bytes: All chunks, shard indexes, remaps and episode records, and rows that wait
            for their chunk to fill. It leaves out a few kB of JSON on disk.
        checkpoint_bytes: What checkpoints take besides `stored_bytes`: evicted steps that they
            keep, and saved priorities.
        queued_bytes: The segments that wait for the writer.
        derived_bytes: The share of `raw_bytes` that is not stored, but computed again when read.
        exceptions: The number of outliers so far, held or evicted: values that did not fit an
            `"auto"` or `Patched` packing, and were stored separately.
    """

    steps: int = 0
    transitions: int = 0
    episodes: int = 0
    pending_steps: int = 0
    added_steps: int = 0
    evicted_unfinished_steps: int = 0
    raw_bytes: int = 0
    stored_bytes: int = 0
    checkpoint_bytes: int = 0
    queued_bytes: int = 0
    derived_bytes: int = 0
    exceptions: int = 0

    @property
    def ratio(self) -> float:
        """`raw_bytes / stored_bytes`, or 0 for an empty buffer."""
        return self.raw_bytes / self.stored_bytes if self.stored_bytes else 0.0


@dataclass(frozen=True, kw_only=True)
class ArrayStats:
    """One Zarr array: a leaf, or bookkeeping such as the remaps, which has no raw bytes.

    A derived leaf has one too, with no `array` and no stored bytes.

    Attributes:
        shape: The shape of one row, unpacked.
        packing: The kind of the packing's outermost part, or `DERIVED`.
        rows: The rows held, over all lanes.
    """

    array: str
    label: str
    shape: tuple[int, ...]
    dtype: str
    packing: str | None
    rows: int
    raw_bytes: int
    stored_bytes: int


def store_stats(
    snapshot: Snapshot, arrays: Sequence[ArrayStats], evicted: storage.Retention | None
) -> Stats:
    """Computes `Stats`, except `transitions` and `queued_bytes`, which only a buffer knows.

    Args:
        evicted: The evicted data that checkpoints keep. With `None`, checkpoints are not counted.
    """
    saved = (array for name, array in snapshot.arrays.items() if is_saved(name))
    return Stats(
        steps=snapshot.steps,
        episodes=len(snapshot.held_ids),
        pending_steps=snapshot.running.states,
        added_steps=snapshot.added_steps,
        evicted_unfinished_steps=snapshot.evicted_unfinished,
        raw_bytes=sum(array.raw_bytes for array in arrays),
        stored_bytes=sum(array.stored_bytes for array in arrays),
        checkpoint_bytes=evicted.nbytes + sum(map(_stored_bytes, saved)) if evicted else 0,
        derived_bytes=sum(array.raw_bytes for array in arrays if array.packing == DERIVED),
        exceptions=sum(tally.total for tally in snapshot.tallies.values()),
    )


def buffer_stats(
    snapshot: Snapshot | None,
    queued_bytes: int,
    *,
    unfinished: bool,
    evicted: storage.Retention | None = None,
) -> Stats:
    if snapshot is None:
        return Stats(queued_bytes=queued_bytes)
    transitions = snapshot.drawable(unfinished=unfinished)
    stats = store_stats(snapshot, array_stats(snapshot), evicted)
    return replace(stats, transitions=transitions, queued_bytes=queued_bytes)


def array_stats(snapshot: Snapshot) -> list[ArrayStats]:
    leaves = leaf_arrays(snapshot.schema)
    parts = {name for x in snapshot.schema.leaves for name in (x.strips_array, x.tails_array)}
    names = (name for name in snapshot.arrays if not is_saved(name) and name not in parts)
    stored = [_measure(snapshot, name, leaves.get(name)) for name in names]
    return [*(_measure_derived(snapshot, leaf) for leaf in snapshot.schema.derived), *stored]


def _measure_derived(snapshot: Snapshot, leaf: DerivedLeaf) -> ArrayStats:
    rows = snapshot.steps
    if leaf.field == "obs" and snapshot.schema.has_final_obs:
        finals = snapshot.arrays[snapshot.schema.final_leaves[0].final_array]
        rows += finals.stop - finals.start
    return ArrayStats(
        array="",
        label=leaf.label,
        shape=leaf.shape,
        dtype=leaf.dtype,
        packing=DERIVED,
        rows=rows,
        raw_bytes=rows * leaf.raw_bytes,
        stored_bytes=0,
    )


def _measure(snapshot: Snapshot, name: str, holds: LeafArray | None) -> ArrayStats:
    array = snapshot.arrays[name]
    layout, stored_bytes = array.layout, _stored_bytes(array)
    label, shape, dtype, packing, row_bytes = name, layout.row_shape, layout.dtype, None, 0
    if holds:
        leaf = holds.leaf
        label, shape, dtype = holds.label, leaf.shape, leaf.dtype
        packing = leaf.packing.to_json()["kind"] if leaf.packing else None
        row_bytes = leaf.raw_bytes if packing else layout.row_bytes
    elif name == EPISODES:
        label = "episode table"
        stored_bytes += 0 if array.files else snapshot.finished.memory.nbytes  # It counts in RAM.
    elif owners := [x for x in snapshot.schema.varying if x.patches_array == name]:
        label = f"overflow of {owners[0].label}"
    rows = (array.stop - array.start) * layout.lanes
    if snapshot.strips and holds and name == holds.leaf.steps_array:
        name, rows = holds.leaf.strips_array, snapshot.steps
        stored_bytes += _uneven_bytes(snapshot, snapshot.strips, holds.leaf)
    return ArrayStats(
        array=name,
        label=label,
        shape=tuple(map(int, shape)),
        dtype=str(dtype),
        packing=packing,
        rows=rows,
        raw_bytes=rows * row_bytes,
        stored_bytes=stored_bytes,
    )


def _uneven_bytes(snapshot: Snapshot, strips: Strips, leaf: Leaf) -> int:
    """Returns the bytes of a leaf's strips and tails. Tails count as raw until committed."""
    tails = int(strips.tail_edges[-1]) * snapshot.arrays[leaf.tails_array].layout.row_bytes
    if strips.is_saved:
        tails = min(tails, _stored_bytes(snapshot.arrays[leaf.tails_array]))
    return tails + _stored_bytes(snapshot.arrays[leaf.strips_array])


def _stored_bytes(array: storage.Array) -> int:
    """Returns an array's stored bytes. A writer tracks its file sizes; a reader looks them up."""
    blocks = range(array.start // array.layout.shard_rows, array.resident)
    if array.files is None or array.file_sizes or not blocks:
        return array.stored_bytes
    return array.stored_bytes + sum(array.files.sizes(blocks))

"""How wide the rows of `"auto"` and `Patched` leaves are on their way to the device.

A batch or a pool has one shape for all its rows, so it takes as many slots as any row held needs.
Where stores have different plans, or a program's shapes are fixed before the data is known, the
host unpacks such a leaf instead. Either way, the result is a schema like a store's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from stitcher._src.base.arrays import HostArray, Mask
from stitcher._src.base.dtypes import fits_device
from stitcher._src.index.patches import with_width
from stitcher._src.index.schema import Leaf, Schema
from stitcher._src.index.snapshot import Snapshot
from stitcher_storage import DamagedStore

Slots: TypeAlias = Mapping[str, int]  # For each varying leaf, by its name.

UNPACKED = 0


class Outgrown(ValueError):
    """A store has rows that do not fit the shapes of a pool."""


def needed(snapshots: Sequence[Snapshot], least: int) -> dict[str, int]:
    """The slots with which every row of these stores fits, and at least `least`."""
    slots = {}
    for leaves in zip(*(snapshot.schema.varying for snapshot in snapshots), strict=True):
        first, *others = leaves
        shared = first.patched and all(x.packing == first.packing for x in others)
        most = max(x.slots(leaf, least) for x, leaf in zip(snapshots, leaves, strict=True))
        slots[first.name] = most if shared else UNPACKED
    return slots


def of(schema: Schema) -> dict[str, int]:
    """The slots that a schema has."""
    return {leaf.name: leaf.slots for leaf in schema.leaves}


def unpacked(schema: Schema) -> Schema:
    """The schema that fits any plan and any row."""
    return with_slots(schema, {leaf.name: UNPACKED for leaf in schema.varying})


def with_slots(schema: Schema, slots: Slots) -> Schema:
    """The schema with these slots.

    A leaf is unpacked if they would make it no smaller, or if JAX would narrow its dtype.
    """
    changed = {}
    for leaf in schema.varying:
        count = slots.get(leaf.name, leaf.slots) if fits_device(leaf.host_dtype) else UNPACKED
        if leaf.patched and (count == UNPACKED or count > leaf.slots):
            wider = replace(leaf, packing=replace(leaf.patched, slots=max(count, 1)))
            pays = count != UNPACKED and wider.stored_bytes < leaf.raw_bytes
            changed[leaf.name] = wider.packing if pays else None
    return schema.with_plans(changed) if changed else schema


def check_fit(snapshots: Sequence[Snapshot], schema: Schema) -> None:
    """Raises `Outgrown` unless all rows of these stores can take the form of that schema."""
    targets = {leaf.name: leaf for leaf in schema.leaves}
    for snapshot in snapshots:
        for leaf in snapshot.schema.varying:
            target = targets[leaf.name]
            if not target.patched:
                continue
            if not leaf.patched or leaf.patched.packing != target.patched.packing:
                raise Outgrown(
                    f"This pool has {leaf.label} packed by another buffer's plan. Make a pool from "
                    "this buffer, or give both one packing, such as that from stitcher.advise."
                )
            if (slots := snapshot.slots(leaf, target.slots)) > target.slots:
                raise Outgrown(
                    f"A row of {leaf.label} has more exceptions than the {target.slots:,} slots of "
                    "this pool, whose shapes cannot grow here. The store has lost nothing. Make "
                    f"room with patch_slots={slots} or more, and make the pool again."
                )


def convert(rows: HostArray, present: Mask, leaf: Leaf, target: Leaf) -> HostArray:
    """The stored rows of a `Patched` leaf, in the form of `target`. Absent ones are zeros."""
    if target.patched:
        if rows[:, target.stored_bytes :].any():
            raise DamagedStore(f"A row of {leaf.label} has more exceptions than the commit says.")
        return with_width(rows, target.stored_bytes)
    values = leaf.to_numpy(rows).view(target.stored_dtype)
    if not leaf.zero_bytes_are_zeros:
        values[~present] = 0
    return values

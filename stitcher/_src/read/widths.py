"""How wide the rows of `"auto"` and `Patched` leaves are on their way to the device.

A batch has one shape for all its rows, so it takes as many slots as any row held needs.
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
from stitcher._src.packing.parts import Packing
from stitcher_storage import DamagedStore

Slots: TypeAlias = Mapping[str, int]  # For each varying leaf, by its name.

UNPACKED = 0


def needed(snapshots: Sequence[Snapshot], least: int, *, unpacked: bool = False) -> dict[str, int]:
    """Returns the slot counts that fit every row of these stores, each at least `least`."""
    slots = {}
    for leaves in zip(*(snapshot.schema.varying for snapshot in snapshots), strict=True):
        first, *others = leaves
        shared = first.patched and not unpacked and all(x.packing == first.packing for x in others)
        most = max(x.slots(leaf, least) for x, leaf in zip(snapshots, leaves, strict=True))
        slots[first.name] = most if shared else UNPACKED
    return slots


def of(schema: Schema) -> dict[str, int]:
    """The slots that a schema has."""
    return {leaf.name: leaf.slots for leaf in schema.varying}


def unpacked(schema: Schema) -> Schema:
    """The schema that fits any plan and any row."""
    return with_slots(schema, {})


def with_slots(schema: Schema, slots: Slots, *, at_any_cost: bool = False) -> Schema:
    """The schema with these slots. A varying leaf that they do not name is unpacked.

    A leaf is also unpacked if JAX would narrow its dtype or, unless `at_any_cost`, if its slots
    would leave it no smaller than unpacked.
    """
    changed: dict[str, Packing | None] = {}
    for leaf in schema.leaves:
        count = slots.get(leaf.name, UNPACKED)
        if leaf.packing and (not fits_device(leaf.host_dtype) or (leaf.patched and not count)):
            changed[leaf.name] = None
        elif leaf.patched and count > leaf.slots:
            wider = replace(leaf, packing=replace(leaf.patched, slots=count))
            pays = at_any_cost or wider.stored_bytes < leaf.raw_bytes
            changed[leaf.name] = wider.packing if pays else None
    return schema.with_plans(changed) if changed else schema


def convert(rows: HostArray, present: Mask, leaf: Leaf, target: Leaf) -> HostArray:
    """The stored rows of a packed leaf, in the form of `target`. Absent ones are zeros."""
    if target.patched:
        if rows[:, target.stored_bytes :].any():
            raise DamagedStore(f"A row of {leaf.label} has more outliers than the commit says.")
        return with_width(rows, target.stored_bytes)
    values = leaf.to_numpy(rows).view(target.stored_dtype)
    if not leaf.zero_bytes_are_zeros:
        values[~present] = 0
    return values

"""The names of a store's Zarr arrays. docs/format.md says what each holds."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from stitcher._src.base.arrays import Key
from stitcher._src.index.schema import Leaf, Schema

EPISODES, REMAPS, SEGMENTS = "episodes", "remaps", "segments"
ARRIVALS, STRIPS = "lanes/arrivals", "lanes/strips"  # Of a store with uneven lanes.
SAVED = "saved/"  # The arrays in this group hold what checkpoints save of a buffer's readers.


def is_saved(name: str) -> bool:
    return name.startswith(SAVED)


class LeafArray(NamedTuple):
    """What an array holds of the user's data. `label` is how a message names it."""

    leaf: Leaf
    label: str
    lanes: int


def leaf_arrays(schema: Schema) -> dict[str, LeafArray]:
    """The arrays that hold the user's data, by name."""
    lanes = schema.lanes
    return (
        {x.steps_array: LeafArray(x, x.label, lanes) for x in schema.leaves}
        | {x.final_array: LeafArray(x, f"final_{x.label}", 1) for x in schema.final_leaves}
        | {x.recurrent_array: LeafArray(x, x.label, lanes) for x in schema.state.leaves}
    )


def new_leaf_name(field: str, keys: Sequence[Key], taken: set[str]) -> str:
    """Returns a portable file name for a leaf that is not yet in `taken`, and adds it there."""
    words = [re.sub(r"[^A-Za-z0-9_-]", "_", str(key)) or "_" for key in keys]
    name = ".".join([field, *words])[:100].rstrip(".")
    if name.lower() in taken or name.endswith(".__lock"):
        name = f"{name}~{len(taken)}"
    taken.add(name.lower())
    return name

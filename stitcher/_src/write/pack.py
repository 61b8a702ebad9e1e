"""Applies a buffer's `pack` and `derive` arguments to the leaves of a segment."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import numpy as np

from stitcher._src.base import trees
from stitcher._src.base.arrays import Array, Key
from stitcher._src.base.dtypes import fits_device
from stitcher._src.base.segment import Segment, check_segment
from stitcher._src.index.schema import Schema
from stitcher._src.packing.derived import Recipe
from stitcher._src.packing.packed import Packed, is_packed, pack, pack_on_device
from stitcher._src.packing.parts import Packing, check_packing
from stitcher._src.packing.patched import Patched
from stitcher._src.relabel.relabeler import check_key
from stitcher._src.write import derive_checks
from stitcher._src.write.settings import AUTO, Choice, Settings


def pack_segment(
    segment: Segment, settings: Settings, schema: Schema | None, slots: Mapping[str, int] | None
) -> Segment:
    """Packs a segment with any number of leading axes. It is pure, and can be traced.

    Args:
        schema: The buffer's schema, if it has one yet. `"auto"` leaves stay raw until planned.
        slots: The slots that each `Patched` leaf needs so far, by name. `None` leaves them all raw.
    """
    check_segment(segment)
    lead = np.shape(segment.terminated)
    shapes = [np.shape(x) for x in trees.flatten(replace(segment, state=None))[0]]
    if lead[-1:] == (1,) and any(shape[: len(lead)] != lead for shape in shapes):
        lead = lead[:-1]  # Flags shaped [..., 1].
    segment, carried = derive_checks.without_derived(segment, settings.functions)
    packings = leaf_packings(segment, len(lead), settings)
    checked = _check_derived(segment, carried, lead, packings, settings, schema)

    packed = {}
    for name, choices in packings.items():
        values, structure = trees.flatten(getattr(segment, name))
        leaves = schema.fields[name.removeprefix("final_")].leaves if schema else ()
        for i, (x, choice) in enumerate(zip(values, choices, strict=True)):
            leaf = leaves[i] if len(leaves) == len(values) else None
            packing = (leaf and leaf.packing) if isinstance(choice, str) else choice
            if not packing or is_packed(x):
                continue
            if not isinstance(packing, Patched):
                values[i] = _pack(x, packing, len(lead))
            elif slots is not None:
                check_packing(packing, name, x.shape[len(lead) :], x.dtype)
                needed = max(slots.get(leaf.name, 0) if leaf else 0, settings.patch_slots or 0)
                values[i] = _pack_with_room(x, packing, needed, len(lead))
        packed[name] = structure.unflatten(values)
    for name, leaves_by_key in checked.items():
        packed[name] = trees.with_children(packed.get(name, getattr(segment, name)), leaves_by_key)
    return replace(segment, **packed)


def leaf_packings(
    segment: Segment, leading: int, settings: Settings
) -> dict[str, list[Choice | None]]:
    """The packing of each stored leaf of `obs`, `final_obs`, and a `goal` that is like them."""
    if not settings.packings:
        return {}
    paths, values = trees.paths(segment.obs), trees.flatten(segment.obs)[0]
    for keys, choice in settings.packings.items():
        if not any((x[: len(keys)] if choice == AUTO else x) == keys for x, _ in paths):
            raise ValueError(
                f"pack names obs{''.join(f'[{key!r}]' for key in keys)}, which is not one of "
                f"the arrays of obs: {', '.join('obs' + path for _, path in paths)}. Give one "
                "packing for an array, or a dict of packings by key for a tree."
                + " A derived leaf is not stored, so it takes none."
                * bool(settings.functions)
            )
    packings = [_choice(keys, x, settings) for (keys, _), x in zip(paths, values, strict=True)]
    for (_, path), x, packing in zip(paths, values, packings, strict=True):
        if isinstance(packing, Packing):
            check_packing(packing, "obs" + path, x.shape[leading:], x.dtype)
    found = {"obs": packings}
    if trees.alike(segment.final_obs, segment.obs):
        found["final_obs"] = packings
    relabel = settings.relabel
    key = relabel.achieved_key if relabel else None
    if key in settings.functions:
        return found
    check_key("achieved", key, segment.obs)
    source = segment.obs if key is None else trees.child(segment.obs, key)
    if trees.alike(segment.goal, source) and not (relabel and callable(relabel.achieved)):
        pairs = zip(paths, packings, strict=True)
        found["goal"] = [packing for (keys, _), packing in pairs if key is None or keys[0] == key]
    return found


def _choice(keys: tuple[Key, ...], x: Array, settings: Settings) -> Choice | None:
    """Returns a leaf's entry in `pack`. `"auto"` covers every packable leaf under its key."""
    if any(settings.packings.get(keys[:depth]) == AUTO for depth in range(len(keys) + 1)):
        return AUTO if isinstance(x.dtype, np.dtype) and x.dtype.kind != "c" else None
    return settings.packings.get(keys)


def _pack(x: Array, packing: Packing, leading: int) -> Packed:
    packed: Packed = (pack_on_device if fits_device(x.dtype) else pack)(x, packing, leading)
    return packed


def _pack_with_room(x: Array, packing: Patched, slots: int, leading: int) -> Packed:
    """Packs with at least `slots` slots. Outside a trace, it adds more until all outliers fit."""
    slots = max(slots, packing.slots)
    while True:
        packed = _pack(x, replace(packing, slots=slots), leading)
        column = packed.misfit_column
        if isinstance(column, jax.core.Tracer) or not (column is not None and column.any()):
            return packed
        slots *= 4


def _check_derived(
    segment: Segment,
    carried: derive_checks.Carried,
    lead: tuple[int, ...],
    packings: Mapping[str, list[Choice | None]],
    settings: Settings,
    schema: Schema | None,
) -> dict[str, dict[Key, derive_checks.Checked]]:
    """Checks the derived leaves that each field carried, and returns a `Checked` for each."""
    known = {x.key: x.recipe for x in schema.obs.derived} if schema else {}
    checked: dict[str, dict[Key, derive_checks.Checked]] = {}
    flags = [x for x in (segment.terminated, segment.truncated) if x is not None]
    for (name, key), x in carried.items():
        if x is None or (function := settings.functions[key]) is None:
            continue
        stored = getattr(segment, name)
        recipe = known.get(key) or Recipe.trace(key, function, stored, len(lead))
        values = trees.flatten(stored)[0]
        checked.setdefault(name, {})[key] = derive_checks.check(
            derive_checks.Deriver.of(recipe, packings.get(name, [None] * len(values))),
            values,
            derive_checks.valid_leaf(name, key, x, recipe, lead),
            in_obs=carried.get(("obs", key)),
            flags=flags if name == "final_obs" else (),
        )
    return checked

"""Applies a buffer's `pack` argument to the leaves of a segment."""

from dataclasses import replace

import numpy as np

from stitcher._src.base import trees
from stitcher._src.base.arrays import PyTree
from stitcher._src.base.dtypes import fits_device
from stitcher._src.base.segment import Segment, check_segment
from stitcher._src.packing.packed import is_packed, pack, pack_on_device
from stitcher._src.packing.parts import Packing, check_packing
from stitcher._src.relabel.relabeler import check_key
from stitcher._src.write.settings import Settings


def pack_segment(segment: Segment, settings: Settings) -> Segment:
    """Packs a segment with any number of leading axes. It is pure, and can be traced."""
    check_segment(segment)
    lead = np.shape(segment.terminated)
    shapes = [np.shape(x) for x in trees.flatten(replace(segment, state=None))[0]]
    leading = len(lead)
    if lead[-1:] == (1,) and any(shape[:leading] != lead for shape in shapes):
        leading -= 1  # Flags shaped [..., 1].
    packed = {}
    for name, packings in leaf_packings(segment, leading, settings).items():
        values, structure = trees.flatten(getattr(segment, name))
        for i, (x, packing) in enumerate(zip(values, packings, strict=True)):
            if packing and not is_packed(x):
                values[i] = (pack_on_device if fits_device(x.dtype) else pack)(x, packing, leading)
        packed[name] = structure.unflatten(values)
    return replace(segment, **packed)


def leaf_packings(
    segment: Segment, leading: int, settings: Settings
) -> dict[str, list[Packing | None]]:
    """The packing of each leaf of `obs`, `final_obs`, and a `goal` that is an observation."""
    if not settings.packings:
        return {}
    paths, values = trees.paths(segment.obs), trees.flatten(segment.obs)[0]
    if unknown := settings.packings.keys() - {keys for keys, _ in paths}:
        raise ValueError(
            f"pack names obs{''.join(f'[{key!r}]' for key in unknown.pop())}, which is not one of "
            f"the arrays of obs: {', '.join('obs' + path for _, path in paths)}. Give one packing "
            "for an array, or a dict of packings by key for a tree."
        )
    packings = [settings.packings.get(keys) for keys, _ in paths]
    for (_, path), x, packing in zip(paths, values, packings, strict=True):
        if packing:
            check_packing(packing, "obs" + path, x.shape[leading:], x.dtype)
    found = {"obs": packings}
    if _alike(segment.final_obs, segment.obs):
        found["final_obs"] = packings
    relabel = settings.relabel
    key = relabel.achieved_key if relabel else None
    check_key("achieved", key, segment.obs)
    source = segment.obs if key is None else trees.child(segment.obs, key)
    if _alike(segment.goal, source) and not (relabel and callable(relabel.achieved)):
        pairs = zip(paths, packings, strict=True)
        found["goal"] = [packing for (keys, _), packing in pairs if key is None or keys[0] == key]
    return found


def _alike(a: PyTree, b: PyTree) -> bool:
    (xs, ours), (ys, theirs) = trees.flatten(a), trees.flatten(b)
    return ours == theirs and all(
        np.shape(x) == y.shape and getattr(x, "dtype", None) == y.dtype
        for x, y in zip(xs, ys, strict=True)
    )

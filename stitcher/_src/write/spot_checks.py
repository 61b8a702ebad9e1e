"""Takes the derived leaves out of a segment, and computes a few of their rows in their place.

Those rows are compared with the segment's, if it has them. Their digests become the store's probes.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from stitcher._src.base import trees
from stitcher._src.base.arrays import Array, DType, Ints, Key, PyTree
from stitcher._src.base.bits import to_words
from stitcher._src.base.dtypes import is_prng_key, move
from stitcher._src.base.segment import Segment
from stitcher._src.device.narrowing import narrow
from stitcher._src.packing.derived import Recipe
from stitcher._src.packing.digest import digest
from stitcher._src.packing.packed import Value, is_packed, pack
from stitcher._src.packing.parts import Packing
from stitcher._src.packing.patched import Patched

ROWS_A_SEGMENT = 8
UNCHECKED = -1

# Of a row's largest value. XLA may round one formula differently in two programs.
_ROUNDING = 2e-6


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Checked(trees.ArrayNode):
    """Stands in a segment for a derived leaf `[..., *row_shape]`.

    Attributes:
        misfit_column: `[...]`: 1 + the first column in which the function disagrees with the
            segment, or 0, or `UNCHECKED`.
        misfit_value: The segment's value in that column.
        digest: `[..., WORDS]`: of the function's result.
    """

    misfit_column: Array
    misfit_value: Array
    digest: Array
    row_shape: tuple[int, ...] = field(metadata={"static": True})
    dtype: DType = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.misfit_column.shape, *self.row_shape)


def without_derived(
    segment: Segment, keys: Collection[Key]
) -> tuple[Segment, dict[tuple[str, Key], PyTree]]:
    """The segment as it is stored, and what it carried at those keys of `obs` and of `goal`."""
    if not keys:
        return segment, {}
    stored = {name: trees.without(getattr(segment, name), keys) for name in ("obs", "goal")}
    if not trees.alike(stored["goal"], stored["obs"]):
        del stored["goal"]
    carried = {
        (name, key): trees.child(getattr(segment, name), key)
        for name in stored
        for key in trees.keys(getattr(segment, name))
        if key in keys
    }
    return replace(segment, **stored, final_obs=trees.without(segment.final_obs, keys)), carried


def check_carried(key: Key, label: str, x: PyTree, recipe: Recipe, lead: tuple[int, ...]) -> None:
    """Raises a `ValueError` unless a segment's own leaf has the function's shape and dtype."""
    if x is None:
        return
    if not isinstance(x, np.ndarray | jax.Array | Checked):
        raise ValueError(f"{label} is a {type(x).__name__}; expected one array, as it is derived.")
    shape = (*lead, *recipe.shape)
    if x.shape != shape or jax.dtypes.canonicalize_dtype(x.dtype, True) != recipe.dtype:
        raise ValueError(
            f"{label} is {x.dtype}{list(x.shape)}, but derive[{key!r}] makes it "
            f"{recipe.dtype}{list(shape)}. Correct the function, or store the leaf."
        )


def spot_check(
    recipe: Recipe,
    stored: Sequence[Value],
    packings: Sequence[object],
    carried: Array | None,
    lead: tuple[int, ...],
    rows: Array,
) -> Checked:
    """Checks these flat `rows` of a segment with the leading axes `lead`. It is pure.

    Args:
        stored, packings: Each stored leaf of the field, and its packing if it has one.
    """

    def take(x: Array) -> Array:
        if isinstance(x, np.ndarray) and isinstance(rows, np.ndarray):
            return x.reshape(-1, *x.shape[len(lead) :])[rows]
        taken: jax.Array = _take(x, rows, lead)
        return taken

    arrays = [stored[i] for i in recipe.used], carried
    if not isinstance(rows, np.ndarray):
        arrays = narrow(arrays)
    sources, carried = narrow(jax.tree.map(take, arrays))
    lossy = tuple(_if_lossy(packings[i]) for i in recipe.used)
    checked: Checked = _compare(recipe, lead, lossy, sources, carried, rows)
    return checked


def rows_by_chance(seed: int, lead: tuple[int, ...]) -> Ints:
    return np.random.default_rng(seed).integers(math.prod(lead), size=ROWS_A_SEGMENT)


def rows_by_content(tree: PyTree, lead: tuple[int, ...], count: int) -> jax.Array:
    """Rows that vary with a segment's values, for a pure function that has no key."""
    mixed = jnp.uint32(0)
    for x in jax.tree.leaves(tree):
        if isinstance(x, np.ndarray | jax.Array) and not is_prng_key(x) and x.dtype.kind in "biuf":
            mixed += to_words(x).astype(np.uint32).sum(dtype=np.uint32)
    return jax.random.randint(jax.random.key(mixed), (count,), 0, math.prod(lead), np.int32)


@partial(jax.jit, static_argnums=2)
def _take(x: Array, rows: Array, lead: tuple[int, ...]) -> Array:
    if not lead:
        x, lead = x[None], (1,)
    return move(_rows_of, (x,), *jnp.unravel_index(rows, lead))


def _rows_of(x: Array, *index: Array) -> Array:
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x[index]
    return jnp.asarray(x).at[index].get(out_sharding=sharding.update(spec=PartitionSpec()))


def _if_lossy(packing: object) -> Packing | None:
    """A packing through which rows must pass, to be what a reader will get."""
    if not isinstance(packing, Packing) or packing.lossless:
        return None
    return replace(packing, slots=2**31) if isinstance(packing, Patched) else packing


@partial(jax.jit, static_argnums=(0, 1, 2))
def _compare(
    recipe: Recipe,
    lead: tuple[int, ...],
    lossy: tuple[Packing | None, ...],
    sources: list[Value],
    carried: Array | None,
    rows: Array,
) -> Checked:
    pairs = zip(sources, lossy, strict=True)
    sources = [pack(x, packing, 1) if packing and not is_packed(x) else x for x, packing in pairs]
    ours = recipe(sources, rows.shape).reshape(len(rows), -1)
    theirs = ours if carried is None else jnp.asarray(carried).reshape(ours.shape)
    wrong = (ours != theirs) & ((ours == ours) | (theirs == theirs))  # NaN equals NaN here.
    if jnp.issubdtype(recipe.dtype, jnp.floating):
        a, b = (x.astype(np.float32) for x in (ours, theirs))
        largest = jnp.where(jnp.isfinite(a), abs(a), 0).max(axis=-1, keepdims=True)
        wrong &= ~(abs(a - b) <= max(_ROUNDING, float(jnp.finfo(recipe.dtype).eps)) * largest)
    first = wrong.argmax(axis=-1, keepdims=True)

    def spread(x: jax.Array, fill: int) -> jax.Array:
        every = jnp.full((math.prod(lead), *x.shape[1:]), fill, x.dtype)
        return every.at[rows].set(x).reshape((*lead, *x.shape[1:]))

    column = jnp.where(wrong.any(axis=-1), first[:, 0] + 1, 0).astype(np.int32)
    value = jnp.take_along_axis(theirs, first, axis=-1)[:, 0]
    arrays = spread(column, UNCHECKED), spread(value, 0), spread(jnp.asarray(digest(ours)), 0)
    return Checked(*arrays, recipe.shape, recipe.dtype)

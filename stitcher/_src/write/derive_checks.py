"""Takes the derived leaves out of a segment, and compares every row with what its function gives.

The comparison runs on the device, a block of rows at a time. Only its results go to the host.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from stitcher._src.base import trees
from stitcher._src.base.arrays import Array, DType, HostArray, Ints, Key, PyTree
from stitcher._src.base.caller import is_tracing
from stitcher._src.base.dtypes import move
from stitcher._src.base.segment import Segment
from stitcher._src.device.narrowing import narrow
from stitcher._src.index.schema import DerivedLeaf, Schema
from stitcher._src.packing.derived import TF32_ROUNDING, Recipe
from stitcher._src.packing.digest import digest
from stitcher._src.packing.packed import Value, is_packed, pack, row_by_row
from stitcher._src.packing.parts import Packing
from stitcher._src.packing.patched import Patched

Carried: TypeAlias = dict[tuple[str, Key], PyTree]  # By the name of the field, and the key in it.
_Lead: TypeAlias = tuple[int, ...]

_ROUNDING = 2e-6  # Relative to a row's largest value. Programs may round one formula differently.
_BLOCK_BYTES = 2**24
_EPISODE_BLOCK_ROWS = 64
_ROWS_PER_ENDING = 16  # Only sizes the blocks of final observations.
_PROBES = 4
_USUAL_ROWS = 15


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Checked(trees.ArrayNode):
    """Replaces a derived leaf `[..., *row_shape]` in a segment, and holds its check's result.

    Attributes:
        misfit_column: `[...]`: 1 + the first column in which the function disagrees with the
            segment, or 0.
        misfit_value: The segment's value in that column.
    """

    misfit_column: Array
    misfit_value: Array
    row_shape: tuple[int, ...] = field(metadata={"static": True})
    dtype: DType = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.misfit_column.shape, *self.row_shape)


class Deriver(NamedTuple):
    """A recipe, with each source's lossy packing, so that it sees the values a reader would."""

    recipe: Recipe
    lossy: tuple[Packing | None, ...]

    @classmethod
    def of(cls, recipe: Recipe, packings: Sequence[object]) -> "Deriver":
        """Builds one from the packing of each stored leaf of the field."""
        return cls(recipe, tuple(_if_lossy(packings[i]) for i in recipe.used))

    def __call__(self, sources: list[Value], rows: int, *, exact: bool = True) -> jax.Array:
        """Computes the derived leaf as `[rows, columns]`."""
        pairs = zip(sources, self.lossy, strict=True)
        sources = [pack(x, lossy, 1) if lossy and not is_packed(x) else x for x, lossy in pairs]
        return replace(self.recipe, exact=exact)(sources, (rows,)).reshape(rows, -1)


def without_derived(segment: Segment, keys: Collection[Key]) -> tuple[Segment, Carried]:
    """Returns the segment without derived `keys`, and what its fields held at those keys."""
    if not keys:
        return segment, {}
    stored = {x: trees.without(getattr(segment, x), keys) for x in ("obs", "final_obs", "goal")}
    if not trees.alike(stored["goal"], stored["obs"]):
        del stored["goal"]
    carried = {
        (name, key): trees.child(getattr(segment, name), key)
        for name in stored
        for key in trees.keys(getattr(segment, name))
        if key in keys
    }
    return replace(segment, **stored), carried


def places(schema: Schema) -> list[tuple[str, DerivedLeaf]]:
    """Each derived leaf that a segment may carry, with the name of the field that has it."""
    finals = schema.obs.derived if schema.has_final_obs else ()
    return [*((x.field, x) for x in schema.derived), *(("final_obs", x) for x in finals)]


def in_places(carried: Mapping[tuple[str, Key], PyTree], schema: Schema, lead: _Lead) -> PyTree:
    """What a segment carried at each of `places`, or `None`. It checks shapes and dtypes."""
    return [
        valid_leaf(name, leaf.key, carried.get((name, leaf.key)), leaf.checked_recipe(), lead)
        for name, leaf in places(schema)
    ]


def valid_leaf(name: str, key: Key, x: PyTree, recipe: Recipe, lead: _Lead) -> PyTree:
    """Returns a segment's own derived leaf, after checking its shape and dtype against `recipe`."""
    label, shape = f"{name}[{key!r}]", (*lead, *recipe.shape)
    if x is None:
        return None
    if not isinstance(x, np.ndarray | jax.Array | Checked):
        raise ValueError(f"{label} is a {type(x).__name__}; expected one array, as it is derived.")
    if x.shape != shape or jax.dtypes.canonicalize_dtype(x.dtype, True) != recipe.dtype:
        raise ValueError(
            f"{label} is {x.dtype}{list(x.shape)}, but derive[{key!r}] makes it "
            f"{recipe.dtype}{list(shape)}. Correct the function, or store the leaf."
        )
    return x


def check(
    deriver: Deriver,
    stored: Sequence[Value],
    carried: Array | Checked,
    *,
    in_obs: PyTree = None,
    flags: Sequence[Array] = (),
    any_length: bool = False,
) -> Checked:
    """Compares a derived leaf that a segment carried with the function's result. It is pure.

    NumPy arrays go to the device a block at a time, and the call blocks on each.

    Args:
        stored: The values of each stored leaf of the field.
        in_obs: What `obs` carried at this key. It shows how large the leaf's values usually are.
        flags: The ending flags, for final observations. Only rows with a flag set are compared.
        any_length: Whether the arrays are on the host, and one program must serve all lengths.
    """
    if isinstance(carried, Checked):
        return carried
    recipe = deriver.recipe
    lead = carried.shape[: carried.ndim - len(recipe.shape)]
    arrays = [stored[i] for i in recipe.used], carried
    like = in_obs if isinstance(in_obs, np.ndarray | jax.Array) else carried
    flags = [x.reshape(lead) for x in flags]
    on_host = any_length or any(isinstance(x, np.ndarray) for x in jax.tree.leaves((arrays, like)))
    if not math.prod(lead):
        column, value = np.zeros(lead, np.int32), np.zeros(lead, recipe.dtype)
    elif on_host and not is_tracing():
        column, value = _from_host(deriver, lead, any_length, arrays, like, flags)
    else:
        column, value = _on_device(deriver, len(lead), narrow((arrays, like, flags)))
    return Checked(column, value, recipe.shape, recipe.dtype)


def probe_rows(lead: _Lead) -> Ints:
    """The flat rows of a segment whose digests a store may keep."""
    return _spread(lead, _PROBES)


def probe(deriver: Deriver, stored: Sequence[Value], lead: _Lead) -> Array:
    """The digests of what the function gives for the `probe_rows`. It is pure."""
    sources = [stored[i] for i in deriver.recipe.used]
    digests: Array = _digests(deriver, narrow(_take(sources, probe_rows(lead), lead)))
    return digests


@partial(jax.jit, static_argnums=0)
def _digests(deriver: Deriver, sources: list[Value]) -> Array:
    return digest(deriver(sources, _PROBES), deriver.recipe)


def _from_host(
    deriver: Deriver, lead: _Lead, any_length: bool, arrays: PyTree, like: Array, flags: list[Array]
) -> tuple[HostArray, HostArray]:
    count = math.prod(lead)
    most = _EPISODE_BLOCK_ROWS if any_length else -(-count // (_ROWS_PER_ENDING if flags else 1))
    size = _block_rows(deriver.recipe, most)
    wanted = np.flatnonzero(np.any(jax.device_get(flags), axis=0)) if flags else np.arange(count)
    column, value = np.zeros(count, np.int32), np.zeros(count, deriver.recipe.dtype)
    usual = _usual_size(narrow(_take(like, _spread(lead, _USUAL_ROWS), lead)))
    for start in range(0, len(wanted), size):
        rows = wanted.take(np.arange(start, start + size), mode="clip")
        column[rows], value[rows] = _compare(deriver, *narrow(_take(arrays, rows, lead)), usual)
    return column.reshape(lead), value.reshape(lead)


@partial(jax.jit, static_argnums=(0, 1))
def _on_device(deriver: Deriver, leading: int, tree: PyTree) -> PyTree:
    return row_by_row(partial(_in_blocks, deriver, leading), jax.lax.stop_gradient(tree), leading)


def _in_blocks(deriver: Deriver, leading: int, tree: PyTree) -> PyTree:
    arrays, like, flags = tree
    lead = like.shape[:leading]
    count = math.prod(lead)
    size = _block_rows(deriver.recipe, -(-count // (_ROWS_PER_ENDING if flags else 1)))
    usual = _usual_size(_take(like, _spread(lead, _USUAL_ROWS), lead))
    # Made of the arrays, so that inside `shard_map` they vary over the same axes as the results.
    value = jnp.zeros_like(arrays[1][(..., *[0] * len(deriver.recipe.shape))]).ravel()
    column = jnp.zeros_like(value, np.int32)
    wanted, total = jnp.arange(count), count
    if flags:
        ended = jnp.stack([x.ravel().astype(bool) for x in flags]).any(axis=0)
        wanted, total = jnp.flatnonzero(ended, size=count), ended.sum()

    def block(i: jax.Array, found: PyTree) -> PyTree:
        rows = wanted[jnp.minimum(i * size + jnp.arange(size, dtype=i.dtype), total - 1)]
        new = _compare(deriver, *_take(arrays, rows, lead), usual)
        return tuple(x.at[rows].set(y) for x, y in zip(found, new, strict=True))

    found = jax.lax.fori_loop(0, -(-total // size), block, (column, value))
    return tuple(x.reshape(lead) for x in found)


@partial(jax.jit, static_argnums=0)
def _compare(deriver: Deriver, sources: list[Value], carried: Array, usual: Array) -> PyTree:
    """The `misfit_column` and the `misfit_value` of some rows `[N, ...]`."""
    recipe, theirs = deriver.recipe, jnp.asarray(carried).reshape(len(carried), -1)

    def differs(ours: jax.Array) -> jax.Array:
        wrong = (ours != theirs) & ((ours == ours) | (theirs == theirs))  # NaN equals NaN here.
        if not jnp.issubdtype(recipe.dtype, jnp.floating):
            return wrong
        step = float(jnp.finfo(recipe.dtype).eps)
        share = max(TF32_ROUNDING if recipe.has_matmul else _ROUNDING, step)
        # A small difference of large numbers inherits their rounding error, hence `usual`.
        allowed = share * jnp.maximum(_largest(ours), usual)[:, None]
        return wrong & ~(abs(ours.astype(np.float32) - theirs.astype(np.float32)) <= allowed)

    wrong = differs(deriver(sources, len(theirs)))
    if recipe.has_matmul:  # The caller's own program had this device's default precision.
        wrong &= differs(deriver(sources, len(theirs), exact=False))
    first = wrong.argmax(axis=-1, keepdims=True)
    column = jnp.where(wrong.any(axis=-1), first[:, 0] + 1, 0).astype(np.int32)
    return column, jnp.take_along_axis(theirs, first, axis=-1)[:, 0]


@jax.jit
def _usual_size(rows: Array) -> jax.Array:
    return jnp.sort(_largest(rows))[len(rows) // 2]


def _largest(rows: Array) -> jax.Array:
    """`[N]`: the size of each row's largest finite value."""
    values = rows.reshape(len(rows), -1).astype(np.float32)
    return jnp.where(jnp.isfinite(values), jnp.abs(values), 0).max(axis=-1)


def _block_rows(recipe: Recipe, count: int) -> int:
    """Returns the block size that splits `count` rows evenly into the fewest blocks that fit."""
    kinds = [(recipe.shape, recipe.dtype), *(recipe.inputs[i][1:] for i in recipe.used)]
    most = max(_BLOCK_BYTES // sum(math.prod(shape) * x.itemsize for shape, x in kinds), 1)
    return math.ceil(count / math.ceil(count / most))


def _spread(lead: _Lead, count: int) -> Ints:
    """Returns `count` sorted flat row indices. Golden-ratio steps spread them over the lanes."""
    return np.sort(np.arange(1, count + 1) * 0.618034 % 1 * math.prod(lead)).astype(np.int32)


def _take(tree: PyTree, rows: Array, lead: _Lead) -> PyTree:
    """Takes some flat rows of each array, on the host or the device that holds it."""

    def take(x: Array) -> PyTree:
        x, axes = (x, lead) if lead else (x[None], (1,))
        if isinstance(x, np.ndarray) and isinstance(rows, np.ndarray):
            return x[np.unravel_index(rows, axes)]
        return _take_on_device(x, rows, axes)

    return jax.tree.map(take, tree)


@partial(jax.jit, static_argnums=2)
def _take_on_device(x: Array, rows: Array, lead: _Lead) -> Array:
    return move(_rows_of, (x,), *jnp.unravel_index(rows, lead))


def _rows_of(x: Array, *index: Array) -> Array:
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x[index]
    return jnp.asarray(x).at[index].get(out_sharding=sharding.update(spec=PartitionSpec()))


def _if_lossy(packing: object) -> Packing | None:
    if not isinstance(packing, Packing) or packing.lossless:
        return None
    return replace(packing, slots=2**31) if isinstance(packing, Patched) else packing

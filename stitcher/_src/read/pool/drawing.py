"""Draws rows from stretches on one device, and gives them as the store would. It is pure."""

import jax
import jax.numpy as jnp
import numpy as np

from stitcher._src.base.arrays import Array, PyTree
from stitcher._src.base.dtypes import move
from stitcher._src.index.schema import FIELDS
from stitcher._src.packing.masking import masked
from stitcher._src.read.pool.layout import PoolLayout, Stretches
from stitcher._src.read.sequences import SequenceInfo, StepFlags, stack_frames
from stitcher._src.read.stored_batch import Leaves, StoredBatch
from stitcher._src.relabel.transitions import Origin, RowFlags


def draw_rows(
    stretches: Stretches, held: jax.Array, key: jax.Array, size: int, layout: PoolLayout
) -> StoredBatch:
    """A flat batch of `size` rows. Its `weight`, if it has one, is not normalized.

    Args:
        held: `[shards]`: the stretches that each shard holds, from its start. All hold as many.
    """
    stretch_bits, row_bits = jax.random.bits(key, (2, size), np.uint32)
    number = _below(len(held) * held[0], stretch_bits)
    stretch = number % len(held) * layout.capacity + number // len(held)
    row = _below(_take(stretches.size, stretch), row_bits)
    row = _take(stretches.starts, stretch, row).astype(np.int32)
    at = layout.before + row

    origin = Origin(
        relabeled=_take(stretches.relabeled, stretch, row),
        index=_take(stretches.index, stretch, at),
        goal_index=_take(stretches.goal_index, stretch, row),
        weight=_take(stretches.host_rows, stretch),
    )
    if layout.spec.is_plain:
        batch = _transitions(stretches, stretch, at, origin)
    else:
        batch = _sequences(stretches, stretch[:, None], at[:, None], origin, layout)
    return batch._replace(
        goal_state=_take(stretches.goal_state, stretch, row),
        goal_ids=_take(stretches.goal_ids, stretch, row),
        state=_take(stretches.state, stretch),
    )


def _transitions(stretches: Stretches, stretch: Array, at: Array, origin: Origin) -> StoredBatch:
    flags = StepFlags(*_take(stretches.flags, stretch, at).T)
    return StoredBatch(
        origin,
        RowFlags(flags.has_next, flags.terminated, flags.truncated),
        obs=_take(stretches.obs, stretch, at),
        **_take(_row_fields(stretches), stretch, at),
        next_obs=masked(flags.has_next, _take(stretches.obs, stretch, at + 1)),
    )


def _sequences(
    stretches: Stretches, stretch: Array, first: Array, origin: Origin, layout: PoolLayout
) -> StoredBatch:
    spec, steps = layout.spec, np.arange(layout.after + 1, dtype=np.int32)[None]
    at = first + steps
    index = _take(stretches.index, stretch, at)
    if spec.window and spec.window.across:
        belongs = jnp.ones(at.shape, bool)
    else:  # The next episode in a stretch may be any.
        moved = np.stack([steps, 0 * steps, steps], axis=-1)
        belongs = (index == index[:, :1] + moved).all(axis=-1)
    known = belongs & _take(stretches.known, stretch, at)
    flags = masked(belongs[:, :-1], _take(stretches.flags, stretch, at[:, :-1]))
    flags = StepFlags(*jnp.moveaxis(flags, -1, 0))
    stacks, has_frame = stack_frames(index[..., 2], known, spec)
    frames = np.arange(has_frame.shape[1], dtype=np.int32)[None] - layout.before
    return StoredBatch(
        origin,
        SequenceInfo(flags, known, stacks),
        obs=masked(has_frame, _take(stretches.obs, stretch, first + frames)),
        **masked(flags.valid, _take(_row_fields(stretches), stretch, at[:, :-1])),
        has_frame=has_frame,
    )


def _below(limit: Array, bits: Array) -> Array:
    """A number from 0 to `limit - 1`. On a CPU, `randint` takes 35 us a batch, and this 10."""
    return (bits % jnp.maximum(limit, 1).astype(np.uint32)).astype(np.int32)


def _row_fields(stretches: Stretches) -> dict[str, Leaves]:
    return {name: getattr(stretches, name) for name in FIELDS if name != "obs"}


def _take(tree: PyTree, *index: Array) -> PyTree:
    return jax.tree.map(lambda x: move(_clipped, (x,), *index), tree)


def _clipped(x: Array, *index: Array) -> Array:
    return jnp.asarray(x).at[index].get(mode="clip")

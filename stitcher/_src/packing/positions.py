"""Sparse rows: finds the few columns that a mask marks, and writes values to such columns.

A *position* is 1 + a column, and 0 for none. So bytes of zeros name no column.
"""

from typing import Any

import numpy as np

from stitcher._src.base.arrays import Array, HostArray, namespace

BLOCK = 32  # The columns of a mask that the device handles as one word.


def find(mask: Array, count: int) -> Array:
    """`int32[..., count]`: the positions of each row's first true columns, and then zeros."""
    if not isinstance(mask, np.ndarray):
        return _find_on_device(mask, count)
    rows = mask.reshape(-1, mask.shape[-1])
    row, column = np.divmod(np.flatnonzero(rows), rows.shape[1])
    rank = np.arange(len(row)) - np.searchsorted(row, np.arange(len(rows)))[row]
    found, kept = np.zeros((len(rows), count), np.int32), rank < count
    found[row[kept], rank[kept]] = column[kept] + 1
    return found.reshape(*mask.shape[:-1], count)


def put(words: Array, positions: Array, values: Array) -> Array:
    """`words` `[..., width]` with the `values` at these `positions` `[..., count]`.

    A position past the width is ignored. A NumPy `words` may be modified in place.
    """
    if isinstance(words, np.ndarray):
        return _put_on_host(words, np.asarray(positions), np.asarray(values))
    import jax
    import jax.numpy as jnp

    def put_row(row: jax.Array, at: jax.Array, new: jax.Array) -> jax.Array:
        return row.at[jnp.where(at > 0, at - 1, len(row))].set(new, mode="drop")

    for _ in words.shape[:-1]:
        put_row = jax.vmap(put_row)
    return put_row(words, jnp.asarray(positions, np.int32), jnp.asarray(values))


def to_bits(positions: Array, width: int) -> Array:
    """`uint32[..., blocks]`: a row of `width` bits, with ones at these distinct `positions`."""
    xp, blocks = namespace(positions), -(-width // BLOCK)
    rows = positions.reshape(-1, positions.shape[-1]) - 1
    bits = ((rows >= 0) & (rows < width)).astype(np.uint32) << (rows % BLOCK).astype(np.uint32)
    at = np.arange(len(rows), dtype=np.int32)[:, None], xp.clip(rows // BLOCK, 0, blocks - 1)
    words: Any = xp.zeros_like(bits, shape=(len(rows), blocks))
    if isinstance(words, np.ndarray):
        np.add.at(words, at, bits)
    else:
        words = words.at[at].add(bits, mode="promise_in_bounds")
    row: Array = words.reshape(*positions.shape[:-1], blocks)
    return row


def _put_on_host(words: HostArray, positions: HostArray, values: HostArray) -> HostArray:
    used = np.flatnonzero((positions > 0) & (positions <= words.shape[-1]))
    words = np.require(words, requirements=["C", "W"])
    cells = used // positions.shape[-1] * words.shape[-1] + positions.ravel()[used].astype(np.int64)
    words.reshape(-1)[cells - 1] = values.ravel()[used]
    return words


def _find_on_device(mask: Array, count: int) -> Array:
    """Searches for each rank's block, then for its bit. It never sorts or sums a whole row."""
    import jax
    import jax.numpy as jnp

    def find_in_row(row: jax.Array) -> jax.Array:
        blocks = jnp.pad(row, (0, -len(row) % BLOCK)).reshape(-1, BLOCK).astype(np.uint32)
        blocks = (blocks << np.arange(BLOCK, dtype=np.uint32)[None]).sum(axis=1, dtype=np.uint32)
        counts = jax.lax.population_count(blocks).astype(np.int32)
        ends, ranks = jnp.cumsum(counts, dtype=np.int32), jnp.arange(count, dtype=np.int32)
        block = jnp.minimum(jnp.searchsorted(ends, ranks, side="right"), len(ends) - 1)
        bits, rank, column = blocks[block], ranks - (ends - counts)[block], block * BLOCK
        for half in (16, 8, 4, 2, 1):
            below = jax.lax.population_count(bits & np.uint32(2**half - 1)).astype(np.int32)
            above = rank >= below
            bits = jnp.where(above, bits >> np.uint32(half), bits)
            rank, column = jnp.where(above, rank - below, rank), column + jnp.where(above, half, 0)
        return jnp.where(ranks < ends[-1], column + 1, 0).astype(np.int32)

    for _ in mask.shape[:-1]:
        find_in_row = jax.vmap(find_in_row)
    return find_in_row(jnp.asarray(mask))

"""A few numbers for each row of a derived leaf, by which a store notices a changed function.

Floats are summed with random signs, so that another device's rounding is no change.
"""

import jax.numpy as jnp
import numpy as np

from stitcher._src.base.arrays import Array, DType, HostArray, Mask, namespace

WORDS = 4

_ROUNDING = 1e-4  # Of a row's length as a vector. Summing 40,000 float32 can be off by 1e-5 of it.


def digest(rows: Array) -> Array:
    """`uint32[N, WORDS]` for rows `[N, ...]`."""
    xp, rows = namespace(rows), rows.reshape(len(rows), -1)
    hashes = xp.arange(1, WORDS * rows.shape[1] + 1, dtype=np.uint32).reshape(1, WORDS, -1)
    for factor in np.array([0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35], np.uint32):
        hashes = (hashes ^ hashes >> np.uint32(15)) * factor
    if not jnp.issubdtype(rows.dtype, jnp.floating):
        terms = rows.astype(np.uint32)[:, None] * (hashes | np.uint32(1))
        return terms.sum(axis=-1, dtype=np.uint32)
    rows = rows.astype(np.float32)
    rows = xp.where(xp.isfinite(rows), rows, 0)
    largest = xp.clip(xp.abs(rows).max(axis=-1, keepdims=True), 1e-30, None)
    rows = rows / largest
    length = xp.sqrt((rows * rows).sum(axis=-1, keepdims=True))
    sums = xp.where(hashes[:, 2:] >> np.uint32(31) != 0, rows[:, None], -rows[:, None]).sum(axis=-1)
    return xp.concatenate([largest, length, sums], axis=-1).view(np.uint32)


def differ(ours: HostArray, theirs: HostArray, dtype: DType) -> Mask:
    """`[N]`: whether the digests of rows of `dtype` differ by more than rounding."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return np.asarray((ours != theirs).any(axis=-1))
    a, b = (x.view(np.float32).astype(np.float64) for x in (ours, theirs))
    scale = np.concatenate([a[:, :1], a[:, 1:2].repeat(WORDS - 1, axis=1)], axis=1)
    rounding = max(_ROUNDING, 4 * float(jnp.finfo(dtype).eps))
    return np.asarray((abs(a - b) > rounding * scale).any(axis=-1))

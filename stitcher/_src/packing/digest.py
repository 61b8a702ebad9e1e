"""A digest of each row of a derived leaf, with which a store detects a changed function.

Floats are summed with random signs, and compared with a tolerance for another device's rounding.
Their first word is the row's largest magnitude. It is negated if the function has matmuls, all in
full precision. Without that mark, as in older stores, matmuls may have been rounded to TF32.
"""

import jax.numpy as jnp
import numpy as np

from stitcher._src.base.arrays import Array, HostArray, Mask, namespace
from stitcher._src.packing.derived import TF32_ROUNDING, Recipe

WORDS = 4

_ROUNDING = 1e-4  # Relative to a row's L2 norm. A sum of 40,000 float32 can be off by 1e-5 of it.


def digest(rows: Array, recipe: Recipe) -> Array:
    """`uint32[N, WORDS]` for rows `[N, ...]` that the recipe gave."""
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
    mark = -1 if recipe.has_matmul and not recipe.sets_precision else 1
    return xp.concatenate([mark * largest, length, sums], axis=-1).view(np.uint32)


def differ(rows: HostArray, theirs: HostArray, recipe: Recipe) -> Mask:
    """`[N]`: whether the recipe's `rows` differ from the digests `theirs` beyond rounding."""
    ours = np.asarray(digest(rows, recipe))
    if not jnp.issubdtype(rows.dtype, jnp.floating):
        return np.asarray((ours != theirs).any(axis=-1))
    a, b = (x.view(np.float32).astype(np.float64) for x in (ours, theirs))
    may_be_tf32 = recipe.has_matmul & (b[:, :1] > 0)
    a[:, 0], b[:, 0] = abs(a[:, 0]), abs(b[:, 0])
    scale = np.concatenate([a[:, :1], a[:, 1:2].repeat(WORDS - 1, axis=1)], axis=1)
    rounding = np.where(may_be_tf32, TF32_ROUNDING, _ROUNDING)
    rounding = np.maximum(rounding, 4 * float(jnp.finfo(rows.dtype).eps))
    return np.asarray((abs(a - b) > rounding * scale).any(axis=-1))

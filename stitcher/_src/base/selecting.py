"""Selects and zeroes an array's rows, bit for bit. Each array starts with the mask's axes."""

import jax
import jax.numpy as jnp

from stitcher._src.base.arrays import Array, namespace
from stitcher._src.base.dtypes import move


def where(mask: Array, a: Array, b: Array) -> Array:
    """Returns `a` inside the mask, else `b`. Dtypes are promoted even in JAX's strict mode."""
    if a.dtype != b.dtype:
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.promote_types(a.dtype, b.dtype)
        dtype = jax.dtypes.canonicalize_dtype(dtype) if isinstance(mask, jax.Array) else dtype
        xp = namespace(mask)
        a, b = xp.asarray(a).astype(dtype), xp.asarray(b).astype(dtype)
    return move(_either, (a, b), mask)


def or_zeros(mask: Array, x: Array) -> Array:
    """`x` with zeros in the rows outside the mask."""
    return move(_or_zeros, (x,), mask)


def _either(a: Array, b: Array, mask: Array) -> Array:
    return namespace(mask).where(_spread(mask, a), a, b)


def _or_zeros(x: Array, mask: Array) -> Array:
    xp = namespace(x if isinstance(x, jax.Array) else mask)
    return xp.where(_spread(mask, x), x, xp.zeros_like(x))


def _spread(mask: Array, x: Array) -> Array:
    return mask.reshape((*mask.shape, *[1] * (x.ndim - mask.ndim)))

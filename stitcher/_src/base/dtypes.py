"""How JAX treats each dtype, and how to move values through JAX without changing a bit."""

import functools
from collections.abc import Callable
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from stitcher._src.base.arrays import Array, DType, PyTree
from stitcher._src.base.bits import from_words, to_words


def fits_device(dtype: DType) -> bool:
    """Whether JAX keeps this dtype as it is. With x64 off, it narrows the 64-bit ones."""
    return bool(jax.dtypes.canonicalize_dtype(dtype) == dtype)


def is_prng_key(x: Array) -> bool:
    return not isinstance(x.dtype, np.dtype)


def without_keys(x: Array) -> Array:
    """PRNG keys as their data, and any other array as it is."""
    return jax.random.key_data(x) if is_prng_key(x) else x


@functools.cache
def dtype_name(dtype: DType) -> str:
    """The name under which a schema records a NumPy dtype, or `key<impl>` for PRNG keys."""
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        impls = []
        keys = SimpleNamespace(shape=(), dtype=dtype)
        jax.eval_shape(lambda key: impls.append(jax.random.key_impl(key)), keys)
        return f"key<{impls[0]}>"
    return str(dtype.name)


def key_data_shape(impl: str) -> tuple[int, ...]:
    """The shape of the `uint32` data of one PRNG key."""
    return tuple(jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0, impl=impl))).shape)


def is_narrow_float(dtype: DType) -> bool:
    """Whether XLA may change a NaN of this dtype just by moving it, as it does in bfloat16."""
    return bool(jnp.issubdtype(dtype, jnp.floating)) and jnp.finfo(dtype).bits in (8, 16)


def move(function: Callable[..., Array], values: tuple[Array, ...], *indices: PyTree) -> Array:
    """Returns `function(*values, *indices)`, with the NaNs of narrow floats unchanged.

    Args:
        function: It may only select, repeat or zero values, and must not close over a tracer.
        values: Arrays of one dtype.
        indices: The masks and indices that the function needs.
    """
    if is_narrow_float(values[0].dtype) and any(
        isinstance(x, jax.Array) for x in jax.tree.leaves((values, indices))
    ):
        return _move_words(function, values, indices)
    return function(*values, *indices)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _move_words(
    function: Callable[..., Array], values: tuple[Array, ...], indices: PyTree
) -> Array:
    return from_words(function(*map(to_words, values), *indices), values[0].dtype)


@_move_words.defjvp
def _move_tangents(
    function: Callable[..., Array], primals: PyTree, tangents: PyTree
) -> tuple[Array, Array]:
    """Moves tangents as floats, since they cannot pass through a cast to integer words."""
    return _move_words(function, *primals), function(*tangents[0], *primals[1])

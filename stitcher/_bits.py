"""Views of an array's bits that work on NumPy and JAX arrays alike."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = Any  # From NumPy or JAX.
DType: TypeAlias = np.dtype[Any]


def namespace(x: Array) -> ModuleType:
    return jnp if isinstance(x, jax.Array) else np


def fits_device(dtype: DType) -> bool:
    """Whether JAX keeps this dtype as it is. With x64 off, it narrows the 64-bit ones."""
    return bool(jax.dtypes.canonicalize_dtype(dtype) == dtype)


def word_dtype(dtype: DType) -> DType:
    """The unsigned integer of the same size."""
    return np.dtype(f"u{dtype.itemsize}")


def to_words(x: Array) -> Array:
    return x.astype(np.uint8) if x.dtype == bool else x.view(word_dtype(x.dtype))


def from_words(words: Array, dtype: DType) -> Array:
    return words != 0 if dtype == np.bool_ else words.view(dtype)


def is_narrow_float(dtype: Any) -> bool:
    """Whether XLA may change a NaN of this dtype just by moving it, as it does in bfloat16."""
    info: Any = jnp.finfo  # `itemsize` is 1 for a float of four bits too.
    return bool(jnp.issubdtype(dtype, jnp.floating)) and info(dtype).bits in (8, 16)


def move(function: Callable[..., Array], values: tuple[Array, ...], *places: Any) -> Array:
    """`function(*values, *places)` with every bit kept, for one that only moves or zeroes values.

    Args:
        values: Arrays of one dtype.
        places: The masks and indices that the function needs. It must not close over a tracer.
    """
    if is_narrow_float(values[0].dtype) and any(
        isinstance(x, jax.Array) for x in jax.tree.leaves((values, places))
    ):
        return _move_words(function, values, places)
    return function(*values, *places)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _move_words(function: Callable[..., Array], values: tuple[Array, ...], places: Any) -> Array:
    return from_words(function(*map(to_words, values), *places), values[0].dtype)


@_move_words.defjvp
def _move_tangents(function: Callable[..., Array], primals: Any, tangents: Any) -> Any:
    """A gradient would not pass through the integers."""
    return _move_words(function, *primals), function(*tangents[0], *primals[1])


def to_bytes(words: Array) -> Array:
    """Splits each word along the last axis into its little-endian bytes."""
    return _contiguous(words).view(np.uint8)


def from_bytes(data: Array, dtype: DType) -> Array:
    return _contiguous(data).view(dtype)


def _contiguous(x: Array) -> Array:
    return x if isinstance(x, jax.Array) else np.ascontiguousarray(x)

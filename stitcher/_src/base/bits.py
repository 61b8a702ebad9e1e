"""An array's values as *words*: unsigned integers with the same bits. For NumPy and JAX alike."""

import numpy as np
from numpy.typing import DTypeLike

from stitcher._src.base.arrays import Array, DType


def word_dtype(dtype: DType) -> DType:
    """The unsigned integer of the same size."""
    return np.dtype(f"u{dtype.itemsize}")


def to_words(x: Array) -> Array:
    return x.astype(np.uint8) if x.dtype == bool else x.view(word_dtype(x.dtype))


def from_words(words: Array, dtype: DType) -> Array:
    values: Array = words != 0 if dtype == np.bool_ else words.view(np.dtype(dtype))
    return values


def to_bytes(words: Array) -> Array:
    """Splits each word along the last axis into its little-endian bytes."""
    return from_bytes(words, np.uint8)


def from_bytes(data: Array, dtype: DTypeLike) -> Array:
    """Joins the bytes along the last axis into words of `dtype`."""
    return (np.ascontiguousarray(data) if isinstance(data, np.ndarray) else data).view(
        np.dtype(dtype)
    )

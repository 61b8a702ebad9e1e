"""Named arrays, one after another in a row of bytes."""

import math
from collections.abc import Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

Layout: TypeAlias = Mapping[str, tuple[DTypeLike, tuple[int, ...]]]  # Each field's dtype and shape.


def nbytes(layout: Layout) -> int:
    return sum(np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in layout.values())


def to_bytes(layout: Layout, fields: Mapping[str, ArrayLike]) -> jax.Array:
    """The fields in the layout's order, as `uint8[nbytes(layout)]`."""
    pieces = []
    for name, (dtype, shape) in layout.items():
        field = jnp.asarray(fields[name]).reshape(shape)
        field = _fold(field) if dtype == np.int8 else field.astype(dtype)
        pieces.append(jax.lax.bitcast_convert_type(field, np.uint8).ravel())
    return jnp.concatenate(pieces)


def from_bytes(layout: Layout, row: jax.Array) -> dict[str, jax.Array]:
    """The fields of a row. Those of one byte come back as `int32`, as Craftax has them."""
    fields, start = {}, 0
    for name, (dtype, shape) in layout.items():
        width = np.dtype(dtype).itemsize
        piece = row[start : start + width * math.prod(shape)]
        start += piece.size
        if width == 1:
            field = jax.lax.bitcast_convert_type(piece, dtype).astype(np.int32)
        else:
            field = jax.lax.bitcast_convert_type(piece.reshape(-1, width), dtype)
        fields[name] = field.reshape(shape)
    return fields


def _fold(number: jax.Array) -> jax.Array:
    """Returns an `int8` that Craftax renders exactly like `number`.

    Beyond two digits, the picture depends on the sign and on the last digit alone.
    """
    number = number.astype(np.int32)
    return (10 * jnp.clip(number // 10, -12, 11) + number % 10).astype(np.int8)

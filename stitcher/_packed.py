"""A packed leaf as a pytree node, which knows how to unpack itself."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from stitcher._bits import Array, DType, fits_device, from_words, namespace, to_words
from stitcher.packing import Packing
from stitcher.segment import PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Stands in a tree for an array `[..., *row_shape]`.

    Attributes:
        data: `uint8[..., nbytes]`.
        misfit_column: On the way in, for each row: 1 + the first column that does not fit, or 0.
        misfit_value: The value in that column.
        present: On the way out, if some rows stand for zeros: a mask of the others.
    """

    data: Array
    misfit_column: Array
    misfit_value: Array
    packing: Packing = field(metadata={"static": True})
    row_shape: tuple[int, ...] = field(metadata={"static": True})
    dtype: DType = field(metadata={"static": True})
    present: Array = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], *self.row_shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def unpack(self) -> Array:
        if isinstance(self.data, jax.Array) and not fits_device(self.dtype):
            raise ValueError(
                f"A packed {self.dtype} leaf cannot be unpacked by JAX with x64 off. Keep it as "
                'NumPy arrays, or call jax.config.update("jax_enable_x64", True).'
            )
        words = self.packing.decode(self.data, math.prod(self.row_shape), self.dtype)
        if self.present is not None:
            words = namespace(words).where(self.present[..., None], words, 0)
        return from_words(words, self.dtype).reshape(self.shape)


def is_packed(x: Any) -> bool:
    return isinstance(x, Packed)


def unpack_tree(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.unpack() if is_packed(x) else x, tree, is_leaf=is_packed)


def check_packing(packing: Packing, label: str, row_shape: tuple[int, ...], dtype: Any) -> None:
    """Raises a `ValueError` unless rows like these are what `packing` is for."""
    width = math.prod(row_shape)
    if packing.width not in (None, width):
        raise ValueError(
            f"{label} has rows of shape {row_shape}, or {width} columns, but its packing covers "
            f"{packing.width}. Use the packing of this environment."
        )
    if not isinstance(dtype, np.dtype) or dtype.kind == "c":
        raise ValueError(f"{label} is {dtype}, which cannot be packed. Leave it out of `pack`.")
    try:
        packing.nbytes(width, dtype)
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from None


def pack(x: Array, packing: Packing, leading: int) -> Packed:
    """Packs the rows that follow `leading` axes, where `x` lives. Notes what does not fit."""
    xp, dtype, row_shape = namespace(x), x.dtype, x.shape[leading:]
    width = math.prod(row_shape)
    words = to_words(x).reshape(*x.shape[:leading], width)
    data = packing.encode(words, dtype)
    misfits = packing.misfits(words, packing.decode(data, width, dtype), dtype)
    first = misfits.argmax(axis=-1, keepdims=True)
    column = xp.where(xp.take_along_axis(misfits, first, axis=-1), first + 1, 0).astype(np.int32)
    value = from_words(xp.take_along_axis(words, first, axis=-1), dtype)
    return Packed(data, column[..., 0], value[..., 0], packing, row_shape, dtype)


pack_on_device = jax.jit(pack, static_argnums=(1, 2))

"""A packed leaf as a pytree node, which knows how to unpack itself."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

import jax
import numpy as np

from stitcher._src.base.arrays import Array, DType, PyTree, namespace
from stitcher._src.base.bits import from_words, to_words
from stitcher._src.base.dtypes import fits_device
from stitcher._src.base.trees import ArrayNode
from stitcher._src.packing.parts import Packing

if TYPE_CHECKING:
    from typing_extensions import TypeIs


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed(ArrayNode):
    """Stands in a tree for an array `[..., *row_shape]`.

    Attributes:
        data: `uint8[..., nbytes]`.
        misfit_column: In a segment, `[...]`: 1 + the first column that does not fit, or 0.
        misfit_value: The value in that column.
        present: In a batch, `[...]`: a mask of the rows that are real. The others unpack to zeros.
    """

    data: Array
    misfit_column: Array | None
    misfit_value: Array | None
    packing: Packing = field(metadata={"static": True})
    row_shape: tuple[int, ...] = field(metadata={"static": True})
    dtype: DType = field(metadata={"static": True})
    present: Array | None = None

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


Value: TypeAlias = Array | Packed  # A leaf of a segment or of a batch.


def is_packed(x: object) -> "TypeIs[Packed]":
    return isinstance(x, Packed)


def unpack_tree(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.unpack() if is_packed(x) else x, tree, is_leaf=is_packed)


def pack(x: Array, packing: Packing, leading: int) -> Packed:
    """Packs the rows that follow `leading` axes, on the host or the device that holds `x`.

    A value that does not fit cannot raise under `jit`, so it is noted in the result.
    """
    xp, dtype, row_shape = namespace(x), x.dtype, x.shape[leading:]
    width = math.prod(row_shape)
    words = to_words(x).reshape(*x.shape[:leading], width)
    data, column = packing.pack(words, dtype)
    value = xp.take_along_axis(words, xp.maximum(column - 1, 0)[..., None], axis=-1)
    return Packed(data, column, from_words(value, dtype)[..., 0], packing, row_shape, dtype)


pack_on_device = jax.jit(pack, static_argnums=(1, 2))

"""A packed leaf as a pytree node, which knows how to unpack itself."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
from jax.sharding import PartitionSpec

from stitcher._src.base.arrays import Array, DType, PyTree, namespace
from stitcher._src.base.bits import from_words, to_words
from stitcher._src.base.dtypes import fits_device
from stitcher._src.base.trees import ArrayNode
from stitcher._src.packing.parts import Packing

if TYPE_CHECKING:
    from typing_extensions import TypeIs


class Deferred(ArrayNode, ABC):
    """A pytree node in place of an array, packed or derived. `unpack` gives the array."""

    dtype: DType

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @abstractmethod
    def unpack(self) -> Array: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed(Deferred):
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

    def unpack(self) -> Array:
        if isinstance(self.data, jax.Array) and not fits_device(self.dtype):
            raise ValueError(
                f"A packed {self.dtype} leaf cannot be unpacked by JAX with x64 off. Keep it as "
                'NumPy arrays, or call jax.config.update("jax_enable_x64", True).'
            )
        decode = partial(self.packing.decode, width=math.prod(self.row_shape), dtype=self.dtype)
        words = row_by_row(decode, self.data, self.data.ndim - 1)
        if self.present is not None:
            words = namespace(words).where(self.present[..., None], words, 0)
        return from_words(words, self.dtype).reshape(self.shape)


Value: TypeAlias = Array | Packed  # A leaf of a segment or of a batch.


def is_packed(x: object) -> "TypeIs[Packed]":
    return isinstance(x, Packed)


def is_deferred(x: object) -> "TypeIs[Deferred]":
    return isinstance(x, Deferred)


def unpack_tree(tree: PyTree) -> PyTree:
    """Unpacks the packed leaves, and computes the derived ones."""
    return jax.tree.map(lambda x: x.unpack() if is_deferred(x) else x, tree, is_leaf=is_deferred)


def pack(x: Array, packing: Packing, leading: int) -> Packed:
    """Packs the rows that follow `leading` axes, on the host or the device that holds `x`.

    Nothing can raise under `jit`, so an outlier is recorded in `misfit_column` and `misfit_value`.
    """
    xp, dtype, row_shape = namespace(x), x.dtype, x.shape[leading:]
    width = math.prod(row_shape)
    words = to_words(x).reshape(*x.shape[:leading], width)
    data, column = row_by_row(partial(packing.pack, dtype=dtype), words, leading)
    value = xp.take_along_axis(words, xp.maximum(column - 1, 0)[..., None], axis=-1)
    return Packed(data, column, from_words(value, dtype)[..., 0], packing, row_shape, dtype)


pack_on_device = jax.jit(pack, static_argnums=(1, 2))


def row_by_row(function: Callable[[PyTree], PyTree], tree: PyTree, leading: int) -> PyTree:
    """Calls `function`, which must treat each row of `tree` independently.

    JAX cannot infer that independence for a gather or a reshape. So if the leading axes are sharded
    over a mesh's explicit axes, each device calls the function on its own rows.
    """
    traced = [jax.typeof(x) for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer)]
    if not (split := [x.sharding for x in traced if any(x.sharding.spec[:leading])]):
        return function(tree)
    spec = PartitionSpec(*split[0].spec[:leading])
    tree = jax.sharding.reshard(tree, split[0].update(spec=spec))
    specs: Any = {"in_specs": (spec,), "out_specs": spec}
    return jax.shard_map(function, mesh=split[0].mesh, check_vma=False, **specs)(tree)

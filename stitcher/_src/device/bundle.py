"""Joins many small arrays into a few large ones, since each transfer has a fixed cost."""

import math
from dataclasses import dataclass, field, replace
from typing import Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from stitcher._src.base.arrays import Array, DType, PyTree

_LARGE_BYTES = 2**20  # Such a leaf travels alone, which spares it two copies.
_JOINED = frozenset(map(np.dtype, "?bhilBHILfd"))  # XLA may alter the NaNs of narrow floats.
_WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}

_Place: TypeAlias = tuple[int, int | None, tuple[int, ...], DType]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bundle:
    """A tree whose small leaves are joined into one flat array for each size of dtype.

    Attributes:
        places: For each leaf: its array, its offset there (`None` if it is all of it), its shape
            and its dtype.
    """

    arrays: list[Array]
    structure: jax.tree_util.PyTreeDef = field(metadata={"static": True})
    places: tuple[_Place, ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: PyTree, *, join: bool = True) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        groups: list[list[Array]] = []
        open_groups: dict[int, tuple[int, int]] = {}  # By item size: a group, and its length.
        places: list[_Place] = []
        for x in leaves:
            if join and is_small(x):
                size = x.dtype.itemsize
                group, offset = open_groups.get(size, (len(groups), 0))
                open_groups[size] = group, offset + x.size
                if not offset:
                    groups.append([])
                groups[group].append(x.ravel().view(_WORDS[size]))
                places.append((group, offset, x.shape, x.dtype))
            else:
                places.append((len(groups), None, x.shape, x.dtype))
                groups.append([x])
        return cls(list(map(_join, groups)), structure, tuple(places))

    def to_device(self) -> Self:
        """Starts the transfer of the large arrays. Small ones stay NumPy, as arguments of `jit`.

        On a CPU, a small array takes 20 µs as an argument, and 65 µs in `device_put`.
        """
        large = {i: x for i, x in enumerate(self.arrays) if not is_small(x)}
        if not large:
            return self
        sent = jax.device_put(large)
        return replace(self, arrays=[sent.get(i, x) for i, x in enumerate(self.arrays)])

    def open(self) -> PyTree:
        return self.structure.unflatten(
            self.arrays[i]
            if offset is None
            else self.arrays[i][offset : offset + math.prod(shape)].view(dtype).reshape(shape)
            for i, offset, shape, dtype in self.places
        )


def is_small(x: Array) -> bool:
    return x.dtype in _JOINED and 0 < x.size * x.dtype.itemsize < _LARGE_BYTES


def _join(arrays: list[Array]) -> Array:
    if len(arrays) == 1:
        return arrays[0]
    if not all(type(x) is np.ndarray for x in arrays):
        return jnp.concatenate(arrays)
    # Unlike NumPy, this keeps the GIL. Beside a busy Python thread, `batches` is 1.4x as fast.
    return np.frombuffer(bytearray().join([x.data for x in arrays]), arrays[0].dtype)  # type: ignore[union-attr]

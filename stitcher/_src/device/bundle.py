"""Many small arrays as a few large ones, since each transfer has a fixed cost."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from stitcher._src.base.arrays import Array, DType, PyTree
from stitcher_storage import pieces

_LARGE_BYTES = 2**20  # Such a leaf travels alone, which spares it two copies.
_MANY = 32  # So many small arrays are worth a program that copies them.
_JOINED = frozenset(map(np.dtype, "?bhilBHILfd"))  # XLA may alter the NaNs of narrow floats.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bundle:
    """A tree whose small leaves are joined into one flat array for each dtype.

    Attributes:
        places: For each leaf: its array, its offset there (`None` if it is all of it), its shape.
    """

    arrays: list[Array]
    structure: jax.tree_util.PyTreeDef = field(metadata={"static": True})
    places: tuple[tuple[int, int | None, tuple[int, ...]], ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: PyTree, *, join: bool = True) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        groups: list[list[Array]] = []
        open_groups: dict[DType, tuple[int, int]] = {}  # By dtype: the group, and its size so far.
        places: list[tuple[int, int | None, tuple[int, ...]]] = []
        for x in leaves:
            if join and _is_small(x):
                group, offset = open_groups.get(x.dtype, (len(groups), 0))
                open_groups[x.dtype] = group, offset + x.size
                if not offset:
                    groups.append([])
                groups[group].append(x.ravel())
                places.append((group, offset, x.shape))
            else:
                places.append((len(groups), None, x.shape))
                groups.append([x])
        return cls(list(map(_join, groups)), structure, tuple(places))

    def to_device(self) -> Self:
        """Starts the transfer. A small array takes a CPU 20 µs as an argument, and 65 to put."""
        small = {i: x for i, x in enumerate(self.arrays) if _is_small(x)}
        if len(small) < _MANY:
            return replace(self, arrays=jax.device_put(self.arrays))
        rest = {i: x for i, x in enumerate(self.arrays) if i not in small}
        arrays = _copy(small) | jax.device_put(rest)
        return replace(self, arrays=[arrays[i] for i in range(len(arrays))])

    def open(self) -> PyTree:
        return self.structure.unflatten(
            self.arrays[i]
            if offset is None
            else self.arrays[i][offset : offset + math.prod(shape)].reshape(shape)
            for i, offset, shape in self.places
        )


def _is_small(x: Array) -> bool:
    return x.dtype in _JOINED and 0 < x.size * x.dtype.itemsize < _LARGE_BYTES


@jax.jit
def _copy(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.copy, tree)


def _join(arrays: list[Array]) -> Array:
    if len(arrays) == 1:
        return arrays[0]
    on_host = [x for x in arrays if isinstance(x, np.ndarray)]
    return pieces.join(on_host) if len(on_host) == len(arrays) else jnp.concatenate(arrays)

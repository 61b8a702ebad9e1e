"""An array whose rows are read when they are asked for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partialmethod
from math import prod
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from stitcher._src.base.arrays import DType, HostArray, Ints

_ITERATION_BYTES = 2**22  # What a loop over the rows reads at once.


@dataclass(frozen=True, eq=False)
class LazyArray(NDArrayOperatorsMixin):
    """One leaf of an episode. Indexing reads a part; `np.asarray` and operators read it all.

    The methods `any`, `all`, `sum`, `mean`, `min`, `max`, `argmin` and `argmax` also read it all.

    Attributes:
        shape: `[length, ...]`.
        dtype: The leaf's dtype when it was added. PRNG keys come as their `uint32` data.
    """

    shape: tuple[int, ...]
    dtype: DType
    _read: Callable[[Ints], HostArray] = field(repr=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """Its size once it is read."""
        return prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        step = max(_ITERATION_BYTES * len(self) // max(self.nbytes, 1), 1)
        for start in range(0, len(self), step):
            yield from self[start : start + step]

    def __getitem__(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if first is None or first is Ellipsis or np.ndim(first) > 1:
            return np.asarray(self)[index]
        rows = np.arange(len(self))[first]
        # Read just these rows, and leave the meaning of the rest of the index to NumPy.
        local = (
            slice(None) if isinstance(first, slice) else np.arange(rows.size).reshape(rows.shape)
        )
        return self._read(rows.ravel())[local, *rest]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, LazyArray) for x in options.get("out", ())):
            return NotImplemented
        arrays = (np.asarray(x) if isinstance(x, LazyArray) else x for x in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        return np.asarray(self._read(np.arange(len(self))), dtype)

    def _reduce(self, name: str, /, *args: Any, **options: Any) -> Any:
        return getattr(np.asarray(self), name)(*args, **options)

    any, all = partialmethod(_reduce, "any"), partialmethod(_reduce, "all")
    sum, mean = partialmethod(_reduce, "sum"), partialmethod(_reduce, "mean")
    min, max = partialmethod(_reduce, "min"), partialmethod(_reduce, "max")
    argmin, argmax = partialmethod(_reduce, "argmin"), partialmethod(_reduce, "argmax")


def select_rows(array: LazyArray, rows: Ints) -> LazyArray:
    """These rows of an array, still unread."""
    return LazyArray((len(rows), *array.shape[1:]), array.dtype, lambda at: array[rows[at]])

"""The types of arrays. This module does not import JAX, so that `stitcher info` starts fast."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, Union, cast

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import jax

DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]
NamedArrays: TypeAlias = dict[str, HostArray]
Array: TypeAlias = Union[HostArray, "jax.Array"]  # For code that runs on the host and in `jit`.

PyTree: TypeAlias = Any
KeyPath: TypeAlias = tuple[Any, ...]  # From the root of a pytree to a leaf.
Key: TypeAlias = str | int  # Of a child in a pytree.


class Namespace(Protocol):
    """The functions that `numpy` and `jax.numpy` share."""

    def __getattr__(self, name: str) -> Callable[..., Array]: ...


def namespace(x: object) -> Namespace:
    """`jax.numpy` for a JAX array, and `numpy` for anything else."""
    jax = sys.modules.get("jax")
    return cast(Namespace, jax.numpy if jax and isinstance(x, jax.Array) else np)

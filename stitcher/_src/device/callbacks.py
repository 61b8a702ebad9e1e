"""Hands arrays from a running program to Python, bit for bit, without blocking JAX's threads."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from stitcher._src.base.arrays import HostArray, PyTree
from stitcher._src.base.bits import to_words
from stitcher._src.base.dtypes import is_narrow_float

# On the CPU, JAX leaves the copy of an argument of 100 KiB or more to its own threads.
_PIECE_BYTES = 96 * 1024


def call_host(function: Callable[[PyTree], None], tree: PyTree) -> None:
    """Has the program call a function with a tree, as NumPy arrays that it may keep but not change.

    NumPy arrays in the tree are copied now, and never go to the device.
    """
    leaves, structure = jax.tree.flatten(tree)
    constants = {i: np.array(x) for i, x in enumerate(leaves) if not isinstance(x, jax.Array)}
    kinds = {i: (x.shape, x.dtype) for i, x in enumerate(leaves) if i not in constants}
    pieces: dict[int, list[HostArray]] = {}

    def receive(i: int, numbered: tuple[jax.Array, jax.Array]) -> None:
        number, piece = numbered
        pieces[i][int(number) :] = [np.array(piece)]  # It also drops what a failed run left.

    def finish(small: dict[int, jax.Array]) -> None:
        arrays = dict(constants)
        for i, (shape, dtype) in kinds.items():
            x = np.array(small[i]) if i in small else np.concatenate(pieces[i])[: math.prod(shape)]
            arrays[i] = x.view(dtype).reshape(shape)
        for received in pieces.values():
            received.clear()
        function(jax.tree.unflatten(structure, [arrays[i] for i in range(len(arrays))]))

    small = {}
    for i in kinds:
        x = to_words(leaves[i]) if is_narrow_float(leaves[i].dtype) else leaves[i]
        if jax.default_backend() == "cpu" and x.size > (size := _PIECE_BYTES // x.dtype.itemsize):
            rows, pieces[i] = jnp.pad(x.ravel(), (0, -x.size % size)).reshape(-1, size), []
            send = partial(io_callback, partial(receive, i), None, ordered=True)
            jax.lax.map(send, (jnp.arange(len(rows)), rows))
        else:
            small[i] = x
    io_callback(finish, None, for_callback(small), ordered=True)


def for_callback(tree: PyTree) -> PyTree:
    """Makes a tree safe to pass to a callback.

    On a GPU, JAX 0.11's compiler aborts if a callback gets a plain slice of a scan's input.
    """
    return jax.lax.optimization_barrier(tree)

"""Hands arrays from a running program to Python, bit for bit, without blocking JAX's threads."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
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


def call_host(function: Callable[[PyTree], PyTree], tree: PyTree, like: PyTree = None) -> PyTree:
    """Has the program call a function with a tree, as NumPy arrays that it may keep but not change.

    NumPy arrays in the tree are copied now, and never go to the device.

    Args:
        like: The shapes and dtypes of what the function returns, and so of the result.
    """
    arrays, rebuild = split_constants(tree)
    shapes = [x.shape for x in arrays]
    on_cpu = jax.default_backend() == "cpu"
    large = [i for i, x in enumerate(arrays) if on_cpu and x.size * x.dtype.itemsize > _PIECE_BYTES]

    # Several threads may run the program at once. So each call files its pieces under a ticket.
    tickets = itertools.count()
    pieces: defaultdict[tuple[int, int], list[HostArray]] = defaultdict(list)

    def receive(i: int, ticket: jax.Array, piece: jax.Array) -> None:
        pieces[int(ticket), i].append(np.array(piece))

    def finish(ticket: jax.Array, small: dict[int, jax.Array]) -> PyTree:
        received = {i: np.array(x) for i, x in small.items()}
        for i in large:
            flat = np.concatenate(pieces.pop((int(ticket), i)))
            received[i] = flat[: math.prod(shapes[i])].reshape(shapes[i])
        return function(rebuild([received[i] for i in range(len(shapes))]))

    ticket = None
    if large:
        ticket = io_callback(lambda: np.int32(next(tickets) % 2**31), np.int32(0), ordered=True)
    for i in large:
        x, size = arrays[i], _PIECE_BYTES // arrays[i].dtype.itemsize
        send = partial(io_callback, partial(receive, i), None, ticket, ordered=True)
        jax.lax.map(send, jnp.pad(x.ravel(), (0, -x.size % size)).reshape(-1, size))
    small = {i: x for i, x in enumerate(arrays) if i not in large}
    # On a GPU, JAX 0.11's compiler aborts if a callback gets a plain slice of a scan's input.
    return io_callback(finish, like, ticket, jax.lax.optimization_barrier(small), ordered=True)


def split_constants(
    tree: PyTree,
) -> tuple[list[jax.Array], Callable[[Sequence[HostArray]], PyTree]]:
    """A tree's JAX arrays, and a function that builds the tree from their values on the host.

    Narrow floats travel as words, since XLA may alter their NaNs. The function holds a copy of the
    other leaves, and no tracer.
    """
    leaves, structure = jax.tree.flatten(tree)
    constants = {i: np.array(x) for i, x in enumerate(leaves) if not isinstance(x, jax.Array)}
    dtypes = {i: x.dtype for i, x in enumerate(leaves) if i not in constants}

    def rebuild(arrays: Sequence[HostArray]) -> PyTree:
        found = constants | {i: x.view(dtypes[i]) for i, x in zip(dtypes, arrays, strict=True)}
        return jax.tree.unflatten(structure, [found[i] for i in range(len(found))])

    arrays = [to_words(leaves[i]) if is_narrow_float(dtypes[i]) else leaves[i] for i in dtypes]
    return arrays, rebuild  # type: ignore[return-value]

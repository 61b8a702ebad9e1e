"""Hands arrays from a running program to Python, bit for bit, without blocking JAX's threads."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from stitcher._src.base.arrays import Array, HostArray, PyTree
from stitcher._src.base.bits import to_words
from stitcher._src.base.dtypes import is_narrow_float
from stitcher._src.device.placement import own_programs

# On the CPU, JAX leaves the copy of an argument of 100 KiB or more to its own threads.
_PIECE_BYTES = 96 * 1024


def call_host(function: Callable[[PyTree], PyTree], tree: PyTree, like: PyTree = None) -> PyTree:
    """Calls `function(tree)` on the host. It gets NumPy arrays, which it may keep but not change.

    The tree travels as one array of bytes, since each argument of a callback takes 0.1 ms. NumPy
    arrays in it are copied now, and never go to the device.

    Args:
        like: The shapes and dtypes of what the function returns, and so of the result.
    """
    arrays, rebuild = split_constants(tree)
    if not arrays:
        return io_callback(lambda: function(rebuild([])), like, ordered=True)
    parts, kinds = list(map(_to_bytes, arrays)), [(x.shape, x.dtype) for x in arrays]
    starts = [0, *itertools.accumulate(map(len, parts))]

    def finish(data: Array) -> PyTree:
        data = np.array(data)
        found = zip(kinds, starts, strict=False)
        return function(rebuild([np.ndarray(*kind, data, start) for kind, start in found]))

    # On a GPU, JAX 0.11's compiler aborts if a callback gets a plain slice of a scan's input.
    data = jax.lax.optimization_barrier(jnp.concatenate(parts))
    if len(data) <= _PIECE_BYTES or jax.default_backend() != "cpu":
        return io_callback(finish, like, data, ordered=True)

    # Several threads may run the program at once, so each call keys its pieces by a ticket.
    tickets, pieces = itertools.count(), defaultdict[int, list[HostArray]](list)

    def receive(ticket: jax.Array, piece: jax.Array) -> None:
        pieces[int(ticket)].append(np.array(piece))

    ticket = io_callback(lambda: np.int32(next(tickets) % 2**31), np.int32(0), ordered=True)
    data = jnp.pad(data, (0, -len(data) % _PIECE_BYTES)).reshape(-1, _PIECE_BYTES)
    jax.lax.map(partial(io_callback, receive, None, ticket, ordered=True), data)
    return io_callback(
        lambda x: finish(np.concatenate(pieces.pop(int(x)))), like, ticket, ordered=True
    )


@own_programs()
def allow_callbacks() -> None:
    """Lets this thread's programs have ordered callbacks under a transfer guard.

    A thread's first such program, and the first after a barrier, transfers JAX's ordering token.
    """
    with jax.core.eval_context():
        _empty_callback()


def wait_for_callbacks() -> None:
    """Waits for the callbacks of this thread's programs."""
    jax.effects_barrier()
    allow_callbacks()


@jax.jit
def _empty_callback() -> None:
    io_callback(lambda: None, None, ordered=True)


def _to_bytes(x: jax.Array) -> jax.Array:
    """Returns an array's bytes, padded so that the next array is aligned."""
    if (bits := jax.dtypes.itemsize_bits(x.dtype)) < 8:  # NumPy gives each a whole byte.
        x = x.view(f"uint{bits}").astype(np.uint8)
    data = x.ravel().view(np.uint8)
    return jnp.pad(data, (0, -len(data) % 16))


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

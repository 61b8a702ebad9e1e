"""New stretches on their way to a pool, in pieces of one shape, so that one program writes all."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from stitcher._src.base.arrays import HostArray
from stitcher._src.read.pool.layout import PoolLayout, Stretches
from stitcher._src.read.pool.pool import Pool, empty_pool


class Piece(NamedTuple):
    """Stretches for each shard, of which the first `size` are to be used."""

    stretches: Stretches
    size: int


# Takes a piece to where it is needed, on the thread that read it. Equal ones must act alike.
Send: TypeAlias = Callable[[Piece], Piece]


@dataclass(frozen=True)
class ToDevice:
    """Sends pieces to where a pool lies, from any thread.

    Attributes:
        committed: Whether the pool is bound there. If a piece changed that, the learner would
            compile again.
    """

    layout: PoolLayout
    sharding: Any
    committed: bool

    @classmethod
    def of(cls, pool: Pool) -> "ToDevice":
        held = pool.held if isinstance(pool.held, jax.Array) else jax.device_put(pool.held)
        return cls(pool.layout, held.sharding, held.committed)

    def empty_pool(self, layout: PoolLayout) -> Pool:
        """One of another layout, in the same place."""
        if layout.sharding:
            return empty_pool(layout)
        with jax.default_device(next(iter(self.sharding.device_set))):
            pool = empty_pool(layout)
        return jax.device_put(pool, self.sharding) if self.committed else pool

    def __call__(self, piece: Piece) -> Piece:
        layout = self.layout
        stretches = _padded(piece, layout.local_shards, layout.piece)
        if placement := layout.placement(layout.piece):
            return piece._replace(stretches=placement.put(stretches))
        if self.committed:
            return piece._replace(stretches=jax.device_put(stretches, self.sharding))
        with jax.default_device(*self.sharding.device_set):
            return piece._replace(stretches=jax.device_put(stretches))


def stay(piece: Piece) -> Piece:
    """Leaves a piece on the host, for a callback, which may not ask JAX for any work."""
    return piece


def joined(pieces: Iterable[Piece], layout: PoolLayout, room: int) -> tuple[Stretches, np.int32]:
    """The pieces of one shard in arrays with `room` for more, and how many stretches they were."""
    whole, size = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), layout.shapes(room)), 0
    for piece in pieces:
        for target, x in zip(*map(jax.tree.leaves, (whole, piece.stretches)), strict=True):
            target[size : size + piece.size] = x[: piece.size]
        size += piece.size
    return whole, np.int32(size)


def _padded(piece: Piece, shards: int, room: int) -> Stretches:
    def pad(x: HostArray) -> HostArray:
        x = x.reshape(shards, -1, *x.shape[1:])
        whole = np.zeros((shards, room, *x.shape[2:]), x.dtype)
        whole[:, : x.shape[1]] = x
        return whole.reshape(-1, *x.shape[2:])

    stretches: Stretches = piece.stretches
    return stretches if piece.size == room else jax.tree.map(pad, stretches)

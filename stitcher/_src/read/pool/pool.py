"""`Pool`: a ring for each member of a source, drawn from as one."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stitcher._src.base.arrays import Array
from stitcher._src.base.caller import is_compiling
from stitcher._src.base.checks import check_share
from stitcher._src.read import mixing, programs
from stitcher._src.read.pool.closures import noted
from stitcher._src.read.pool.ring import Ring, draw, without_newest
from stitcher._src.read.request import Request, Size, check_gamma


@dataclass(frozen=True, eq=False, repr=False)
class Pool:
    """Rows of a buffer on the device, still packed, with their goals. It is a pytree of arrays.

    Get one from a buffer's `pool`, pass it to your jitted functions as an argument, and renew its
    rows with `refill`. Its fields are internal.

    With x64 off, a packed 64-bit leaf is held unpacked, in 32 bits.

    Attributes:
        rings: One ring of rows for each buffer or sampler that it draws from.
        shares: A mixture's shares. Otherwise empty.
    """

    rings: dict[int, Ring]
    shares: tuple[float, ...]

    @property
    @jax.transfer_guard("allow")
    def ready(self) -> jax.Array:
        """Whether it holds a row of every source, as a boolean array. If not, a batch is zeros."""
        rings = _watched(self).values()
        return jnp.stack([(ring.held > 0).all(axis=-1) for ring in rings]).all(axis=0)

    @property
    def added(self) -> jax.Array:
        """The rows that the last refill put in, or the first fill, as an integer array.

        It is 0 if there was nothing to draw, or if `in_jit.refill` would have had to wait.
        """
        return jnp.stack([ring.added.sum(axis=-1) for ring in self.rings.values()]).sum(axis=0)

    def sample(
        self,
        key: jax.Array,
        size: Size,
        gamma: float | Array | None = None,
        unpack: bool = True,
        *,
        beta: float | Array = 1.0,
    ) -> Any:
        """Draws a `Batch` or a `WindowBatch`, with replacement, as the buffer's `sample` would.

        It is pure, and works under `jit`, `scan`, `vmap` and `shard_map`.

        Args:
            key: A PRNG key.
            size: A size, or a shape. If the pool is sharded, so is the batch, and each device draws
                from its own rows. Inside `shard_map`, it is the size for this device.
            gamma: The discount of one step, from 0 to 1. A pool with `n_step` needs it. It may be
                traced, and a value outside that range then gives discounts of NaN.
            unpack: With `False`, packed leaves stay packed, for the buffer's `unpack`.
            beta: As in the buffer's `sample`, using each row's probability when it entered the
                pool. It may be traced, like `gamma`.
        """
        return self._draw(key, size, gamma, unpack, beta, once=False)[1]

    def take(
        self,
        key: jax.Array,
        size: Size,
        gamma: float | Array | None = None,
        unpack: bool = True,
        *,
        beta: float | Array = 1.0,
    ) -> tuple["Pool", Any, jax.Array]:
        """Removes the newest rows, so that each is used once. Returns `(pool, batch, ready)`.

        If you take as many rows as you refill, the batches are those of the buffer's `sample`. With
        too few rows, `ready` is false, the batch is zeros and the pool is unchanged. It is pure.

        Args:
            key: A PRNG key. It only rounds the shares of a mixture.
            size: A size, or a shape.
            gamma: As in `sample`.
            unpack: As in `sample`.
            beta: As in `sample`.
        """
        return self._draw(key, size, gamma, unpack, beta, once=True)

    def __repr__(self) -> str:
        rows = sum(ring.layout.rows for ring in self.rings.values())
        nbytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self))
        return f"<Pool with room for {rows:,} rows in {nbytes:,} bytes>"

    @jax.transfer_guard("allow")
    def _draw(
        self, key: jax.Array, size: Size, gamma: Any, unpack: bool, beta: Any, *, once: bool
    ) -> tuple["Pool", Any, jax.Array]:
        if not isinstance(key, jax.Array | np.ndarray):
            raise TypeError(f"A pool takes a PRNG key first, and then a size. Got {key!r}.")
        check_usable(self, "pool.take" if once else "pool.sample")
        rings, layout = _watched(self, takes=once), next(iter(self.rings.values())).layout
        sharding = None if jax.sharding.get_abstract_mesh().manual_axes else layout.sharding
        request = Request.of(size, unpack=unpack, sharding=sharding)
        gamma = gamma if _is_traced(gamma) else check_gamma(gamma, layout.plan.spec.n_step)
        numbers = _share("gamma", gamma), _share("beta", beta)
        plans = {i: ring.layout.plan for i, ring in rings.items()}
        how = replace(mixing.Split.of(self.shares or (1.0,), request, plans), axes=layout.axes)
        needed = {i: _per_shard(rings[i], shape) for i, shape in how.shapes.items() if once}
        ready = jnp.stack([ring.held >= needed.get(i, 1) for i, ring in rings.items()]).all(axis=0)

        keys: Any = jax.random.split(key, len(self.shares) + 1) if self.shares else [key]
        is_traced, batches = any(map(_is_traced, (ready, key, *numbers))), {}
        for i, shape in how.shapes.items():
            arrays = rings[i].bare, None if once else keys[i], *numbers, ready
            static = plans[i].relabel, shape, how.sharding, how.unpack and not self.shares
            batches[i] = draw(arrays, *static) if is_traced else programs.run(draw, arrays, *static)
        if self.shares:
            shifts = (jax.random.bits(keys[-1], (2,), np.uint32) % mixing.SHIFTS).astype(np.int32)
            batches[0] = mixing.mix(how, batches, shifts, ready)
        left = {i: without_newest(rings[i], count, ready) for i, count in needed.items()}
        return Pool(rings | left, self.shares), batches[0], ready.all()


def _watched(pool: Pool, *, takes: bool = False) -> dict[int, Ring]:
    """Returns the pool's rings. If `jit` closes over them, records that for `refill` to detect."""
    # Inside `shard_map`, and so inside `pmap`, JAX does not say what surrounds it.
    in_program = is_compiling() or jax.sharding.get_abstract_mesh().manual_axes
    if not in_program or not isinstance(pool.rings, dict):  # As a tree, it may hold anything.
        return pool.rings
    rings = dict(pool.rings)
    for i, ring in rings.items():
        held = getattr(ring, "held", None)
        if isinstance(held, jax.Array | np.ndarray) and not _is_traced(held):
            rings[i] = replace(ring, held=noted(pool, held, takes=takes))
    return rings


# JAX flattens a closed-over pool when it is passed to `scan` or another `jit`, so watch that too.
jax.tree_util.register_pytree_with_keys(
    Pool,
    lambda pool: ([(jax.tree_util.GetAttrKey("rings"), _watched(pool))], pool.shares),
    lambda shares, children: Pool(next(iter(children)), shares),
)


def check_usable(pool: Pool, call: str) -> None:
    """Raises a `ValueError` for a pool that was donated, or a stack of pools as from `vmap`."""
    for ring in pool.rings.values():
        if ring.held.ndim != 1:
            raise ValueError(
                f"{call} got {ring.held.shape[:-1]} pools in one, as from vmap. Call it under vmap "
                "too, or take one with jax.tree.map(lambda x: x[i], pool)."
            )
        x = ring.rows.index
        if isinstance(x, jax.Array) and not _is_traced(x) and x.is_deleted():
            raise ValueError(
                f"{call} got a pool that was donated, as by refill. Go on with the one that came "
                "back: pool = buffer.refill(pool, rows)."
            )


def _per_shard(ring: Ring, shape: tuple[int, ...]) -> int:
    """The rows that a batch takes from each shard."""
    count = -(-math.prod(shape) // len(ring.held))
    if count > ring.layout.capacity:
        raise ValueError(
            f"pool.take needs {math.prod(shape):,} rows of a pool that has room for "
            f"{ring.layout.rows:,}. Make a larger pool, or take fewer at a time."
        )
    return count


def _is_traced(x: object) -> bool:
    return isinstance(x, jax.core.Tracer)


def _share(name: str, x: Any) -> Array:
    """Checks a number from 0 to 1, as an array. A traced value out of range becomes NaN."""
    if not _is_traced(x):
        return np.asarray(check_share(name, x), jax.dtypes.canonicalize_dtype(float))
    if x.ndim:
        raise ValueError(f"{name} must be one number from 0 to 1, not of shape {x.shape}.")
    x = jnp.asarray(x, float)
    return jnp.where((x >= 0) & (x <= 1), x, jnp.nan)

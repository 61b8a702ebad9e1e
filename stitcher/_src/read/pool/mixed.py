"""`MixedPool`: a pool for each source of a mixture, drawn from as one."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stitcher._src.base.arrays import Array
from stitcher._src.base.checks import check_shape
from stitcher._src.read.mixing import SHIFTS, Deal, mix
from stitcher._src.read.pool.pool import Pool, check_key, check_usable
from stitcher._src.read.request import Size


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class MixedPool:
    """What a `Mixture`'s `pool` gives. It is used like a `Pool`, and is a pytree of arrays too.

    Attributes:
        pools: That of each source that has a share, by its place in the mixture's list.
        shares: Those of all sources.
    """

    pools: dict[int, Pool]
    shares: tuple[float, ...] = field(metadata={"static": True})

    @property
    def ready(self) -> jax.Array:
        """Whether every source's pool holds a row, as a boolean array. If not, a batch is zeros."""
        return jnp.stack([pool.ready for pool in self.pools.values()]).all(axis=0)

    @property
    def added(self) -> jax.Array:
        """The rows that the last refill put in, over all sources."""
        return jnp.stack([pool.added for pool in self.pools.values()]).sum(axis=0)

    def sample(
        self, key: jax.Array, size: Size, gamma: float | Array | None = None, unpack: bool = True
    ) -> Any:
        """As `Pool.sample`, with the mixture's shares in every batch.

        Args:
            key: A PRNG key.
            size: A size, or a shape.
            gamma: The discount of one step, as in `Pool.sample`.
            unpack: With `False`, leaves that all sources pack alike stay packed.
        """
        check_key(key)
        for pool in self.pools.values():
            check_usable(pool, "pool.sample")
        trees_from = min(self.pools, key=lambda i: self.pools[i].layout.schema.from_store)
        layout = self.pools[trees_from].layout
        sharding = None if jax.sharding.get_abstract_mesh().manual_axes else layout.sharding
        shape = check_shape("size", size)
        deal = Deal(self.shares, shape, sharding, trees_from, bool(unpack), layout.axes)
        keys = jax.random.split(key, len(self.shares) + 1)
        batches = {
            i: self.pools[i].sample(keys[i], shape, gamma, unpack=False)
            for i, shape in deal.shapes.items()
        }
        luck = (jax.random.bits(keys[-1], (2,), np.uint32) % SHIFTS).astype(np.int32)
        ready = jnp.stack([pool.held > 0 for pool in self.pools.values()], axis=-1)
        return mix(deal, batches, luck, ready)

    def __repr__(self) -> str:
        return f"<MixedPool of {', '.join(map(repr, self.pools.values()))}>"

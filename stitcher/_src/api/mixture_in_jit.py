"""A mixture's calls inside a jitted function. Each is made of those of its sources."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from stitcher._src.api.reader_in_jit import ReaderInJit
from stitcher._src.api.sources import Sources
from stitcher._src.base.segment import Segment
from stitcher._src.base.timing import TIMEOUT
from stitcher._src.device.callbacks import call_host
from stitcher._src.read.mixing import mix
from stitcher._src.read.pool.layout import Form
from stitcher._src.read.pool.mixed import MixedPool
from stitcher._src.read.request import Options, Size


class MixtureInJit:
    """The calls of `buffer.in_jit` but `add`, with the same arguments."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._readers = {i: ReaderInJit(engine) for i, engine in sources.engines.items()}

    def sample(
        self,
        batch_size: Size,
        *,
        wait: bool = True,
        timeout: float | None = TIMEOUT,
        **options: Unpack[Options],
    ) -> tuple[Any, jax.Array]:
        """Gives a batch and whether it is real. Until every source has enough, it is all zeros."""
        sources, batches, flags = self._sources, {}, []
        deal = sources.deal(batch_size, None, options.get("unpack", True))
        packed: dict[str, Any] = {**options, "unpack": False, "wait": wait, "timeout": timeout}
        for i, shape in deal.shapes.items():
            batches[i], flag = self._readers[i].sample(shape, **packed)
            flags.append(flag)
        ready = jnp.stack(flags)
        luck = call_host(lambda _: sources.luck(), None, np.zeros(2, np.int32))
        return mix(deal, batches, luck, ready[None]), ready.all()

    def pool(
        self,
        rows: int,
        like: Segment | None = None,
        *,
        wait: bool = True,
        timeout: float | None = TIMEOUT,
        **form: Unpack[Form],
    ) -> MixedPool:
        """A pool that is filled when the program runs. `like` is for sources with no segment."""
        pools = {}
        for i, share in self._sources.split(rows, 1).items():
            own = self._sources.like_for(i, like)
            pools[i] = self._readers[i].pool(share, own, wait=wait, timeout=timeout, **form)
        return MixedPool(pools, self._sources.shares)

    def refill(
        self, pool: MixedPool, rows: int, *, wait: bool = True, timeout: float | None = TIMEOUT
    ) -> MixedPool:
        old = self._sources.check_pool(pool, "in_jit.refill").pools
        new = {
            i: self._readers[i].refill(old[i], share, wait=wait, timeout=timeout)
            for i, share in self._sources.split(rows, 0).items()
        }
        return MixedPool(new, pool.shares)

    def update_priorities(
        self, index: jax.Array, priorities: jax.Array, *, ready: bool | jax.Array = True
    ) -> None:
        for i, own in self._sources.own_indices(index).items():
            self._readers[i].update_priorities(jnp.asarray(own), priorities, ready=ready)

"""`Mixture`: batches that hold the rows of several buffers and samplers, in exact shares."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn, Self, Unpack

import numpy as np
from jax.sharding import Sharding
from numpy.typing import ArrayLike

from stitcher._src.api import pools
from stitcher._src.api.mixture_in_jit import MixtureInJit
from stitcher._src.api.origins import check_index
from stitcher._src.api.reader import B, Reader
from stitcher._src.api.sources import Sources, naming
from stitcher._src.base.arrays import Array
from stitcher._src.base.errors import NotReady
from stitcher._src.base.segment import Segment
from stitcher._src.base.timing import TIMEOUT
from stitcher._src.device.placement import no_mesh, own_rows
from stitcher._src.inspect.episode import Episode
from stitcher._src.read.deliver import unpack_on_device
from stitcher._src.read.mixing import LANES_A_SOURCE, mix
from stitcher._src.read.pool.layout import Form
from stitcher._src.read.pool.mixed import MixedPool
from stitcher._src.read.prefetch import Batches
from stitcher._src.read.request import Options, Size


class Mixture:
    """Draws from several sources at once, such as demonstrations and online data.

    Every batch holds each source's share, to one row, however much the sources hold. So does each
    minibatch of a shape such as `(32, 256)`, and each device's part. `batch.source` is each row's
    place in the list, and `batch.index` numbers the lanes of source i from `i * 2**24`.

    Each source keeps its own goals, priorities and rate limit, and may differ from the others in
    its lanes, packing, autoreset and place. Their batches must have the same trees, shapes and
    dtypes.

    Args:
        sources: Pairs of an `EpisodeBuffer` or a `Sampler`, and its share. Shares add up to 1.
        seed: Makes its draws repeat. The sources' own random states play no part, so a buffer's
            checkpoint does not hold it: after resuming, give another seed, or none.

    Raises:
        ValueError: The sources differ in a leaf, which it names. One that has had no step yet is
            compared at the first batch, and so are the goals and rewards of relabelers.
    """

    def __init__(self, sources: Iterable[tuple[Reader, float]], *, seed: int | None = None) -> None:
        self._sources = Sources(sources, seed)
        self._readers = {i: Reader(engine) for i, engine in self._sources.engines.items()}

    @property
    def sources(self) -> tuple[Reader, ...]:
        """The buffers and samplers, in their order."""
        return self._sources.given

    @property
    def shares(self) -> tuple[float, ...]:
        return self._sources.shares

    @property
    def in_jit(self) -> MixtureInJit:
        """`sample`, `pool`, `refill` and `update_priorities` for a jitted function."""
        return MixtureInJit(self._sources)

    def sample(
        self, batch_size: Size, *, timeout: float | None = TIMEOUT, **options: Unpack[Options]
    ) -> Any:
        """As `EpisodeBuffer.sample`.

        If any source has priorities, all rows have a `weight`. Its mean is the same in each source,
        so a weighted loss keeps the shares. With `unpack=False`, a leaf stays packed if all sources
        pack it alike.

        Args:
            batch_size: A size, or a shape.
            timeout: The seconds to wait for each `RateLimit`, or `None` for no limit.
            options: Those of `EpisodeBuffer.sample`.

        Raises:
            NotReady: A source has nothing to draw. The others never fill its share.
        """
        deal = self._sources.deal(batch_size, options.get("sharding"), options.get("unpack", True))
        packed: dict[str, Any] = {**options, "unpack": False, "timeout": timeout}
        batches = {}
        for i, shape in deal.shapes.items():
            with naming(i):
                batches[i] = self._readers[i].sample(shape, **packed)
        with no_mesh():
            return mix(deal, batches, self._sources.luck())

    def batches(
        self,
        batch_size: Size,
        *,
        prefetch: int = 128,
        timeout: float | None = TIMEOUT,
        **options: Unpack[Options],
    ) -> "MixedBatches":
        """As `EpisodeBuffer.batches`. It ends when it is closed, or a buffer that was open is.

        Args:
            batch_size: A size, or a shape.
            prefetch: The most batches to draw ahead.
            timeout: The seconds that `next` waits for each source's data.
            options: Those of `sample`.
        """
        asked = batch_size, options.get("sharding"), options.get("unpack", True)
        packed: dict[str, Any] = {**options, "unpack": False, "timeout": timeout}
        iterators = {
            i: self._readers[i].batches(shape, prefetch=prefetch, **packed)
            for i, shape in self._sources.deal(*asked).shapes.items()
        }
        return MixedBatches(self._sources, asked, iterators)

    def pool(
        self, rows: int, like: Segment | None = None, *, empty: bool = False, **form: Unpack[Form]
    ) -> MixedPool:
        """As `EpisodeBuffer.pool`. It is `ready` once it holds rows of every source.

        Args:
            rows: How many to hold, of which each source gets its share.
            like: An example of a segment, for the sources that have had none.
            empty: With `True`, it draws nothing.
            form: `n_step`, `window`, `stack`, `pad` and `sharding`, as in `sample`.
        """
        self._sources.check_alike()
        made = {}
        for i, share in self._sources.split(rows, 1).items():
            reader, own = self._readers[i], self._sources.like_for(i, like)
            try:
                with naming(i):
                    made[i] = reader.pool(share, own, empty=empty, **form)
            except NotReady:
                if like is None:
                    raise
                made[i] = reader.pool(share, empty=True, **form)
        return MixedPool(made, self.shares)

    def refill(self, pool: MixedPool, rows: int, *, timeout: float | None = TIMEOUT) -> MixedPool:
        """As `EpisodeBuffer.refill`.

        Args:
            pool: It is donated: go on with the one that is returned.
            rows: About how many to replace, of which each source gets its share.
            timeout: The seconds to wait for each `RateLimit`, or `None` for no limit.
        """
        old, engines = self._sources.check_pool(pool, "refill").pools, self._sources.engines
        for engine in engines.values():
            timeout = engine.check_call("refill", timeout)
        orders = [(engines[i], old[i], n) for i, n in self._sources.split(rows, 0).items()]
        return MixedPool(
            dict(zip(engines, pools.refill(orders, timeout), strict=True)), self.shares
        )

    def update_priorities(self, index: Array, priorities: ArrayLike) -> None:
        """Sets the priorities of those rows whose source has any.

        Args:
            index: `[..., 3]`: the `index` of a batch of this mixture.
            priorities: `[...]`, none negative.
        """
        for engine in self._sources.engines.values():
            engine.owner.check("update_priorities")
        index, values = own_rows(index, priorities)
        for i, own in self._sources.own_indices(index).items():
            self._readers[i].update_priorities(own, values)

    def episode_of(self, index: ArrayLike) -> tuple[Episode, int]:
        """As `EpisodeBuffer.episode_of`.

        Args:
            index: `[3]`: one row of the `index` or `goal_index` of a batch of this mixture.
        """
        time, lane, step = check_index(index).tolist()
        source, lane = divmod(lane, LANES_A_SOURCE)
        if source not in self._readers:
            raise LookupError(f"This mixture draws nothing from a source {source}.")
        return self._readers[source].episode_of(np.array([time, lane, step]))

    def unpack(self, batch: B) -> B:
        """Unpacks a batch on its device. It is pure.

        Args:
            batch: From `sample(..., unpack=False)`.
        """
        unpacked: B = unpack_on_device(batch)
        return unpacked

    def can_sample(self, batch_size: Size = 1, *, sharding: Sharding | None = None) -> bool:
        """Whether every source can sample its share of such a batch.

        Args:
            batch_size: A size, or a shape.
            sharding: If it spans hosts, all must make this call.
        """
        shapes = self._sources.deal(batch_size, sharding).shapes.items()
        return all(self._readers[i].can_sample(shape, sharding=sharding) for i, shape in shapes)

    def __len__(self) -> int:
        """The transitions that can be drawn, over all sources that have a share."""
        return sum(map(len, self._readers.values()))

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Mixture cannot be pickled or copied. Make one in each process.")

    def __repr__(self) -> str:
        parts = (f"{100 * x:g}% {y!r}" for x, y in zip(self.shares, self.sources, strict=True))
        return f"<Mixture of {', '.join(parts)}>"


class MixedBatches(Iterator[Any]):
    """Batches without end, for one consumer, from an iterator of each source."""

    def __init__(
        self,
        sources: Sources,
        asked: tuple[Size, Sharding | None, bool],
        iterators: Mapping[int, Batches],
    ) -> None:
        self._sources, self._asked, self._iterators = sources, asked, iterators

    def __next__(self) -> Any:
        batches = {}
        for i, iterator in self._iterators.items():
            with naming(i):
                batches[i] = next(iterator, None)
            if batches[i] is None:
                self.close()
                raise StopIteration
        with no_mesh():
            return mix(self._sources.deal(*self._asked), batches, self._sources.luck())

    def close(self) -> None:
        """Ends the iterator and its threads, and frees its memory. Dropping it does the same."""
        for iterator in self._iterators.values():
            iterator.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

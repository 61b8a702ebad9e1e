"""The sources of a `Mixture`: their checks, and what its calls on the host and in `jit` share."""

import contextlib
import math
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jax.sharding import Sharding

from stitcher._src.api.borrowing import SourceEngine
from stitcher._src.api.reader import Reader
from stitcher._src.base.arrays import Array, HostArray, namespace
from stitcher._src.base.checks import check_int, check_shape, check_share
from stitcher._src.base.errors import NotReady
from stitcher._src.base.random_stream import Purpose, RandomStream, check_seed
from stitcher._src.base.segment import Segment
from stitcher._src.device.placement import named, split_axes
from stitcher._src.index.schema import Leaf, Schema
from stitcher._src.read import mixing
from stitcher._src.read.mixing import LANES_A_SOURCE, MAX_SOURCES, SHIFTS, Deal
from stitcher._src.read.pool.mixed import MixedPool
from stitcher._src.read.request import Size


class Sources:
    """Each draws with random numbers of the mixture's, or two of one seed would draw alike.

    Attributes:
        given: The user's own buffers and samplers.
        engines: One for each that has a share, by its place in the list.
    """

    def __init__(self, pairs: Iterable[tuple[Reader, float]], seed: int | None) -> None:
        self.given, self.shares = _checked(pairs)
        self._random = RandomStream(check_seed(seed), Purpose.MIXTURE)
        self.engines = {
            i: SourceEngine(self.given[i]._engine, self._random.split())  # noqa: SLF001
            for i, share in enumerate(self.shares)
            if share
        }
        self.check_alike()

    def check_alike(self) -> None:
        """Compares the sources that have had a step. `mix` compares what relabelers make."""
        names = ["obs", "action", "extras"]
        if not any(engine.sampler.relabel for engine in self.engines.values()):
            names += ["reward", "goal"]
        schemas = {i: x for i, engine in self.engines.items() if (x := engine.known_schema())}
        if schemas:
            mixing.check_alike({i: _on_device(schema, names) for i, schema in schemas.items()})

    def deal(self, batch_size: Size, sharding: Sharding | None, unpack: bool = True) -> Deal:
        """How such a batch is made. Its trees have the user's classes, if any source knows them."""
        schemas = {i: engine.known_schema() for i, engine in self.engines.items()}
        trees_from = next((i for i, x in schemas.items() if x and not x.from_store), 0)
        shape, split = check_shape("batch_size", batch_size), named(sharding) if sharding else None
        return Deal(self.shares, shape, split, trees_from, bool(unpack), split_axes(split))

    def luck(self) -> HostArray:
        """For one batch's `mix`."""
        return (self._random.uniform(1, 2).ravel() * SHIFTS).astype(np.int32)

    def split(self, rows: int, least: int) -> dict[int, int]:
        """Each source's share of some rows of a pool, rounded up."""
        rows = check_int("rows", rows, least)
        return {i: math.ceil(rows * self.shares[i]) for i in self.engines}

    def like_for(self, source: int, like: Segment | None) -> Segment | None:
        """A pool's example is for sources that have had no segment. Others may differ from it."""
        return None if self.engines[source].known_schema() else like

    def check_pool(self, pool: object, call: str) -> MixedPool:
        if not isinstance(pool, MixedPool) or pool.shares != self.shares:
            found = f"the shares {pool.shares}" if isinstance(pool, MixedPool) else f"{pool!r}"
            raise TypeError(f"{call} takes a pool that this mixture made, and got {found}.")
        return pool

    def own_indices(self, index: Array) -> dict[int, Array]:
        """A mixed batch's index as each source with priorities knows it. Others' rows are -1."""
        weighted = [i for i, engine in self.engines.items() if engine.sampler.selector.weighted]
        if not weighted:
            raise ValueError("No source has priorities. Pass prioritize=0.6 to one, or to several.")
        if index.shape[-1:] != (3,):
            raise ValueError(f"index has the shape {index.shape}. Pass batch.index.")
        source = index[..., 1] // LANES_A_SOURCE
        own = index - mixing.index_offset(source)
        return {i: namespace(index).where(source[..., None] == i, own, -1) for i in weighted}


@contextlib.contextmanager
def naming(source: int) -> Iterator[None]:
    """Has `NotReady` say which source has nothing."""
    try:
        yield
    except NotReady as error:
        raise type(error)(f"Source {source} of the mixture: {error}") from None


def _checked(pairs: Iterable[tuple[Reader, float]]) -> tuple[tuple[Reader, ...], tuple[float, ...]]:
    example = "such as [(demos, 0.5), (buffer, 0.5)]"
    if not isinstance(pairs, Iterable) or isinstance(pairs, str):
        raise TypeError(f"A Mixture takes a list of sources with their shares, {example}.")
    sources, shares = list[Reader](), list[float]()
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(f"A Mixture takes pairs of a source and a share, {example}.")
        if not isinstance(pair[0], Reader):
            raise TypeError(
                f"Source {len(sources)} is a {type(pair[0]).__name__}; expected a Sampler or an "
                "EpisodeBuffer. Wrap episodes or a path in a Sampler, and list a mixture's own "
                "sources."
            )
        shares.append(check_share(f"The share of source {len(sources)}", pair[1]))
        sources.append(pair[0])
    check_int("The number of sources", len(sources), 1, MAX_SOURCES)
    if abs(sum(shares) - 1) > 1e-6:
        raise ValueError(f"The shares of a Mixture must add up to 1, not {sum(shares):g}.")
    return tuple(sources), tuple(shares)


def _on_device(schema: Schema, names: Iterable[str]) -> dict[str, jax.ShapeDtypeStruct]:
    """One row of each leaf of these fields, as a batch has it. A PRNG key counts as its data."""
    leaves: list[Leaf] = jax.tree.leaves([schema.fields[name].outline() for name in names])
    return {
        x.label: jax.ShapeDtypeStruct(x.host_shape, jax.dtypes.canonicalize_dtype(x.host_dtype))
        for x in leaves
    }

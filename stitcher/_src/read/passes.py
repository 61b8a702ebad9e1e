"""The iterator behind `passes`: every one of the newest rows once, in a random order."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import jax
import numpy as np

from stitcher._src.base.arrays import Ints
from stitcher._src.base.caller import Owner
from stitcher._src.base.dtypes import is_prng_key
from stitcher._src.base.random_stream import RandomStream
from stitcher._src.base.ranges import expand
from stitcher._src.base.segment import Batch
from stitcher._src.device.placement import Placement, no_mesh
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.read.assemble import Drawn
from stitcher._src.read.deliver import deliver
from stitcher._src.read.gather import RowRandom
from stitcher._src.read.host_sampler import HostSampler, Share, places_by_store
from stitcher._src.read.request import Request
from stitcher._src.read.selectors.selector import Selection


class _Padded(NamedTuple):
    """A batch of `size` rows, and after them some repeats."""

    drawn: Drawn
    size: int


class Passes(Iterator[Batch]):
    """`count` shuffled passes over the `steps` that are newest when it is made.

    It takes a number from `random` only if it can be made, and a `next` that is refused takes no
    batch. So a failed call changes nothing.
    """

    def __init__(
        self, sampler: HostSampler, random: RandomStream, request: Request, steps: int, count: int
    ) -> None:
        jobs = _jobs(sampler, random, request, steps, count)
        self._owner = Owner()
        self._batches = _one_ahead(jobs, partial(_finish, sampler, request))

    def __next__(self) -> Batch:
        self._owner.check("next(passes)")
        return next(self._batches)

    def close(self) -> None:
        """Ends the iterator and its thread. Dropping it does the same."""
        self._batches.close()


def _jobs(
    sampler: HostSampler, random: RandomStream, request: Request, steps: int, count: int
) -> Iterator[Callable[[], _Padded]]:
    """For each batch, a function that reads it."""
    stores, spec = sampler.provider.stores(), request.spec
    lanes = sum(store.snapshot.schema.lanes for store in stores)
    rows = [np.zeros((3, 0), np.int64)]
    for i, (snapshot, _, _) in enumerate(stores):
        newest = 0 if sampler.provider.has_gaps else snapshot.time + (-steps // lanes)
        first = max(newest, spec.first_time(snapshot.oldest_step))
        time, lane = _rows_from(snapshot, first)
        rows.append(np.array([np.full_like(time, i), time, lane]))
    store, time, lane = np.concatenate(rows, axis=1)
    if not len(time):
        raise sampler.not_ready(spec)
    if sampler.provider.has_gaps and len(time) > steps:  # Only chosen rows count as steps.
        kept = time >= np.partition(time, -steps)[-steps]
        store, time, lane = store[kept], time[kept], lane[kept]
    if request.placement:  # Refuses a last batch that the devices cannot share.
        Placement.of(request.placement.sharding, (len(time) % request.size,))
    size = _padded_size(request, len(time))
    length = sampler.checked_length(stores, replace(request, shape=(size,)))
    random, schema = random.split(), sampler.schema_for(stores, request)

    def read(batch: Ints, numbers: RowRandom) -> _Padded:
        real, padded = len(batch), np.arange(size) % len(batch)
        batch, numbers, shares = batch[padded], numbers.take(padded), []
        for i, places in places_by_store(store[batch]):
            times, lanes = time[batch[places]], lane[batch[places]]
            selection = Selection(stores[i].snapshot.episode_at(times, lanes), times)
            shares.append(Share(stores[i], places, selection))
        stored = sampler.read(shares, numbers, spec, length, schema)
        return _Padded(sampler.to_trees(stored, schema), real)

    def shuffled() -> Iterator[Callable[[], _Padded]]:
        for _ in range(count):
            order = np.argsort(random.uniform(len(time), 1)[:, 0])
            for batch in np.split(order, range(request.size, len(order), request.size)):
                yield partial(read, batch, RowRandom.draw(random, len(batch)))

    return shuffled()


def _rows_from(snapshot: Snapshot, first: int) -> tuple[Ints, Ints]:
    """The time and lane of every row from `first` on, with or without a known next state."""
    first_id = snapshot.finished.first_id + snapshot.finished.ended_by(first)
    episodes = snapshot.episodes(unfinished=True, first_id=first_id)
    stop = episodes.stop if snapshot.finished.has_own_goals else episodes.last_state
    which, time = expand(np.maximum(episodes.start, first), stop)
    return time, episodes.lane[which]


def _padded_size(request: Request, rows: int) -> int:
    """The size at which all batches of a pass are made, since each size compiles a program.

    It is the full one or, for far fewer rows, a power of two for each device.
    """
    devices = 1
    if request.placement:
        devices = request.size // request.placement.sharding.shard_shape(request.shape)[0]
    return min(request.size, devices << (-(-rows // devices) - 1).bit_length())


@no_mesh()
def _finish(sampler: HostSampler, request: Request, padded: _Padded) -> Batch:
    batch = cast(Batch, deliver([padded.drawn], request, sampler.relabel)[0])
    if len(batch.index) == padded.size:
        return batch
    return cast(Batch, jax.tree.map(partial(_first_rows, padded.size), batch))


def _first_rows(size: int, x: jax.Array) -> jax.Array:
    """`x[:size]`, by way of the host: on the device, each size would compile."""
    if is_prng_key(x):
        data = _first_rows(size, jax.random.key_data(x))
        keys: jax.Array = jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        return keys
    rows = jax.device_get(x)[:size]
    first: jax.Array = jax.device_put(rows, x.sharding if x.committed else None)
    return first


def _one_ahead(
    jobs: Iterator[Callable[[], _Padded]], finish: Callable[[_Padded], Batch]
) -> Generator[Batch, None, None]:
    """Each job's finished result, while a thread runs the next."""
    with ThreadPoolExecutor(1, "stitcher-draw") as thread:
        ahead = thread.submit(next(jobs))
        for job in jobs:
            drawn, ahead = ahead, thread.submit(job)
            yield finish(drawn.result())
        yield finish(ahead.result())

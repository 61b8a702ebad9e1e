"""The iterator behind `passes`: every one of the newest rows once, in a random order."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from stitcher._src.base.arrays import Ints
from stitcher._src.base.caller import Owner
from stitcher._src.base.random_stream import RandomStream
from stitcher._src.base.ranges import expand
from stitcher._src.base.segment import Batch
from stitcher._src.device.placement import Placement
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.read.assemble import Drawn
from stitcher._src.read.deliver import deliver
from stitcher._src.read.gather import RowRandom
from stitcher._src.read.host_sampler import HostSampler, Share, places_by_store
from stitcher._src.read.request import Request
from stitcher._src.read.selectors.selector import Selection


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
        self._batches = _one_ahead(
            jobs, lambda drawn: cast(Batch, deliver([drawn], request, sampler.relabel)[0])
        )

    def __next__(self) -> Batch:
        self._owner.check("next(passes)")
        return next(self._batches)

    def close(self) -> None:
        """Ends the iterator and its thread. Dropping it does the same."""
        self._batches.close()


def _jobs(
    sampler: HostSampler, random: RandomStream, request: Request, steps: int, count: int
) -> Iterator[Callable[[], Drawn]]:
    """For each batch, a function that reads it."""
    stores, spec = sampler.provider.stores(), request.spec
    lanes = sum(store.snapshot.schema.lanes for store in stores)
    rows = [np.zeros((3, 0), np.int64)]
    for i, (snapshot, _, _) in enumerate(stores):
        first = max(snapshot.time + (-steps // lanes), spec.first_time(snapshot.oldest_step))
        time, lane = _rows_from(snapshot, first)
        rows.append(np.array([np.full_like(time, i), time, lane]))
    store, time, lane = np.concatenate(rows, axis=1)
    if not len(time):
        raise sampler.not_ready(spec)
    if request.placement:  # Refuses a last batch that the devices cannot share.
        Placement.of(request.placement.sharding, (len(time) % request.size,))
    length = sampler.checked_length(stores, replace(request, shape=(min(request.size, len(time)),)))
    random = random.split()

    def read(batch: Ints, numbers: RowRandom) -> Drawn:
        shares = []
        for i, places in places_by_store(store[batch]):
            times, lanes = time[batch[places]], lane[batch[places]]
            selection = Selection(stores[i].snapshot.episode_at(times, lanes), times)
            shares.append(Share(stores[i], places, selection))
        return sampler.to_trees(sampler.read(shares, numbers, spec, length))

    def shuffled() -> Iterator[Callable[[], Drawn]]:
        for _ in range(count):
            order = np.argsort(random.uniform(len(time), 1)[:, 0])
            for batch in np.split(order, range(request.size, len(order), request.size)):
                yield partial(read, batch, RowRandom.draw(random, len(batch)))

    return shuffled()


def _rows_from(snapshot: Snapshot, first: int) -> tuple[Ints, Ints]:
    """The time and lane of every row from `first` on, with or without a known next state."""
    episodes = snapshot.episodes(unfinished=True)
    stop = episodes.stop if snapshot.finished.has_own_goals else episodes.last_state
    which, time = expand(np.maximum(episodes.start, first), stop)
    return time, episodes.lane[which]


def _one_ahead(
    jobs: Iterator[Callable[[], Drawn]], finish: Callable[[Drawn], Batch]
) -> Generator[Batch, None, None]:
    """Each job's finished result, while a thread runs the next."""
    with ThreadPoolExecutor(1, "stitcher-draw") as thread:
        ahead = thread.submit(next(jobs))
        for job in jobs:
            drawn, ahead = ahead, thread.submit(job)
            yield finish(drawn.result())
        yield finish(ahead.result())

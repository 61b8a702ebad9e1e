"""The iterator behind `passes`: every one of the newest rows once, in a random order."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, cast

import jax
import numpy as np

from stitcher._src.base.arrays import Floats, Ints
from stitcher._src.base.dtypes import is_prng_key
from stitcher._src.base.ranges import expand
from stitcher._src.base.segment import Batch
from stitcher._src.device.placement import Placement, own_programs
from stitcher._src.index.lane_times import Times, in_lanes
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.read.gather import NUMBERS_A_ROW
from stitcher._src.read.population import Choice, Population, Share, Stores, places_by_store
from stitcher._src.read.read_ahead import ReadAhead
from stitcher._src.read.request import Request
from stitcher._src.read.rows import Rows
from stitcher._src.read.selectors.selection import Selection
from stitcher._src.read.source import Source


class Passes(Iterator[Batch]):
    """`count` shuffled passes over the `steps` that are newest when it is made.

    A failed call changes nothing: the constructor draws its random number only after its checks,
    and a rejected `next` consumes no batch.
    """

    def __init__(self, source: Source, request: Request, steps: int, count: int) -> None:
        if source.shares:
            raise ValueError(
                "A pass gives every row once, so it cannot keep a mixture's shares. Use sample or "
                "batches, or call passes on each of its sources."
            )
        if request.spec.window or request.is_global:
            raise ValueError("A pass is over single rows of one host. Use sample or batches.")
        self._source = source
        source.members[0].provider.refresh()
        self._batches = _batches(source, request, steps, count)

    def __next__(self) -> Batch:
        self._source.check_caller("next(passes)")
        return next(self._batches)

    def close(self) -> None:
        """Ends the iterator and its thread. Dropping it does the same."""
        self._batches.close()


def _batches(
    source: Source, request: Request, steps: int, count: int
) -> Generator[Batch, None, None]:
    population = source.members[0]
    stores = population.provider.stores()
    store, time, lane = _newest(population, stores, request, steps)
    if request.placement:  # Refuses a last batch that the devices cannot share.
        Placement.of(request.placement.sharding, (len(time) % request.size,))
    size = _padded_size(request, len(time))
    plan = replace(population.plan(replace(request, shape=(size,)), stores), weighted=False)
    random = source.state.random.split()

    def read(batch: Ints, numbers: Floats) -> tuple[Rows, int]:
        """Reads these rows, padded with repeats. Returns them and the unpadded count."""
        padded, shares = np.arange(size) % len(batch), []
        for i, places in places_by_store(store[batch[padded]]):
            times, lanes = time[batch[padded[places]]], lane[batch[padded[places]]]
            selection = Selection(stores[i].snapshot.episode_at(times, lanes), times)
            shares.append(Share(stores[i], places, selection))
        return population.gather(Choice(plan, shares), numbers[padded]), len(batch)

    def finish(rows: Rows, real: int) -> Batch:
        with own_programs():
            batch = plan.deliver(rows, request)
            cut = partial(_first_rows, real)
            return cast(Batch, batch if real == size else jax.tree.map(cut, batch))

    def shuffled() -> Generator[Batch, None, None]:
        with closing(ReadAhead[tuple[Rows, int]]()) as ahead:
            for _ in range(count):
                order = np.argsort(random.uniform(len(time), 1)[:, 0])
                for batch in np.split(order, range(request.size, len(order), request.size)):
                    last = None if ahead.is_idle else ahead.take(None)
                    ahead.order(partial(read, batch, random.uniform(len(batch), NUMBERS_A_ROW)))
                    if last:
                        yield finish(*last)
            yield finish(*ahead.take(None))

    return shuffled()


def _newest(population: Population, stores: Stores, request: Request, steps: int) -> Ints:
    """`[3, N]`: the store, the time and the lane of each row of the newest steps."""
    widths, has_gaps = [x.snapshot.used_lanes for x in stores], population.provider.has_gaps
    found = [np.zeros((3, 0), np.int64)]
    for i, (snapshot, _, _) in enumerate(stores):
        share = snapshot.steps if has_gaps else -(-steps * widths[i] // sum(widths))
        time, lane = _rows_from(snapshot, share, request.spec.stack)
        found.append(np.array([np.full_like(time, i), time, lane]))
    rows = np.concatenate(found, axis=1)
    if not rows.size:
        raise population.not_ready(request.spec)
    if has_gaps and rows.shape[1] > steps:  # Only chosen rows count as steps.
        rows = rows[:, rows[1] >= np.partition(rows[1], -steps)[-steps]]
    return rows


def _rows_from(snapshot: Snapshot, steps: int, stack: int) -> tuple[Ints, Ints]:
    """The time and lane of every row of the newest steps, with or without a known next state."""
    before = max(snapshot.added_steps - steps, snapshot.added_steps - snapshot.steps)
    newest: Times = before // snapshot.schema.lanes
    if snapshot.strips:
        newest = snapshot.times_at(snapshot.strips.tick_after(before))
    first_id = snapshot.finished.first_id + snapshot.finished.ended_by(newest)
    episodes = snapshot.episodes(unfinished=True, first_id=first_id)
    stop = episodes.stop if snapshot.finished.has_own_goals else episodes.last_state
    first = np.maximum(episodes.start, in_lanes(snapshot.first_time(stack), episodes.lane))
    which, time = expand(np.maximum(first, in_lanes(newest, episodes.lane)), stop)
    return time, episodes.lane[which]


def _padded_size(request: Request, rows: int) -> int:
    """Returns the size to which a pass pads all its batches, since each size compiles a program.

    It is the batch size or, if there are far fewer rows, a power of two for each device.
    """
    devices = 1
    if request.placement:
        devices = request.size // request.placement.sharding.shard_shape(request.shape)[0]
    return min(request.size, devices << (-(-rows // devices) - 1).bit_length())


def _first_rows(size: int, x: Any) -> Any:
    """`x[:size]`, by way of the host: on the device, each size would compile."""
    if not isinstance(x, jax.Array):
        return x[:size]
    if is_prng_key(x):
        data = _first_rows(size, jax.random.key_data(x))
        keys: jax.Array = jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        return keys
    rows = jax.device_get(x)[:size]
    first: jax.Array = jax.device_put(rows, x.sharding if x.committed else None)
    return first

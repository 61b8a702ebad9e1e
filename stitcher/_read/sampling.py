"""The host's share of sampling: picks rows from one store or several, and reads them."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from stitcher._cutting import Floats, Ints
from stitcher._dice import Dice
from stitcher._placement import Placement, no_mesh
from stitcher._read.assembling import Drawn, arrange
from stitcher._read.choosing import LANES, ROLLS, ROW
from stitcher._read.feed import Feed, Source
from stitcher._read.footprint import check_fits
from stitcher._read.gathering import Gathered, gather
from stitcher._read.populations import (
    Picks,
    Population,
    episode_at,
    first_time,
    longest_episode,
    newest_rows,
    uniform_population,
)
from stitcher._read.priorities import Priorities
from stitcher._read.request import Form, Request
from stitcher._settings import Settings
from stitcher.errors import NotReady
from stitcher_storage import Evicted

_TRIES = 9


class Drawer:
    """Draws batches as NumPy arrays. It is thread-safe."""

    def __init__(self, feed: Feed, settings: Settings) -> None:
        self.feed, self.settings = feed, settings
        self._lock = threading.Lock()
        self._priorities = Priorities(settings.prioritize or 0, unfinished=settings.unfinished)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:  # The priorities are copied before an update can change them.
            return vars(self) | {"_lock": None, "_priorities": copy.deepcopy(self._priorities)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    @property
    def drawable(self) -> int:
        unfinished = self.settings.unfinished
        return sum(source.view.drawable(unfinished=unfinished) for source in self.feed.sources())

    def can_draw(self, form: Form) -> bool:
        with self._lock:
            sources = self.feed.sources()
            return any(rows.total for rows in self._populations(sources, sources, form))

    def check_fits(self, request: Request) -> None:
        """Raises a `ValueError` if such a batch of the rows held now would not fit in memory."""
        if sources := self.feed.sources():
            self._checked_length(sources, request)

    def draw(self, dice: Dice, request: Request, count: int = 1) -> list[Drawn]:
        """The rows of `count` batches, in one pass.

        Raises:
            NotReady: There is nothing to draw.
        """
        return [self._arrange(found) for found in self.gather(dice, request, count)]

    def gather(self, dice: Dice, request: Request, count: int = 1) -> list[Gathered]:
        """`draw`, before the arrays are arranged as trees."""
        for tried in range(_TRIES):
            guard = self.feed.overtaken() if tried else contextlib.nullcontext({})
            with contextlib.suppress(Evicted), guard as floors:
                return self._gather(dice, request, count, floors)
        with self.feed.overtaken() as floors:
            return self._gather(dice, request, count, floors)

    def passes(
        self, dice: Dice, request: Request, steps: int, count: int
    ) -> Iterator[Callable[[], Drawn]]:
        """A job for each batch of `count` shuffled passes over the steps that are newest now.

        They draw from a stream that is split from `dice`, unless this call fails.
        """
        sources, form = self.feed.sources(), request.form
        lanes = sum(source.view.schema.lanes for source in sources)
        rows = [np.zeros((3, 0), np.int64)]
        for i, (view, _, _) in enumerate(sources):
            share = -(-steps // lanes) * view.schema.lanes
            time, lane = newest_rows(view, share, first_time(view, form.stack))
            rows.append(np.array([np.full_like(time, i), time, lane]))
        store, time, lane = np.concatenate(rows, axis=1)
        if not len(time):
            raise self.not_ready(form)
        if request.placement:  # Refuses a last batch that the devices cannot share.
            Placement.of(request.placement.sharding, (len(time) % request.size,))
        length = self._checked_length(
            sources, replace(request, shape=(min(request.size, len(time)),))
        )
        dice = dice.split()

        def job(at: Ints, uniform: Floats) -> Drawn:
            def pick(i: int, mine: Ints) -> Picks:
                times = time[at[mine]]
                return Picks(episode_at(sources[i].view, times, lane[at[mine]]), times)

            picks = {i: (mine, pick(i, mine)) for i, mine in _groups(store[at])}
            return self._arrange(self._read(sources, picks, uniform, form, length))

        def jobs() -> Iterator[Callable[[], Drawn]]:
            for _ in range(count):
                order = np.argsort(dice.roll(len(time), 1)[:, 0])
                for at in np.split(order, range(request.size, len(order), request.size)):
                    yield partial(job, at, dice.roll(len(at), ROLLS))

        return jobs()

    def update(self, time: Ints, lane: Ints, priorities: Floats) -> None:
        """Sets the priorities of rows. One that is not held is passed over."""
        with self._lock:
            self._priorities.update(self.feed.sources(), time, lane, priorities)

    def not_ready(self, form: Form) -> NotReady:
        """The error for stores with nothing to draw."""
        views = [source.view for source in self.feed.sources()]
        steps, episodes = sum(v.running.states for v in views), sum(v.running.count for v in views)
        message = f"There is nothing to draw: {steps} steps wait in {episodes} unfinished episodes."
        if rows := self.drawable:
            need = f"begins its {form.start}" if form.start != "any" else "has its whole stack"
            message += f" Of the {rows} rows that could be drawn, none {need}."
        elif not views:
            message += f" {self.feed.why_empty()}"
        elif finished := sum(view.table.count for view in views):
            message += (
                f" The {finished} finished episodes have no row with a known next state. "
                "Pass Segment(final_obs=...)."
            )
        if steps and not self.settings.unfinished:
            message += " Pass unfinished=True to draw from running episodes too."
        return NotReady(
            f"{message} Check can_sample() first; a buffer's wait() takes in what is still queued."
        )

    def _gather(
        self, dice: Dice, request: Request, count: int, floors: Mapping[object, int]
    ) -> list[Gathered]:
        """One attempt, which reads nothing of a store before its time in `floors`."""
        form = request.form
        with self._lock:
            held = self.feed.sources()
            sources = [_from_time(source, floors.get(source.name, 0)) for source in held]
            populations = self._populations(held, sources, form)
            stops = list(accumulate((population.total for population in populations), initial=0))
            if not stops[-1]:
                raise self.not_ready(form)
            length = self._checked_length(sources, request)
            uniform = dice.roll(count * request.size, ROLLS)
            at = uniform[:, ROW] * stops[-1]
            groups = _groups(np.searchsorted(stops, at, "right") - 1) if stops[2:] else [(0, ...)]
            picks = {i: (mine, populations[i].at(at[mine] - stops[i])) for i, mine in groups}
        found = self._read(sources, picks, uniform, form, length)
        if "priority" in found or request.is_global:
            # Each row's chance of a place in the batch. Hosts share out the places beforehand.
            chance = found.pop("priority", np.ones(len(at))) * request.size / stops[-1]
            weight = chance.reshape(count, -1) ** -request.beta
            weight /= 1 if request.is_global else weight.max(axis=1, keepdims=True)
            found["weight"] = weight.ravel().astype(np.float32)
        found = {key: x.reshape(count, *request.shape, *x.shape[1:]) for key, x in found.items()}
        return [{key: x[i] for key, x in found.items()} for i in range(count)]

    def _populations(
        self, held: Sequence[Source], sources: Sequence[Source], form: Form
    ) -> list[Population]:
        """The rows of `sources`, which are the stores that are `held`, or their newer parts."""
        views, unfinished = [source.view for source in sources], self.settings.unfinished
        if form.start == "segment" and not all(view.schema.state.leaves for view in views):
            raise ValueError(
                'Window(start="segment") needs segments with a state. Pass Segment(state=...), or '
                'use start="any".'
            )
        floors = [first_time(view, form.stack) for view in views]
        if self.settings.prioritize is not None:
            return self._priorities.populations(held, form.start, floors)
        return [
            uniform_population(view, form.start, floor, unfinished=unfinished)
            for view, floor in zip(views, floors, strict=True)
        ]

    def _read(
        self,
        sources: Sequence[Source],
        picks: Mapping[int, tuple[Any, Picks]],
        uniform: Floats,
        form: Form,
        length: int,
    ) -> Gathered:
        """Reads from each store the rows that were picked there, into their places in a batch."""
        batch: Gathered = {}
        for i, (mine, rows) in picks.items():
            view, _, first_lane = sources[i]
            found = gather(view, self.settings, rows, uniform[mine], form, length)
            if first_lane:
                found["marks"][:, LANES] += first_lane
            if len(picks) == 1:
                return found
            batch = batch or {
                key: np.empty((len(uniform), *x.shape[1:]), x.dtype) for key, x in found.items()
            }
            for key, x in found.items():
                batch[key][mine] = x
        return batch

    def _checked_length(self, sources: Sequence[Source], request: Request) -> int:
        """The rows of each strip of a batch, if the batch fits in memory."""
        length = request.form.length or self._longest(sources)
        check_fits(request, length, sources[0].view.schema, self.settings.relabel)
        return length

    def _longest(self, sources: Sequence[Source]) -> int:
        """The rows of the longest whole episode, rounded up to a power of two."""
        unfinished = self.settings.unfinished
        longest = max(longest_episode(source.view, unfinished=unfinished) for source in sources)
        return 1 << (longest - 1).bit_length()

    @no_mesh()
    def _arrange(self, found: Gathered) -> Drawn:
        return arrange(found, self.feed.sources()[0].view.schema, self.settings.relabel)


def _from_time(source: Source, floor: int) -> Source:
    """The store as if its rows before `floor` were evicted."""
    view = source.view
    if floor <= view.table.floor:
        return source
    return source._replace(view=replace(view, table=view.table.evict(floor)))


def _groups(store: Ints) -> list[tuple[int, Any]]:
    """Each store's number, with the rows of a batch that are its."""
    return [(i, np.flatnonzero(store == i)) for i in sorted(set(store.tolist()))]

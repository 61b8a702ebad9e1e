"""Joins the two halves of a buffer: the writer thread, and a sampler of what that publishes."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax

from stitcher._src.api.checkpoints import Checkpoints
from stitcher._src.api.engine import Engine
from stitcher._src.api.rate_limiter import RateLimit, RateLimiter
from stitcher._src.api.whole_episodes import WholeEpisode
from stitcher._src.base.segment import Segment
from stitcher._src.base.timing import TIMEOUT
from stitcher._src.device.placement import no_mesh
from stitcher._src.index.schema import Schema
from stitcher._src.read.host_sampler import HostSampler
from stitcher._src.read.provider import SnapshotProvider, StoreSnapshot
from stitcher._src.read.selectors.selector import Selector
from stitcher._src.relabel.relabeler import Relabeler
from stitcher._src.write import opening, patching
from stitcher._src.write.forgotten import close_if_forgotten
from stitcher._src.write.headroom import Headroom
from stitcher._src.write.settings import Settings
from stitcher._src.write.stitching import Stitcher
from stitcher._src.write.transfer import queued_bytes, send, with_checks
from stitcher._src.write.validate import ValidSegment, validate
from stitcher._src.write.writer import Writer
from stitcher_storage import Location

T = TypeVar("T")


class BufferEngine(Engine):
    """The writer is closed when this is dropped, so whatever still uses the buffer must hold it.

    Attributes:
        schema: That of the first segment. It is known before the writer has seen that segment.
        has_callbacks: Whether jitted programs may be adding to the buffer.
        segments: How many it has queued.
    """

    def __init__(
        self, stitcher: Stitcher, selector: Selector, queue_bytes: int, limit: RateLimit | None
    ) -> None:
        self.stitcher, self.writer = stitcher, Writer(stitcher, queue_bytes)
        close_if_forgotten(self.writer, self)
        settings, provider = stitcher.settings, _Published(self.writer)
        sampler = HostSampler(provider, selector, settings.relabel, settings.patch_slots)
        super().__init__(sampler, stitcher.random, settings.functions)
        self.schema = stitcher.snapshot.schema if stitcher.snapshot else None
        self.has_callbacks, self.segments = False, 0
        self._limiter = RateLimiter(limit, self.writer, sampler) if limit else None
        self._validating, self._headroom = threading.Lock(), Headroom(stitcher)
        self._warned: set[str] = set()
        self._checkpoints = Checkpoints(stitcher, sampler, self.feeder, self.cursors, self._limiter)
        try:
            for loss in self._checkpoints.restore():
                warnings.warn(loss, stacklevel=3)
        except BaseException:
            self.writer.close(TIMEOUT)
            raise
        if self._checkpoints.priorities and stitcher.store.folder:
            self.writer.before_closing = self._checkpoints.priorities.save

    def validate(self, segment: Segment, *, in_episode: bool = False) -> ValidSegment:
        """Checks a segment, or a part of a whole episode. The first with steps sets the schema."""
        settings = self.stitcher.settings
        with self._validating:
            if self.schema and self.schema.whole_episodes != in_episode:
                fed, other = ("add", "add_episode") if in_episode else ("add_episode", "add")
                raise ValueError(
                    f"This buffer is fed by {fed}, so it takes no {other}. Make a buffer for each, "
                    "and draw from both with stitcher.Mixture([(demos, 0.5), (buffer, 0.5)])."
                )
            valid = validate(segment, self.schema, settings)
            if in_episode and not self.schema:
                valid = valid._replace(schema=replace(valid.schema, whole_episodes=True))
            settings.check_lanes(valid.schema.lanes)
            lacks_finals = settings.autoreset == "same_step" and not valid.schema.has_final_obs
            if settings.relabel and lacks_finals:
                self._warn_once(
                    "final_obs",
                    "Segments have no final_obs, so an episode's last row is never relabeled: the "
                    "relabeled data holds no deaths. Pass Segment(final_obs=...).",
                    stacklevel=3,
                )
            self.warn_of_waste(stacklevel=3)
            if valid.length:
                self.schema = valid.schema
        return valid

    def enqueue(
        self, segment: ValidSegment, *, copy: bool, timeout: float | None, in_callback: bool = False
    ) -> None:
        """Waits for room and for the rate limit, then queues the segment and starts its copy.

        Args:
            in_callback: Whether JAX must not be used. Derived leaves must then be checked already.
        """
        if segment.schema.varying:
            segment = self._planned(segment)
        if segment.schema.derived and not in_callback:
            with no_mesh():
                segment = with_checks(segment)
        nbytes, steps = queued_bytes(segment), segment.length * segment.schema.lanes
        self.writer.wait_for_room(nbytes, timeout)
        self._headroom.check(nbytes, self.writer.queue.nbytes)
        with self._turn_to_add(steps, timeout):
            idle = not self.writer.queue.nbytes
            options = {"copy": copy, "writer_is_idle": idle, "from_callback": in_callback}
            self.writer.put(send(segment, nbytes, **options))
            self.segments += 1

    def add_episode(self, episode: WholeEpisode, timeout: float | None) -> None:
        settings, snapshot = self.stitcher.settings, self.stitcher.snapshot
        if settings.relabel and not episode.has_final:
            self._warn_once(
                "final_obs",
                "An episode has no final_obs, so its last row is never relabeled. Pass "
                "Segment(final_obs=...) where that observation is known.",
                stacklevel=3,
            )
        segments = episode.stored(
            settings,
            lambda segment: self._planned(self.validate(segment, in_episode=True)),
            snapshot.episode_ids.stop if snapshot else 0,
        )
        self._headroom.check(sum(x.nbytes for segment in segments for x in segment.steps), 0)
        with self._turn_to_add(episode.length, timeout):
            known = {"has_final": episode.has_final, "is_copy": episode.is_stored}
            append = partial(self.stitcher.append, segments, evicted=episode.evicted, **known)
            self.writer.call(append, timeout)
        self.warn_of_waste(stacklevel=3)

    def slots_for_packing(self) -> dict[str, int]:
        """What the rows of each `Patched` leaf have needed of late."""
        snapshot, least = self.stitcher.snapshot, self.sampler.patch_slots
        leaves = snapshot.schema.varying if snapshot else ()
        return {leaf.name: snapshot.slots(leaf, least) for leaf in leaves if snapshot}

    def wait(self, timeout: float | None) -> None:
        self.finish_callbacks()
        self.writer.catch_up(timeout)
        self.writer.check_packing()
        self.warn_of_waste(stacklevel=3)

    def on_writer(self, function: Callable[[], T], timeout: float | None) -> T:
        """Has the writer's thread call a function, after all that was added."""
        self.finish_callbacks()
        return self.writer.call(function, timeout)

    def checkpoint(self, timeout: float | None) -> dict[str, Any]:
        self.finish_callbacks()
        self.writer.check_open()
        return self.writer.call(self._checkpoints.begin(timeout), timeout)

    def save(self, path: Location, timeout: float | None) -> None:
        """Writes a store in RAM to a folder. An error is the caller's, and the writer goes on."""
        if folder := self.stitcher.store.folder:
            raise ValueError(f"This buffer is already on disk, in {folder.path}. Call flush().")

        def attempt() -> Exception | None:
            try:
                if priorities := self._checkpoints.priorities:
                    priorities.save()
                opening.save(self.stitcher, path)
            except Exception as error:
                return error
            return None

        self.writer.check_failure()
        if error := attempt() if self.writer.stopped else self.on_writer(attempt, timeout):
            raise error

    def finish_callbacks(self) -> None:
        """Lets this thread's jitted functions finish adding."""
        if self.has_callbacks:
            jax.effects_barrier()

    def check_open(self) -> None:
        self.writer.check_open()

    def known_schema(self) -> Schema | None:
        return self.schema

    def settings_for(self, example: Segment) -> Settings:
        return self.stitcher.settings

    def catch_up(self) -> None:
        self.wait(TIMEOUT)

    def expect_callbacks(self) -> None:
        self.has_callbacks = True

    def catch_up_in_callback(self, *, wait: bool, timeout: float | None) -> None:
        if wait:
            self.writer.catch_up(timeout)
        self.writer.check_failure()

    def has_enough(self, rows: int) -> bool:
        if self._limiter and not self.writer.stopped:  # Once closed, there is no actor to wait for.
            return self._limiter.lets_sample(rows)
        return super().has_enough(rows)

    def may_refill(self, rows: int) -> bool:
        return not self._limiter or self.writer.stopped or self._limiter.lets_sample(rows)

    def turn(self, rows: int, timeout: float | None) -> AbstractContextManager[None]:
        self.warn_of_waste(stacklevel=3)
        return self._limiter.sample(rows, timeout) if self._limiter else contextlib.nullcontext()

    def swap_relabeler(self, relabel: Relabeler) -> None:
        """Draws later goals with another relabeler. Both must store no remaps, and read one key."""
        self.stitcher.settings.relabel = self.sampler.relabel = relabel

    def warn_of_packings(self, *, stacklevel: int) -> None:
        """Warns once for each that has stopped paying. `stacklevel` counts from the caller."""
        for label, complaint in self.stitcher.complaints.items():
            self._warn_once(label, complaint, stacklevel=stacklevel + 1)

    def warn_of_waste(self, *, stacklevel: int) -> None:
        """`warn_of_packings`, and warns once if steps were evicted undrawn."""
        self.warn_of_packings(stacklevel=stacklevel + 1)
        snapshot = self.stitcher.snapshot
        if "eviction" in self._warned or snapshot is None or not snapshot.oldest_step:
            return
        if snapshot.evicted_unfinished and not self.sampler.unfinished:
            steps, lanes = snapshot.time - snapshot.oldest_step, snapshot.schema.lanes
            self._warn_once(
                "eviction",
                f"Episodes outlive the buffer: it holds {steps:,} steps of each of {lanes:,} "
                "lanes, so first steps are evicted before they can be drawn. Raise capacity or "
                "max_bytes, or leave out unfinished=False.",
                stacklevel=stacklevel + 1,
            )

    def _turn_to_add(self, steps: int, timeout: float | None) -> AbstractContextManager[None]:
        return self._limiter.add(steps, timeout) if self._limiter else contextlib.nullcontext()

    def _planned(self, segment: ValidSegment) -> ValidSegment:
        """The segment under this buffer's plans. The first that arrives makes them."""
        assert self.schema
        if self.schema.awaits_plans:  # It waits for the device, so it must not hold the lock.
            steps, chunk_steps = segment.arrays.steps, self.stitcher.settings.chunk_steps
            planned = patching.planned(self.schema, steps, chunk_steps)
            with self._validating:
                self.schema = planned if self.schema.awaits_plans else self.schema
        return segment._replace(schema=self.schema)

    def _warn_once(self, topic: str, message: str, *, stacklevel: int) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=stacklevel + 1)


class _Published(SnapshotProvider):
    """The snapshots that a writer publishes."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    @property
    def stopped(self) -> bool:
        return self._writer.stopped

    def stores(self) -> list[StoreSnapshot]:
        snapshot = self._writer.stitcher.snapshot
        return [StoreSnapshot(snapshot)] if snapshot else []

    def poll(self) -> None:
        self._writer.check_failure()

    def wait_for(self, condition: Callable[[], bool], timeout: float | None, what: str) -> None:
        self._writer.wait_for(condition, timeout, what)

    def hold(self) -> AbstractContextManager[object]:
        store = self._writer.stitcher.store
        return store.deleting if store.folder else contextlib.nullcontext()

    @contextlib.contextmanager
    def retry(self) -> Iterator[dict[Hashable, int]]:
        """Holds the files. A batch's first try does not, since that seldom matters."""
        with self.hold():
            yield {}

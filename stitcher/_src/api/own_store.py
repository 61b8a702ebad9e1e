"""`OwnStore`: a buffer's store, as its callers add to it and as its readers see it."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from stitcher._src.api.rate_limiter import RateLimit, RateLimiter
from stitcher._src.api.whole_episodes import WholeEpisode
from stitcher._src.base.arrays import Ints
from stitcher._src.base.caller import warn
from stitcher._src.base.segment import Segment
from stitcher._src.base.timing import TIMEOUT
from stitcher._src.device.callbacks import wait_for_callbacks
from stitcher._src.index.schema import Schema
from stitcher._src.read.provider import SnapshotProvider, StoreSnapshot
from stitcher._src.read.selectors.selector import Selector
from stitcher._src.write import patching
from stitcher._src.write.forgotten import close_if_forgotten
from stitcher._src.write.headroom import Headroom
from stitcher._src.write.stitching import Stitcher
from stitcher._src.write.transfer import queued_bytes, send, with_checks
from stitcher._src.write.validate import ValidSegment, validate
from stitcher._src.write.writer import Writer


class OwnStore(SnapshotProvider):
    """A buffer's store and writer. Keep a reference: collecting this object closes the writer.

    Attributes:
        schema: The first segment's schema. It is set before the writer has seen that segment.
        segments: How many segments have been queued.
    """

    def __init__(
        self, stitcher: Stitcher, selector: Selector, queue_bytes: int, limit: RateLimit | None
    ) -> None:
        super().__init__(stitcher.settings.functions)
        self.stitcher, self.writer = stitcher, Writer(stitcher, queue_bytes)
        close_if_forgotten(self.writer, self)
        self.schema = stitcher.snapshot.schema if stitcher.snapshot else None
        self.limiter = RateLimiter(limit, self.writer, selector) if limit else None
        self.segments, self._selector, self._has_callbacks = 0, selector, False
        self._validating, self._headroom = threading.Lock(), Headroom(stitcher)
        self._warned: set[str] = set()
        self._is_uneven = bool(stitcher.snapshot and stitcher.snapshot.strips)

    @property
    def stopped(self) -> bool:
        return self.writer.stopped

    @property
    def unfinished(self) -> bool:
        """Whether the buffer draws running episodes now."""
        return self._selector.wants_unfinished(self.stores())

    def stores(self) -> list[StoreSnapshot]:
        snapshot = self.stitcher.snapshot
        return [StoreSnapshot(snapshot)] if snapshot else []

    def known_schema(self) -> Schema | None:
        return self.schema

    def poll(self) -> None:
        self.writer.check_failure()

    def refresh(self, timeout: float | None = TIMEOUT) -> None:
        self.finish_callbacks()
        self.writer.catch_up(timeout)
        self.writer.check_packing()
        self.warn_of_waste()

    def expect_callbacks(self) -> None:
        self._has_callbacks = True

    def finish_callbacks(self) -> None:
        """Waits for the pending callbacks of this thread's jitted functions."""
        if self._has_callbacks:
            wait_for_callbacks()

    def refresh_in_callback(self, *, wait: bool, timeout: float | None) -> None:
        if wait and self.writer.queue.nbytes:
            self.writer.catch_up(timeout)
        self.writer.check_failure()

    def wait_for(self, condition: Callable[[], bool], timeout: float | None, what: str) -> None:
        self.writer.wait_for(condition, timeout, what)

    @contextlib.contextmanager
    def retry(self) -> Iterator[dict[Hashable, int]]:
        """Stops the writer deleting files during a retry. First tries seldom need this lock."""
        store = self.stitcher.store
        with store.deleting if store.folder else contextlib.nullcontext():
            yield {}

    def allows(self, rows: int) -> bool | None:
        # Once it is closed, there is no actor to wait for.
        return self.limiter.lets_sample(rows) if self.limiter and not self.stopped else None

    def turn(self, rows: int, timeout: float | None) -> AbstractContextManager[None]:
        self.warn_of_waste()
        return self.limiter.sample(rows, timeout) if self.limiter else contextlib.nullcontext()

    def validate(
        self, segment: Segment, *, in_episode: bool = False, lanes: Ints | None = None
    ) -> ValidSegment:
        """Checks a segment, or a part of a whole episode. The first with steps sets the schema."""
        settings = self.stitcher.settings
        with self._validating:
            if self.schema and self.schema.whole_episodes != in_episode:
                fed, other = ("add", "add_episode") if in_episode else ("add_episode", "add")
                raise ValueError(
                    f"This buffer is fed by {fed}, so it takes no {other}. Make a buffer for each, "
                    "and draw from both with stitcher.Mixture([(demos, 0.5), (buffer, 0.5)])."
                )
            valid = validate(segment, self.schema, settings, ids=lanes, is_uneven=self._is_uneven)
            if in_episode and not self.schema:
                valid = valid._replace(schema=replace(valid.schema, whole_episodes=True))
            settings.check_lanes(valid.schema.lanes)
            lacks_finals = settings.autoreset == "same_step" and not valid.schema.has_final_obs
            if settings.relabel and lacks_finals:
                self._warn_once(
                    "final_obs",
                    "Segments have no final_obs, so an episode's last row is never relabeled: the "
                    "relabeled data holds no deaths. Pass Segment(final_obs=...).",
                )
            self.warn_of_waste()
            if valid.length:
                self.schema = valid.schema
                self._is_uneven |= lanes is not None
        return valid

    def enqueue(
        self, segment: ValidSegment, *, copy: bool, timeout: float | None, in_callback: bool = False
    ) -> None:
        """Waits for room and for the rate limit, then queues the segment and starts its copy.

        Args:
            in_callback: If true, JAX is not used, so derived leaves must already be checked.
        """
        if segment.schema.varying:
            segment = self._planned(segment)
        if segment.schema.derived and not in_callback:
            segment = with_checks(segment)
        nbytes, steps = queued_bytes(segment), segment.length * segment.width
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
        self.warn_of_waste()

    def warn_of_packings(self) -> None:
        """Warns once for each leaf whose packing no longer pays off."""
        for label, complaint in self.stitcher.complaints.items():
            self._warn_once(label, complaint)

    def warn_of_waste(self) -> None:
        """Calls `warn_of_packings`, and warns once if steps were evicted before being drawable."""
        self.warn_of_packings()
        snapshot = self.stitcher.snapshot
        if "eviction" in self._warned or snapshot is None or not snapshot.oldest_step:
            return
        if snapshot.evicted_unfinished and not self.unfinished:
            steps, lanes = snapshot.time - snapshot.oldest_step, snapshot.schema.lanes
            held = f"{steps:,} steps of each of {lanes:,} lanes"
            if snapshot.strips:
                held = f"the newest {snapshot.steps:,} steps of all lanes together"
            self._warn_once(
                "eviction",
                f"Episodes outlive the buffer: it holds {held}, so first steps are evicted before "
                "they can be drawn. Raise capacity or max_bytes, or leave out unfinished=False.",
            )

    def _turn_to_add(self, steps: int, timeout: float | None) -> AbstractContextManager[None]:
        return self.limiter.add(steps, timeout) if self.limiter else contextlib.nullcontext()

    def _planned(self, segment: ValidSegment) -> ValidSegment:
        """Returns the segment with this buffer's packing plans, made from the first segment."""
        assert self.schema
        if self.schema.awaits_plans:  # It waits for the device, so it must not hold the lock.
            steps, chunk_steps = segment.arrays.steps, self.stitcher.settings.chunk_steps
            planned = patching.planned(self.schema, steps, chunk_steps)
            with self._validating:
                self.schema = planned if self.schema.awaits_plans else self.schema
        return segment._replace(schema=self.schema)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

"""`EpisodeBuffer`: the public face of the writer, the sampler and the store."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping
from functools import cached_property
from types import TracebackType
from typing import Any, NoReturn, Self, TypeVar

import jax

from stitcher import _record
from stitcher._checks import check_int
from stitcher._in_jit import InJit
from stitcher._inspect import html as _html
from stitcher._read.reading import Reader
from stitcher._settings import TIMEOUT, Autoreset, Relabel, Settings
from stitcher._write import opening as _opening
from stitcher._write.admit import Admitted, admit, pack_segment
from stitcher._write.gate import Gate
from stitcher._write.lanes import own_lanes
from stitcher._write.transfer import queued_bytes, send
from stitcher._write.writer import Writer
from stitcher.episodes import Episodes
from stitcher.rate_limit import RateLimit
from stitcher.segment import Segment
from stitcher.stats import Stats, measure, summarize_view
from stitcher_storage import Location, Mark

T = TypeVar("T")


class EpisodeBuffer(Reader):
    """A replay buffer that stitches short segments into whole, compressed episodes.

    `add` hands segments to a host thread, and `sample` draws relabeled transitions. Its methods
    may be called from different threads. If the writer fails, as on a full disk, its error is
    raised by the next call that adds, waits or samples, and by every later one.

    Args:
        capacity: The steps to hold, over all environments. Older ones are evicted in blocks.
        autoreset: When the environments reset. `"same_step"`: the row after an ending begins
            the next episode. `"next_step"`: that row holds the final observation.
        relabel: How to draw new goals: a `Hindsight` or a `GoalSet`. `None` gives the stored ones.
        path: A folder for the store, or the URL or TensorStore spec of one in a bucket. `None`
            keeps it in RAM.
        resume: `False` refuses a store that exists. `True` continues it, and closes its running
            episodes as truncated. A token from `checkpoint` rolls it back and continues them.
        pack: A packing for an array `obs`, or a dict of packings by key.
        unfinished: Whether to draw from running episodes too.
        seed: For the goals and the batches.
        max_bytes: Evict earlier than `capacity` would, to keep `stored_bytes` under this.
        queue_bytes: How much may wait for the writer before `add` blocks. JAX arrays wait in
            device memory.
        prioritize: Draws rows by their priority to this power, such as 0.6. `None` is uniform.
        rate_limit: Makes `add` and `sample` wait for each other.
        chunk_steps: The steps of one lane that are compressed together, in a new store. More are
            smaller, and slower for small batches. By default, 16 KiB of them. See `advise`.

    Raises:
        FileExistsError: `path` holds a store and `resume` is `False`, or holds something else.
        StoreLocked: Another buffer is writing to `path`.
        ValueError: The store has another `autoreset`, packing, strategy or `k`.
    """

    def __init__(
        self,
        capacity: int,
        *,
        autoreset: Autoreset,
        relabel: Relabel | None = None,
        path: Location | None = None,
        resume: bool | Mapping[str, Any] = False,
        pack: Any = None,
        unfinished: bool = False,
        seed: int = 0,
        max_bytes: int | None = None,
        queue_bytes: int = 2**28,
        prioritize: float | None = None,
        rate_limit: RateLimit | None = None,
        chunk_steps: int | None = None,
    ) -> None:
        settings = Settings(
            capacity, autoreset, relabel, pack, unfinished, max_bytes, prioritize, chunk_steps
        )
        if not isinstance(rate_limit, RateLimit | None):
            raise TypeError(f"rate_limit must be a stitcher.RateLimit or None, not {rate_limit!r}.")
        if rate_limit and rate_limit.min_size > settings.capacity:
            raise ValueError(
                f"The RateLimit waits for {rate_limit.min_size:,} transitions, but the capacity is "
                f"{settings.capacity:,}. Lower min_size, or raise capacity."
            )
        queue_bytes = check_int("queue_bytes", queue_bytes, 1)
        seed = check_int("seed", seed, 0, 2**64)
        self._stitcher = _opening.start(settings, path, resume, seed)
        self._writer = Writer(self._stitcher, queue_bytes)
        super().__init__(self._writer, settings, self._stitcher.dice)
        self._gate = rate_limit and Gate(rate_limit, self._writer, self._drawer)
        self._schema = self._stitcher.view.schema if self._stitcher.view else None
        self._admitting = threading.Lock()
        self._warned: set[str] = set()
        # At exit, `_writer` closes it instead, at a safer moment.
        weakref.finalize(self, self._writer.abandon).atexit = False

    def add(
        self,
        segment: Segment,
        *,
        copy: bool = True,
        device_axis: bool = False,
        timeout: float | None = TIMEOUT,
    ) -> None:
        """Starts copying a segment to the host, queues it, and returns.

        It waits only if the queue is full, or for a `RateLimit`, and never for a device. The first
        segment sets the lanes, trees, shapes and dtypes; `T` may differ between calls.

        Args:
            copy: With `True`, you may donate or overwrite the arrays as soon as this returns.
                `False` saves a copy, and you must leave them alone.
            device_axis: Whether leaves are `[devices, T, B, ...]`, as from `pmap`. Other arrays
                whose lanes lie on several devices or hosts need no flag.

        Raises:
            ValueError: A shape, dtype or tree is wrong. Nothing has changed.
            PackingError: An earlier segment did not fit its packing.
            TimeoutError: There was no room in time. The segment was not added.
        """
        timeout = self._check_call("add", timeout)
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(segment)):
            raise ValueError(
                "The segment is being traced. Return it from the traced function and call add "
                "outside, or call buffer.in_jit.add."
            )
        self._writer.check_open()
        self._writer.check_refusal()
        admitted = self._admit(own_lanes(segment, device_axis=device_axis))
        if admitted.steps:
            self._enqueue(admitted, copy=copy, timeout=timeout)

    @cached_property
    def in_jit(self) -> InJit:
        """`add`, `sample` and `update_priorities` for use inside a jitted function."""
        return InJit(self)

    def pack(self, segment: Segment) -> Segment:
        """The segment with its observations packed, for `add`. Pure, for any leading axes.

        Called inside your scan, it keeps raw frames from piling up in device memory.
        """
        return pack_segment(segment, self._settings)

    def wait(self, timeout: float | None = TIMEOUT) -> None:
        """Waits until all that was added is stitched and can be drawn.

        Raises:
            PackingError: Some of it was dropped instead.
            TimeoutError: The writer is still at work, and goes on.
        """
        timeout = self._check_call("wait", timeout)
        self._finish_effects()
        self._writer.catch_up(timeout)
        self._writer.check_refusal()
        self._warn_of_eviction()

    def flush(self, timeout: float | None = TIMEOUT) -> None:
        """`wait`, and on disk also makes it durable, even when it raises `PackingError`."""
        timeout = self._check_call("flush", timeout)
        if not self._writer.stopped:
            self._call(self._stitcher.commit, timeout)
        self._writer.check_refusal()
        self._warn_of_eviction()

    def checkpoint(self, timeout: float | None = TIMEOUT) -> dict[str, Any]:
        """`flush`, and gives a JSON-able token with which `resume=` comes back to this point.

        Save it with your model and your environments' states. A token from a buffer in RAM is
        good for the stores that `save` writes from then on.
        """
        timeout = self._check_call("checkpoint", timeout)

        def commit() -> tuple[Mark, dict[str, Any]]:
            return self._stitcher.commit(), self._stitcher.attributes()["state"]

        token = _record.make_token(*self._call(commit, timeout))
        self._writer.check_refusal()
        return token

    def truncate(self, timeout: float | None = TIMEOUT) -> None:
        """`wait`, and closes every running episode as truncated. It also ends a `PackingError`.

        Call it when the next segment will not continue the last: after a reset from outside, or
        a segment that you skip. With `"next_step"`, the next must not begin with a final
        observation, so reset the environments after a gap.
        """
        timeout = self._check_call("truncate", timeout)
        self._finish_effects()
        if refusal := self._writer.truncate(timeout):
            warnings.warn(f"Segments were dropped. {refusal}", stacklevel=2)

    def save(self, path: Location, timeout: float | None = TIMEOUT) -> None:
        """`wait`, and writes a buffer in RAM to a new folder, for `stitcher.open` or `resume`.

        The buffer stays in RAM, and stays usable if this fails.
        """
        timeout = self._check_call("save", timeout)
        if directory := self._stitcher.store.directory:
            raise ValueError(f"This buffer is already on disk, in {directory.path}. Call flush().")

        def attempt() -> Exception | None:
            try:
                _opening.save(self._stitcher, path)
            except Exception as error:
                return error
            return None

        self._writer.check()
        if error := attempt() if self._writer.stopped else self._call(attempt, timeout):
            raise error

    def stats(self) -> Stats:
        """What the buffer holds now. It does not wait."""
        on_disk = self._stitcher.store.directory is not None
        queued = self._writer.queued_bytes
        return measure(self._stitcher.view, self._settings, queued, on_disk=on_disk)

    @property
    def episodes(self) -> Episodes:
        """The episodes that are finished now."""
        stitcher = self._stitcher
        return Episodes(lambda: stitcher.view, stitcher.store.directory)

    def close(self, timeout: float | None = TIMEOUT) -> None:
        """Flushes, stops the writer and unlocks the store. It can still be sampled and read.

        Raises:
            PackingError: Segments were dropped, and no call has said so yet.
        """
        timeout = self._check_call("close", timeout)
        try:
            self._finish_effects()
        finally:
            self._writer.close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "An EpisodeBuffer cannot be pickled or copied. Another process can draw from its store "
            "with stitcher.Sampler(path), which pickles, or add to a buffer of its own."
        )

    def __repr__(self) -> str:
        stats, directory = self.stats(), self._stitcher.store.directory
        return (
            f"<EpisodeBuffer in {directory.path if directory else 'RAM'}: {stats.steps:,} steps, "
            f"{stats.episodes:,} episodes, {stats.stored_bytes:,} bytes>"
        )

    def _repr_html_(self) -> str:
        view, directory = self._stitcher.view, self._stitcher.store.directory
        summary = summarize_view(view, directory, self._settings.to_json())
        room = f"{self._settings.capacity:,} steps; {len(self):,} transitions can be drawn"
        return _html.of_summary("EpisodeBuffer", summary, {"capacity": room})

    def _enqueue(self, admitted: Admitted, *, copy: bool, timeout: float | None) -> None:
        self._writer.wait_for_room(queued_bytes(admitted), timeout)
        steps = admitted.steps * admitted.schema.lanes
        with self._gate.add(steps, timeout) if self._gate else contextlib.nullcontext():
            self._writer.put(
                send(admitted, copy=copy, writer_is_idle=not self._writer.queued_bytes)
            )

    def _call(self, function: Callable[[], T], timeout: float | None) -> T:
        """Has the writer call a function, after all that was added."""
        self._finish_effects()
        return self._writer.call(function, timeout)

    def _finish_effects(self) -> None:
        """Lets this thread's jitted functions finish adding."""
        if "in_jit" in vars(self):
            jax.effects_barrier()

    def _has_enough(self, rows: int) -> bool:
        if self._gate and not self._writer.stopped:  # Once closed, there is no actor to wait for.
            return self._gate.lets_sample(rows)
        return super()._has_enough(rows)

    def _turn(self, rows: int, timeout: float | None) -> contextlib.AbstractContextManager[None]:
        self._warn_of_eviction(stacklevel=5)
        return self._gate.sample(rows, timeout) if self._gate else contextlib.nullcontext()

    def _check_open(self) -> None:
        self._writer.check_open()

    def _catch_up(self) -> None:
        self.wait()

    def _admit(self, segment: Segment) -> Admitted:
        settings = self._settings
        with self._admitting:
            admitted = admit(segment, self._schema, settings)
            _opening.check_capacity(admitted.schema, settings)
            lacks_finals = settings.autoreset == "same_step" and not admitted.schema.has_final_obs
            if settings.relabel and lacks_finals:
                self._warn_once(
                    "final_obs",
                    "Segments have no final_obs, so an episode's last row is never relabeled: the "
                    "relabeled data holds no deaths. Pass Segment(final_obs=...) to mend that.",
                )
            self._warn_of_eviction(stacklevel=5)
            if admitted.steps:
                self._schema = admitted.schema
        return admitted

    def _warn_of_eviction(self, stacklevel: int = 4) -> None:
        view = self._stitcher.view
        if self._settings.unfinished or "eviction" in self._warned or view is None:
            return
        if view.table.floor and view.evicted_unfinished:
            self._warn_once(
                "eviction",
                f"Episodes outlive the buffer: it holds {view.steps // view.schema.lanes:,} steps "
                f"of each of {view.schema.lanes:,} lanes, so first steps are evicted before they "
                "can be drawn. Raise capacity or max_bytes, or pass unfinished=True.",
                stacklevel,
            )

    def _warn_once(self, topic: str, message: str, stacklevel: int = 4) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=stacklevel)

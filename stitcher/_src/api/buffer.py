"""`EpisodeBuffer`: the public methods and their argument checks. `OwnStore` does the adding."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, NoReturn, Self

import jax
from numpy.typing import ArrayLike

from stitcher._src.api.checkpoints import Checkpoints
from stitcher._src.api.in_jit import InJit
from stitcher._src.api.own_store import OwnStore
from stitcher._src.api.rate_limiter import RateLimit, check_rate_limit
from stitcher._src.api.reader import Reader, make_selector, source_of
from stitcher._src.api.whole_episodes import WholeEpisode
from stitcher._src.base.arrays import PyTree
from stitcher._src.base.checks import check_int, check_timeout
from stitcher._src.base.random_stream import check_seed
from stitcher._src.base.segment import Autoreset, Segment
from stitcher._src.base.tensors import without_tensors
from stitcher._src.base.timing import TIMEOUT
from stitcher._src.device.lanes import own_lanes
from stitcher._src.device.placement import own_programs
from stitcher._src.index.chunking import CodecChoice
from stitcher._src.inspect import html
from stitcher._src.inspect.episode import Episode
from stitcher._src.inspect.episodes import Episodes
from stitcher._src.inspect.stats import Stats, buffer_stats
from stitcher._src.inspect.summary import summarize
from stitcher._src.packing.derived import Derive
from stitcher._src.read.population import Population
from stitcher._src.read.source import Source
from stitcher._src.read.state import ReaderState, check_token
from stitcher._src.relabel.relabeler import Relabeler
from stitcher._src.relabel.relabelers import Relabelers
from stitcher._src.write import opening
from stitcher._src.write.lane_ids import lane_ids
from stitcher._src.write.pack import pack_segment
from stitcher._src.write.settings import Settings
from stitcher_storage import Location


class EpisodeBuffer(Reader):
    """A replay buffer that stitches short segments into whole, compressed episodes.

    `add` hands segments to a host thread, and `sample` draws relabeled transitions. Its methods
    may be called from different threads. If the writer fails, as on a full disk, its error is
    raised by the next call that adds, waits or samples, and by every later one. Leaving
    a `with` block closes it. `len(buffer)` counts the transitions that can be drawn.

    Args:
        capacity: The steps to hold, over all environments. Older ones are evicted in blocks.
        autoreset: When the environments reset. `"same_step"`: the row after an ending begins
            the next episode. `"next_step"`: that row holds the final observation.
        relabel: How to draw new goals: a `Hindsight` or a `GoalSet`. `None` keeps the stored goals.
        goals: Extra relabelers by name. Each draws its own goal for every sampled row, returned as
            `batch.goals[name]`. With `stack`, all goals are then stacked like `obs`.
        path: A folder for the store, or the URL or TensorStore spec of one in a bucket. `None`
            keeps it in RAM.
        resume: `False` raises if the store exists. `True` continues it, and closes its running
            episodes as truncated. A token from `checkpoint` rolls back to that checkpoint and
            continues its episodes. Later steps are kept until the first `add` or `checkpoint`.
        pack: `"auto"`, to plan each leaf's packing from the first segment; one packing, if `obs` is
            an array; or a dict of either by key of `obs`.
        unfinished: Whether to draw from running episodes too. The default is yes without
            relabeling. With relabeling it is no, unless episodes outlive the buffer.
        seed: Makes stored goals and draws reproducible. The default is the token's seed, or random.
        max_bytes: Evict earlier than `capacity` would, to keep `stored_bytes` under this.
        queue_bytes: The bytes that may be queued for the writer before `add` blocks. Queued JAX
            arrays stay in device memory. An empty queue accepts a segment of any size.
        prioritize: Draws rows by their priority to this power, such as 0.6. `None` is uniform.
        rate_limit: Makes `add` and `sample` wait for each other.
        chunk_steps: The steps of one lane that are compressed together, in a new store. More steps
            compress better, and make batches slower. By default each leaf's first rows decide.
        load: In place of `path`: a store to read into RAM, which is left untouched. It is read at
            its last commit, as with `resume=True`, or at the checkpoint that `resume` names.
        keep_checkpoints: How many of the newest checkpoints keep their steps from being deleted.
            Each can take as many bytes as the buffer. The default is 2, or what the store has.
        derive: For some keys of `obs`, a JAX function of a batch of the other, stored keys. Such a
            leaf is computed when it is read. If segments carry it, every row is checked.
        patch_slots: The minimum outlier slots of an `"auto"` or `Patched` row on the device. Set it
            to reserve room where shapes cannot grow: in a traced `pack`, or `in_jit.pool`.
        codec: The compression of a new store. `"lz4"` is the fastest to draw from, and `"zstd"` the
            smallest. `"auto"` uses LZ4, except for leaves whose first rows it leaves much larger.
        shrink: Lets `resume` or `load` go on with fewer steps than the store or the token had.
        check_final_obs: Whether the writer fails if every `final_obs` equals the reset observation
            after it. Pass `False` if episodes really end where the next begins, as when a
            continuing task is cut up.

    Raises:
        FileExistsError: `path` holds a store and `resume` is `False`, or holds something else.
        FileNotFoundError: There is no store at `load`.
        StoreLocked: Another buffer is writing to `path`. Where locks cannot detect that, this
            buffer takes over, and the other raises `StoreLocked` at its next write.
        ValueError: The store has another `autoreset`, packing, strategy or `k`, or a function in
            `derive` is missing or has changed. Or steps would be lost, and `shrink` is not set.
    """

    def __init__(
        self,
        capacity: int,
        *,
        autoreset: Autoreset,
        relabel: Relabeler | None = None,
        goals: Mapping[str, Relabeler] | None = None,
        path: Location | None = None,
        resume: bool | Mapping[str, Any] = False,
        pack: PyTree = None,
        unfinished: bool | None = None,
        seed: int | None = None,
        max_bytes: int | None = None,
        queue_bytes: int = 2**28,
        prioritize: float | None = None,
        rate_limit: RateLimit | None = None,
        chunk_steps: int | None = None,
        load: Location | None = None,
        keep_checkpoints: int | None = None,
        derive: Derive | None = None,
        patch_slots: int | None = None,
        codec: CodecChoice = "auto",
        shrink: bool = False,
        check_final_obs: bool = True,
    ) -> None:
        sizes, checks = (max_bytes, chunk_steps, keep_checkpoints), (shrink, check_final_obs)
        settings = Settings(
            capacity, autoreset, relabel, pack, *sizes, derive, patch_slots, codec, *checks
        )
        relabelers = Relabelers.of(relabel, goals)
        selector = make_selector(prioritize, relabelers, unfinished=unfinished)
        check_rate_limit(rate_limit, settings.capacity)
        queue_bytes = check_int("queue_bytes", queue_bytes, 1)
        if isinstance(resume, Mapping) and "reader" in resume:
            check_token(resume, None)
        stitcher = opening.start(settings, path, load, resume, check_seed(seed))
        self._store = store = OwnStore(stitcher, selector, queue_bytes, rate_limit)
        population = Population(store, selector, relabelers, settings.patch_slots)
        super().__init__(Source({0: population}, ReaderState(stitcher.random)))
        try:
            self._checkpoints = Checkpoints(store, population, self._source.state)
        except BaseException:
            store.writer.close(TIMEOUT)
            raise
        if stitcher.store.folder:
            store.writer.before_closing = self._checkpoints.save_priorities

    def add(
        self,
        segment: Segment,
        *,
        lanes: ArrayLike | None = None,
        copy: bool = True,
        device_axis: bool = False,
        timeout: float | None = TIMEOUT,
    ) -> None:
        """Starts copying a segment to the host, queues it, and returns.

        It blocks only on a full queue or a `RateLimit`, and not on the device. The first segment
        fixes the lanes, trees, shapes and dtypes; `T` may differ between calls. With `pack="auto"`
        the packing is planned from that segment, so the first call does wait for the device.

        Args:
            segment: The next `T` steps of `B` environments. Its leaves are `[T, B, ...]`.
            lanes: `[B]`: the id of each column's environment, from 0. Only those lanes advance,
                and new ids may come at any time. By default the columns are the lanes 0 to B - 1.
                If the ids are on a device, the call waits for them.
            copy: With `True`, you may donate or overwrite the arrays as soon as this returns.
                `False` skips a copy, and you must then not change or donate them.
            device_axis: Whether leaves are `[devices, T, B, ...]`, as from `pmap`. Other arrays
                whose lanes lie on several devices or hosts need no flag.
            timeout: The seconds to wait for room, or `None` for no limit.

        Raises:
            ValueError: A shape, dtype, tree or lane is wrong, or a buffer in RAM is about to use up
                the memory. Nothing has changed.
            PackingError: An earlier segment did not fit its packing, or disagreed with `derive`.
            TimeoutError: There was no room in time. The segment was not added.
        """
        timeout = self._check_call("add", timeout)
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(segment)):
            raise ValueError(
                "The segment is being traced. Return it from the traced function and call add "
                "outside, or call buffer.in_jit.add."
            )
        self._store.writer.check_open()
        self._store.writer.check_packing()
        with own_programs():
            ids = None if lanes is None else lane_ids(lanes)
            segment = own_lanes(without_tensors(segment), device_axis=device_axis)
            valid = self._store.validate(segment, lanes=ids)
            if valid.length:
                self._store.enqueue(valid, copy=copy, timeout=timeout)

    def add_episode(self, episode: Episode | Segment, *, timeout: float | None = TIMEOUT) -> None:
        """Stores one whole episode, such as a demonstration. It can be drawn when this returns.

        Episodes are stored end to end in one lane, with either `autoreset`. The first fixes the
        trees, shapes and dtypes, and the plan of `pack="auto"`. A buffer accepts either `add` or
        `add_episode`, not both. A `Mixture` can draw from buffers of both kinds.

        Args:
            episode: An `Episode` of any store, whose rows are copied without recurrent state. Or a
                `Segment` with leaves `[L, ...]` and no lane axis, whose `final_obs` is one
                observation or `None`. Only its last row may be terminated or truncated. If that row
                is neither, it is stored as truncated.
            timeout: The seconds to wait for a `RateLimit` and for the writer, or `None` for no
                limit.

        Raises:
            ValueError: A shape, dtype, tree or flag is wrong, or the buffer is fed by `add`.
            PackingError: A value does not fit its packing. After either error, nothing was added.
            TimeoutError: If the wait was for a `RateLimit`, the episode was not added. If it was
                for the writer, the episode will still be added.
        """
        timeout = self._check_call("add_episode", timeout)
        self._store.writer.check_open()
        with own_programs():
            whole = WholeEpisode.of(without_tensors(episode), self._store.derive)
            self._store.add_episode(whole, timeout)

    @property
    def in_jit(self) -> InJit:
        """Versions of `add`, `truncate` and the sampling methods for use in a jitted function."""
        return InJit([self._source])

    def pack(self, segment: Segment) -> Segment:
        """Returns the segment with its observations packed, for `add`. It is a pure function.

        Call it inside your scan to keep raw frames from piling up in device memory. Derived leaves
        are checked and dropped. `"auto"` leaves stay raw if it is called or traced before the first
        `add`. When traced, it cannot give a row more slots than `patch_slots`, or than rows have
        needed so far. A row with more outliers then causes a `PackingError`.

        Args:
            segment: With any leading axes, such as `[B, ...]` for one step.
        """
        snapshot, settings = self._store.stitcher.snapshot, self._store.stitcher.settings
        leaves, least = snapshot.schema.varying if snapshot else (), settings.patch_slots or 0
        slots = {leaf.name: snapshot.slots(leaf, least) for leaf in leaves if snapshot}
        return pack_segment(without_tensors(segment), settings, self._store.schema, slots)

    def wait(self, timeout: float | None = TIMEOUT) -> None:
        """Waits until all that was added is stitched and can be drawn.

        Args:
            timeout: The seconds to wait for the writer, or `None` for no limit.

        Raises:
            PackingError: Some segments were dropped instead.
            TimeoutError: The writer has not finished. It keeps working.
        """
        self._store.refresh(self._check_call("wait", timeout))

    def flush(self, timeout: float | None = TIMEOUT) -> None:
        """Waits like `wait`, then commits a store on disk, even if it raises `PackingError`.

        Args:
            timeout: The seconds to wait for the writer, or `None` for no limit.
        """
        timeout = self._check_call("flush", timeout)
        self._store.finish_callbacks()
        self._store.writer.catch_up(timeout, then=self._store.stitcher.commit)
        self._store.writer.check_packing()
        self._store.warn_of_waste()

    def checkpoint(self, timeout: float | None = TIMEOUT) -> dict[str, Any]:
        """Flushes, and returns a JSON-serializable token that `resume=` restores to this point.

        Save it with your model and your environments' states. It restores the steps, the priorities
        and the random state, and lets a rate limit, `batches` and a pool continue. The newest
        `keep_checkpoints` tokens stay valid however much is added after them. A token from a buffer
        in RAM is valid for any store that `save` writes afterwards.

        Draws wait while it writes the priorities that changed. It writes them all the first time,
        and after many have changed. If they cannot be restored, as with another `prioritize`, all
        rows start equal, with a warning.

        Args:
            timeout: The seconds to wait for the writer, or `None` for no limit.
        """
        timeout = self._check_call("checkpoint", timeout)
        self._store.finish_callbacks()
        self._store.writer.check_open()
        credit = self._store.limiter.credit if self._store.limiter else 0.0
        saved = self._source.state.save() | {"credit": credit}
        token = self._store.writer.call(partial(self._checkpoints.take, saved), timeout)
        self._store.writer.check_packing()
        return token

    def truncate(self, *, timeout: float | None = TIMEOUT, lanes: ArrayLike | None = None) -> None:
        """Waits like `wait`, closes running episodes as truncated, and clears a `PackingError`.

        Call it when the next segment will not continue the last: after you reset the environments,
        or skip a segment. With `"next_step"`, the next segment must not begin with a final
        observation, so reset the environments after a gap.

        Args:
            timeout: The seconds to wait for the writer, or `None` for no limit.
            lanes: The ids of the only lanes to close, such as those of a worker that has died.
                Lanes with no running episode are skipped. After a `PackingError`, all are closed.

        Raises:
            PackingError: Segments were dropped, and no earlier call reported it. The episodes are
                still closed.
        """
        timeout = self._check_call("truncate", timeout)
        ids = None if lanes is None else lane_ids(lanes)
        self._store.finish_callbacks()
        self._store.writer.truncate(timeout, ids)

    def save(self, path: Location, timeout: float | None = TIMEOUT) -> None:
        """Waits like `wait`, then writes a RAM buffer to a folder for `stitcher.open` or `load`.

        The buffer stays in RAM, and stays usable if this fails.

        Args:
            path: A new or empty folder, or the URL or TensorStore spec of one in a bucket.
            timeout: The seconds to wait for the writer, or `None` for no limit.
        """
        timeout = self._check_call("save", timeout)
        stitcher, writer = self._store.stitcher, self._store.writer
        if folder := stitcher.store.folder:
            raise ValueError(f"This buffer is already on disk, in {folder.path}. Call flush().")

        def attempt() -> Exception | None:
            """Returns any error for the caller to raise, so that the writer keeps running."""
            try:
                self._checkpoints.save_priorities()
                opening.save(stitcher, path)
            except Exception as error:
                return error
            return None

        writer.check_failure()
        if not writer.stopped:
            self._store.finish_callbacks()
        if error := attempt() if writer.stopped else writer.call(attempt, timeout):
            raise error

    def stats(self) -> Stats:
        """Returns statistics of the current contents, without waiting for queued segments."""
        stitcher, queued = self._store.stitcher, self._store.writer.queue.nbytes
        unfinished, evicted = self._store.unfinished, stitcher.store.evicted
        return buffer_stats(stitcher.snapshot, queued, unfinished=unfinished, evicted=evicted)

    @property
    def episodes(self) -> Episodes:
        """The episodes that are finished now."""
        stitcher = self._store.stitcher
        return Episodes(lambda: stitcher.snapshot, stitcher.store.folder)

    def close(self, timeout: float | None = TIMEOUT) -> None:
        """Flushes, stops the writer and unlocks the store. Sampling and reading still work.

        Args:
            timeout: The seconds to wait for the writer, or `None` for no limit.

        Raises:
            PackingError: Segments were dropped, and no earlier call reported it.
        """
        timeout = self._check_call("close", timeout)
        try:
            self._store.finish_callbacks()
        finally:
            self._store.writer.close(timeout)
        self._store.warn_of_packings()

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
        stats, folder = self.stats(), self._store.stitcher.store.folder
        return (
            f"<EpisodeBuffer in {folder.path if folder else 'RAM'}: {stats.steps:,} steps, "
            f"{stats.episodes:,} episodes, {stats.stored_bytes:,} bytes>"
        )

    def _repr_html_(self) -> str:
        stitcher = self._store.stitcher
        store, settings = stitcher.store, stitcher.settings.to_json()
        summary = summarize(stitcher.snapshot, store.folder, settings, store.evicted)
        room = f"{stitcher.settings.capacity:,} steps; {len(self):,} transitions can be drawn"
        return html.of_summary("EpisodeBuffer", summary, {"capacity": room})

    def _check_call(self, name: str, timeout: float | None) -> float | None:
        """Raises if the call is traced or in a forked process. Returns the checked timeout."""
        self._source.check_caller(name)
        return check_timeout(timeout)


def store_of(buffer: EpisodeBuffer) -> OwnStore:
    """Returns a buffer's private `OwnStore`, for the library's own tools."""
    return buffer._store  # noqa: SLF001


def swap_relabeler(buffer: EpisodeBuffer, relabel: Relabeler) -> None:
    """Replaces the main relabeler. Old and new must store no remaps, and read the same key."""
    store_of(buffer).stitcher.settings.relabel, own = relabel, source_of(buffer).members[0]
    own.relabelers = replace(own.relabelers, main=relabel)

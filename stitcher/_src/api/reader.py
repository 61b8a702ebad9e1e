"""`Reader`: the sampling methods that a buffer, a `Sampler` and a `Mixture` share."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeVar, Unpack, overload

import numpy as np
from jax.sharding import Sharding
from numpy.typing import ArrayLike

from stitcher._src.api import pools
from stitcher._src.api.in_jit import ReaderInJit
from stitcher._src.api.origins import find_episode
from stitcher._src.api.own_store import OwnStore
from stitcher._src.base.arrays import Array
from stitcher._src.base.checks import check_int, check_share, check_timeout
from stitcher._src.base.segment import Batch, Segment
from stitcher._src.base.tensors import without_tensors
from stitcher._src.base.timing import TIMEOUT
from stitcher._src.base.window import Window, WindowBatch
from stitcher._src.device.callbacks import wait_for_callbacks
from stitcher._src.device.placement import own_programs
from stitcher._src.inspect.episode import Episode
from stitcher._src.read import by_index
from stitcher._src.read.batches import Batches
from stitcher._src.read.passes import Passes
from stitcher._src.read.plan import unpack_on_device
from stitcher._src.read.pool import filling
from stitcher._src.read.pool.closures import check_not_closed_over
from stitcher._src.read.pool.pool import Pool
from stitcher._src.read.request import Form, Options, Pad, ReadOptions, Size, To
from stitcher._src.read.selectors.prioritized import PrioritizedSelector
from stitcher._src.read.selectors.selector import Selector
from stitcher._src.read.source import Source
from stitcher._src.relabel.relabelers import Relabelers

B = TypeVar("B", Batch, WindowBatch)


class Reader:
    """Draws batches. A *row* is one step of one environment, and a *lane* is one environment.

    A call that draws or has an effect raises a `ValueError` while JAX traces it, and a
    `RuntimeError` in a forked process.
    """

    def __init__(self, source: Source) -> None:
        self._source = source

    @property
    def in_jit(self) -> ReaderInJit:
        """`can_sample`, `sample`, `read`, `pool`, `refill` and `update_priorities` under `jit`.

        For stores on disk with `derive`, these calls do not look for new commits. Call `refresh`
        between calls of your jitted function.
        """
        return ReaderInJit([self._source])

    @overload
    def sample(self, batch_size: Size, *, window: None = None, **options: Any) -> Batch: ...
    @overload
    def sample(
        self, batch_size: Size, *, window: int | Literal["episode"] | Window, **options: Any
    ) -> WindowBatch: ...
    def sample(  # type: ignore[misc]
        self,
        batch_size: Size,
        *,
        gamma: float | None = None,
        unpack: bool = True,
        n_step: int = 1,
        window: int | Literal["episode"] | Window | None = None,
        stack: int = 1,
        pad: Pad = "zeros",
        only: Iterable[str] | None = None,
        beta: float = 1.0,
        sharding: Sharding | None = None,
        to: To = "jax",
        timeout: float | None = TIMEOUT,
    ) -> Batch | WindowBatch:
        """Draws transitions with replacement, uniformly or by priority, onto the device.

        A transition from step t spans m <= `n_step` steps. It stops early where its episode ends,
        or its goal is reached or changes. Then

            reward   = r_t + gamma * r_{t+1} + ... + gamma^(m-1) * r_{t+m-1}
            next_obs = s_{t+m}
            discount = gamma^m, or 0 if it is terminated or s_{t+m} is not known

        Once steps are being evicted, `stack=n` leaves out the oldest n - 1 rows of each lane, whose
        earlier frames may be gone.

        Args:
            batch_size: A size, or a shape such as `(32, 256)` for scanned updates. Every leaf of
                the batch starts with it.
            gamma: The discount of one step, from 0 to 1. It is required if `n_step` is above 1, and
                otherwise defaults to 1.
            unpack: With `False`, packed leaves stay packed, for `unpack` inside your update.
            n_step: The most steps that a transition spans.
            window: A length, `"episode"` for whole episodes, or a `Window`. It gives a
                `WindowBatch`, whose leaves have a time axis after the batch's.
            stack: With more than 1, each observation is that many frames, oldest first, on a new
                axis after the batch's.
            pad: What fills a stack before the episode's first frame: `"zeros"`, or `"first"` to
                repeat that frame.
            only: The fields to return, such as `["obs", "action"]`, or leaves within them, such as
                `"obs.position"`. The others are `None`, and are decoded only if a reward or a mask
                depends on them. `index` and the masks are always returned.
            beta: From 0 to 1. A row drawn with probability P has the `weight` P^-beta, divided by
                the largest in its batch. That corrects for priorities and hosts of unequal size.
            sharding: A `NamedSharding` of the batch's axes. Each device receives only its own rows.
                If it spans hosts, all must make this call, and each draws its devices' rows.
            to: `"numpy"` gives the stored dtypes exactly, and `"torch"` the same as tensors on the
                CPU, or on a `torch.device` that you pass instead. JAX then uses no accelerator,
                and your relabeler's functions get NumPy arrays.
            timeout: The seconds to wait for a `RateLimit`, or `None` for no limit.

        Raises:
            NotReady: There is nothing to draw.
            ValueError: The batch cannot fit in memory, or this call is under `jit`: see `in_jit`.
        """
        source = self._source
        source.check_caller("sample")
        request = source.request(
            batch_size,
            gamma=gamma,
            unpack=unpack,
            n_step=n_step,
            window=window,
            stack=stack,
            pad=pad,
            only=only,
            beta=beta,
            sharding=sharding,
            to=to,
            timeout=timeout,
        )
        source.poll()
        if request.is_global:
            source.check_ready(request.spec, is_global=True)
        with source.turn(request):
            return source.deliver(source.draw(request, source.state.random)[0], request)

    def read(
        self, index: ArrayLike, offsets: ArrayLike = 0, **options: Unpack[ReadOptions]
    ) -> Batch:
        """Returns the rows at `index`, or at `offsets` steps from them in the same episodes.

        Rows keep their stored goals and rewards. Where there is no such row, as past an episode's
        end or for an evicted index, `valid` is false and the values are zeros. The call waits for
        `index`, uses no random numbers, and does not count toward a `RateLimit`.

        Args:
            index: `[..., 3]`: the `index` or the `goal_index` of a batch.
            offsets: Steps, which may be negative. One number gives leaves `[...]`. A list `[K]`,
                such as `range(8)`, or per-row offsets `[..., K]`, gives leaves `[..., K]`.
            options: `only`, `gamma`, `stack`, `pad`, `unpack` and `to`, as in `sample`.

        Raises:
            NotReady: No step has been stored yet.
        """
        self._source.check_caller("read")
        with own_programs():
            at, steps = map(np.asarray, without_tensors((index, offsets)))
            batch: Batch = by_index.deliver(self._source, at, steps, options)
        return batch

    def batches(
        self,
        batch_size: Size,
        *,
        prefetch: int = 128,
        timeout: float | None = TIMEOUT,
        **options: Unpack[Options],
    ) -> Batches:
        """Returns an iterator of batches like those of `sample`, prefetched by a thread.

        It ends when it or the buffer is closed. A prefetched batch is dropped once more than an
        eighth of the stored steps were added after it was drawn.

        `checkpoint` records each open iterator's position. After a checkpoint or a resume, a call
        with the same size and options continues from there, unless the old iterator has advanced.

        Args:
            batch_size: A size, or a shape.
            prefetch: The most batches to draw ahead. A slow consumer gets far fewer.
            timeout: The seconds that `next` waits for data. It then raises `SampleTimeout`, and
                the iterator stays usable.
            options: As in `sample`.
        """
        self._source.check_caller("batches")
        request = self._source.request(batch_size, timeout=timeout, **options)
        for i, part in self._source.split(request).items():
            member = self._source.members[i]
            if isinstance(member.provider, OwnStore) and not self._source.shares:
                member.provider.writer.check_open()
            if stores := member.provider.stores():
                member.plan(part, stores)  # It refuses a batch that cannot fit.
        return Batches(self._source, request, check_int("prefetch", prefetch, 1))

    def passes(
        self, batch_size: int, *, newest: int, count: int = 1, **options: Unpack[Options]
    ) -> Iterator[Batch]:
        """Iterates over `count` shuffled passes of the newest steps. Each yields every row once.

        It first waits for all that was added. It includes running episodes, and rows whose next
        state is not known: those have `has_next=False` and a `discount` of 0. If `batch_size` does
        not divide the rows, a pass ends with a smaller batch. Priorities are ignored.

        Args:
            batch_size: The rows of each batch.
            newest: How many rows to pass over, counted over all environments. It is rounded up to
                whole time steps.
            count: The number of passes.
            options: As in `sample`, except `window`.

        Raises:
            NotReady: There are no rows.
            Evicted: On disk, steps that were added meanwhile pushed some of the rows out.
        """
        self._source.check_caller("passes")
        request = self._source.request(check_int("batch_size", batch_size, 1), **options)
        return Passes(
            self._source, request, check_int("newest", newest, 1), check_int("count", count, 1)
        )

    def pool(
        self, rows: int, like: Segment | None = None, *, empty: bool = False, **form: Unpack[Form]
    ) -> Pool:
        """Puts many rows on the device, still packed, for a jitted learner to draw from.

        They are drawn as by `sample`, and stay until `refill` replaces them.

        Args:
            rows: How many to hold. If the buffer has fewer, rows repeat, and the first refill keeps
                only as many as the buffer had, so that early data does not dominate the pool.
            like: An example of a segment, or its `jax.eval_shape`. With it, a buffer that has
                nothing to draw gives an empty pool, such as for the first carry of a scan.
            empty: With `True`, it draws nothing and has no effect, so it also works under
                `jax.eval_shape`. Use the result as the template for restoring a saved pool.
            form: `n_step`, `window`, `stack`, `pad`, `only` and `sharding`, as in `sample`. They
                hold for every batch of this pool. A window needs a length.

        Raises:
            NotReady: There is no `like`, and nothing to draw or, with `empty`, no segment yet.
            ValueError: The pool cannot fit in memory.
        """
        self._source.check_caller("pool", may_trace=empty)
        with own_programs():
            return (pools.template if empty else pools.new_pool)(self._source, rows, like, form)

    def refill(self, pool: Pool, rows: int, *, timeout: float | None = TIMEOUT) -> Pool:
        """Returns the pool with its oldest rows replaced. `added` is 0 if nothing could be drawn.

        If it fails, the old pool stays usable, unless it is larger than 256 MiB. A row with more
        outliers than the pool has slots changes the pool's shapes, until that row is replaced.

        Args:
            pool: It is donated, so use the returned pool from then on.
            rows: How many to replace: at least as many as you draw, or learning may suffer. A
                `RateLimit` counts these rows, and not those that you draw from the pool.
            timeout: The seconds to wait for a `RateLimit`, or `None` for no limit.

        Raises:
            ValueError: A jitted function closes over the pool, and so would never see these rows.
        """
        self._source.check_caller("refill")
        counts = filling.check_refill(self._source, pool, rows, "refill")
        check_not_closed_over(pool)
        with own_programs():
            return filling.refill(self._source, pool, counts, check_timeout(timeout))

    def update_priorities(self, index: Array, priorities: ArrayLike) -> None:
        """Sets the priorities of rows, such as their absolute TD errors. It waits for both arrays.

        An update for a row that has been evicted is ignored.

        Args:
            index: `[..., 3]`: the `index` of a batch. It always refers to the same rows.
            priorities: `[...]`, none negative. Values under 1e-8 are raised to 1e-8.
        """
        self._source.check_caller("update_priorities")
        with own_programs():
            self._source.update_priorities(index, priorities)

    def checkpoint(self) -> dict[str, Any]:
        """Returns a JSON-serializable token, with which `resume=` continues the draws from here.

        It holds the random state, the position of each iterator from `batches`, and the shapes of
        the pools. The steps and the priorities of a buffer are in that buffer's own checkpoint.

        Raises:
            ValueError: A `Sampler` has priorities, which no token holds.
        """
        self._source.check_caller("checkpoint")
        for member in self._source.members.values():
            if member.selector.weighted and not isinstance(member.provider, OwnStore):
                raise ValueError(
                    "No token holds the priorities of a Sampler. Pickle one that reads a path, or "
                    "draw from EpisodeBuffer(load=path, prioritize=...), whose checkpoint has them."
                )
        wait_for_callbacks()  # A jitted function may still be drawing.
        return self._source.state.token()

    def episode_of(self, index: ArrayLike) -> tuple[Episode, int]:
        """The episode that a row of a batch came from, and the row's position in it.

        Args:
            index: `[3]`: one row of a batch's `index`, or of its `goal_index`. A goal that is the
                final observation has the position `episode.length`.

        Raises:
            Evicted: The row is no longer held.
            LookupError: Its episode is still running.
        """
        return find_episode(self._source, index)

    def unpack(self, batch: B) -> B:
        """Unpacks a batch on its device. It is pure, so it can be called inside your update.

        Args:
            batch: From `sample(..., unpack=False)`. It may have been sliced or reshaped on its
                leading axes.
        """
        unpacked: B = unpack_on_device(batch)
        return unpacked

    def can_sample(
        self,
        batch_size: Size = 1,
        *,
        window: int | Literal["episode"] | Window | None = None,
        sharding: Sharding | None = None,
    ) -> bool:
        """Whether there are at least as many transitions to draw as such a batch has rows.

        Under a `RateLimit`, it returns whether `sample` would run without waiting.

        Args:
            batch_size: A size, or a shape.
            window: As in `sample`. At least one such window must then exist too.
            sharding: If it spans hosts, all must make this call. They get the same answer: whether
                each has enough for its share.
        """
        self._source.check_caller("can_sample")
        self._source.poll()
        request = self._source.request(batch_size, window=window, sharding=sharding)
        return self._source.has_enough(request)

    def __len__(self) -> int:
        """The transitions that can be drawn."""
        return sum(map(len, self._source.members.values()))


def source_of(reader: Reader) -> Source:
    """Returns a reader's private `Source`, for the library's own code."""
    return reader._source  # noqa: SLF001


def make_selector(
    prioritize: float | None, relabelers: Relabelers, *, unfinished: bool | None
) -> Selector:
    """The selector that the arguments of a buffer or a `Sampler` ask for."""
    running = not relabelers if unfinished is None else bool(unfinished)
    options = {"unfinished": running, "by_default": unfinished is None}
    if prioritize is None:
        return Selector(**options)
    return PrioritizedSelector(check_share("prioritize", prioritize), **options)

"""The methods that read batches, which `EpisodeBuffer` and `Sampler` share."""

import math
from collections.abc import Iterator
from typing import Any, Literal, TypeVar, Unpack, overload

import numpy as np
from jax.sharding import Sharding
from numpy.typing import ArrayLike

from stitcher._src.api import pools
from stitcher._src.api.engine import Engine
from stitcher._src.api.origins import find_episode
from stitcher._src.base.arrays import Array
from stitcher._src.base.checks import check_int
from stitcher._src.base.segment import Batch, Segment
from stitcher._src.base.timing import TIMEOUT
from stitcher._src.base.window import Window, WindowBatch
from stitcher._src.device.placement import on_all_hosts
from stitcher._src.inspect.episode import Episode
from stitcher._src.read.deliver import deliver, unpack_on_device
from stitcher._src.read.passes import Passes
from stitcher._src.read.pool.layout import Form
from stitcher._src.read.pool.pool import Pool
from stitcher._src.read.prefetch import Batches
from stitcher._src.read.request import Options, Pad, Request, Size

B = TypeVar("B", Batch, WindowBatch)


class Reader:
    """Draws batches. A *row* is one step of one environment, and a *lane* is one environment.

    A call that draws or has an effect raises a `ValueError` while JAX traces it, and a
    `RuntimeError` in a forked process.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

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
        beta: float = 1.0,
        sharding: Sharding | None = None,
        timeout: float | None = TIMEOUT,
    ) -> Batch | WindowBatch:
        """Draws transitions with replacement, uniformly or by priority, onto the device.

        A transition from step t spans m <= `n_step` steps. It stops early where its episode ends,
        or its goal is reached or changes. Then

            reward   = r_t + gamma * r_{t+1} + ... + gamma^(m-1) * r_{t+m-1}
            next_obs = s_{t+m}
            discount = gamma^m, or 0 if it is terminated or s_{t+m} is not known

        Args:
            batch_size: A size, or a shape such as `(32, 256)` for scanned updates. Every leaf of
                the batch starts with it.
            gamma: The discount of one step, from 0 to 1. `n_step` above 1 needs it, and otherwise
                it is 1 by default.
            unpack: With `False`, packed leaves stay packed, for `unpack` inside your update.
            n_step: The most steps that a transition spans.
            window: A length, `"episode"` for whole episodes, or a `Window`. It gives a
                `WindowBatch`, whose leaves have a time axis after the batch's.
            stack: With more than 1, each observation is that many frames, oldest first, on a new
                axis after the batch's.
            pad: What stands in a stack before the episode's first frame: `"zeros"`, or `"first"`
                for that frame.
            beta: From 0 to 1. A row that had the chance P has the `weight` P^-beta, divided by
                the largest in its batch. That corrects for priorities and for uneven hosts.
            sharding: A `NamedSharding` of the batch's axes. Each device gets its own rows alone.
                If it spans hosts, all must make this call, and each draws its devices' rows.
            timeout: The seconds to wait for a `RateLimit`, or `None` for no limit.

        Raises:
            NotReady: There is nothing to draw.
            ValueError: The batch cannot fit in memory, or this call is under `jit`: see `in_jit`.
        """
        engine = self._engine
        timeout = engine.check_call("sample", timeout)
        request = Request.of(
            batch_size,
            gamma=gamma,
            unpack=unpack,
            n_step=n_step,
            window=window,
            stack=stack,
            pad=pad,
            beta=beta,
            sharding=sharding,
        )
        engine.sampler.provider.check_spec(request.spec)
        engine.sampler.provider.poll()
        if request.is_global:
            engine.agree_with_other_hosts(request.spec)
        with engine.turn(request.size, timeout):
            drawn = engine.sampler.draw(engine.random, request)
            return deliver(drawn, request, engine.sampler.relabel)[0]

    def batches(
        self,
        batch_size: Size,
        *,
        prefetch: int = 128,
        timeout: float | None = TIMEOUT,
        **options: Unpack[Options],
    ) -> Batches:
        """An iterator of batches like those of `sample`, with its options, drawn ahead by a thread.

        It ends when it or the buffer is closed. A batch that was drawn ahead is dropped once an
        eighth of the steps held are newer than it.

        A `checkpoint` notes where each open iterator stands. After it, or after resuming from it,
        a call with the same size and options goes on from there, unless that iterator already has.

        Args:
            batch_size: A size, or a shape.
            prefetch: The most batches to draw ahead. A slow consumer gets far fewer.
            timeout: The seconds that `next` waits for data. It then raises `SampleTimeout`, and
                the iterator stays usable.
            options: Those of `sample`.
        """
        engine, sampler = self._engine, self._engine.sampler
        timeout = engine.check_call("batches", timeout)
        request, prefetch = Request.of(batch_size, **options), check_int("prefetch", prefetch, 1)
        engine.check_open()
        sampler.provider.check_spec(request.spec)
        if stores := sampler.provider.stores():
            sampler.checked_length(stores, request)
        return Batches(sampler, engine.cursors, request, prefetch, timeout, engine.turn)

    def passes(
        self, batch_size: int, *, newest: int, count: int = 1, **options: Unpack[Options]
    ) -> Iterator[Batch]:
        """`count` shuffled passes over the newest steps, each of which gives every row once.

        It first waits for all that was added. Running episodes take part, and so do rows whose
        next state is not known: they have `has_next=False` and a `discount` of 0. If `batch_size`
        does not divide the rows, a pass ends with a smaller batch. Priorities play no part.

        Args:
            batch_size: The rows of each batch.
            newest: How many rows to pass over, counted over all environments. It is rounded up to
                whole time steps.
            count: The number of passes.
            options: Those of `sample`, but `window`.

        Raises:
            NotReady: There are no rows.
            Evicted: On disk, steps that were added meanwhile pushed some of the rows out.
        """
        self._engine.owner.check("passes")
        request = Request.of(check_int("batch_size", batch_size, 1), **options)
        newest, count = check_int("newest", newest, 1), check_int("count", count, 1)
        if request.spec.window or request.is_global:
            raise ValueError("A pass is over single rows of one host. Use sample or batches.")
        self._engine.catch_up()
        return Passes(self._engine.sampler, self._engine.random, request, newest, count)

    def pool(
        self, rows: int, like: Segment | None = None, *, empty: bool = False, **form: Unpack[Form]
    ) -> Pool:
        """Puts many rows on the device, still packed, for a jitted learner to draw from.

        Each row, with its goal, reward and ending, is distributed as from `sample`. But rows arrive
        in stretches of up to 128 neighbours, and stay until `refill` replaces them.

        Args:
            rows: How many to hold. They are drawn with replacement, so a small buffer's repeat.
                The last state of each episode takes the place of one.
            like: An example of a segment, or its `jax.eval_shape`. With it, a buffer that has
                nothing to draw gives an empty pool, such as for the first carry of a scan.
            empty: With `True`, it draws nothing and has no effect, so it also works under
                `jax.eval_shape`. That gives the template into which to restore a saved pool.
            form: `n_step`, `window`, `stack`, `pad` and `sharding`, as in `sample`. They hold for
                every batch of this pool. A window needs a length.

        Raises:
            NotReady: There is no `like`, and nothing to draw or, with `empty`, no segment yet.
            ValueError: There are priorities, or the pool cannot fit in memory.
        """
        if empty:
            self._engine.owner.refuse_fork("pool")
            return pools.make_empty_pool(self._engine, rows, like, form)
        self._engine.owner.check("pool")
        return pools.make_pool(self._engine, rows, like, form)

    def refill(self, pool: Pool, rows: int, *, timeout: float | None = TIMEOUT) -> Pool:
        """The pool with its oldest rows replaced. Its `added` counts them: 0 with nothing to draw.

        The rows of the next refill are then drawn, and read while your learner runs. So from the
        second refill on, steps reach the pool one refill after they could be drawn.

        Args:
            pool: It is donated: go on with the one that is returned.
            rows: About how many to replace: at least as many as you draw, or learning may suffer.
                It is rounded up to whole stretches. A `RateLimit` counts these rows, and not those
                that you draw from the pool.
            timeout: The seconds to wait for a `RateLimit`, or `None` for no limit.
        """
        timeout = self._engine.check_call("refill", timeout)
        return pools.refill([(self._engine, pool, rows)], timeout)[0]

    def update_priorities(self, index: Array, priorities: ArrayLike) -> None:
        """Sets the priorities of rows, such as their absolute TD errors. It waits for both arrays.

        An update for a row that has been evicted is ignored.

        Args:
            index: `[..., 3]`: the `index` of a batch, which names the same rows for ever.
            priorities: `[...]`, none negative. One under 1e-8 counts as that.
        """
        self._engine.owner.check("update_priorities")
        self._engine.update_priorities(index, priorities)

    def episode_of(self, index: ArrayLike) -> tuple[Episode, int]:
        """The episode that a row of a batch came from, and the row's position in it.

        Args:
            index: `[3]`: one row of a batch's `index`, or of its `goal_index`. A goal that is the
                final observation has the position `episode.length`.

        Raises:
            Evicted: The row is no longer held.
            LookupError: Its episode is still running.
        """
        return find_episode(self._engine.sampler.provider, index)

    def unpack(self, batch: B) -> B:
        """Unpacks a batch on its device. It is pure, so it can be called inside your update.

        Args:
            batch: From `sample(..., unpack=False)`. It may have been sliced or reshaped on its
                leading axes.
        """
        unpacked: B = unpack_on_device(batch)
        return unpacked

    def can_sample(self, batch_size: Size = 1, *, sharding: Sharding | None = None) -> bool:
        """Whether there are at least as many transitions to draw as such a batch has rows.

        Under a `RateLimit`, whether `sample` would not have to wait.

        Args:
            batch_size: A size, or a shape.
            sharding: If it spans hosts, all must make this call. They get the same answer: whether
                each has enough for its share.
        """
        self._engine.owner.check("can_sample")
        self._engine.sampler.provider.poll()
        if sharding is None:
            return self._engine.has_enough(int(math.prod(np.ravel(batch_size).tolist())))
        request = Request.of(batch_size, sharding=sharding)
        enough = self._engine.has_enough(request.size)
        return on_all_hosts(enough)[0] if request.is_global else enough

    def __len__(self) -> int:
        """The transitions that can be drawn."""
        return self._engine.sampler.drawable

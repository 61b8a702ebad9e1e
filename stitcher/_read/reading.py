"""The methods that read batches, which `EpisodeBuffer` and `Sampler` share."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, Literal, TypeVar, Unpack, overload

import numpy as np
from jax.sharding import Sharding

from stitcher import _heap
from stitcher._caller import Owner
from stitcher._checks import check_int, check_timeout
from stitcher._dice import Dice
from stitcher._placement import on_all_hosts, own_rows
from stitcher._read.delivery import deliver, unpack_on_device
from stitcher._read.feed import Feed
from stitcher._read.prefetch import Batches, Passes
from stitcher._read.request import Form, Options, Pad, Request, Size
from stitcher._read.sampling import Drawer
from stitcher._settings import TIMEOUT, Settings
from stitcher.errors import NotReady
from stitcher.segment import Batch
from stitcher.window import Window, WindowBatch

B = TypeVar("B", Batch, WindowBatch)

_HIGHEST_PRIORITY = 1e30  # A sum tree holds float32.


class Reader:
    """Draws batches from whatever stores its feed offers.

    A call that draws or has an effect raises a `ValueError` while JAX traces it, and a
    `RuntimeError` in a forked process.
    """

    def __init__(self, feed: Feed, settings: Settings, dice: Dice) -> None:
        self._settings, self._dice, self._owner = settings, dice, Owner()
        self._drawer = Drawer(feed, settings)
        self._agreed: set[Form] = set()
        _heap.reuse_large_blocks()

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
        gamma: float = 1.0,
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

        Args:
            batch_size: A size, or a shape such as `(32, 256)` for scanned updates.
            gamma: The discount of one step.
            unpack: With `False`, packed leaves stay packed, for `unpack` inside your update.
            n_step: The most steps that a transition spans. Its reward is their discounted sum,
                which stops where the episode ends, or the goal is reached or changes.
            window: A length, `"episode"` for whole episodes, or a `Window`. It gives a
                `WindowBatch`.
            stack: With more than 1, each observation is that many frames, oldest first, on a new
                axis after the batch's.
            pad: What stands in a stack before the episode's first frame: `"zeros"`, or `"first"`
                for that frame.
            beta: How fully `weight` corrects for priorities and for uneven hosts, from 0 to 1.
            sharding: A `NamedSharding` of the batch's axes. Each device gets its own rows alone.
                If it spans hosts, all must make this call, and each draws its devices' rows.
            timeout: How long to wait for a `RateLimit`.

        Raises:
            NotReady: There is nothing to draw.
            ValueError: The batch cannot fit in memory, or this call is under `jit`: see `in_jit`.
        """
        timeout = self._check_call("sample", timeout)
        form = {
            "n_step": n_step,
            "window": window,
            "stack": stack,
            "pad": pad,
            "sharding": sharding,
        }
        request = Request.of(batch_size, gamma=gamma, unpack=unpack, beta=beta, **form)
        self._drawer.feed.check()
        if request.is_global and request.form not in self._agreed:
            self._agree(request.form)
        with self._turn(request.size, timeout):
            drawn = self._drawer.draw(self._dice, request)
            return deliver(drawn, request, self._settings.relabel)[0]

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

        Args:
            prefetch: The most batches to draw ahead. A slow consumer gets far fewer.
            timeout: How long `next` waits for data. It then raises `SampleTimeout`, and the
                iterator stays usable.
        """
        timeout = self._check_call("batches", timeout)
        request, prefetch = Request.of(batch_size, **options), check_int("prefetch", prefetch, 1)
        self._check_open()
        self._drawer.check_fits(request)
        return Batches(self._drawer, self._dice.split(), request, prefetch, timeout, self._turn)

    def passes(
        self, batch_size: int, *, newest: int, count: int = 1, **options: Unpack[Options]
    ) -> Iterator[Batch]:
        """`count` shuffled passes over the newest steps, each of which gives every row once.

        It first waits for all that was added. Running episodes take part, and so do rows whose
        next state is not known: they have `has_next=False` and a `discount` of 0. If `batch_size`
        does not divide the rows, a pass ends with a smaller batch. Priorities play no part.

        Args:
            newest: The steps to pass over, over all environments, rounded up to whole time steps.
            options: Those of `sample`, but `window`.

        Raises:
            NotReady: There are no rows.
            Evicted: On disk, steps that were added meanwhile pushed some of the rows out.
        """
        self._owner.check("passes")
        request = Request.of(check_int("batch_size", batch_size, 1), **options)
        newest, count = check_int("newest", newest, 1), check_int("count", count, 1)
        if request.form.window or request.is_global:
            raise ValueError("A pass is over single rows of one host. Use sample or batches.")
        self._catch_up()
        jobs = self._drawer.passes(self._dice, request, newest, count)
        return Passes(jobs, lambda drawn: deliver([drawn], request, self._settings.relabel)[0])

    def update_priorities(self, index: Any, priorities: Any) -> None:
        """Sets the priorities of rows, such as their absolute TD errors. It waits for both arrays.

        An update for a row that has been evicted is ignored.

        Args:
            index: `[..., 3]`: the `index` of a batch, which names the same rows for ever.
            priorities: `[...]`, none negative. One under 1e-8 counts as that.
        """
        self._owner.check("update_priorities")
        self._update_priorities(index, priorities)

    def unpack(self, batch: B) -> B:
        """The batch that `sample(..., unpack=False)` stands for. Pure, for any leading axes."""
        unpacked: B = unpack_on_device(batch)
        return unpacked

    def can_sample(self, batch_size: Size = 1, *, sharding: Sharding | None = None) -> bool:
        """Whether there are at least as many transitions to draw as such a batch has rows.

        Under a `RateLimit`, whether `sample` would not have to wait.

        Args:
            sharding: If it spans hosts, all must make this call. They get the same answer: whether
                each has enough for its share.
        """
        self._owner.check("can_sample")
        self._drawer.feed.check()
        if sharding is None:
            return self._has_enough(int(math.prod(np.ravel(batch_size).tolist())))
        request = Request.of(batch_size, sharding=sharding)
        enough = self._has_enough(request.size)
        return on_all_hosts(enough)[0] if request.is_global else enough

    def __len__(self) -> int:
        """The transitions that can be drawn."""
        return self._drawer.drawable

    def _update_priorities(self, index: Any, priorities: Any) -> None:
        if self._settings.prioritize is None:
            raise ValueError("There are no priorities. Pass prioritize=0.6, or another exponent.")
        index, priorities = own_rows(index, priorities)
        if index.shape != (*priorities.shape, 3) or index.dtype.kind not in "iu":
            raise ValueError(
                f"index is {index.dtype} of shape {index.shape}, and priorities have the shape "
                f"{priorities.shape}. Pass batch.index, and one priority for each of its rows."
            )
        if (
            wrong := priorities[
                ~((priorities >= 0) & (priorities <= np.float32(_HIGHEST_PRIORITY)))
            ]
        ).size:
            raise ValueError(
                f"A priority is {wrong[0]}; expected a number from 0 to {_HIGHEST_PRIORITY}. Pass "
                "absolute errors. Nothing was changed."
            )
        time, lane, _ = index.reshape(-1, 3).astype(np.int64).T
        self._drawer.update(time, lane, priorities.ravel().astype(np.float64))

    def _check_call(self, name: str, timeout: float | None) -> float | None:
        """Checks where a call comes from, and gives its timeout."""
        self._owner.check(name)
        return check_timeout(timeout)

    def _has_enough(self, rows: int) -> bool:
        return len(self) >= rows

    def _agree(self, form: Form) -> None:
        """Raises `NotReady` on every host, unless each has something to draw."""
        ready = self._drawer.can_draw(form)
        if not on_all_hosts(ready)[0]:
            elsewhere = NotReady(
                "Another host has nothing to draw. Check can_sample(sharding=...)."
            )
            raise elsewhere if ready else self._drawer.not_ready(form)
        self._agreed.add(form)

    def _turn(self, rows: int, timeout: float | None) -> contextlib.AbstractContextManager[None]:
        """The context in which a batch is drawn and handed out."""
        return contextlib.nullcontext()

    def _check_open(self) -> None:
        """Called before an endless iterator is made."""

    def _catch_up(self) -> None:
        """Called before the newest steps are looked for."""
        raise NotImplementedError

"""`add` and `sample` for training loops that are one jitted program, through `io_callback`.

A callback holds one of JAX's threads, which may be its only one. So nothing here, nor the writer
that a callback waits for, may ask JAX for any work: both see small arguments or NumPy arrays alone.
"""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from stitcher._bits import fits_device
from stitcher._callbacks import call_host, for_callback
from stitcher._checks import check_share, check_timeout
from stitcher._dice import SAMPLES, Dice
from stitcher._narrowing import is_wide, narrow
from stitcher._packed import is_packed, unpack_tree
from stitcher._read.assembling import arrange, assemble
from stitcher._read.feed import Feed, Source
from stitcher._read.footprint import check_fits
from stitcher._read.gathering import Gathered
from stitcher._read.request import Options, Request, Size
from stitcher._read.sampling import Drawer
from stitcher._read.scoring import masked
from stitcher._schema import Leaf, Schema
from stitcher._settings import TIMEOUT, Settings
from stitcher._write.admit import Admitted
from stitcher._write.stitching import Stitcher
from stitcher._write.transfer import Rows, to_stored
from stitcher.segment import Segment
from stitcher_storage import Store

if TYPE_CHECKING:
    from stitcher.buffer import EpisodeBuffer


class InJit:
    """A buffer's calls as effects of a jitted function. They run in the order of the program.

    They work under `scan`, `cond` and `while_loop`, on one device, and not under `vmap`. An error
    that is found while the program runs comes as a `JaxRuntimeError` with the same message.
    """

    def __init__(self, buffer: "EpisodeBuffer") -> None:
        self._buffer = buffer

    def add(self, segment: Segment, *, timeout: float | None = TIMEOUT) -> None:
        """Packs a segment on the device, and queues it. Shapes are checked while it is traced.

        NumPy arrays in it are constants of the program, and keep every bit.
        """
        buffer, timeout = self._buffer, check_timeout(timeout)
        buffer._owner.refuse_fork("in_jit.add")
        segment = _narrow_if_exact(segment, buffer._schema)
        schema, steps, leaves, state, finals, flags = buffer._admit(segment)

        def stored(leaves: tuple[Leaf, ...], values: list[Any]) -> list[Any]:
            return [to_stored(x, leaf.packing) for leaf, x in zip(leaves, values, strict=True)]

        def enqueue(values: list[list[Any]]) -> None:
            buffer._owner.refuse_fork("in_jit.add")
            buffer._writer.check_refusal()
            buffer._enqueue(Admitted(schema, steps, *values), copy=False, timeout=timeout)

        if steps:
            rows = stored(schema.leaves, leaves), stored(schema.state.leaves, state)
            call_host(enqueue, [*rows, stored(schema.final_leaves, finals), flags])

    def sample(
        self,
        batch_size: Size,
        *,
        wait: bool = True,
        timeout: float | None = TIMEOUT,
        **options: Unpack[Options],
    ) -> tuple[Any, jax.Array]:
        """Gives a batch and whether it is real. Until `can_sample(batch_size)`, it is all zeros.

        Args:
            wait: Whether to wait for all that was added, so that a seed always gives the same run.
            options: Those of `EpisodeBuffer.sample`, but `sharding` and `window="episode"`.
                `gamma` and `beta` may be traced.
        """
        buffer, timeout = self._buffer, check_timeout(timeout)
        buffer._owner.refuse_fork("in_jit.sample")
        fixed: dict[str, Any] = dict(options)
        traced = {
            name: fixed.pop(name) for name in ("gamma", "beta") if _is_traced(fixed.get(name))
        }
        for name, x in traced.items():
            if x.ndim:
                raise ValueError(f"{name} must be one number from 0 to 1, not of shape {x.shape}.")
        request = Request.of(batch_size, **fixed)
        schema, relabel, length = buffer._schema, buffer._settings.relabel, request.form.length
        if schema is None:
            raise ValueError(
                "The shapes of a batch are not known yet. Put in_jit.add before in_jit.sample in "
                "your function, or add one segment before you trace it."
            )
        if request.placement or length is None or (relabel and not relabel.jit):
            raise ValueError(
                "Inside jit, a batch takes no sharding, a window needs a length, and Hindsight "
                "needs jit=True."
            )
        check_fits(request, length, schema, relabel)
        blank = narrow(_blank(schema, buffer._settings, request))

        def draw(numbers: dict[str, Any]) -> tuple[Gathered, np.bool_]:
            buffer._owner.refuse_fork("in_jit.sample")
            shares = {name: check_share(name, np.asarray(x).item()) for name, x in numbers.items()}
            if wait:
                buffer._writer.catch_up(timeout)
            buffer._writer.check()
            if not (buffer._has_enough(request.size) and buffer._drawer.can_draw(request.form)):
                return blank, np.False_
            asked = replace(request, beta=shares.get("beta", request.beta))
            with buffer._turn(request.size, timeout):
                return narrow(buffer._drawer.gather(buffer._dice, asked)[0]), np.True_

        numbers = for_callback(jax.lax.stop_gradient(traced))
        found, ready = io_callback(draw, (blank, np.False_), numbers, ordered=True)
        gamma = jnp.asarray(traced.get("gamma", request.gamma), float)
        batch = assemble(arrange(found, schema, relabel), gamma, relabel, request.form)
        batch = jax.tree.map(partial(masked, ready), batch)
        return (unpack_tree(batch) if request.unpack else batch), ready

    def update_priorities(self, index: jax.Array, priorities: jax.Array) -> None:
        """As `EpisodeBuffer.update_priorities`. Leave it out for a batch that is not real."""
        buffer = self._buffer

        def update(arrays: tuple[Any, Any]) -> None:
            buffer._owner.refuse_fork("in_jit.update_priorities")
            buffer._update_priorities(*arrays)

        call_host(update, (index, priorities))


def _narrow_if_exact(segment: Segment, schema: Schema | None) -> Segment:
    """Gives 64-bit NumPy leaves the dtypes that they would have as arguments of the program.

    A leaf stays as it is if that would change a bit, or if the buffer stores it in 64 bits.
    """

    def label(path: Any) -> str:
        return jax.tree_util.keystr(path)[1:].removeprefix("final_")

    stored = (*schema.leaves, *schema.state.leaves) if schema else ()
    kept = {leaf.label for leaf in stored if not fits_device(leaf.host[1])}
    narrowed = {}
    for path, x in jax.tree.leaves_with_path(segment, is_leaf=is_packed):
        if isinstance(x, np.ndarray) and is_wide(x):
            with np.errstate(all="ignore"):
                narrowed[path] = x.astype(jax.dtypes.canonicalize_dtype(x.dtype))
            if narrowed[path].astype(x.dtype).tobytes() != x.tobytes():
                kept.add(label(path))
    return jax.tree.map_with_path(  # type: ignore[no-any-return]
        lambda path, x: x if label(path) in kept else narrowed.get(path, x),
        segment,
        is_leaf=is_packed,
    )


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def _blank(schema: Schema, settings: Settings, request: Request) -> Gathered:
    """Zeros like what is gathered for a request. A store of two steps shows what that is."""

    def zeros(leaves: tuple[Leaf, ...], *lead: int) -> list[Any]:
        return [np.zeros((*lead, *leaf.stored[0]), leaf.stored[1]) for leaf in leaves]

    settings = replace(settings, capacity=2, max_bytes=None, unfinished=True)
    stitcher = Stitcher(Store(), settings, Dice(0, SAMPLES), None)
    rows = (
        zeros(schema.leaves, 2, 1),
        zeros(schema.state.leaves, 1, 1),
        zeros(schema.final_leaves, 0),
    )
    stitcher.append([Rows(replace(schema, lanes=1), *rows, np.zeros((2, 1), np.int8))])
    assert stitcher.view
    drawer = Drawer(Feed([Source(stitcher.view)]), settings)
    (found,) = drawer.gather(stitcher.dice, replace(request, shape=(1,)))
    return {key: np.zeros((*request.shape, *x.shape[1:]), x.dtype) for key, x in found.items()}

"""`add` and `sample` for training loops that are one jitted program, through `io_callback`.

A callback holds one of JAX's threads, which may be its only one. So nothing here, nor the writer
that a callback waits for, may ask JAX for any work: both see small arguments or NumPy arrays alone.
"""

from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from stitcher._src.api.buffer_engine import BufferEngine
from stitcher._src.base.arrays import HostArray, KeyPath
from stitcher._src.base.checks import check_share, check_timeout
from stitcher._src.base.dtypes import fits_device
from stitcher._src.base.segment import Segment
from stitcher._src.base.timing import TIMEOUT
from stitcher._src.device.callbacks import call_host, for_callback
from stitcher._src.device.narrowing import is_wide
from stitcher._src.index.schema import Schema
from stitcher._src.packing.masking import masked
from stitcher._src.packing.packed import is_packed, unpack_tree
from stitcher._src.read.assemble import assemble, to_trees
from stitcher._src.read.footprint import check_fits
from stitcher._src.read.request import Options, Request, Size
from stitcher._src.read.stored_batch import StoredBatch
from stitcher._src.write.transfer import pack_arrays
from stitcher._src.write.validate import SegmentArrays, ValidSegment


class InJit:
    """A buffer's calls as effects of a jitted function. They run in the order of the program.

    They work under `scan`, `cond` and `while_loop`, on one device, and not under `vmap`. An error
    that is found while the program runs comes as a `JaxRuntimeError` with the same message.
    """

    def __init__(self, engine: BufferEngine) -> None:
        self._engine = engine
        engine.has_callbacks = True

    def add(self, segment: Segment, *, timeout: float | None = TIMEOUT) -> None:
        """Packs a segment on the device, and queues it. Shapes are checked while it is traced.

        Args:
            segment: With leaves `[T, B, ...]`. NumPy arrays in it are constants of the program,
                and keep every bit.
            timeout: The seconds to wait for room, or `None` for no limit.
        """
        engine, timeout = self._engine, check_timeout(timeout)
        engine.owner.refuse_fork("in_jit.add")
        valid = engine.validate(_narrow_if_exact(segment, engine.schema))
        schema, length = valid.schema, valid.length  # The callback must not hold on to tracers.

        def enqueue(arrays: SegmentArrays) -> None:
            engine.owner.refuse_fork("in_jit.add")
            engine.writer.check_packing()
            engine.enqueue(ValidSegment(schema, length, arrays), copy=False, timeout=timeout)

        if length:
            call_host(enqueue, pack_arrays(valid))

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
            batch_size: A size, or a shape.
            wait: Whether to wait for all that was added, so that a seed always gives the same run.
            timeout: The seconds to wait for that, or `None` for no limit.
            options: Those of `EpisodeBuffer.sample`, but `sharding` and `window="episode"`.
                `gamma` and `beta` may be traced.
        """
        engine, timeout = self._engine, check_timeout(timeout)
        engine.owner.refuse_fork("in_jit.sample")
        fixed, traced = _split_traced(options)
        request, sampler = Request.of(batch_size, **fixed), engine.sampler
        schema, relabel, spec = self._checked_schema(request), sampler.relabel, request.spec
        weighted = sampler.selector.weighted
        zeros = StoredBatch.zeros(schema, relabel, request.shape, spec, weighted=weighted)
        zeros = zeros.narrowed(schema, relabel)

        def draw(numbers: dict[str, HostArray]) -> tuple[StoredBatch, np.bool_]:
            engine.owner.refuse_fork("in_jit.sample")
            shares = {name: check_share(name, np.asarray(x).item()) for name, x in numbers.items()}
            if wait:
                engine.writer.catch_up(timeout)
            engine.writer.check_failure()
            if not (engine.has_enough(request.size) and sampler.can_draw(spec)):
                return zeros, np.False_
            asked = replace(request, beta=shares.get("beta", request.beta))
            with engine.turn(request.size, timeout):
                (stored,) = sampler.draw_stored(engine.random, asked)
                return stored.narrowed(schema, relabel), np.True_

        numbers = for_callback(jax.lax.stop_gradient(traced))
        stored, ready = io_callback(draw, (zeros, np.False_), numbers, ordered=True)
        gamma = jnp.asarray(traced.get("gamma", request.gamma), float)
        batch = assemble(to_trees(stored, schema, relabel), gamma, relabel, spec)
        batch = jax.tree.map(partial(masked, ready), batch)
        return (unpack_tree(batch) if request.unpack else batch), ready

    def update_priorities(self, index: jax.Array, priorities: jax.Array) -> None:
        """As `EpisodeBuffer.update_priorities`. Leave it out for a batch that is not real.

        Args:
            index: `[..., 3]`: the `index` of a batch.
            priorities: `[...]`, none negative.
        """
        engine = self._engine

        def update(arrays: tuple[HostArray, HostArray]) -> None:
            engine.owner.refuse_fork("in_jit.update_priorities")
            engine.update_priorities(*arrays)

        call_host(update, (index, priorities))

    def _checked_schema(self, request: Request) -> Schema:
        """The buffer's schema, if the shapes of such a batch can be known while tracing."""
        schema, relabel = self._engine.schema, self._engine.sampler.relabel
        if schema is None:
            raise ValueError(
                "The shapes of a batch are not known yet. Put in_jit.add before in_jit.sample in "
                "your function, or add one segment before you trace it."
            )
        if request.placement or request.spec.length is None or (relabel and not relabel.jit):
            raise ValueError(
                "Inside jit, a batch takes no sharding, a window needs a length, and Hindsight "
                "needs jit=True."
            )
        check_fits(request, request.spec.length, schema, relabel)
        return schema


def _split_traced(options: Options) -> tuple[dict[str, Any], dict[str, jax.Array]]:
    """The options that are known now, and `gamma` and `beta` where they are traced."""
    fixed: dict[str, Any] = dict(options)
    names = [name for name in ("gamma", "beta") if isinstance(fixed.get(name), jax.core.Tracer)]
    traced = {name: fixed.pop(name) for name in names}
    for name, x in traced.items():
        if x.ndim:
            raise ValueError(f"{name} must be one number from 0 to 1, not of shape {x.shape}.")
    return fixed, traced


def _narrow_if_exact(segment: Segment, schema: Schema | None) -> Segment:
    """Gives 64-bit NumPy leaves the dtypes that they would have as arguments of the program.

    A leaf stays as it is if that would change a bit, or if the buffer stores it in 64 bits.
    """

    def label(path: KeyPath) -> str:
        return jax.tree_util.keystr(path)[1:].removeprefix("final_")

    stored = (*schema.leaves, *schema.state.leaves) if schema else ()
    kept = {leaf.label for leaf in stored if not fits_device(leaf.host_dtype)}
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

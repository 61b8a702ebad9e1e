"""The reading calls for training loops that are one jitted program, through `io_callback`.

A callback holds one of JAX's threads, which may be its only one. So nothing here, nor the writer
that a callback waits for, may ask JAX for any work: both see small arguments or NumPy arrays alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Generic, TypeVar, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from stitcher._src.api import pools
from stitcher._src.api.engine import Engine
from stitcher._src.base.arrays import HostArray, KeyPath, PyTree
from stitcher._src.base.checks import check_share, check_timeout
from stitcher._src.base.dtypes import fits_device
from stitcher._src.base.segment import Segment
from stitcher._src.base.timing import TIMEOUT
from stitcher._src.device.callbacks import call_host
from stitcher._src.device.narrowing import is_wide
from stitcher._src.device.per_run import call_host_per_run, refuse_vmap
from stitcher._src.index.schema import Schema
from stitcher._src.packing.masking import masked
from stitcher._src.packing.packed import is_packed, unpack_tree
from stitcher._src.read import widths
from stitcher._src.read.assemble import assemble, to_trees
from stitcher._src.read.footprint import check_fits
from stitcher._src.read.pool.layout import Form, PoolLayout
from stitcher._src.read.pool.pieces import joined, stay
from stitcher._src.read.pool.pool import Pool, empty_pool, insert, recounted
from stitcher._src.read.request import BatchSpec, Options, Request, Size
from stitcher._src.read.stored_batch import StoredBatch

E = TypeVar("E", bound=Engine)
S = TypeVar("S", bound=Segment | None)

_POOL_PIECES = 4  # A new pool is filled with so many pieces at a time.


class ReaderInJit(Generic[E]):
    """The reading calls as effects of a jitted function. They run in the order of the program.

    They work under `scan`, `cond` and `while_loop`, on one device. Under `vmap`, each seed that
    adds needs its own buffer: see `Runs`. An error that is found while the program runs comes as a
    `JaxRuntimeError` with the same message.
    """

    def __init__(self, *engines: E, run: int | jax.Array | None = None) -> None:
        """Takes one engine, or those of a `Runs` and which of them to call."""
        self._engines, self._run = engines, run
        for engine in engines:
            _refuse_derived_mask(engine)
            engine.expect_callbacks()

    def sample(
        self,
        batch_size: Size,
        *,
        wait: bool = True,
        timeout: float | None = TIMEOUT,
        **options: Unpack[Options],
    ) -> tuple[Any, jax.Array]:
        """Gives a batch and whether it is real. Until `can_sample(batch_size)`, it is all zeros.

        Under `vmap`, each seed gets a batch of its own, even from a shared buffer.

        Args:
            batch_size: A size, or a shape.
            wait: Whether to wait for all that was added, so that a seed always gives the same run.
            timeout: The seconds to wait for that, or `None` for no limit.
            options: Those of `EpisodeBuffer.sample`, but `sharding` and `window="episode"`.
                `gamma` and `beta` may be traced.
        """
        timeout = check_timeout(timeout)
        self._refuse_fork("sample")
        fixed, traced = _split_traced(options)
        request, sampler = Request.of(batch_size, **fixed), self._engines[0].sampler
        schema, relabel, spec = self._checked_schema(request), sampler.relabel, request.spec
        weighted = sampler.selector.weighted
        zeros = StoredBatch.zeros(schema, relabel, request.shape, spec, weighted=weighted)
        zeros = zeros.narrowed(schema, relabel)

        def draw(engine: Engine, numbers: dict[str, HostArray]) -> tuple[StoredBatch, Any]:
            shares = {name: check_share(name, np.asarray(x).item()) for name, x in numbers.items()}
            if not (_can_draw(engine, spec, wait, timeout) and engine.has_enough(request.size)):
                return zeros, np.False_
            asked = replace(request, beta=shares.get("beta", request.beta))
            with engine.turn(request.size, timeout):
                _, (stored,) = engine.sampler.draw_stored(engine.random, asked, 1, schema)
                return stored.narrowed(schema, relabel), np.True_

        numbers = jax.lax.stop_gradient(traced)
        stored, ready = self._call("sample", draw, numbers, (zeros, np.False_), shares=True)
        gamma = jnp.asarray(traced.get("gamma", request.gamma), float)
        batch = assemble(to_trees(stored, schema, relabel), gamma, relabel, spec)
        batch = jax.tree.map(partial(masked, ready), batch)
        return (unpack_tree(batch) if request.unpack else batch), ready

    def pool(
        self,
        rows: int,
        like: Segment | None = None,
        *,
        wait: bool = True,
        timeout: float | None = TIMEOUT,
        **form: Unpack[Form],
    ) -> Pool:
        """A pool that is filled when the program runs. With nothing to draw, it is not `ready`.

        Args:
            rows: How many to hold.
            like: An example of a segment, or its `jax.eval_shape`. It is needed unless `add` has
                been traced, or the buffer has a segment.
            wait: Whether to wait for all that was added, so that a seed always gives the same run.
            timeout: The seconds to wait for that, or `None` for no limit.
            form: That of `EpisodeBuffer.pool`, but `sharding`.
        """
        timeout = check_timeout(timeout)
        self._refuse_fork("pool")
        engine = min(self._engines, key=lambda engine: engine.known_schema() is None)
        if like is None and engine.known_schema() is None:
            raise ValueError(
                "The shapes of a pool are not known yet. Pass an example segment as `like`, such "
                "as the jax.eval_shape of your rollout's."
            )
        like = narrow_if_exact(like, engine.known_schema())
        layout = pools.layout_for(engine, rows, like, form, self._shared_slots())
        _refuse_sharding(layout)
        most = min(_POOL_PIECES * layout.piece, layout.capacity)

        def read(engine: Engine, count: HostArray) -> PyTree:
            pools.note_slots(engine, layout)
            if not _can_draw(engine, layout.spec, wait, timeout):
                return joined([], layout, most)
            return joined(chain(*engine.feeder.fill(layout, int(count), stay)), layout, most)

        def fill(pool: Pool, done: jax.Array) -> tuple[Pool, None]:
            count = jnp.minimum(most, layout.capacity - done)
            return insert(pool, *self._call("pool", read, count, _shapes(layout, most))), None

        starts = jnp.arange(0, layout.capacity, most, dtype=np.int32)
        return jax.lax.scan(fill, empty_pool(layout), starts)[0]

    def refill(
        self, pool: Pool, rows: int, *, wait: bool = True, timeout: float | None = TIMEOUT
    ) -> Pool:
        """As `EpisodeBuffer.refill`. Carry the pool through a scan, and it is written in place.

        Args:
            pool: One with no sharding.
            rows: About how many to replace. It cannot be traced.
            wait: Whether to wait for all that was added, so that a seed always gives the same run.
            timeout: The seconds to wait for that, or `None` for no limit.
        """
        timeout = check_timeout(timeout)
        self._refuse_fork("refill")
        for engine in self._engines:
            rows = pools.check_refill(engine, pool, rows, "in_jit.refill")
        layout, count = pool.layout, pool.layout.stretches_for(rows)
        _refuse_sharding(layout)

        def read(engine: Engine, _: HostArray) -> PyTree:
            if not (_can_draw(engine, layout.spec, wait, timeout) and engine.may_refill(rows)):
                return joined([], layout, count)
            with engine.turn(rows, timeout):
                return joined(chain(*engine.feeder.refill(layout, count, stay)), layout, count)

        pool = recounted(pool)
        if not count:
            return pool
        # The argument tells a vmap of several pools from that of one.
        new: Pool = insert(pool, *self._call("refill", read, pool.held, _shapes(layout, count)))
        return new

    def update_priorities(
        self, index: jax.Array, priorities: jax.Array, *, ready: bool | jax.Array = True
    ) -> None:
        """As `EpisodeBuffer.update_priorities`.

        Args:
            index: `[..., 3]`: the `index` of a batch.
            priorities: `[...]`, none negative.
            ready: Whether the batch is real, as `sample` said. If not, nothing changes.
        """
        if np.ndim(ready):
            raise ValueError(
                f"ready must be the one flag of sample, not of shape {np.shape(ready)}."
            )

        def update(engine: Engine, arrays: tuple[HostArray, HostArray, HostArray]) -> None:
            index, priorities, ready = arrays
            if ready:
                engine.update_priorities(index, priorities)

        self._call("update_priorities", update, (index, priorities, ready))

    def _call(
        self,
        name: str,
        function: Callable[[E, PyTree], PyTree],
        arguments: PyTree,
        like: PyTree = None,
        *,
        shares: bool = False,
    ) -> PyTree:
        """Has the program call `function(engine, arguments)` on the host, with the run's engine.

        Under `vmap` it is called once for each run, and sees that run's arguments alone.

        Args:
            name: Of the public method, for errors.
            function: It gets and gives NumPy arrays, and must not hold on to tracers or to `self`.
            like: The shapes and dtypes of what it gives, and so of the result.
            shares: Whether the seeds of a `vmap` may share an engine. It is then called for each.
        """
        engines = self._engines

        def on_host(run: int, arguments: PyTree) -> PyTree:
            engines[run].owner.refuse_fork(f"in_jit.{name}")
            return function(engines[run], arguments)

        if shares or self._run is not None:
            run = 0 if self._run is None else self._run
            return call_host_per_run(on_host, run, len(engines), arguments, like, shares=shares)
        refuse_vmap(
            arguments,
            f"buffer.in_jit.{name} is under vmap, where all seeds would share one buffer. Give "
            f"each its own: make runs = stitcher.Runs(buffers), and call runs.in_jit(run).{name}.",
        )
        return call_host(partial(on_host, 0), arguments, like)

    def _shared_slots(self) -> widths.Slots | None:
        """Those with which one pool fits every run, or `None` if there is just one."""
        if len(self._engines) == 1 or not (known := shared_schema(self._engines)):
            return None
        needs = [x.needed_slots(own) for x in self._engines if (own := x.known_schema())]
        return {
            leaf.name: widths.UNPACKED if leaf.auto else max(need[leaf.name] for need in needs)
            for leaf in known.varying
        }

    def _refuse_fork(self, name: str) -> None:
        for engine in self._engines:
            engine.owner.refuse_fork(f"in_jit.{name}")

    def _checked_schema(self, request: Request) -> Schema:
        """The buffer's schema, if the shapes of such a batch can be known while tracing.

        Leaves that keep exceptions come unpacked, so that no later row can outgrow the program.
        """
        schema, relabel = shared_schema(self._engines), self._engines[0].sampler.relabel
        if schema is None or any(engine.known_schema() is None for engine in self._engines):
            raise ValueError(
                "The shapes of a batch are not known yet. Put in_jit.add before in_jit.sample in "
                "your function, or add one segment to each buffer before you trace it."
            )
        if request.placement or request.spec.length is None or (relabel and not relabel.jit):
            raise ValueError(
                "Inside jit, a batch takes no sharding, a window needs a length, and Hindsight "
                "needs jit=True."
            )
        self._engines[0].sampler.provider.check_spec(request.spec)
        check_fits(request, request.spec.length, schema := widths.unpacked(schema), relabel)
        return schema


def shared_schema(engines: Sequence[Engine]) -> Schema | None:
    """The schema of those engines that have one, less its plans. It raises if they differ."""
    schemas = (engine.known_schema() for engine in engines)
    known = [(run, schema.without_plans()) for run, schema in enumerate(schemas) if schema]
    if not known:
        return None
    # One that was read from a store lacks the user's classes, so it is compared without them.
    first, schema = min(known, key=lambda pair: pair[1].from_store)
    for run, other in known:
        if not (other.to_json() == schema.to_json() if other.from_store else other == schema):
            raise ValueError(
                f"Runs {first} and {run} hold segments that differ in their lanes, trees, shapes "
                "or dtypes. They share one program, so make a Runs for each kind of segment."
            )
    return schema


def _can_draw(engine: Engine, spec: BatchSpec, wait: bool, timeout: float | None) -> bool:
    engine.catch_up_in_callback(wait=wait, timeout=timeout)
    return engine.sampler.can_draw(spec)


def _shapes(layout: PoolLayout, count: int) -> PyTree:
    """Those of what `joined` gives."""
    return layout.shapes(count), np.int32(0)


def _refuse_derived_mask(engine: Engine) -> None:
    relabel = engine.sampler.relabel
    if relabel and (key := relabel.host_key) is not None and key in engine.derive:
        raise ValueError(
            f"in_jit cannot draw goals from the derived obs[{key!r}], since the host would have to "
            "run JAX inside a callback. Store that leaf, or call the buffer outside jit."
        )


def _refuse_sharding(layout: PoolLayout) -> None:
    if layout.sharding:
        raise ValueError(
            "in_jit works on one device, so its pool takes no sharding. Call the buffer's own pool "
            "and refill between your jitted steps."
        )


def _split_traced(options: Options) -> tuple[dict[str, Any], dict[str, jax.Array]]:
    """The options with 1 for a `gamma` or `beta` that is traced, and those that are."""
    fixed: dict[str, Any] = dict(options)
    names = [name for name in ("gamma", "beta") if isinstance(fixed.get(name), jax.core.Tracer)]
    traced = {name: fixed.pop(name) for name in names}
    for name, x in traced.items():
        if x.ndim:
            raise ValueError(f"{name} must be one number from 0 to 1, not of shape {x.shape}.")
    return fixed | dict.fromkeys(names, 1.0), traced


def narrow_if_exact(segment: S, schema: Schema | None) -> S:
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

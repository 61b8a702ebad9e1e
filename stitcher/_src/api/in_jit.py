"""The calls for training loops that are one jitted program, through `io_callback`.

A callback occupies one of JAX's threads, possibly the only one. So neither a callback nor the
writer that it waits for may run JAX operations: both get only small arguments or NumPy arrays.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from stitcher._src.api import pools
from stitcher._src.api.own_store import OwnStore
from stitcher._src.base.arrays import HostArray, KeyPath, PyTree
from stitcher._src.base.checks import check_share
from stitcher._src.base.dtypes import fits_device
from stitcher._src.base.segment import Segment
from stitcher._src.base.timing import TIMEOUT
from stitcher._src.device.callbacks import allow_callbacks
from stitcher._src.device.narrowing import is_wide, narrow
from stitcher._src.device.per_run import call_host_per_run
from stitcher._src.index.schema import Schema
from stitcher._src.packing.masking import masked
from stitcher._src.packing.packed import is_packed, unpack_tree
from stitcher._src.read import by_index, footprint, widths
from stitcher._src.read.plan import Plan
from stitcher._src.read.pool import filling, overflow
from stitcher._src.read.pool.layout import Layout
from stitcher._src.read.pool.pool import Pool
from stitcher._src.read.pool.ring import Ring, empty_ring, insert, recounted, with_surplus
from stitcher._src.read.request import Form, Options, ReadOptions, Request, Size
from stitcher._src.read.source import Source
from stitcher._src.relabel.relabelers import Relabelers
from stitcher._src.write.lane_ids import lane_ids, lane_ids_in_jit
from stitcher._src.write.transfer import pack_arrays, with_checks
from stitcher._src.write.validate import SegmentArrays, ValidSegment

S = TypeVar("S", bound=Segment | None)

_FILL_BYTES = 2**24  # The most bytes that one callback draws to fill a new pool.


class ReaderInJit:
    """The reading methods, for use inside a jitted function. They run in program order.

    They work under `scan`, `cond` and `while_loop`. Under `vmap` or `pmap`, each seed draws its own
    rows, and a seed that adds needs its own buffer: see `Runs`. An error at run time is raised as a
    `JaxRuntimeError` with the same message.
    """

    def __init__(self, sources: Sequence[Source], run: int | jax.Array | None = None) -> None:
        """Takes one source, or all the sources of a `Runs` and the index of the run to use."""
        self._sources, self._run = sources, run
        sources[0].check_caller("in_jit", may_trace=True)  # In a fork, JAX may hang.
        for member in (member for source in sources for member in source.members.values()):
            for key in {x.host_key for x in member.relabelers} & member.provider.derive.keys():
                raise ValueError(
                    f"in_jit cannot draw goals from the derived obs[{key!r}], since the host would "
                    "have to run JAX inside a callback. Store that leaf, or call the buffer "
                    "outside jit."
                )
            member.provider.expect_callbacks()
        allow_callbacks()

    def can_sample(
        self, batch_size: Size = 1, *, wait: bool = True, timeout: float | None = TIMEOUT
    ) -> jax.Array:
        """As `EpisodeBuffer.can_sample`, but returns a boolean array, for use in `cond`.

        Args:
            batch_size: A size, or a shape.
            wait: Whether to wait for all that was added, so that a seed always gives the same run.
            timeout: The seconds to wait for that, or `None` for no limit.
        """
        request = self._request("can_sample", batch_size, timeout=timeout)

        def ask(source: Source, _: None) -> np.bool_:
            _refresh(source, wait, request.timeout)
            return np.bool_(source.has_enough(request))

        ready: jax.Array = self._call("can_sample", ask, None, np.False_, shares=True)
        return ready

    def sample(
        self,
        batch_size: Size,
        *,
        wait: bool = True,
        timeout: float | None = TIMEOUT,
        **options: Unpack[Options],
    ) -> tuple[Any, jax.Array]:
        """Returns `(batch, ready)`. Until `can_sample(batch_size)`, that is zeros and false.

        Under `vmap`, each seed gets a batch of its own, even from a shared buffer.

        Args:
            batch_size: A size, or a shape.
            wait: Whether to wait for all that was added, so that a seed always gives the same run.
            timeout: The seconds to wait for that, or `None` for no limit.
            options: As in `EpisodeBuffer.sample`, except `sharding`, `to` and `window="episode"`.
                `gamma` and `beta` may be traced.
        """
        fixed, traced = _split_traced(options)
        request = self._request("sample", batch_size, timeout=timeout, **fixed)
        first, parts = self._sources[0], self._sources[0].split(request)
        plans = {i: self._plan(i, part) for i, part in parts.items()}
        shapes = {i: plans[i].shapes(*part.shape) for i, part in parts.items()}
        like = shapes, np.zeros(2 * bool(first.shares), np.int32), np.False_

        def draw(source: Source, numbers: dict[str, HostArray]) -> PyTree:
            shares = {name: check_share(name, x.item()) for name, x in numbers.items()}
            asked = replace(request, beta=shares["beta"]) if "beta" in shares else request
            _refresh(source, wait, request.timeout)
            if not (source.has_enough(request) and source.can_draw(request.spec)):
                return _zeros(like)
            with source.turn(request):
                (drawn,) = source.draw(asked, source.state.random, 1, plans)
                rows = {i: plans[i].narrowed(x) for i, x in drawn.rows.items()}
            return rows, drawn.shifts, np.True_

        numbers = jax.lax.stop_gradient(traced)
        rows, shifts, ready = self._call("sample", draw, numbers, like, shares=True)
        gamma = jnp.asarray(traced.get("gamma", request.gamma), float)
        batches = {i: plan.finish(rows[i], gamma) for i, plan in plans.items()}
        batch = first.join(batches, plans, shifts, request)
        batch = unpack_tree(batch) if request.unpack else batch
        return jax.tree.map(partial(masked, ready), batch), ready

    def read(
        self,
        index: jax.Array,
        offsets: ArrayLike = 0,
        *,
        wait: bool = True,
        timeout: float | None = TIMEOUT,
        **options: Unpack[ReadOptions],
    ) -> Any:
        """As `EpisodeBuffer.read`. With no step stored yet, no row is `valid`.

        Args:
            index: `[..., 3]`: the `index` or the `goal_index` of a batch.
            offsets: One number, `[K]` or `[..., K]`. They may be traced.
            wait: Whether to wait for all that was added, so that a seed always gives the same run.
            timeout: The seconds to wait for that, or `None` for no limit.
            options: As in `EpisodeBuffer.read`, except `to`. `gamma` may be traced.
        """
        timeout = self._request("read", timeout=timeout).timeout
        fixed, traced = _split_traced(options)
        at, steps = (
            x if isinstance(x, jax.Array) else narrow(np.asarray(x)) for x in (index, offsets)
        )
        request = by_index.request_for(self._sources[0], at, steps, fixed)
        plans = {i: self._plan(i, request) for i in self._sources[0].members}

        def read(source: Source, arrays: tuple[HostArray, HostArray]) -> PyTree:
            _refresh(source, wait, timeout)
            found = (by_index.read(source, i, request, *arrays, plan) for i, plan in plans.items())
            return [plan.narrowed(rows) for plan, rows in found]

        like = [plan.shapes(*request.shape) for plan in plans.values()]
        rows = dict(
            zip(plans, self._call("read", read, (at, steps), like, shares=True), strict=True)
        )
        gamma = jnp.asarray(traced.get("gamma", request.gamma), float)
        batches: Any = {i: plan.finish(rows[i], gamma) for i, plan in plans.items()}
        if self._sources[0].shares:
            return by_index.join(batches, request.unpack)
        return unpack_tree(batches[0]) if request.unpack else batches[0]

    def pool(
        self,
        rows: int,
        like: Segment | None = None,
        *,
        wait: bool = True,
        timeout: float | None = TIMEOUT,
        **form: Unpack[Form],
    ) -> Pool:
        """Returns a pool that is filled at run time. With nothing to draw, it is not `ready`.

        Args:
            rows: How many to hold.
            like: An example of a segment, or its `jax.eval_shape`. It is needed unless `add` has
                been traced, or the buffer has a segment.
            wait: Whether to wait for all that was added, so that a seed always gives the same run.
            timeout: The seconds to wait for that, or `None` for no limit.
            form: As in `EpisodeBuffer.pool`, except `sharding`.
        """
        timeout = self._request("pool", timeout=timeout).timeout
        schemas = [shared_schema(self._sources, i) for i in self._sources[0].members]
        if like is None and None in schemas:
            raise ValueError(
                "The shapes of a pool are not known yet. Pass an example segment as `like`, such "
                "as the jax.eval_shape of your rollout's."
            )
        like = narrow_if_exact(like, schemas[-1])
        layouts = pools.layouts_for(self._sources, rows, like, form, can_grow=False)
        rings = {i: self._filled(i, layout, wait, timeout) for i, layout in layouts.items()}
        return Pool(rings, self._sources[0].shares)

    def refill(
        self, pool: Pool, rows: int, *, wait: bool = True, timeout: float | None = TIMEOUT
    ) -> Pool:
        """As `EpisodeBuffer.refill`. Carry the pool through a scan, and it is written in place.

        It adds nothing if a `RateLimit` would make it wait. It cannot detect a function that closes
        over the pool.

        Args:
            pool: A pool with no sharding.
            rows: How many to replace. It cannot be traced.
            wait: Whether to wait for all that was added, so that a seed always gives the same run.
            timeout: The seconds to wait for that, or `None` for no limit.
        """
        timeout = self._request("refill", timeout=timeout).timeout
        for source in self._sources:
            counts = filling.check_refill(source, pool, rows, "in_jit.refill")
        layouts = {i: _unsharded(ring.layout) for i, ring in pool.rings.items() if counts[i]}
        spare = {i: overflow.spare(ring) for i, ring in pool.rings.items()}
        like = {i: (layout.plan.shapes(counts[i]), np.int32(0)) for i, layout in layouts.items()}

        def draw(source: Source, _: None) -> PyTree:
            _refresh(source, wait, timeout)
            found = {}
            for i, layout in layouts.items():
                member, count = source.members[i], counts[i]
                filling.note_shapes(source, i, layout, spare[i])
                if member.provider.allows(count) is False or not member.can_draw(layout.plan.spec):
                    found[i] = _zeros(like[i])
                    continue
                with member.provider.turn(count, timeout):
                    rows = filling.draw(source, i, layout, count, layout.unwidened)[1]
                found[i] = rows, np.int32(count)
            return found

        rings = {i: recounted(ring) for i, ring in pool.rings.items()}
        for i, new in self._call("refill", draw, None, like, shares=True).items() if like else ():
            rings[i] = insert(rings[i], *new)
        return Pool(rings, pool.shares)

    def update_priorities(
        self, index: jax.Array, priorities: jax.Array, *, ready: bool | jax.Array = True
    ) -> None:
        """As `EpisodeBuffer.update_priorities`.

        Args:
            index: `[..., 3]`: the `index` of a batch.
            priorities: `[...]`, none negative.
            ready: The flag that `sample` returned with the batch. If false, nothing changes.
        """
        if np.ndim(ready):
            raise ValueError(
                f"ready must be the one flag of sample, not of shape {np.shape(ready)}."
            )

        def update(source: Source, arrays: tuple[HostArray, HostArray, HostArray]) -> None:
            index, priorities, ready = arrays
            if ready:
                source.update_priorities(index, priorities)

        self._call("update_priorities", update, (index, priorities, ready))

    def _request(self, name: str, batch_size: Size = 1, **options: Any) -> Request:
        for source in self._sources:
            source.check_caller(f"in_jit.{name}", may_trace=True)
            request = source.request(batch_size, **options)
        return request

    def _call(
        self,
        name: str,
        function: Callable[[Source, PyTree], PyTree],
        arguments: PyTree,
        like: PyTree = None,
        *,
        shares: bool = False,
    ) -> PyTree:
        """Has the program call `function(source, arguments)` on the host, with the run's source.

        Under `vmap` it is called once for each seed, and sees that seed's arguments alone.

        Args:
            name: The public method's name, for errors.
            function: Takes and returns NumPy arrays. It must not capture tracers or `self`.
            like: The shapes and dtypes of its result.
            shares: Whether the seeds of a `vmap` may share a source.
        """
        sources, name = self._sources, f"in_jit.{name}"

        def on_host(run: int, arguments: PyTree) -> PyTree:
            sources[run].check_caller(name, may_trace=True)
            return function(sources[run], arguments)

        run = 0 if self._run is None else self._run
        return call_host_per_run(on_host, run, len(sources), arguments, like, shares=shares)

    def _plan(self, i: int, request: Request) -> Plan:
        """Returns member `i`'s plan, or raises if the batch's shapes are unknown at trace time.

        Leaves with outlier slots are unpacked on the host, so any later row fits the traced shapes.
        """
        schema, member = shared_schema(self._sources, i), self._sources[0].members[i]
        if not schema or not all(x.members[i].provider.known_schema() for x in self._sources):
            raise ValueError(
                "The shapes of a batch are not known yet. Put in_jit.add before in_jit.sample in "
                "your function, or add one segment to each buffer before you trace it."
            )
        spec = request.spec
        relabel = Relabelers() if spec.by_index else member.relabelers
        if request.placement or request.on_host or spec.length is None or not relabel.jit:
            raise ValueError(
                "Inside jit, a batch takes no sharding and no `to`, a window needs a length, and "
                "Hindsight needs jit=True."
            )
        spec.check_schema(schema)
        weighted = member.selector.weighted and not spec.by_index
        plan = Plan(widths.unpacked(schema), relabel, spec, weighted)
        footprint.check_fits(request.size, spec, plan.footprint(request))
        return plan

    def _filled(self, i: int, layout: Layout, wait: bool, timeout: float | None) -> Ring:
        """A member's new ring, which the program fills in a few callbacks."""
        most = min(max(_FILL_BYTES // _unsharded(layout).plan.row_bytes, 1), layout.capacity)
        like = layout.plan.shapes(most), np.int32(0), np.int32(0)

        def draw(source: Source, count: HostArray) -> PyTree:
            _refresh(source, wait, timeout)
            filling.note_shapes(source, i, layout)
            if not source.members[i].can_draw(layout.plan.spec):
                return _zeros(like)
            rows = filling.draw(source, i, layout, int(count), layout.unwidened)[1]
            rows = jax.tree.map(partial(filling.piece_of, 1, slice(None), most, 0), rows)
            return rows, count, filling.source_rows(source, i, layout)

        def fill(ring: Ring, done: jax.Array) -> tuple[Ring, jax.Array]:
            count = jnp.minimum(most, layout.capacity - done)
            rows, count, source_rows = self._call("pool", draw, count, like, shares=True)
            return insert(ring, rows, count), source_rows

        starts = jnp.arange(0, layout.capacity, most, dtype=np.int32)
        ring, source_rows = jax.lax.scan(fill, empty_ring(layout), starts)
        return with_surplus(ring, source_rows[-1])


class InJit(ReaderInJit):
    """A buffer's methods, for use inside a jitted function. They run in program order.

    `add` must be traced before `sample`, unless the buffer already has a segment. With x64 off, a
    64-bit NumPy constant is stored in 32 bits if that is exact. Under `pmap`, `add` needs a mapped
    run of `Runs`. Under a transfer guard, wait with `buffer.wait()`, since `jax.effects_barrier()`
    makes a transfer of its own.
    """

    def add(
        self, segment: Segment, *, lanes: ArrayLike | None = None, timeout: float | None = TIMEOUT
    ) -> None:
        """Packs a segment on the device, and queues it. Shapes are checked while it is traced.

        The host packs `"auto"` and `Patched` leaves, unless `buffer.pack` has done so.

        Args:
            segment: With leaves `[T, B, ...]`. NumPy arrays in it are constants of the program,
                and keep every bit.
            lanes: `[B]`: the id of each column, as in `EpisodeBuffer.add`. They may be traced, and
                are then checked when the program runs.
            timeout: The seconds to wait for room, or `None` for no limit.
        """
        timeout = self._request("add", timeout=timeout).timeout
        stores, mesh = list(map(_store, self._sources)), jax.sharding.get_abstract_mesh()
        if not isinstance(self._run, jax.Array) and any(
            mesh.shape[x] > 1 for x in mesh.manual_axes
        ):
            raise ValueError(
                "in_jit.add is under pmap or shard_map, so every device would add to the same "
                "lanes. Give each its own buffer, by stitcher.Runs and a mapped run. Or return the "
                "segment, and call add outside."
            )
        segment = narrow_if_exact(segment, shared_schema(self._sources, 0))
        ids = None if lanes is None else lane_ids_in_jit(lanes)
        # Stores with a schema validate first, so a rejected segment sets no other store's schema.
        for store in sorted(stores, key=lambda store: store.schema is None):
            valid = store.validate(segment, lanes=None if ids is None else np.arange(len(ids)))
        schema, length = valid.schema, valid.length  # The callback must not hold on to tracers.

        def enqueue(source: Source, sent: tuple[SegmentArrays, HostArray | None]) -> None:
            store, named = _store(source), None if sent[1] is None else lane_ids(sent[1])
            arrived = ValidSegment(schema, length, sent[0], named)
            store.writer.check_packing()
            store.enqueue(arrived, copy=False, timeout=timeout, in_callback=True)

        if length and schema.derived:
            valid = with_checks(valid)
        if length:
            self._call("add", enqueue, (pack_arrays(valid), ids))

    def truncate(self, *, timeout: float | None = TIMEOUT, lanes: ArrayLike | None = None) -> None:
        """As `EpisodeBuffer.truncate`. Call it wherever your program resets all its environments.

        Otherwise a second call of the program would continue the first call's last episodes.

        Args:
            timeout: The seconds to wait for the writer, or `None` for no limit.
            lanes: The ids of the only lanes to close. They may be traced.
        """
        timeout = self._request("truncate", timeout=timeout).timeout
        _store(self._sources[0])  # Raises for a sampler or a mixture.

        def truncate(source: Source, ids: HostArray | None) -> None:
            _store(source).writer.truncate(timeout, None if ids is None else lane_ids(ids))

        self._call("truncate", truncate, None if lanes is None else lane_ids_in_jit(lanes))


def shared_schema(sources: Sequence[Source], i: int) -> Schema | None:
    """Returns member `i`'s schema without packing plans, if known. Raises if the sources differ."""
    schemas = (source.members[i].provider.known_schema() for source in sources)
    known = [(run, schema.without_plans()) for run, schema in enumerate(schemas) if schema]
    if not known:
        return None
    # A schema read from a store lacks the user's classes, so it is compared as JSON.
    first, schema = min(known, key=lambda pair: pair[1].from_store)
    for run, other in known:
        if not (other.to_json() == schema.to_json() if other.from_store else other == schema):
            raise ValueError(
                f"Runs {first} and {run} hold segments that differ in their lanes, trees, shapes "
                "or dtypes. They share one program, so make a Runs for each kind of segment."
            )
    return schema


def _store(source: Source) -> OwnStore:
    store = None if source.shares else source.members[0].provider
    if not isinstance(store, OwnStore):
        raise TypeError(
            "Samplers and mixtures only draw. To add, make a Runs of their buffers too."
        )
    return store


def _refresh(source: Source, wait: bool, timeout: float | None) -> None:
    for member in source.members.values():
        member.provider.refresh_in_callback(wait=wait, timeout=timeout)


def _zeros(like: PyTree) -> PyTree:
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)


def _unsharded(layout: Layout) -> Layout:
    if layout.sharding:
        raise ValueError(
            "in_jit works on one device, so its pool takes no sharding. Call the buffer's own pool "
            "and refill between your jitted steps."
        )
    return layout


def _split_traced(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, jax.Array]]:
    """Returns the options with a traced `gamma` or `beta` replaced by 1, and the traced values."""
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

"""The host's share of sampling: selects rows from one store or several, and reads them."""

import contextlib
import copy
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np

from stitcher._src.base.arrays import Floats, HostArray, Ints
from stitcher._src.base.errors import NotReady
from stitcher._src.base.random_stream import RandomStream
from stitcher._src.device.placement import no_mesh
from stitcher._src.index.schema import Schema
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.read import widths
from stitcher._src.read.assemble import Drawn, to_trees
from stitcher._src.read.footprint import check_fits
from stitcher._src.read.gather import RowRandom, gather
from stitcher._src.read.provider import SnapshotProvider, StoreSnapshot
from stitcher._src.read.request import BatchSpec, Request
from stitcher._src.read.selectors.full_windows import WHOLE_EPISODES, Full
from stitcher._src.read.selectors.selector import RowDistribution, Selection, Selector
from stitcher._src.read.sequences import check_resets_are_reached
from stitcher._src.read.stored_batch import StoredBatch
from stitcher._src.relabel.relabeler import Relabeler
from stitcher_storage import Evicted

T = TypeVar("T")
# By the names of some stores, a time before which a draw reads nothing of them.
SafeFrom: TypeAlias = Mapping[Hashable, int]

_RETRIES = 9


class Share(NamedTuple):
    """The `rows` of one store, and the `places` that they take in a batch."""

    store: StoreSnapshot
    places: Ints | slice
    rows: Selection


class Candidates(NamedTuple):
    """The rows of all stores, with the stores' distributions laid end to end from `starts`."""

    stores: Sequence[StoreSnapshot]
    distributions: Sequence[RowDistribution]
    starts: Sequence[float]

    @property
    def total(self) -> float:
        return self.starts[-1]

    def select(self, uniform: Floats) -> list[Share]:
        """A row for each of these numbers in [0, 1)."""
        (stores, distributions, starts), positions = self, uniform * self.total
        if len(stores) == 1:
            return [Share(stores[0], slice(None), distributions[0].at(positions))]
        return [
            Share(stores[i], places, distributions[i].at(positions[places] - starts[i]))
            for i, places in places_by_store(np.searchsorted(starts, positions, "right") - 1)
        ]


class HostSampler:
    """Draws batches as NumPy arrays. It is thread-safe.

    Args:
        provider: Where the stores come from.
        selector: How their rows are picked.
        relabel: How those get their goals.
        patch_slots: The fewest slots that a `Patched` row has on the device.
    """

    patch_slots = 0  # Not every pickle has it.

    def __init__(
        self,
        provider: SnapshotProvider,
        selector: Selector,
        relabel: Relabeler | None,
        patch_slots: int | None = None,
    ) -> None:
        self.provider, self.selector, self.relabel = provider, selector, relabel
        self.patch_slots = patch_slots or 0
        self._lock = threading.Lock()  # For the selector.

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:  # The selector is copied before an update can change it.
            return vars(self) | {"_lock": None, "selector": copy.deepcopy(self.selector)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    @property
    def selector_lock(self) -> contextlib.AbstractContextManager[bool]:
        """Whoever else uses the selector must hold this."""
        return self._lock

    @property
    def unfinished(self) -> bool:
        """Whether running episodes are drawn now."""
        return self.selector.wants_unfinished(self.provider.stores())

    @property
    def drawable(self) -> int:
        """The transitions that can be drawn."""
        stores = self.provider.stores()
        unfinished = self.selector.wants_unfinished(stores)
        return sum(x.snapshot.drawable(unfinished=unfinished) for x in stores)

    def can_draw(self, spec: BatchSpec) -> bool:
        with self._lock:
            stores = self._stores_for_selector()
            return any(rows.total for rows in self._distributions(stores, stores, spec))

    def draw(self, random: RandomStream, request: Request, count: int = 1) -> list[Drawn]:
        """The rows of `count` batches, read together.

        Raises:
            NotReady: There is nothing to draw.
        """
        schema, batches = self.draw_stored(random, request, count)
        return [self.to_trees(batch, schema) for batch in batches]

    def draw_stored(
        self, random: RandomStream, request: Request, count: int = 1, schema: Schema | None = None
    ) -> tuple[Schema, list[StoredBatch]]:
        """`draw`, with flat leaves in the form of that schema. It asks JAX for no work.

        Args:
            schema: One that fits any row. By default it is `schema_for` the stores.
        """
        attempt = partial(self._try_to_draw, random, request, count, schema)
        try:
            return attempt({})
        except Evicted:
            return self.retry(attempt)

    def retry(self, attempt: Callable[[SafeFrom], T]) -> T:
        """Makes a few more attempts at a draw that a writer has overtaken."""
        for _ in range(_RETRIES - 1):
            with contextlib.suppress(Evicted), self.provider.retry() as safe_from:
                return attempt(safe_from)
        with self.provider.retry() as safe_from:
            return attempt(safe_from)

    @contextlib.contextmanager
    def candidates(self, spec: BatchSpec, safe_from: SafeFrom) -> Iterator[Candidates]:
        """The rows that can be drawn now. No priority changes inside this context.

        Raises:
            NotReady: There are none.
        """
        with self._lock:
            held = self._stores_for_selector()
            stores = [_from_time(store, safe_from.get(store.name, 0)) for store in held]
            distributions = self._distributions(held, stores, spec)
            starts = list(accumulate((rows.total for rows in distributions), initial=0.0))
            if not starts[-1]:
                raise self.not_ready(spec)
            yield Candidates(stores, distributions, starts)

    def read(
        self,
        shares: Sequence[Share],
        random: RowRandom,
        spec: BatchSpec,
        length: int,
        schema: Schema,
    ) -> StoredBatch:
        """Reads each store's rows into their places in one flat batch."""
        relabel, unfinished = self.relabel, self.selector.unfinished
        parts = [
            gather(
                store,
                rows,
                random.take(places),
                spec,
                length,
                schema=schema,
                relabel=relabel,
                unfinished=unfinished,
            )
            for store, places, rows in shares
        ]
        return merge(shares, parts)

    @no_mesh()
    def to_trees(self, batch: StoredBatch, schema: Schema) -> Drawn:
        return to_trees(batch, schema, self.relabel)

    def schema_for(self, stores: Sequence[StoreSnapshot], request: Request) -> Schema:
        """The form in which the rows of these stores travel. Hosts need not agree on a plan."""
        schema = stores[0].snapshot.schema
        if not schema.varying:
            return schema
        if request.is_global:
            return widths.unpacked(schema)
        slots = widths.needed([store.snapshot for store in stores], self.patch_slots)
        return widths.with_slots(schema, slots)

    def update_priorities(self, time: Ints, lane: Ints, priorities: Floats) -> None:
        """Sets the priorities of rows. One that is not held is passed over."""
        with self._lock:
            self.selector.update(self._stores_for_selector(), time, lane, priorities)

    def checked_length(
        self, stores: Sequence[StoreSnapshot], request: Request, schema: Schema | None = None
    ) -> int:
        """The steps that each row of a batch spans. Raises if that would not fit in memory."""
        length = request.spec.length
        if length is None:
            unfinished = self.selector.unfinished and not self.selector.by_default
            longest = max(_longest_episode(x.snapshot, unfinished) for x in stores)
            length = 1 << (longest - 1).bit_length()
        check_fits(request, length, schema or self.schema_for(stores, request), self.relabel)
        return length

    def not_ready(self, spec: BatchSpec) -> NotReady:
        """The error that says why there is nothing to draw."""
        snapshots = [store.snapshot for store in self.provider.stores()]
        if (full := self._full(spec)) is WHOLE_EPISODES and self.drawable:
            return NotReady(
                "No episode that is held from its first row has ended, so there is no whole one to "
                "draw. Wait for one: with unfinished=False, can_sample() counts no running "
                "episodes. Or pass unfinished=True, to draw them as far as they have come."
            )
        if full and self.drawable:
            return self._none_is_full(spec, full, snapshots)
        steps = sum(snapshot.running.states for snapshot in snapshots)
        episodes = sum(snapshot.running.count for snapshot in snapshots)
        message = f"There is nothing to draw: {steps} steps wait in {episodes} unfinished episodes."
        if rows := self.drawable:
            need = f"begins its {spec.start}" if spec.start != "any" else "has its whole stack"
            message += f" Of the {rows} rows that could be drawn, none {need}."
        elif not snapshots:
            message += f" {self.provider.why_empty()}"
        elif finished := sum(snapshot.finished.count for snapshot in snapshots):
            message += (
                f" The {finished} finished episodes have no row with a known next state. "
                "Pass Segment(final_obs=...)."
            )
        if steps and not self.selector.unfinished:
            message += " Pass unfinished=True to draw from running episodes too."
        return NotReady(
            f"{message} Check can_sample() first; a buffer's wait() takes in what is still queued."
        )

    def _try_to_draw(
        self,
        stream: RandomStream,
        request: Request,
        count: int,
        schema: Schema | None,
        safe_from: SafeFrom,
    ) -> tuple[Schema, list[StoredBatch]]:
        with self.candidates(request.spec, safe_from) as rows:
            schema = schema or self.schema_for(rows.stores, request)
            length = self.checked_length(rows.stores, request, schema)
            random = RowRandom.draw(stream, count * request.size)
            shares, total = rows.select(random.row), rows.total
        batch = self.read(shares, random, request.spec, length, schema)
        if self.selector.weighted or request.is_global:
            weight = _importance_weights(shares, total, request, count)
            batch = batch._replace(origin=batch.origin._replace(weight=weight))
        arrays, structure = jax.tree.flatten(batch)
        arrays = [x.reshape(count, *request.shape, *x.shape[1:]) for x in arrays]
        batches = [jax.tree.unflatten(structure, [x[i] for x in arrays]) for i in range(count)]
        return schema, batches

    def _stores_for_selector(self) -> Sequence[StoreSnapshot]:
        """The stores, once the selector knows whether to take their running episodes."""
        stores = self.provider.stores()
        self.selector.unfinished = self.selector.wants_unfinished(stores)
        return stores

    def _distributions(
        self, held: Sequence[StoreSnapshot], readable: Sequence[StoreSnapshot], spec: BatchSpec
    ) -> list[RowDistribution]:
        """Over the rows in `readable`: the stores that are `held`, or their newer parts."""
        if held:
            spec.check_schema(held[0].snapshot.schema)
        if (window := spec.window) and window.start == "segment" and window.across is None:
            for store in held:
                store.snapshot.cached(check_resets_are_reached)
        first_times = [spec.first_time(store.snapshot.oldest_step) for store in readable]
        return self.selector.distributions(held, spec.start, first_times, self._full(spec))

    def _full(self, spec: BatchSpec) -> Full | None:
        if spec.length is None and self.selector.by_default and self.selector.unfinished:
            return WHOLE_EPISODES
        return Full.of(spec.window, relabels=self.relabel is not None)

    def _none_is_full(self, spec: BatchSpec, full: Full, snapshots: Sequence[Snapshot]) -> NotReady:
        unfinished = self.selector.unfinished
        longest = max(
            full.longest(x, spec.first_time(x.oldest_step), unfinished=unfinished)
            for x in snapshots
        )
        what = "lane" if full.across else "episode"
        after = f" from the start of any {spec.start} that is held" * (spec.start != "any")
        fixes = ["a shorter window", "full=False"] + ["across=True"] * (not full.across)
        if not unfinished and any(x.running.count for x in snapshots):
            fixes.append("unfinished=True")
        return NotReady(
            f"No {what} is long enough for a full window of {full.length:,} rows{after}: the "
            f"longest {what} has {longest:,} that such a window can use. Wait for more steps, or "
            f"pass {', '.join(fixes[:-1])} or {fixes[-1]}."
        )


def places_by_store(store_of_row: Ints) -> list[tuple[int, Ints]]:
    """Each store's number, with the places in a batch that are its."""
    return [(i, np.flatnonzero(store_of_row == i)) for i in sorted(set(store_of_row.tolist()))]


def merge(shares: Sequence[Share], parts: Sequence[T]) -> T:
    """One tree of arrays, with what was read for each share in that share's places."""

    def merge_leaf(*arrays: HostArray) -> HostArray:
        merged = np.empty((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
        for share, array in zip(shares, arrays, strict=True):
            merged[share.places] = array
        return merged

    whole: T = parts[0] if len(parts) == 1 else jax.tree.map(merge_leaf, *parts)
    return whole


def _importance_weights(
    shares: Sequence[Share], total: float, request: Request, count: int
) -> HostArray:
    """`chance ** -beta` for each row of `count` batches, over the largest in its batch.

    In a batch that spans hosts, each host fills its own share of the places, so a row's chance
    depends on its host's `total`. The devices then find the largest weight together.
    """
    mass = np.empty(count * request.size)
    for share in shares:
        mass[share.places] = share.rows.mass
    weight = (mass * request.size / total).reshape(count, -1) ** -request.beta
    weight /= 1 if request.is_global else weight.max(axis=1, keepdims=True)
    return weight.ravel().astype(np.float32)


def _longest_episode(snapshot: Snapshot, unfinished: bool) -> int:
    """The rows of the longest episode that is held whole, and at least 1."""
    return max(snapshot.finished.longest, snapshot.running.longest if unfinished else 0, 1)


def _from_time(store: StoreSnapshot, time: int) -> StoreSnapshot:
    """The store as if its rows before `time` were evicted."""
    snapshot = store.snapshot
    if time <= snapshot.oldest_step:
        return store
    return store._replace(snapshot=replace(snapshot, finished=snapshot.finished.evict(time)))

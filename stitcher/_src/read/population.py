"""`Population`: the rows of some stores, with their sampling probabilities and their goals."""

import contextlib
import copy
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np

from stitcher._src.base.arrays import Floats, HostArray, Ints
from stitcher._src.base.errors import NotReady
from stitcher._src.device.placement import on_all_hosts
from stitcher._src.index.schema import Schema
from stitcher._src.read import footprint, not_ready, widths
from stitcher._src.read.gather import gather
from stitcher._src.read.plan import Plan
from stitcher._src.read.provider import SnapshotProvider, StoreSnapshot
from stitcher._src.read.request import BatchSpec, Request
from stitcher._src.read.rows import Rows
from stitcher._src.read.selectors.full_windows import WHOLE_EPISODES, Full
from stitcher._src.read.selectors.selection import RowDistribution, Selection
from stitcher._src.read.selectors.selector import Selector
from stitcher._src.read.sequences import check_resets_are_reached
from stitcher._src.relabel.relabeler import Relabeler
from stitcher._src.relabel.relabelers import Relabelers
from stitcher_storage import Evicted

T = TypeVar("T")
Stores: TypeAlias = Sequence[StoreSnapshot]
Planner: TypeAlias = Callable[[Stores], Plan]  # Gives a plan that all rows of these stores fit.
SafeFrom: TypeAlias = Mapping[Hashable, int]  # By store: a time before which a draw reads nothing.

_RETRIES = 9
_MOST_PLANS = 64
_NO_GOALS = Relabelers()


class Share(NamedTuple):
    """The `rows` of one store, and the `places` that they take in a batch."""

    store: StoreSnapshot
    places: Ints | slice
    rows: Selection


class Choice(NamedTuple):
    """Rows that are chosen and not yet read. `total` is the mass of all drawable rows."""

    plan: Plan
    shares: list[Share]
    total: float = 1.0


class Population:
    """Chooses rows and gathers them, in NumPy. It is thread-safe, and runs no JAX operations.

    Args:
        provider: Where the stores come from.
        selector: How their rows are picked.
        relabelers: How the rows get their goals.
        patch_slots: The fewest slots that a `Patched` row has on the device.

    Attributes:
        lock: Whoever uses the selector's distributions or priorities must hold it.
    """

    def __init__(
        self,
        provider: SnapshotProvider,
        selector: Selector,
        relabelers: Relabelers,
        patch_slots: int | None = None,
    ) -> None:
        self.provider, self.selector, self.relabelers = provider, selector, relabelers
        self.patch_slots, self.lock = patch_slots or 0, threading.Lock()
        self._plans: dict[Hashable, tuple[Schema, Plan]] = {}
        self._agreed: set[BatchSpec] = set()

    def __getstate__(self) -> dict[str, Any]:
        with self.lock:  # The selector is copied before an update can change it.
            selector = copy.deepcopy(self.selector)
        return vars(self) | {"lock": None, "selector": selector, "_plans": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.Lock())

    def __len__(self) -> int:
        """The transitions that can be drawn."""
        return self.selector.drawable(self.provider.stores())

    @property
    def relabel(self) -> Relabeler | None:
        return self.relabelers.main

    def has_enough(self, rows: int) -> bool:
        """Whether `rows` rows exist or, under a rate limit, whether they may be drawn now."""
        allowed = self.provider.allows(rows)
        return len(self) >= rows if allowed is None else allowed

    def can_draw(self, spec: BatchSpec) -> bool:
        with self.lock:
            return any(rows.total for rows in self._distributions(spec, {})[1])

    def check_ready(self, spec: BatchSpec, *, is_global: bool = False) -> None:
        """Raises `NotReady` if there is nothing to draw, or until every host has had something."""
        ready = self.can_draw(spec)
        if is_global and spec not in self._agreed:
            if on_all_hosts(ready)[0]:
                self._agreed.add(spec)
            elif ready:
                raise NotReady("Another host has nothing to draw. Check can_sample(sharding=...).")
        if not ready:
            raise self.not_ready(spec)

    def not_ready(self, spec: BatchSpec) -> NotReady:
        return not_ready.explain(self.provider, self.selector, spec, self._full(spec))

    def plan(self, request: Request, stores: Stores) -> Plan:
        """Returns a plan that fits every row of these stores. Plans are cached by form.

        Raises:
            ValueError: Such a batch would not fit in memory.
        """
        snapshots, spec = [store.snapshot for store in stores], request.spec
        schema, slots = snapshots[0].schema, {}
        if schema.varying:  # Hosts need not agree on a packing, so they unpack such leaves.
            slots = widths.needed(snapshots, self.patch_slots, unpacked=request.is_global)
        if spec.window and spec.window.length is None:
            running = self.selector.unfinished and not self.selector.by_default
            longest = max(
                max(x.finished.longest, running * x.running.longest, 1) for x in snapshots
            )
            length = 1 << (longest - 1).bit_length()
            spec = replace(spec, window=replace(spec.window, length=length))
        weighted = (self.selector.weighted or request.is_global) and not spec.by_index
        relabelers = _NO_GOALS if spec.by_index else self.relabelers
        key = spec, weighted, jax.enable_x64.value, id(relabelers), id(schema), *slots.values()
        if not (known := self._plans.get(key)):
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = Plan(widths.with_slots(schema, slots), relabelers, spec, weighted)
            known = self._plans[key] = schema, plan  # Holding the schema keeps its id unique.
        if request.size * (row_bytes := known[1].footprint(request)) > footprint.ALWAYS_FITS:
            footprint.check_fits(request.size, spec, row_bytes)
        return known[1]

    def draw(self, spec: BatchSpec, numbers: Floats, planner: Planner) -> tuple[Plan, Rows]:
        """Calls `choose`, then `gather`. The rows' `weight`, if any, is still their probability."""

        def attempt(safe_from: SafeFrom) -> tuple[Plan, Rows]:
            choice = self.choose(spec, numbers, planner, safe_from)
            return choice.plan, self.gather(choice, numbers)

        return self.retrying(attempt)

    def retrying(self, attempt: Callable[[SafeFrom], T]) -> T:
        """Runs a draw, and retries a few times if a writer evicts its rows meanwhile."""
        with contextlib.suppress(Evicted):
            return attempt({})
        for _ in range(_RETRIES - 1):
            with contextlib.suppress(Evicted), self.provider.retry() as safe_from:
                return attempt(safe_from)
        with self.provider.retry() as safe_from:
            return attempt(safe_from)

    def choose(
        self, spec: BatchSpec, numbers: Floats, planner: Planner, safe_from: SafeFrom
    ) -> Choice:
        """Chooses a row for each of `numbers[:, 0]`, from all the stores' rows laid end to end."""
        with self.lock:
            stores, distributions = self._distributions(spec, safe_from)
            starts = list(accumulate((rows.total for rows in distributions), initial=0.0))
            if not (total := starts[-1]):
                raise self.not_ready(spec)
            plan, positions = planner(stores), numbers[:, 0] * total
            if len(stores) == 1:
                shares = [Share(stores[0], slice(None), distributions[0].at(positions))]
            else:
                shares = [
                    Share(stores[i], at, distributions[i].at(positions[at] - starts[i]))
                    for i, at in places_by_store(np.searchsorted(starts, positions, "right") - 1)
                ]
        return Choice(plan, shares, total)

    def gather(self, choice: Choice, numbers: Floats) -> Rows:
        """Reads each store's rows into their places, as one flat batch."""
        plan, shares, total = choice
        parts = []
        for store, places, rows in shares:
            part = gather(plan, store, rows, numbers[places], unfinished=self.selector.unfinished)
            if plan.weighted:
                part = part._replace(weight=np.broadcast_to(rows.mass / total, len(rows.time)))
            parts.append(part)

        def merge(*arrays: HostArray) -> HostArray:
            merged = np.empty((len(numbers), *arrays[0].shape[1:]), arrays[0].dtype)
            for share, array in zip(shares, arrays, strict=True):
                merged[share.places] = array
            return merged

        merged: Rows = parts[0] if len(parts) == 1 else jax.tree.map(merge, *parts)
        return merged

    def update_priorities(self, time: Ints, lane: Ints, priorities: Floats) -> None:
        """Sets the priorities of rows. Rows that are not held are skipped."""
        with self.lock:
            self.selector.update(self._stores(), time, lane, priorities)

    def _stores(self) -> Stores:
        """Returns the stores, after updating whether the selector draws running episodes."""
        stores = self.provider.stores()
        if not self.selector.unfinished:
            self.selector.unfinished = self.selector.wants_unfinished(stores)
        return stores

    def _distributions(
        self, spec: BatchSpec, safe_from: SafeFrom
    ) -> tuple[Stores, list[RowDistribution]]:
        """The stores without their rows before `safe_from`, and a distribution for each."""
        held = self._stores()
        if (window := spec.window) and window.start == "segment":
            for store in held:
                spec.check_schema(store.snapshot.schema)
                if window.across is None:
                    store.snapshot.cached(check_resets_are_reached)
        stores = [
            store._replace(snapshot=store.snapshot.from_time(time))
            if (time := safe_from.get(store.name))
            else store
            for store in held
        ]
        first_times = [store.snapshot.first_time(spec.stack) for store in stores]
        return stores, self.selector.distributions(held, spec.start, first_times, self._full(spec))

    def _full(self, spec: BatchSpec) -> Full | None:
        if spec.window is None:
            return None
        if spec.length is None and self.selector.by_default and self.selector.unfinished:
            return WHOLE_EPISODES
        return Full.of(spec.window, relabels=bool(self.relabelers))


def places_by_store(store_of_row: Ints) -> list[tuple[int, Ints]]:
    """Returns each store's number, with the positions of its rows in the batch."""
    return [(i, np.flatnonzero(store_of_row == i)) for i in sorted(set(store_of_row.tolist()))]

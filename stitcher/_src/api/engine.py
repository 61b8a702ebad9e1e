"""What the reading calls of a buffer, of a `Sampler` and of `in_jit` share."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stitcher._src.base import trees
from stitcher._src.base.arrays import Array
from stitcher._src.base.caller import Owner
from stitcher._src.base.checks import check_share, check_timeout
from stitcher._src.base.errors import NotReady
from stitcher._src.base.random_stream import RandomStream
from stitcher._src.base.segment import Segment
from stitcher._src.device import allocator
from stitcher._src.device.placement import on_all_hosts, own_rows
from stitcher._src.index.schema import Schema
from stitcher._src.packing.derived import Derive
from stitcher._src.read import widths
from stitcher._src.read.cursors import Cursors
from stitcher._src.read.host_sampler import HostSampler
from stitcher._src.read.mixing import LANES_A_SOURCE
from stitcher._src.read.pool.feeder import Feeder
from stitcher._src.read.request import BatchSpec
from stitcher._src.read.selectors.prioritized import PrioritizedSelector
from stitcher._src.read.selectors.selector import Selector
from stitcher._src.read.selectors.uniform import UniformSelector
from stitcher._src.relabel.relabeler import Relabeler
from stitcher._src.write.settings import AUTO, Settings

_HIGHEST_PRIORITY = 1e30  # A sum tree holds float32.


def make_selector(
    prioritize: float | None, relabel: Relabeler | None, *, unfinished: bool | None
) -> Selector:
    """The selector that the arguments of a buffer or a `Sampler` ask for."""
    running = relabel is None if unfinished is None else bool(unfinished)
    options = {"unfinished": running, "by_default": unfinished is None}
    if prioritize is None:
        return UniformSelector(**options)
    return PrioritizedSelector(check_share("prioritize", prioritize), **options)


class Engine:
    """Draws from stores that it does not write to. `BufferEngine` adds a writer."""

    def __init__(
        self, sampler: HostSampler, random: RandomStream, derive: Derive | None = None
    ) -> None:
        self.sampler, self.random, self.owner = sampler, random, Owner()
        self.derive = derive or {}
        self.feeder, self.cursors = Feeder(sampler, random), Cursors(random)
        self._agreed: set[BatchSpec] = set()
        allocator.reuse_large_blocks()
        self._trim = allocator.TrimWhenFreed()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Not every pickle has these.
        vars(self).update({"derive": {}} | state, cursors=Cursors(state["random"]))

    def check_call(self, name: str, timeout: float | None) -> float | None:
        """Refuses a call that is traced or comes from a forked process, and gives its timeout."""
        self.owner.check(name)
        return check_timeout(timeout)

    def check_open(self) -> None:
        """Raises if no endless iterator may be made any more."""

    def known_schema(self) -> Schema | None:
        """That of the stores, if any has had a segment."""
        stores = self.sampler.provider.stores()
        return stores[0].snapshot.schema if stores else None

    def needed_slots(self, schema: Schema) -> dict[str, int]:
        """Those with which a pool of that schema fits all that is held now."""
        least = self.sampler.patch_slots
        if snapshots := [store.snapshot for store in self.sampler.provider.stores()]:
            return widths.needed(snapshots, least)
        return {leaf.name: leaf.slots and max(leaf.slots, least) for leaf in schema.varying}

    def settings_for(self, example: Segment) -> Settings:
        """Those under which segments like this one are stored, as far as they decide its schema."""
        settings, schema = Settings(1, "same_step", self.sampler.relabel), self.known_schema()
        settings.functions = self.derive
        obs = schema.obs.build(schema.obs.leaves) if schema else example.obs
        for (keys, _), leaf in zip(trees.paths(obs), trees.flatten(obs)[0], strict=True):
            if getattr(leaf, "auto", False):
                settings.packings[keys] = AUTO
            elif packing := getattr(leaf, "packing", None):
                settings.packings[keys] = packing
        return settings

    def as_drawn(self, stored: Schema) -> Schema:
        """What it makes of a schema that came from `settings_for`."""
        return stored

    def catch_up(self) -> None:
        """Takes in the newest steps."""
        self.sampler.provider.refresh()

    def expect_callbacks(self) -> None:
        """Notes that jitted programs may be calling it from now on."""

    def catch_up_in_callback(self, *, wait: bool, timeout: float | None) -> None:
        """Takes in new steps, as far as that needs no JAX. Checking derived leaves would."""
        if not self.derive:
            self.sampler.provider.poll()

    def has_enough(self, rows: int) -> bool:
        """Whether a batch of so many rows can be drawn now."""
        return self.sampler.drawable >= rows

    def may_refill(self, rows: int) -> bool:
        """Whether a refill of so many rows would not have to wait for a rate limit."""
        return True

    def turn(self, rows: int, timeout: float | None) -> AbstractContextManager[None]:
        """The context in which a batch is drawn and handed out."""
        return contextlib.nullcontext()

    def agree_with_other_hosts(self, spec: BatchSpec) -> None:
        """Raises `NotReady` on every host, until each has had something to draw."""
        if spec in self._agreed:
            return
        ready = self.sampler.can_draw(spec)
        if on_all_hosts(ready)[0]:
            self._agreed.add(spec)
        elif ready:
            raise NotReady("Another host has nothing to draw. Check can_sample(sharding=...).")
        else:
            raise self.sampler.not_ready(spec)

    def update_priorities(self, index: Array, priorities: ArrayLike) -> None:
        if not self.sampler.selector.weighted:
            raise ValueError("There are no priorities. Pass prioritize=0.6, or another exponent.")
        index, values = own_rows(index, priorities)
        if index.shape != (*values.shape, 3) or index.dtype.kind not in "iu":
            raise ValueError(
                f"index is {index.dtype} of shape {index.shape}, and priorities have the shape "
                f"{values.shape}. Pass batch.index, and one priority for each of its rows."
            )
        wrong = values[~((values >= 0) & (values <= np.float32(_HIGHEST_PRIORITY)))]
        if wrong.size:
            raise ValueError(
                f"A priority is {wrong[0]}; expected a number from 0 to {_HIGHEST_PRIORITY}. Pass "
                "absolute errors. Nothing was changed."
            )
        time, lane, _ = index.reshape(-1, 3).astype(np.int64).T
        if (lane >= LANES_A_SOURCE).any():
            raise ValueError("This index is from a Mixture. Call the mixture's update_priorities.")
        self.sampler.update_priorities(time, lane, values.ravel().astype(np.float64))

"""Engines that draw from the stores of another, with random numbers of their own."""

from contextlib import AbstractContextManager
from typing import NoReturn

from stitcher._src.api.engine import Engine
from stitcher._src.base.random_stream import RandomStream
from stitcher._src.base.segment import Segment
from stitcher._src.device.deriving import check_unchanged
from stitcher._src.index.schema import Schema
from stitcher._src.packing.derived import Derive
from stitcher._src.read.host_sampler import HostSampler
from stitcher._src.read.live import LiveStore
from stitcher._src.read.selectors.selector import Selector
from stitcher._src.relabel.relabeler import Relabeler
from stitcher._src.write.settings import Settings


class _Borrower(Engine):
    """It holds the lender, and so keeps a buffer from being dropped and closed."""

    def __init__(
        self, lender: Engine, sampler: HostSampler, random: RandomStream, derive: Derive
    ) -> None:
        super().__init__(sampler, random, derive)
        self.lender, self.owner = lender, lender.owner

    def settings_for(self, example: Segment) -> Settings:
        return self.lender.settings_for(example)

    def catch_up(self) -> None:
        self.lender.catch_up()

    def expect_callbacks(self) -> None:
        self.lender.expect_callbacks()

    def catch_up_in_callback(self, *, wait: bool, timeout: float | None) -> None:
        self.lender.catch_up_in_callback(wait=wait, timeout=timeout)


class LiveEngine(_Borrower):
    """That of a `Sampler` over a buffer. It has its own goals and priorities, and no rate limit."""

    def __init__(
        self,
        lender: Engine,
        selector: Selector,
        relabel: Relabeler | None,
        random: RandomStream,
        derive: Derive,
        patch_slots: int | None,
    ) -> None:
        strategy = lender.sampler.relabel.strategy_name if lender.sampler.relabel else None
        self._store = LiveStore(lender.sampler.provider, strategy, relabel, derive)
        slots = patch_slots or lender.sampler.patch_slots
        sampler = HostSampler(self._store, selector, relabel, slots)
        super().__init__(lender, sampler, random, {**lender.derive, **derive})
        if stored := lender.known_schema():
            self.as_drawn(stored)  # It refuses goals that such segments cannot give.
            for store in self._store.stores() if derive else ():
                check_unchanged(store.snapshot, stored)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Sampler over a buffer cannot be pickled or copied. Another process can draw from "
            "the buffer's store with stitcher.Sampler(path), which pickles."
        )

    def known_schema(self) -> Schema | None:
        stored = self.lender.known_schema()
        return self.as_drawn(stored) if stored else None

    def as_drawn(self, stored: Schema) -> Schema:
        return self._store.schema_for(stored)


class SourceEngine(_Borrower):
    """That of one source of a `Mixture`. It has the source's goals, priorities and rate limit."""

    def __init__(self, lender: Engine, random: RandomStream) -> None:
        super().__init__(lender, lender.sampler, random, lender.derive)

    def known_schema(self) -> Schema | None:
        return self.lender.known_schema()

    def as_drawn(self, stored: Schema) -> Schema:
        return self.lender.as_drawn(stored)

    def has_enough(self, rows: int) -> bool:
        return self.lender.has_enough(rows)

    def may_refill(self, rows: int) -> bool:
        return self.lender.may_refill(rows)

    def turn(self, rows: int, timeout: float | None) -> AbstractContextManager[None]:
        return self.lender.turn(rows, timeout)

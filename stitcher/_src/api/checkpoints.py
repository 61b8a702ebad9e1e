"""What a checkpoint saves of a buffer's readers: the small in its token, the bulky in its store."""

from collections.abc import Callable, Mapping
from typing import Any

from stitcher._src.api.rate_limiter import RateLimiter
from stitcher._src.api.saved_priorities import SavedPriorities
from stitcher._src.read.cursors import Cursors
from stitcher._src.read.host_sampler import HostSampler
from stitcher._src.read.pool.feeder import Feeder
from stitcher._src.read.selectors.prioritized import PrioritizedSelector
from stitcher._src.write.saved import Log
from stitcher._src.write.stitching import Stitcher
from stitcher_storage import DamagedStore


class Checkpoints:
    """Saves and restores priorities, a rate limit's credit, iterators and what pools read ahead."""

    def __init__(
        self,
        stitcher: Stitcher,
        sampler: HostSampler,
        feeder: Feeder,
        cursors: Cursors,
        limiter: RateLimiter | None,
    ) -> None:
        self._stitcher, self._sampler, self._feeder = stitcher, sampler, feeder
        self._cursors, self._limiter = cursors, limiter
        self._ahead = Log(stitcher.store, "ahead")
        self.priorities = None
        if isinstance(sampler.selector, PrioritizedSelector):
            self.priorities = SavedPriorities(stitcher, sampler.selector, sampler.selector_lock)

    def begin(self, timeout: float | None) -> Callable[[], dict[str, Any]]:
        """Does the caller's share of a checkpoint. Gives the writer's, which gives the token.

        The writer must never wait for a device, so what pools read ahead is fetched here.
        """
        ahead = self._feeder.save(timeout)
        readers: dict[str, Any] = {
            "ahead": bool(ahead),
            "batches": self._cursors.save(),
            "credit": self._limiter.credit if self._limiter else 0.0,
        }
        if self._feeder.slots:
            readers["pool_slots"] = dict(self._feeder.slots)

        def finish() -> dict[str, Any]:
            self._stitcher.store.start_writing()
            nbytes = sum(x.nbytes for record in ahead for x in record.values())
            self._ahead.replace(ahead, nbytes)
            has_priorities = self.priorities is not None and self.priorities.save()
            return self._stitcher.checkpoint(readers | {"priorities": has_priorities})

        return finish

    def restore(self) -> list[str]:
        """Goes on from where the store was resumed. Gives a warning for each thing that is lost."""
        token = self._stitcher.token
        readers: Mapping[str, Any] = token.get("readers", {}) if token else {}
        # With a seed of its own, a run must not go on with what the token's run had drawn.
        same_seed = token is not None and token["state"]["seed"] == self._stitcher.random.seed
        self._cursors.restore(readers.get("batches", ()) if same_seed else ())
        self._feeder.slots = readers.get("pool_slots", {})
        if self._limiter:
            self._limiter.restore(readers.get("credit", 0.0))
        losses = []
        expected = readers.get("priorities", False)
        if self.priorities and (expected or token is None):
            why = self.priorities.restore(expected=expected, unfinished=self._sampler.unfinished)
            if why:
                losses.append(
                    f"The saved priorities are not restored, so all rows start equal. {why}"
                )
        if same_seed and readers.get("ahead") and (why := self._restore_ahead()):
            losses.append(
                "The rows that a pool had read ahead are not restored, so its next refill draws "
                f"others. {why}"
            )
        return losses

    def _restore_ahead(self) -> str | None:
        try:
            records = list(self._ahead.read())
        except DamagedStore as error:
            return f"They are damaged: {error}"
        self._feeder.restore(records)
        return None if records else "Newer ones have replaced them. Raise keep_checkpoints."

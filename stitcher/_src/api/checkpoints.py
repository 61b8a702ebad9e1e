"""What a buffer's checkpoint saves beside its steps: in the token or, if bulky, in the store."""

from collections.abc import Mapping
from typing import Any

from stitcher._src.api.own_store import OwnStore
from stitcher._src.base.caller import warn
from stitcher._src.read.population import Population
from stitcher._src.read.selectors.priorities import replay
from stitcher._src.read.selectors.prioritized import PrioritizedSelector
from stitcher._src.read.state import ReaderState
from stitcher._src.write.saved import Log
from stitcher_storage import DamagedStore

_MOST_CHANGED = 1 / 8  # If a larger share of the cells changed, all priorities are rewritten.
_WEIGHT_BYTES = 4


class Checkpoints:
    """Saves and restores the reader's state, the priorities and a rate limit's credit.

    The writer references this object, so it must not reference the writer or the population.
    """

    def __init__(self, store: OwnStore, population: Population, state: ReaderState) -> None:
        self._stitcher, self._lock = store.stitcher, population.lock
        selector = population.selector
        self._selector = selector if isinstance(selector, PrioritizedSelector) else None
        self._log = Log(self._stitcher.store, "priorities")
        # `progress()` as of the log's last record, or None if the next record must be a full one.
        self._logged: object = None

        token = self._stitcher.token
        saved: Mapping[str, Any] = token.get("readers", {}) if token else {}
        same_seed = token is not None and token["state"]["seed"] == state.random.seed
        state.restore(saved, same_seed=same_seed)
        if store.limiter:
            store.limiter.restore(saved.get("credit", 0.0))
        if self._selector and (saved.get("priorities") or token is None):
            unfinished = selector.wants_unfinished(store.stores())
            if why := self._restore(self._selector, expected=bool(token), unfinished=unfinished):
                warn(f"The saved priorities are not restored, so all rows start equal. {why}")

    def take(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Returns a new token, on the writer's thread. `saved` is the reader's state and credit."""
        self._stitcher.store.start_writing()
        Log(self._stitcher.store, "ahead").replace([], 0)  # Stores of earlier releases may have it.
        return self._stitcher.checkpoint(saved | {"priorities": self.save_priorities()})

    def save_priorities(self) -> bool:
        """Logs the priorities, on the writer's thread. Returns whether there are any.

        Steps that the selector has not seen yet are left out, since adding them now would change
        their initial weight. Draws and updates block meanwhile, so the weights need no copy.
        """
        with self._lock:
            priorities = self._selector.priorities() if self._selector else None
            if self._selector is None or priorities is None:
                return False
            changed, progress = priorities.count_changed(), priorities.progress()
            if not changed and progress == self._logged:
                return True
            logged, self._logged = self._logged, None  # An error may leave half a record.
            is_long = self._log.nbytes > 2 * priorities.nbytes
            if logged is None or is_long or changed > _MOST_CHANGED * priorities.cells:
                expected_bytes = _WEIGHT_BYTES * self._stitcher.settings.capacity
                self._log.replace([priorities.to_record(whole=True)], expected_bytes)
            else:
                self._log.append(priorities.to_record(whole=False))
            self._selector.track_changes()
            self._logged = progress
            return True

    def _restore(
        self, selector: PrioritizedSelector, *, expected: bool, unfinished: bool
    ) -> str | None:
        """Restores the saved priorities into the selector. Returns the reason if it cannot.

        Args:
            unfinished: Whether running episodes are drawn. If so, their rows can be added later.
        """
        try:
            saved = replay(self._log.read())
        except DamagedStore as error:
            return f"They are damaged: {error}"
        if saved is None:
            return "Newer ones have replaced them. Raise keep_checkpoints." if expected else None
        if saved.exponent != selector.exponent or saved.unfinished > unfinished:
            return (
                f"They were saved with prioritize={saved.exponent} and "
                f"unfinished={saved.unfinished}. Pass the same to keep them."
            )
        selector.restore(saved)
        selector.track_changes()
        self._logged = saved.progress()
        return None

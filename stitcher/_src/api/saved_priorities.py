"""Keeps a buffer's priorities in its store."""

from contextlib import AbstractContextManager

from stitcher._src.read.selectors.priorities import replay
from stitcher._src.read.selectors.prioritized import PrioritizedSelector
from stitcher._src.write.saved import Log
from stitcher._src.write.stitching import Stitcher
from stitcher_storage import DamagedStore

_MOST_CHANGED = 1 / 8  # Of the cells. Beyond that, a whole copy is written.
_WEIGHT_BYTES = 4


class SavedPriorities:
    """The writer holds this, so it must hold neither the writer nor the sampler."""

    def __init__(
        self, stitcher: Stitcher, selector: PrioritizedSelector, lock: AbstractContextManager[bool]
    ) -> None:
        self._log = Log(stitcher.store, "priorities")
        self._expected_bytes = _WEIGHT_BYTES * stitcher.settings.capacity
        self._selector, self._lock = selector, lock
        # The progress of the log's last record, if the selector has gone on from there.
        self._logged: object = None

    def save(self) -> bool:
        """Brings the log up to date, on the writer's thread. Gives whether there are priorities.

        It does not catch up with the newest steps, since that would change the weight that they
        get. Draws and updates wait meanwhile, so that the weights need no copy.
        """
        with self._lock:
            priorities = self._selector.priorities()
            if priorities is None:
                return False
            changed, progress = priorities.count_changed(), priorities.progress()
            if not changed and progress == self._logged:
                return True
            logged, self._logged = self._logged, None  # An error may leave half a record.
            is_long = self._log.nbytes > 2 * priorities.nbytes
            if logged is None or is_long or changed > _MOST_CHANGED * priorities.cells:
                self._log.replace([priorities.to_record(whole=True)], self._expected_bytes)
            else:
                self._log.append(priorities.to_record(whole=False))
            self._selector.track_changes()
            self._logged = progress
            return True

    def restore(self, *, expected: bool, unfinished: bool) -> str | None:
        """Gives the selector the saved priorities. If it cannot, this gives the reason.

        Args:
            unfinished: Whether running episodes are drawn. If so, their rows can be added later.
        """
        try:
            saved = replay(self._log.read())
        except DamagedStore as error:
            return f"They are damaged: {error}"
        if saved is None:
            return "Newer ones have replaced them. Raise keep_checkpoints." if expected else None
        selector = self._selector
        if saved.exponent != selector.exponent or saved.unfinished > unfinished:
            return (
                f"They were saved with prioritize={saved.exponent} and "
                f"unfinished={saved.unfinished}. Pass the same to keep them."
            )
        selector.restore(saved)
        selector.track_changes()
        self._logged = saved.progress()
        return None

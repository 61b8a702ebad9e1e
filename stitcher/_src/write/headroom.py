"""Stops a buffer in RAM while there is still enough memory to save it."""

from stitcher._src.base.units import format_bytes
from stitcher._src.device import memory
from stitcher._src.write.stitching import Stitcher

_FIRST_LOOK = 2**24  # Bytes added between checks. One takes as long as adding a few hundred kB.
_RESERVE = 2**28  # What `save` needs, and the rest of the program.
_RESERVE_SHARE = 0.05  # A share of a large buffer, since the system needs some memory too.


class Headroom:
    """Refuses segments only once memory is short, since a run may end before the buffer fills."""

    def __init__(self, stitcher: Stitcher) -> None:
        self._stitcher, self._until_next_look = stitcher, _FIRST_LOOK

    def check(self, nbytes: int, queued: int) -> None:
        """Raises a `ValueError` if memory is too short to add a segment of `nbytes` raw bytes."""
        self._until_next_look -= nbytes
        stitcher, snapshot = self._stitcher, self._stitcher.snapshot
        if self._until_next_look > 0 or stitcher.store.folder or not snapshot:
            return
        held, settings = sum(x.nbytes for x in snapshot.arrays.values()), stitcher.settings
        when_full = int(held * max(settings.capacity / max(snapshot.steps, 1), 1))
        when_full, room = min(when_full, settings.max_bytes or when_full), memory.room()
        spare = room - max(_RESERVE, int(_RESERVE_SHARE * held)) - 2 * (nbytes + queued)
        if spare < 0 and when_full - held > room:
            raise ValueError(
                f"This buffer holds {snapshot.steps:,} steps in {format_bytes(held)} of RAM, and "
                f"would take about {format_bytes(when_full)} when full. The process has only "
                f"{format_bytes(room)} left, so nothing was added. Keep what it holds with "
                "buffer.save(folder), and go on with path=folder and resume=True. Or give "
                "max_bytes or a smaller capacity, or pack the observations."
            )
        self._until_next_look = max(spare // 4, _FIRST_LOOK)

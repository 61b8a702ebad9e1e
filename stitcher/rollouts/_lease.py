"""Ensures that every segment a collector adds continues the one before it."""

import contextlib
import weakref
from collections.abc import Iterator

from stitcher._src.api.buffer import EpisodeBuffer, store_of
from stitcher._src.base.caller import refuse_tracing
from stitcher._src.base.segment import Autoreset

_HOLDERS: "weakref.WeakKeyDictionary[EpisodeBuffer, weakref.ref[BufferLease]]"
_HOLDERS = weakref.WeakKeyDictionary()


class BufferLease:
    """A collector's claim on the running episodes of a buffer."""

    def __init__(self, buffer: EpisodeBuffer | None, autoreset: Autoreset, why: str) -> None:
        if not isinstance(buffer, EpisodeBuffer | None):
            raise TypeError(f"buffer must be a stitcher.EpisodeBuffer or None, not {buffer!r}.")
        if (
            buffer is not None
            and (theirs := store_of(buffer).stitcher.settings.autoreset) != autoreset
        ):
            raise ValueError(
                f'The buffer has autoreset="{theirs}", but {why}, so its episodes would be cut '
                f'wrongly. Make the buffer with autoreset="{autoreset}".'
            )
        self.buffer, self._segments = buffer, 0
        self.restart(continues=False)

    def restart(self, *, continues: bool) -> None:
        """Notes that the lanes were replaced, and whether they continue the buffer's episodes."""
        self._continues, self._started, self._broken = continues, False, False

    def vouch_for_finals(self) -> None:
        """Turns off `check_final_obs`, since an episode really ended where the next begins."""
        if self.buffer is not None:
            store_of(self.buffer).stitcher.settings.check_final_obs = False

    @contextlib.contextmanager
    def segment(self) -> Iterator[None]:
        """Wraps collecting and adding one segment, and checks that it continues the last one."""
        refuse_tracing("collect")
        if self.buffer is not None:
            store_of(self.buffer).owner.refuse_fork("collect")
        if self._broken:
            raise RuntimeError(
                "The last collect() failed, so steps may be missing from the running episodes. "
                "Call reset() to close them and start new ones."
            )
        if self.buffer is not None:
            if not self._started:
                # A buffer that a collector has added to is not one that was just resumed.
                if not self._continues or self.buffer in _HOLDERS:
                    self.buffer.truncate()
                _HOLDERS[self.buffer] = weakref.ref(self)
            elif _HOLDERS[self.buffer]() is not self or self._count() != self._segments:
                raise RuntimeError(
                    "Another collector, or an add of your own, has added to this buffer since, and "
                    "the running episodes are its own. Call reset() to take over, or give each "
                    "its own buffer."
                )
        self._started = self._broken = True
        yield
        self._broken, self._segments = False, self._count()

    def _count(self) -> int:
        return 0 if self.buffer is None else store_of(self.buffer).segments

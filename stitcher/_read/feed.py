"""Where a sampler's stores come from."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from stitcher._view import View


class Source(NamedTuple):
    """A store at one moment.

    Attributes:
        name: It changes when the store's rows do, other than by growing and eviction.
        first_lane: The number that batches give its lane 0.
    """

    view: View
    name: object = None
    first_lane: int = 0


class Feed:
    """Stores that never change. A buffer's writer and a `Sampler`'s folders are feeds that do."""

    def __init__(self, sources: Sequence[Source] = ()) -> None:
        self._sources = sources

    @property
    def stopped(self) -> bool:
        """Whether iterators over it should end."""
        return False

    def sources(self) -> Sequence[Source]:
        return self._sources

    def check(self) -> None:
        """Called before each batch. It may look for news, and raises if the feed has failed."""

    def wait_for(self, condition: Callable[[], bool], timeout: float | None, what: str) -> None:
        """Returns when the condition holds or the feed has stopped, or raises `TimeoutError`."""

    def overtaken(self) -> contextlib.AbstractContextManager[Mapping[object, int]]:
        """The context in which to draw again, after a writer has deleted a file under a draw.

        It gives, by the names of some stores, a time before which that draw should read nothing.
        """
        return contextlib.nullcontext({})

    def why_empty(self) -> str:
        """What to tell a user while there is no source."""
        return "No step has been stored yet."

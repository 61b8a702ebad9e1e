"""A cache of what readers have computed about a store, which they extend as the store grows."""

from collections.abc import Hashable
from typing import Any


class Memo(dict[Hashable, Any]):
    """A cache shared by successive snapshots, or by successive indexes, of one store.

    It stays empty until a reader needs something, and its bytes do not count as stored. It has no
    lock: readers replace values, and never modify them. So a value must say how much of the store
    it covers, which may be more or less than the next reader sees. Threads that race only repeat
    some work.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return Memo, ()

"""Where readers keep what they have worked out about a store, to go on from there when it grows."""

from collections.abc import Hashable
from typing import Any


class Memo(dict[Hashable, Any]):
    """Shared by successive snapshots, or by successive indexes, of one store.

    It stays empty until a reader needs something, and its bytes do not count as stored. It has no
    lock: a reader takes a value, and puts a whole new one in its place. So a value must say how
    much of the store it covers, which may be more or less than the next reader sees. Threads that
    race only repeat some work.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return Memo, ()

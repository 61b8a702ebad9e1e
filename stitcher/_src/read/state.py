"""`ReaderState`: what a checkpoint saves of any reader."""

import itertools
import threading
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from stitcher._src.base.random_stream import Purpose, RandomStream, check_seed
from stitcher._src.read.request import Request
from stitcher_storage.commit import checksum

_MOST_LEFT = 64  # A checkpoint keeps this many of the newest bookmarks whose iterators are gone.
_KINDS = {
    None: "an EpisodeBuffer",
    Purpose.BATCHES.name: "a Sampler of stores or episodes",
    Purpose.OTHER_GOALS.name: "a Sampler of a buffer",
    Purpose.MIXTURE.name: "a Mixture",
}


class Position(NamedTuple):
    """An iterator's request, and its stream's seed and count after the last batch handed out."""

    request: str
    seed: int
    draws: int


class ReaderState:
    """A reader's random stream, and a cursor for each of its iterators. It is thread-safe.

    A checkpoint leaves a *bookmark* at each cursor, until the cursor moves. A new iterator with the
    same request takes the bookmark over. So a run that continues and a run that resumes draw the
    same batches, whether they keep an iterator or make a new one.

    Attributes:
        pools: For each member and form, the data-dependent shapes of its latest pool. They go into
            the template for a saved pool.
        had_old_pool: Whether it was resumed from a token whose pool had another format.
    """

    def __init__(self, random: RandomStream) -> None:
        self.random, self.pools, self.had_old_pool = random, dict[str, Any](), False
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._open: weakref.WeakValueDictionary[int, Cursor] = weakref.WeakValueDictionary()
        self._bookmarks: dict[int, Position] = {}

    def __reduce__(self) -> tuple[type, tuple[RandomStream]]:
        return ReaderState, (self.random,)

    @classmethod
    def start(cls, seed: int | None, purpose: Purpose, token: Mapping[str, Any] | None) -> Self:
        """Returns the state of a new reader, or of one that resumes from a `token`."""
        seed = check_seed(seed)
        if token is None:
            return cls(RandomStream(seed, purpose))
        check_token(token, purpose)
        same_seed = seed in (None, token["seed"])
        start = (token["seed"], purpose, token["draws"]) if same_seed else (seed, purpose, 0)
        state = cls(RandomStream(*start))
        state.restore(token, same_seed=same_seed)
        return state

    def token(self) -> dict[str, Any]:
        """Returns the whole state, for `start`. A buffer's token stores its stream separately."""
        random, token = self.random, self.save()
        token |= {"reader": random.purpose.name, "seed": random.seed, "draws": random.count}
        return token | {"crc32": checksum(token)}

    def save(self) -> dict[str, Any]:
        """Bookmarks each cursor, makes it restart from there, and returns the state as JSON."""
        with self._lock:
            in_use = {n: cursor for n, cursor in self._open.items() if cursor.is_in_use}
            for number in sorted(self._bookmarks.keys() - in_use.keys())[:-_MOST_LEFT]:
                del self._bookmarks[number]
            for number, cursor in in_use.items():
                self._bookmarks[number], cursor.must_start_over = cursor.position, True
            bookmarks = [position._asdict() for _, position in sorted(self._bookmarks.items())]
        return {"batches": bookmarks} | ({"pools": dict(self.pools)} if self.pools else {})

    def restore(self, saved: Mapping[str, Any], *, same_seed: bool) -> None:
        """Restores what `save` returned. With a different seed, the bookmarks are dropped."""
        self.pools, self.had_old_pool = dict(saved.get("pools", {})), bool(saved.get("ahead"))
        positions = saved.get("batches", ()) if same_seed else ()
        self._bookmarks = {next(self._numbers): Position(**position) for position in positions}

    def open(self, request: Request) -> "Cursor":
        """A cursor at the oldest bookmark for this request, or else on a new stream."""
        description = request.describe()
        with self._lock:
            position = self._take_bookmark(description) or self._split(description)
            cursor = Cursor(next(self._numbers), position)
            self._open[cursor.number] = cursor
            return cursor

    def new_stream(self, cursor: "Cursor") -> RandomStream | None:
        """Returns a new stream if the iterator must restart and drop its prefetched batches."""
        with self._lock:
            if not cursor.must_start_over:
                return None
            if cursor.is_taken_over:
                cursor.position = self._split(cursor.position.request)
            cursor.must_start_over = cursor.is_taken_over = False
            return RandomStream(cursor.position.seed, Purpose.ITERATOR, cursor.position.draws)

    def move(self, cursor: "Cursor", draws: int) -> None:
        """Notes that a batch was handed out."""
        with self._lock:
            cursor.position = cursor.position._replace(draws=draws)
            self._bookmarks.pop(cursor.number, None)

    def _take_bookmark(self, request: str) -> Position | None:
        for number, position in sorted(self._bookmarks.items()):
            if position.request == request:
                if cursor := self._open.get(number):
                    cursor.must_start_over = cursor.is_taken_over = True
                return self._bookmarks.pop(number)
        return None

    def _split(self, request: str) -> Position:
        return Position(request, self.random.split().seed, 0)


class Cursor:
    """One iterator's position. The iterator sets `is_closed`, and `ReaderState` sets the rest."""

    def __init__(self, number: int, position: Position) -> None:
        self.number, self.position = number, position
        self.must_start_over = True
        self.is_taken_over = self.is_closed = False

    @property
    def is_in_use(self) -> bool:
        return not (self.is_taken_over or self.is_closed)


def check_token(token: Any, purpose: Purpose | None) -> None:
    """Raises for a damaged token, or one of another kind of reader. A buffer has no `purpose`."""
    try:
        intact = token["crc32"] == checksum({k: v for k, v in token.items() if k != "crc32"})
    except (TypeError, LookupError):
        intact = False
    if not intact:
        raise ValueError(
            "resume must be a token from checkpoint(), unchanged. Save the token with json.dump, "
            "and load it with json.load."
        )
    if (given := token.get("reader")) != (wanted := None if purpose is None else purpose.name):
        raise ValueError(
            f"This token is from {_KINDS[given]}, so it cannot resume {_KINDS[wanted]}. Give each "
            "the token from its own checkpoint()."
        )

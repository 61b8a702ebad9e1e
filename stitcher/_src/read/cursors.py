"""Where the iterators of `batches` stand in their random streams, for checkpoints."""

import itertools
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from stitcher._src.base.random_stream import Purpose, RandomStream
from stitcher._src.read.request import Request

_MOST_LEFT = 64  # Of the bookmarks whose iterators are gone, a checkpoint keeps the newest.


class Position(NamedTuple):
    """An iterator's request, and its stream's seed and count after the last batch handed out."""

    request: str
    seed: int
    draws: int


class Cursors:
    """The cursors of one engine's iterators. It is thread-safe, and never waits for a consumer.

    A checkpoint leaves a *bookmark* at each cursor, until that moves. A new iterator with the same
    request takes a bookmark over. So a program that goes on and one that resumes draw the same,
    whether they keep an iterator or make a new one.
    """

    def __init__(self, random: RandomStream) -> None:
        self._random, self._lock, self._numbers = random, threading.Lock(), itertools.count()
        self._open: weakref.WeakValueDictionary[int, Cursor] = weakref.WeakValueDictionary()
        self._bookmarks: dict[int, Position] = {}

    def __reduce__(self) -> tuple[type, tuple[RandomStream]]:
        return Cursors, (self._random,)

    def open(self, request: Request) -> "Cursor":
        """A cursor at the oldest bookmark for this request, or else on a new stream."""
        description = request.describe()
        with self._lock:
            position = self._take_bookmark(description) or self._split(description)
            cursor = Cursor(next(self._numbers), position)
            self._open[cursor.number] = cursor
            return cursor

    def new_stream(self, cursor: "Cursor") -> RandomStream | None:
        """The stream with which an iterator must start over, dropping what it drew ahead."""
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

    def save(self) -> list[dict[str, Any]]:
        """Leaves a bookmark at each cursor, has it start over from there, and gives all as JSON."""
        with self._lock:
            in_use = {n: cursor for n, cursor in self._open.items() if cursor.is_in_use}
            for number in sorted(self._bookmarks.keys() - in_use.keys())[:-_MOST_LEFT]:
                del self._bookmarks[number]
            for number, cursor in in_use.items():
                self._bookmarks[number], cursor.must_start_over = cursor.position, True
            return [position._asdict() for _, position in sorted(self._bookmarks.items())]

    def restore(self, saved: Iterable[Mapping[str, Any]]) -> None:
        with self._lock:
            self._bookmarks = {next(self._numbers): Position(**position) for position in saved}

    def _take_bookmark(self, request: str) -> Position | None:
        for number, position in sorted(self._bookmarks.items()):
            if position.request == request:
                if cursor := self._open.get(number):
                    cursor.must_start_over = cursor.is_taken_over = True
                return self._bookmarks.pop(number)
        return None

    def _split(self, request: str) -> Position:
        return Position(request, self._random.split().seed, 0)


class Cursor:
    """One iterator's position. The iterator sets `is_closed`, and `Cursors` sets the rest."""

    def __init__(self, number: int, position: Position) -> None:
        self.number, self.position = number, position
        self.must_start_over = True
        self.is_taken_over = self.is_closed = False

    @property
    def is_in_use(self) -> bool:
        return not (self.is_taken_over or self.is_closed)

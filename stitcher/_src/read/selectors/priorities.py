"""All that a `PrioritizedSelector` knows of one store, as plain values and as records of a log.

A log is one whole record, then records of the cells that changed since the one before.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from stitcher._src.base.arrays import HostArray, Ints, Mask, NamedArrays
from stitcher._src.base.window import Start


class Tails(NamedTuple):
    """Where the newest rows of uneven lanes were: `Strips.tails_position`, and their times."""

    position: int
    start: Ints
    stop: Ints


class Table(NamedTuple):
    """The weights of one kind of first row.

    Attributes:
        weights: `float32`, with a cell for each time and lane.
        base: The time of cell 0.
        oldest_step: The cells before this time weigh 0.
        next_id, next_time: How far it has caught up: in finished episodes, and in each lane's time.
        changed: The cells that were set since it was saved, or `None` if it never was.
        tails: With uneven lanes, a row's cell is its position, and so are `base` and
            `oldest_step`. Rows in a tail have yet to move.
    """

    weights: HostArray
    base: int
    oldest_step: int
    next_id: int
    next_time: Ints
    changed: Mask | None = None
    tails: Tails | None = None

    @property
    def bounds(self) -> list[int]:
        return [len(self.weights), self.base, self.oldest_step, self.next_id]


class Priorities(NamedTuple):
    """A selector's settings, the highest weight that it has seen, and its tables."""

    exponent: float
    unfinished: bool
    highest: float
    tables: dict[Start, Table]

    @property
    def cells(self) -> int:
        return sum(len(table.weights) for table in self.tables.values())

    @property
    def nbytes(self) -> int:
        return sum(table.weights.nbytes for table in self.tables.values())

    def count_changed(self) -> int:
        return sum(
            len(table.weights) if table.changed is None else int(np.count_nonzero(table.changed))
            for table in self.tables.values()
        )

    def progress(self) -> tuple[object, ...]:
        """Returns the state other than the weights, to detect changes since the last save."""
        tables = self.tables.values()
        tails = [np.hstack(x.tails).tobytes() for x in tables if x.tails]
        return self.highest, [(*x.bounds, x.next_time.tobytes()) for x in tables], tails

    def to_record(self, *, whole: bool) -> NamedArrays:
        """Returns a log record of all weights, or the changed ones. It shares their memory."""
        record = {
            "exponent": np.array(self.exponent),
            "unfinished": np.array(self.unfinished),
            "highest": np.array(self.highest),
            "starts": np.array(list(self.tables)),
        }
        for start, table in self.tables.items():
            record[f"{start}/bounds"] = np.array(table.bounds, np.int64)
            record[f"{start}/next_time"] = table.next_time
            if table.tails:
                record[f"{start}/tails"] = np.hstack(table.tails)
            if whole or table.changed is None:
                record[f"{start}/weights"] = table.weights
            else:
                cells = np.flatnonzero(table.changed)
                gaps = np.diff(cells, prepend=0)
                record[f"{start}/gaps"] = gaps.astype(np.min_scalar_type(gaps.max(initial=0)))
                record[f"{start}/weights"] = table.weights[cells]
        return record


def replay(records: Iterable[NamedArrays]) -> Priorities | None:
    """The priorities as of a log's last record, if it has any."""
    priorities: Priorities | None = None
    for record in records:
        before = priorities.tables if priorities else {}
        priorities = Priorities(
            float(record["exponent"]),
            bool(record["unfinished"]),
            float(record["highest"]),
            {x: _next_table(record, x, before.get(x)) for x in record["starts"].tolist()},
        )
    return priorities


def _next_table(record: NamedArrays, start: Start, before: Table | None) -> Table:
    """The table after a record. It may reuse the memory of the one `before`."""
    size, base, oldest_step, next_id = record[f"{start}/bounds"].tolist()
    weights, next_time = record[f"{start}/weights"], record[f"{start}/next_time"]
    tails = None
    if (found := record.get(f"{start}/tails")) is not None:
        tails = Tails(int(found[0]), *found[1:].reshape(2, -1))
    if (gaps := record.get(f"{start}/gaps")) is not None:
        assert before is not None
        new, weights, lanes = weights, before.weights, 1 if tails else len(next_time)
        if (base, size) != (before.base, len(weights)):
            kept = weights[(base - before.base) * lanes :][:size]
            weights = np.pad(kept, (0, size - len(kept)))
        weights[max(before.oldest_step - base, 0) * lanes : (oldest_step - base) * lanes] = 0
        weights[np.cumsum(gaps, dtype=np.int64)] = new
    return Table(weights, base, oldest_step, next_id, next_time, tails=tails)

"""The commit record: the one document that says which rows and files of a store are valid."""

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from stitcher_storage.layout import MAX_ROWS, Layout
from stitcher_storage.stamp import NOBODY

FORMAT_VERSION = 3
NAMESPACE = "episode_stitcher"
UNSTAMPED_ONLY: Mapping[str, int] = {NOBODY: MAX_ROWS}  # In format 1, no file has a stamp.

_ARRAY_NAME = re.compile(r"([a-z]+/)?[a-z][\w.~-]*", re.ASCII)


class NewerFormat(ValueError):
    """The store was written by a later release."""


class InvalidCommit(ValueError):
    """The record passes its checksum, but its content is invalid: it was written wrongly."""


class Extent(NamedTuple):
    """An array's layout and its valid rows.

    Attributes:
        trusted: For each writer whose files may be read, the row at which to stop reading them,
            because another writer has continued the array from there.
    """

    layout: Layout
    start: int
    stop: int
    trusted: Mapping[str, int] = UNSTAMPED_ONLY


class Mark(NamedTuple):
    """Names one commit: the writer that made it, its generation, and where its arrays ended."""

    writer: str
    generation: int
    stops: Mapping[str, int]


class Checkpoint(NamedTuple):
    """An earlier commit, whose `rows` of each array are protected from deletion."""

    generation: int
    rows: Mapping[str, range]


@dataclass(frozen=True)
class Commit:
    """A consistent state of a store.

    Attributes:
        history: For each of the store's writers, oldest first, its random name and its last
            generation that was not rolled back. A rollback shortens the list, which is how stale
            readers and checkpoints are detected. Generations ascend through it.
        attributes: Whatever JSON the store's user wants published in the same step.
        checkpoints: The checkpoints that are kept, oldest first.
    """

    history: tuple[tuple[str, int], ...] = ()
    arrays: Mapping[str, Extent] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    checkpoints: tuple[Checkpoint, ...] = ()

    @property
    def mark(self) -> Mark:
        writer, generation = self.history[-1]
        return Mark(writer, generation, {name: e.stop for name, e in self.arrays.items()})

    def descends_from(self, mark: Mark) -> bool:
        """Whether this commit continues `mark`'s, so that the rows they share are the same."""
        return dict(self.history).get(mark.writer, -1) >= mark.generation

    def kept_rows(self, name: str) -> list[range]:
        """The rows of an array that each checkpoint keeps, if it keeps any."""
        return [rows for kept in self.checkpoints if (rows := kept.rows.get(name))]

    def kept_blocks(self, name: str) -> list[int]:
        """The blocks of an array that are evicted, and that only checkpoints keep."""
        layout, start = self.arrays[name][:2]
        blocks = {i for rows in self.kept_rows(name) for i in layout.blocks(rows.start, rows.stop)}
        return sorted(block for block in blocks if block < start // layout.shard_rows)

    def holds(self, name: str, row: int) -> bool:
        """Whether a row that was once committed is still valid, or is kept for a checkpoint."""
        is_valid = name in self.arrays and row >= self.arrays[name].start
        return is_valid or any(row in rows for rows in self.kept_rows(name))

    def followed_by(
        self, writer: str, arrays: Mapping[str, Extent], attributes: Mapping[str, Any]
    ) -> Self:
        generation = self.history[-1][1] + 1 if self.history else 0
        history = tuple((dict(self.history) | {writer: generation}).items())
        return replace(self, history=history, arrays=arrays, attributes=attributes)

    def as_checkpoint(self) -> Self:
        """Returns this commit with itself added as its newest checkpoint."""
        rows = {name: range(extent.start, extent.stop) for name, extent in self.arrays.items()}
        return replace(self, checkpoints=(*self.checkpoints, Checkpoint(self.history[-1][1], rows)))

    def keeping(self, count: int) -> Self:
        """This commit with no more than the newest `count` checkpoints."""
        return replace(self, checkpoints=self.checkpoints[-count:] if count else ())

    def rolled_back(self, mark: Mark) -> Self:
        """Returns this commit rolled back to `mark`, which becomes its newest checkpoint.

        Evicted rows come back if that checkpoint was kept. If not, a later one may have some.
        """
        writers = [writer for writer, _ in self.history]
        history = (*self.history[: writers.index(mark.writer)], (mark.writer, mark.generation))
        earlier = tuple(x for x in self.checkpoints if x.generation < mark.generation)
        nearest, arrays = self.as_checkpoint().checkpoints[len(earlier)], {}
        for name, extent in self.arrays.items():
            start, stop = nearest.rows.get(name, range(0)).start, mark.stops.get(name, 0)
            arrays[name] = extent._replace(start=min(start, stop), stop=stop)
        return replace(self, history=history, arrays=arrays, checkpoints=earlier).as_checkpoint()

    def to_file(self) -> bytes:
        """The `zarr.json` of the root group."""
        arrays = {
            name: {"start": start, "stop": stop, "layout": layout.to_json(), "trusted": trusted}
            for name, (layout, start, stop, trusted) in self.arrays.items()
        }
        checkpoints = [
            {"generation": generation, "rows": {k: [x.start, x.stop] for k, x in rows.items()}}
            for generation, rows in self.checkpoints
        ]
        record = {
            "history": self.history,
            "arrays": arrays,
            "attributes": self.attributes,
            "checkpoints": checkpoints,
        }
        sealed = {"format": FORMAT_VERSION, "crc32": checksum(record), "commit": record}
        return group_file({NAMESPACE: sealed})

    @classmethod
    def from_file(cls, file: bytes) -> Self | None:
        """Parses a root `zarr.json`. Returns `None` for one that some other program wrote.

        Raises:
            NewerFormat: This release cannot read it.
            InvalidCommit: It was written wrongly.
            ValueError: It is damaged.
        """
        malformed = (AttributeError, KeyError, RecursionError, TypeError)
        try:
            sealed = json.loads(file).get("attributes", {}).get(NAMESPACE)
            if sealed is None and b'"commit"' not in file:
                return None
            if sealed["format"] > FORMAT_VERSION:
                raise NewerFormat(
                    f"has format version {sealed['format']}, and this release reads up to "
                    f"version {FORMAT_VERSION}. Upgrade episode-stitcher"
                )
            if sealed["crc32"] != checksum(sealed["commit"]) or sealed["format"] < 1:
                raise ValueError("its checksum does not match")
        except malformed as error:
            raise ValueError(f"it is not a commit record ({error!r})") from error
        try:
            return cls._from_json(sealed["commit"])
        except (*malformed, ValueError) as error:
            raise InvalidCommit(f"it is not a valid commit record ({error!r})") from error

    @classmethod
    def _from_json(cls, record: dict[str, Any]) -> Self:
        history = tuple((str(writer), int(last)) for writer, last in record["history"])
        if not history:
            raise ValueError("it names no writer")
        arrays = {name: _extent(name, entry) for name, entry in record["arrays"].items()}
        checkpoints = tuple(
            Checkpoint(int(kept["generation"]), {k: _rows(k, *x) for k, x in kept["rows"].items()})
            for kept in record.get("checkpoints", ())
        )
        return cls(history, arrays, dict(record["attributes"]), checkpoints)


def checksum(value: Any) -> int:
    """The CRC-32 of a JSON value, whatever the order of its keys."""
    return zlib.crc32(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def group_file(attributes: Mapping[str, Any]) -> bytes:
    """The `zarr.json` of a group."""
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}).encode()


def _extent(name: str, entry: dict[str, Any]) -> Extent:
    if not _ARRAY_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of an array")
    rows = _rows(name, entry["start"], entry["stop"])
    trusted = {k: _rows(name, 0, x).stop for k, x in entry.get("trusted", UNSTAMPED_ONLY).items()}
    return Extent(Layout.from_json(entry["layout"]), rows.start, rows.stop, trusted)


def _rows(name: str, start: object, stop: object) -> range:
    if not (type(start) is int and type(stop) is int and 0 <= start <= stop <= MAX_ROWS):
        raise ValueError(f"{name} claims the rows {start!r}:{stop!r}")
    return range(start, stop)

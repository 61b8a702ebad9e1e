"""What the `meta` folder of a LeRobot data set says: its episodes, and the files that hold them."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from stitcher.datasets._columns import parsing
from stitcher.datasets._lerobot_parquet import absence, opened
from stitcher.datasets._lerobot_video import Clip

INFO = "meta/info.json"
_LISTED = re.compile(r"episode_index|length|videos/.*")


class Meta:
    """Version 2 has files for each episode. Version 3 puts many episodes in each file.

    Attributes:
        cameras: The features that are in videos, as info.json describes them.
        lengths: The rows of each episode, by its number.
    """

    def __init__(self, root: Path) -> None:
        self.root, text = root, _text(root / INFO)
        with parsing(root / INFO):
            self._info = json.loads(text)
            version = self._info.get("codebase_version")
        if not (known := re.fullmatch(r"v?([23])(\.\d+)*", str(version))):
            raise unread_version(root, version)
        self._is_v2 = known[1] == "2"
        self._episodes = {}
        for file, episode in self._listed():
            with parsing(file):
                if int(episode["length"]):
                    self._episodes[int(episode["episode_index"])] = episode
        self.lengths = {number: int(x["length"]) for number, x in self._episodes.items()}
        with parsing(root / INFO):
            features = self._info["features"].items()
            self.cameras = {name: x for name, x in features if x["dtype"] == "video"}

    def check_complete(self, found: Mapping[int, int]) -> None:
        """Refuses a data set of which some episodes have no rows."""
        count = max(len(self.lengths), 0 if self._is_v2 else self._info.get("total_episodes", 0))
        if len(found) < count:
            raise ValueError(
                f"{self.root} has the rows of {len(found):,} of its {count:,} episodes. Download "
                f"the rest. To read only those that are there, give {self.root / 'data'}."
            )

    def data_files(self) -> list[Path]:
        """The Parquet files that are there, found as LeRobot finds them."""
        if not self._is_v2:
            return sorted(self.root.glob("data/*/*.parquet"))
        files = (self._file("data_path", number) for number in sorted(self.lengths))
        return [file for file in dict.fromkeys(files) if file.exists()]

    def check_rows(self, number: int, rows: int, file: Path) -> None:
        """Refuses rows that may not be those of the episode's videos."""
        listed = self.lengths.get(number, 0)
        if rows != listed or (self._is_v2 and file != self._file("data_path", number)):
            says = f"gives it {listed:,}" if rows != listed else "puts it in another file"
            raise ValueError(
                f"{file} has {rows:,} rows of episode {number}, but {self.root / 'meta'} {says}. "
                "Download both again, from one revision of the data set."
            )

    def has(self, cameras: Iterable[str], number: int) -> bool:
        """Whether an episode's videos have been downloaded."""
        return not any(absence(self.clip(name, number).file) for name in cameras)

    def clip(self, name: str, number: int) -> Clip:
        rows = self.lengths[number]
        if self._is_v2:
            return Clip(number, rows, self._file("video_path", number, video_key=name), 0, math.inf)
        keys = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
        with parsing(f"Where episode {number} has {name}, in {self.root / 'meta/episodes'},"):
            chunk, file, start, stop = (self._episodes[number][f"videos/{name}/{x}"] for x in keys)
            place = {"chunk_index": int(chunk), "file_index": int(file), "video_key": name}
            return Clip(number, rows, self._file("video_path", number, **place), +start, +stop)

    def _file(self, template: str, number: int, **more: object) -> Path:
        with parsing(f"{template} in {self.root / INFO}"):
            chunk = number // (self._info.get("chunks_size") or 1000)
            name = self._info[template].format(episode_index=number, episode_chunk=chunk, **more)
        return self.root / str(name)

    def _listed(self) -> Iterator[tuple[Path, Any]]:
        if self._is_v2:
            lines = _text(file := self.root / "meta/episodes.jsonl").split(b"\n")
            with parsing(file):
                yield from ((file, json.loads(line)) for line in lines if line.strip())
            return
        for file in sorted(self.root.glob("meta/episodes/*/*.parquet")):
            with opened(file) as table, parsing(file):
                names = list(filter(_LISTED.fullmatch, table.schema_arrow.names))
                yield from ((file, x) for x in table.read(names, use_threads=False).to_pylist())


def unread_version(root: Path, version: object) -> ValueError:
    return ValueError(
        f"{root} looks like a LeRobot data set, but its codebase_version is {version}, and only "
        "versions 2 and 3 are read. Download such a revision, or convert it with LeRobot."
    )


def _text(file: Path) -> bytes:
    if problem := absence(file):
        raise ValueError(f"{problem}.")
    return file.read_bytes()

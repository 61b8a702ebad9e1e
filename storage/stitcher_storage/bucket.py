"""A store's folder in object storage, through any of TensorStore's key-value drivers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

from stitcher_storage.commit import Commit
from stitcher_storage.errors import StoreLocked
from stitcher_storage.failures import finish
from stitcher_storage.folder import CACHE, METADATA, Folder, Url
from stitcher_storage.shard import file_size, index_bytes

if TYPE_CHECKING:
    import tensorstore as ts
else:
    from stitcher_storage import lazy_tensorstore as ts

# TensorStore's own default is to keep trying for a quarter of an hour.
_RETRIES = {"max_retries": 7, "initial_delay": "0.5s", "max_delay": "16s"}
_READS = 256  # At once.


class Bucket(Folder):
    """A bucket has no lock. A second writer takes over, and the first stops at its next write."""

    def __init__(self, spec: Mapping[str, Any]) -> None:
        prefix = spec.get("path", "").strip("/")
        self._spec = {**spec, "path": prefix and f"{prefix}/"}
        self.path = Url(f"{spec['driver']}://{spec.get('bucket', '')}/{prefix}".rstrip("/"))
        self._generation: bytes | None = None  # Of the commit that this writer last saw.
        self._last_read: tuple[bytes | None, bytes | None] = (None, None)

    @cached_property
    def context(self) -> ts.Context:
        return ts.Context(
            {**CACHE, "s3_request_retries": _RETRIES, "gcs_request_retries": _RETRIES}
        )

    def read(self, key: str) -> bytes | None:
        return self._read_commit()[1] if key == METADATA else self._read(key)[1]

    def exists(self, key: str) -> bool:
        return self.read(key) is not None

    def claim(self) -> Commit | None:
        self._generation = self._read_commit()[0]
        return self._commit_or_empty()

    def release(self) -> None:
        self._generation = None

    def make_folders(self, names: Iterable[str]) -> None:
        """In a bucket, a folder is only a prefix of keys."""

    def write(self, files: Mapping[str, bytes]) -> None:
        if METADATA in files:
            write = self.kvstore.write(METADATA, files[METADATA], if_equal=self._generation)
            self._generation = finish(write, self.path / METADATA).generation
            if not self._generation:  # Refused, or repeated after its answer was lost.
                self._generation, file = self._read_commit()
                self._check_ours(file == files[METADATA])
        if others := {key: file for key, file in files.items() if key != METADATA}:
            self._check_ours(self._read_commit()[0] == self._generation)
            super().write(others)

    def delete(self, keys: Iterable[str]) -> None:
        for key, deletion in [(key, self.kvstore.write(key, None)) for key in keys]:
            finish(deletion, self.path / key)

    def names(self, folder: str) -> list[str]:
        listing = (self.kvstore / (folder and f"{folder}/")).list()
        return [key.decode() for key in finish(listing, self.path / folder)]

    def shard_sizes(self, keys: Iterable[str], chunks: int) -> list[int]:
        """A listing has no sizes, so they are worked out from each shard's index."""
        index, sizes = slice(-index_bytes(chunks), None), []
        todo = iter(keys)
        while reads := {k: self.kvstore.read(k, byte_range=index) for k in islice(todo, _READS)}:
            sizes += [file_size(finish(read, self.path / k).value) for k, read in reads.items()]
        return sizes

    def _open(self) -> ts.KvStore:
        kvstore: ts.KvStore = finish(ts.KvStore.open(self._spec, context=self.context), self.path)
        return kvstore

    def _children(self) -> list[Self]:
        names = [key.rpartition("/")[0] for key in self.names("") if key.endswith(f"/{METADATA}")]
        specs = [{**self._spec, "path": self._spec["path"] + n} for n in names if "/" not in n]
        return list(map(type(self), specs))

    def _read(self, key: str, **conditions: Any) -> tuple[bytes, bytes | None]:
        result = finish(self.kvstore.read(key, **conditions), self.path / key)
        return result.stamp.generation, result.value if result.state == "value" else None

    def _read_commit(self) -> tuple[bytes | None, bytes | None]:
        """Readers ask after each read, so the record is downloaded only if it has changed."""
        last = self._last_read
        generation, file = self._read(METADATA, if_not_equal=last[0])
        self._last_read = last = last if generation == last[0] else (generation, file)
        return last

    def _check_ours(self, ours: bool) -> None:
        if not ours:
            raise StoreLocked(
                f"Another buffer has taken over {self.path}, so this one has stopped. A store has "
                "one writer."
            )

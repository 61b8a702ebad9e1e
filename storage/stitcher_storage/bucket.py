"""A store's folder in object storage, through any of TensorStore's key-value drivers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import islice
from typing import Any, Self

from stitcher_storage import patience
from stitcher_storage.commit import Commit
from stitcher_storage.errors import StoreLocked
from stitcher_storage.failures import as_os_errors
from stitcher_storage.folder import COPY, METADATA, Folder, Url, is_litter
from stitcher_storage.lazy_tensorstore import ts
from stitcher_storage.patience import Deadline
from stitcher_storage.shard import file_size, index_bytes

_AT_ONCE = 256  # Requests that are made together, and share a deadline.


class Bucket(Folder):
    """A folder in a bucket. It has no lock: a new writer takes over, and the old one then fails."""

    _listed: Mapping[str, Self] = {}  # The subfolders with a commit, as of the last listing.
    _just_listed = False

    def __init__(self, spec: Mapping[str, Any]) -> None:
        prefix = spec.get("path", "").strip("/")
        self._spec = {**spec, "path": prefix and f"{prefix}/"}
        self.path = Url(f"{spec['driver']}://{spec.get('bucket', '')}/{prefix}".rstrip("/"))
        self._generation: bytes | None = None  # Of the commit that this writer last saw.
        self._last_read: tuple[bytes | None, bytes | None] = (None, None)

    def is_root(self) -> bool:
        """Like `Folder.is_root`. If true, the next call of `stores` reuses its listing."""
        self._just_listed = False
        self._just_listed = super().is_root()
        return self._just_listed

    def finish(self, request: ts.Future[Any], key: str, nbytes: int | None = 0) -> Any:
        if nbytes is None:
            return self._finish_long(request, key, lambda x: x.read(key, byte_range=slice(0, 1)))
        return self._finish({key: request}, Deadline(self._patience, nbytes), ranged=True)[0]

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
        """Writes the commit first. Other files are written only if the store is still ours."""
        if METADATA in files:
            self._write_commit(files[METADATA])
        elif files:
            self._check_ours()
        others = [key for key in files if key != METADATA]
        self._each(others, lambda k: self.kvstore.write(k, files[k]), lambda k: len(files[k]))

    def delete(self, keys: Iterable[str]) -> None:
        if keys := list(keys):
            self._check_ours()
            self._each(keys, lambda key: self.kvstore.write(key, None))

    def names(self, folder: str) -> list[str]:
        with as_os_errors(self.path / folder):
            listing = (self.kvstore / (folder and f"{folder}/")).list()
        one_key = ts.KvStore.KeyRange(METADATA, f"{METADATA}\0")
        keys = self._finish_long(listing, folder, lambda kvstore: kvstore.list(one_key))
        names = (key.decode() for key in keys if key)  # An empty key only marks the folder.
        return [name for name in names if not any(map(is_litter, name.split("/")))]

    def shard_sizes(self, keys: Iterable[str], chunks: int) -> list[int]:
        """A listing has no sizes, so they are worked out from each shard's index."""
        nbytes, sizes = index_bytes(chunks), []
        index, todo = slice(-nbytes, None), iter(keys)
        while reads := {k: self.kvstore.read(k, byte_range=index) for k in islice(todo, _AT_ONCE)}:
            deadline = Deadline(self._patience, len(reads) * nbytes)
            sizes += [file_size(x.value) for x in self._finish(reads, deadline, ranged=True)]
        return sizes

    def _open(self) -> ts.KvStore:
        with as_os_errors(self.path):  # What the spec itself says overrides this context.
            opening = ts.KvStore.open(self._spec, context=ts.Context(patience.CONTEXT))
        kvstore: ts.KvStore = self._finish({"": opening}, Deadline(patience.SECONDS))[0]
        return kvstore

    def _children(self) -> list[Self]:
        """Takes a request for every 1,000 files: TensorStore cannot skip any keys in S3."""
        if not self._just_listed:
            paths = (key.partition("/") for key in self.names("") if key != COPY)
            names = {name for name, _, key in paths if name and key in (METADATA, COPY)}
            self._listed = {name: self._listed.get(name) or self._child(name) for name in names}
        self._just_listed = False
        return list(self._listed.values())

    def _child(self, name: str) -> Self:
        """A subfolder, which shares our credentials and limits."""
        child = type(self)({**self._spec, "path": self._spec["path"] + name})
        vars(child)["_kvstore"] = self.kvstore / f"{name}/"
        return child

    @cached_property
    def _patience(self) -> float:
        with as_os_errors(self.path):
            return patience.patience_for(self.kvstore)

    def _each(
        self,
        keys: Iterable[str],
        request: Callable[[str], ts.Future[Any]],
        nbytes: Callable[[str], int] = lambda _: 0,
    ) -> list[Any]:
        """Makes a request for each key, many at a time, and returns the results."""
        todo, results = iter(keys), []
        while batch := list(islice(todo, _AT_ONCE)):
            with as_os_errors(self.path):
                requests = {key: request(key) for key in batch}
            results += self._finish(requests, Deadline(self._patience, sum(map(nbytes, batch))))
        return results

    def _finish(
        self, requests: Mapping[str, ts.Future[Any]], deadline: Deadline, *, ranged: bool = False
    ) -> list[Any]:
        """Waits for the requests, and returns their results. On an error, it cancels the rest."""
        try:
            # Wait for all, so that no write is still under way when another's failure is raised.
            late = [key for key, request in requests.items() if not deadline.is_met_by(request)]
            results = []
            for key, request in requests.items():
                if key not in late:
                    with as_os_errors(self.path / key, ranged=ranged):
                        results.append(request.result())
            if late:
                raise TimeoutError(
                    f"{self.path / late[0]} cannot be reached: there was no answer in time. Check "
                    "the endpoint and the network, and try again. To wait longer, ask for more "
                    "retries in the TensorStore spec."
                )
            return results
        finally:
            for request in requests.values():
                request.cancel()

    def _finish_long(
        self, request: ts.Future[Any], key: str, short: Callable[[ts.KvStore], ts.Future[Any]]
    ) -> Any:
        """Waits for a request of unknown length for as long as `short` test requests succeed."""
        half = self._patience / 2
        try:
            while not Deadline(half).is_met_by(request):
                # Opened anew, so as not to queue behind the long one if requests are limited.
                self._finish({key: short(self._open())}, Deadline(half))
            return self._finish({key: request}, Deadline(0))[0]
        finally:
            request.cancel()

    def _read(self, key: str, unless: bytes | None = None) -> tuple[bytes, bytes | None]:
        """A file's generation, and its bytes if it exists and `unless` is not that generation."""
        (result,) = self._each([key], lambda key: self.kvstore.read(key, if_not_equal=unless))
        generation = result.stamp.generation
        if not generation:  # As for HTTP 412. It must not be mistaken for a missing file.
            raise OSError(
                f"{self.path / key} was withheld, for a condition that the request did not have. "
                "Check the endpoint, and any proxy before it."
            )
        return generation, result.value if result.state == "value" else None

    def _read_commit(self) -> tuple[bytes | None, bytes | None]:
        """Returns the commit's generation and bytes. It is downloaded only if it has changed."""
        last = self._last_read
        generation, file = self._read(METADATA, unless=last[0])
        self._last_read = last = last if generation == last[0] else (generation, file)
        return last

    def _write_commit(self, file: bytes) -> None:
        """Replaces the commit, if it is still the one that this writer last saw."""
        (stamp,) = self._each(
            [METADATA],
            lambda key: self.kvstore.write(key, file, if_equal=self._generation),
            lambda _: len(file),
        )
        generation = stamp.generation
        if not generation:  # Refused, or repeated after its answer was lost.
            generation, found = self._read_commit()
            if found != file:
                raise self._not_written(generation)
        self._generation = generation

    def _check_ours(self) -> None:
        if (generation := self._read_commit()[0]) != self._generation:
            raise self._not_written(generation)

    def _not_written(self, generation: bytes | None) -> OSError:
        """Returns the error for a refused write, given the commit's current generation."""
        if generation == self._generation:
            return OSError(
                f"{self.path / METADATA} has not changed, but the server refused to replace it on "
                "that condition. Check that the bucket exists and supports conditional writes."
            )
        return StoreLocked(
            f"Another buffer has taken over {self.path}, or it was removed, so this one has "
            "stopped. A store has one writer."
        )

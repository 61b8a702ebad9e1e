"""Reads a user's `path`: a local folder, or the URL or TensorStore spec of one in a bucket."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from stitcher_storage.bucket import Bucket
from stitcher_storage.directory import Directory
from stitcher_storage.folder import Folder
from stitcher_storage.lazy_tensorstore import ts

Location: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

_URL = re.compile(r"[a-z][\w+.-]+://", re.IGNORECASE)
_URL_WITH_ONE_SLASH = re.compile(r"(az|file|gcs|gcs_grpc|gs|https?|s3):/(?!/)", re.IGNORECASE)


def locate(location: Location) -> Folder:
    """A folder on disk, or a bucket for a URL or the JSON spec of a key-value store."""
    remote = dict(location) if isinstance(location, Mapping) else _url(location)
    if remote is None:
        assert not isinstance(location, Mapping)
        return Directory(location)
    try:
        spec = ts.KvStore.Spec(remote).to_json()
    except ValueError as error:
        raise ValueError(
            'Expected a URL such as "s3://bucket/run", or the spec of a TensorStore key-value '
            f"store: {str(error).partition(' [source')[0]}"
        ) from None
    if spec["driver"] == "memory":
        raise ValueError("Nobody could open that store again. For a buffer in RAM, use path=None.")
    return Directory(spec.get("path", ""), spec) if spec["driver"] == "file" else Bucket(spec)


def local_path(path: str | os.PathLike[str]) -> Path:
    """The path of something that cannot be written to a bucket."""
    if _url(path):
        raise ValueError(f"{path} is a URL. Write to a local path, and copy that.")
    return Path(path).expanduser()


def _url(path: str | os.PathLike[str]) -> str | None:
    """The URL that a path stands for, or `None` for a local one."""
    text = str(path)  # Not `os.fspath`, which turns epath's "gs://bucket" into "/gs/bucket".
    if _URL_WITH_ONE_SLASH.match(text):
        raise ValueError(
            f"{text} looks like a URL that has lost a slash, as in a pathlib.Path. Pass the URL as "
            "a string. For a local folder of that name, give its absolute path."
        )
    return text if _URL.match(text) else None

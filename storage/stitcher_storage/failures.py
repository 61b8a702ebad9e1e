"""Translates TensorStore's errors into ours. A failed request never counts as a damaged store."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

from stitcher_storage.errors import DamagedStore

_ERRORS = (ValueError, NotImplementedError)  # TensorStore raises every status as one of these.

# A pattern for TensorStore's message, our error, what happened, and the fix. The first match wins.
_KINDS: list[tuple[str, type[OSError], str, str]] = [
    (
        r"^(PERMISSION_DENIED|UNAUTHENTICATED)|\[http_response_code='(401|403|419|440)'"
        r"|(^|: )(ExpiredToken|InvalidToken|TokenRefreshRequired)|Failed to get credentials",
        PermissionError,
        "was refused",
        "Check that your credentials are set, have not expired, and allow this.",
    ),
    (
        r"^NOT_FOUND: NoSuchBucket|\[http_response_code='404'",
        FileNotFoundError,
        "is in a bucket that was not found",
        "Check the bucket's name and the endpoint, or create the bucket.",
    ),
    (
        r"^DEADLINE_EXCEEDED|\[curl_code='28'|\[http_response_code='(408|504)'",
        TimeoutError,
        "cannot be reached in time",
        "Check the endpoint and the network, and try again.",
    ),
    (
        r"^(ABORTED|UNAVAILABLE|RESOURCE_EXHAUSTED)|\[curl_code=",
        OSError,
        "cannot be reached",
        "Check the endpoint and the network, and try again.",
    ),
    (
        r"\[http_response_code=",
        OSError,
        "got an error from its server",
        "Check the endpoint, the region and the bucket's settings.",
    ),
]


class ShortFile(DamagedStore):
    """A file ends before the bytes that were asked of it, or is shorter than such a suffix."""


@contextlib.contextmanager
def as_os_errors(path: Path | str, *, ranged: bool = False) -> Iterator[None]:
    """A context for calls to TensorStore about `path`, in which each failure is an `OSError`.

    Args:
        ranged: Whether the calls may read byte ranges. Only then can it raise `ShortFile`.
    """
    try:
        yield
    except _ERRORS as error:
        if ranged and str(error).startswith("OUT_OF_RANGE"):
            raise ShortFile(f"{path} is cut short") from error
        raise _translate(error, path) from error


def _translate(error: Exception, path: Path | str) -> OSError:
    """The error of the system or the network that TensorStore has wrapped."""
    text = str(error)
    if code := re.search(r"\[os_error_code='(\w+)'\]", text):
        number = int(code[1]) if code[1].isdigit() else getattr(errno, code[1], errno.EIO)
        return OSError(number, os.strerror(number), str(path))
    for pattern, kind, what, fix in _KINDS:
        if re.search(pattern, text):
            return kind(f"{path} {what} ({_reason(text)}). {fix}")
    return OSError(f"A request for {path} failed ({_reason(text)}).")


def _reason(text: str) -> str:
    """TensorStore's message and the HTTP status, without its list of source lines and specs."""
    reason = re.split(r" \[\w[\w ]*=", text)[0].rstrip(".")
    status = re.search(r"\[http_response_code='(\d+)'", text)
    return f"HTTP {status[1]}, {reason}" if status else reason

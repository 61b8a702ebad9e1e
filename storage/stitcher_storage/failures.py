"""Turns what TensorStore raises into our own errors. A failed request is never damage."""

from __future__ import annotations

import errno
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stitcher_storage.errors import DamagedStore

if TYPE_CHECKING:
    import tensorstore as ts


class ShortFile(DamagedStore):
    """A file ends before the bytes that were asked of it."""


def finish(future: ts.Future[Any], path: Path | str) -> Any:
    """The result of an operation on a file. If it fails, the error is an `OSError`."""
    try:
        return future.result()
    except ValueError as error:
        if str(error).startswith("OUT_OF_RANGE"):
            raise ShortFile(f"{path} is cut short") from error
        raise os_error(error, path) or OSError(f"{path}: {_reason(error)}") from error


def os_error(error: object, path: Path | str) -> OSError | None:
    """The error of the system or the network that TensorStore has wrapped in a `ValueError`."""
    code = re.search(r"\[os_error_code='(\w+)'\]", str(error))
    if code is None:
        unreachable = re.match(
            "ABORTED|DEADLINE|PERMISSION|UNAUTHENTICATED|UNAVAILABLE", str(error)
        )
        return OSError(f"{path} cannot be reached: {_reason(error)}") if unreachable else None
    number = int(code[1]) if code[1].isdigit() else getattr(errno, code[1], errno.EIO)
    return OSError(number, os.strerror(number), str(path))


def _reason(error: object) -> str:
    """TensorStore's message, without its list of source lines and specs."""
    return re.split(r" \[\w[\w ]*=", str(error))[0]

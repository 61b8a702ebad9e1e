"""How long a bucket may take to answer.

TensorStore has no deadline. It gives a silent endpoint a minute for each of its tries.
"""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from typing import Any

from stitcher_storage.lazy_tensorstore import ts

SECONDS = 60.0  # The time to wait for an answer, with our default retries.
SLOW_LINK = 2**18  # Bytes a second. What is sent or fetched adds its time at this rate.

# These pause for about 50 s in all. TensorStore's own default is a quarter of an hour.
_RETRIES: dict[str, Any] = {"max_retries": 7, "initial_delay": "0.5s", "max_delay": "16s"}
CONTEXT = {f"{driver}_request_retries": _RETRIES for driver in ("gcs", "http", "s3")}

_UNITS = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}


class Deadline:
    """The time by which some requests, for `nbytes` bytes in all, must be answered."""

    def __init__(self, patience: float, nbytes: int = 0) -> None:
        self.seconds = patience + nbytes / SLOW_LINK
        self._end = time.monotonic() + self.seconds

    def is_met_by(self, request: ts.Future[Any]) -> bool:
        """Waits for the request to succeed or fail, and returns whether it did so in time."""
        try:
            request.exception(timeout=max(self._end - time.monotonic(), 0))
        except TimeoutError:
            return False
        return True


def patience_for(kvstore: ts.KvStore) -> float:
    """Returns the seconds to wait for an answer: more if the spec's retries exceed ours."""
    spec = kvstore.spec(unbind_context=True).to_json(include_defaults=True)
    scales = [1.0]
    for name, retries in (spec | spec.get("context", {})).items():
        if "_request_retries" in name and isinstance(retries, Mapping):
            scales.append(retries["max_retries"] / _RETRIES["max_retries"])
            scales.append(_pauses(retries) / _pauses(_RETRIES))
    return SECONDS * max(scales)


def _pauses(retries: Mapping[str, Any]) -> float:
    """The seconds between all the tries of a request. Each pause is twice the last, up to a cap."""
    count: int = retries["max_retries"]
    first, cap = _seconds(retries["initial_delay"]), _seconds(retries["max_delay"])
    growing = [pause for i in range(min(count, 64)) if (pause := first * 2.0**i) < cap]
    return sum(growing) + (count - len(growing)) * cap


def _seconds(duration: str) -> float:
    """Reads a duration such as "1m30s"."""
    return sum(float(n) * _UNITS[unit] for n, unit in re.findall(r"([\d.]+)([a-z]+)", duration))

"""Checks of arguments, with errors that name the argument and the value."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, SupportsFloat

import numpy as np

_LONGEST_WAIT = 1e9  # Seconds. A lock overflows at ten times that.


def check_int(name: str, value: Any, low: int, high: int = 2**62) -> int:
    """Returns `value` as an `int`. Whole floats pass, since people write `1e6`."""
    whole = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    if not whole or isinstance(value, bool) or not low <= int(value) <= high:
        span = f"of at least {low}" if high >= 2**62 else f"from {low} to {high}"
        raise ValueError(f"{name} must be an integer {span}, not {value!r}.")
    return int(value)


def check_share(name: str, value: object) -> float:
    """Returns a number from 0 to 1 as a `float`."""
    number = np.asarray(value)
    if number.ndim or number.dtype.kind not in "iuf" or not 0 <= number <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return float(number)


def check_timeout(value: object) -> float | None:
    """Returns the seconds to wait, or `None` for no limit. Infinity also means no limit."""
    if value is None:
        return None
    if not isinstance(value, SupportsFloat) or math.isnan(value):
        raise ValueError(f"timeout must be a number of seconds, or None, not {value!r}.")
    return None if float(value) > _LONGEST_WAIT else float(value)


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_shape(name: str, value: object) -> tuple[int, ...]:
    """Returns a size or a shape as a shape."""
    sizes = value if isinstance(value, tuple | list) and value else [value]
    return tuple(check_int(name, size, 1) for size in sizes)


def check_not_text(label: str, x: object) -> None:
    """Refuses a leaf of strings, which no device can hold."""
    if isinstance(x, np.ndarray):
        if x.dtype.kind not in "OSUT":
            return
        x = x.flat[0] if x.size else None
    if isinstance(x, str | bytes):
        raise ValueError(
            f"{label} holds strings, and a batch holds only numbers. Store token ids, or each "
            "string's place in a list of your own, or its bytes at a fixed width: np.char.encode(x"
            ').astype("S256")[..., None].view(np.uint8). What repeats takes almost no room.'
        )

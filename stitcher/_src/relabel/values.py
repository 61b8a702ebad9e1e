"""Hashable stand-ins for a relabeler's settings, which are equal where those mean the same."""

import math
from collections.abc import Hashable
from functools import partial
from types import MethodType

import numpy as np


def setting_value(x: object) -> Hashable:
    """For a field. A dict's order counts, since it decides which rows get which strategy."""
    if isinstance(x, dict):
        return dict, *map(setting_value, x.items())
    if isinstance(x, tuple | list):
        return tuple, *map(setting_value, x)
    if isinstance(x, int | float):
        return x, x == 0 and math.copysign(1, x)
    return _exact_value(x)


def _exact_value(x: object) -> Hashable:
    """For a function and its arguments, to which 1 and 1.0 may differ.

    What cannot be hashed stands for itself alone, as long as it lives.
    """
    if type(x) is partial:
        return partial, _exact_value((x.func, x.args, tuple(sorted(x.keywords.items()))))
    if isinstance(x, MethodType):
        return MethodType, _exact_value((x.__func__, x.__self__))
    if type(x) is tuple:
        return tuple, *map(_exact_value, x)
    if isinstance(x, float | complex | np.number):
        return type(x).__name__, np.asarray(x).tobytes()
    try:
        hash(x)
    except TypeError:
        return id, id(x)
    return type(x), x

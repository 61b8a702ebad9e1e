"""Hashable keys for a relabeler's settings. Settings that mean the same have equal keys."""

import math
from collections.abc import Hashable
from functools import partial
from types import MethodType

import numpy as np


def setting_value(x: object) -> Hashable:
    """Returns a field's key. A dict's order counts: it decides which rows get which strategy."""
    if isinstance(x, dict):
        return dict, *map(setting_value, x.items())
    if isinstance(x, tuple | list):
        return tuple, *map(setting_value, x)
    if isinstance(x, int | float):
        return x, x == 0 and math.copysign(1, x)
    return _exact_value(x)


def _exact_value(x: object) -> Hashable:
    """Returns the key of a function or its arguments, where 1 and 1.0 count as different.

    An unhashable object is keyed by its `id`, which is valid only while the object lives.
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

"""Checks the argument `lanes` of `add` and `truncate`."""

import reprlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stitcher._src.base.arrays import Array, HostArray, Ints
from stitcher_storage.layout import MAX_LANES

_RANGE = f"Number the environments with integers from 0, up to {MAX_LANES - 1:,}."


def lane_ids(lanes: Any) -> Ints:
    """Returns the ids in NumPy, copied. Raises `ValueError` unless distinct and in range."""
    # A tensor of PyTorch or JAX may lie on a device, and both give a list from there.
    ids = _array(lanes.tolist() if hasattr(lanes, "tolist") else lanes)
    if ids.ndim != 1:
        raise ValueError(
            f"lanes is {_shown(lanes)}; expected a list or an array of one axis, with an id for "
            "each lane. For one lane, pass [id]. Nothing was changed."
        )
    if len(ids) and ids.dtype.kind not in "iu":
        fix = "For a mask, pass np.flatnonzero(mask)." if ids.dtype == bool else _RANGE
        raise ValueError(f"lanes is {_shown(lanes)}; expected integers. {fix} Nothing was changed.")
    if len(wrong := ids[(ids < 0) | (ids >= MAX_LANES)]):
        raise ValueError(f"lanes has the id {wrong[0]}. {_RANGE} Nothing was changed.")
    ordered = np.sort(ids)
    if len(twice := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise ValueError(
            f"lanes has the id {twice[0]} twice. Name each lane once: a lane's consecutive steps "
            "go along axis 0 of a segment, or in separate calls. Nothing was changed."
        )
    return ids.astype(np.int64)


def lane_ids_in_jit(lanes: Any) -> Array:
    """`lane_ids` inside a traced function. Of traced ids, only shape and dtype are checked."""
    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(lanes)):
        return lane_ids(lanes).astype(np.int32)
    ids = jnp.asarray(lanes)
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ValueError(f"lanes is {_shown(ids)}; expected integers [B], an id for each lane.")
    return ids


def _array(lanes: Any) -> HostArray:
    try:
        return np.asarray(lanes)
    except (TypeError, ValueError):  # Such as lists of different lengths.
        return np.asarray(None)


def _shown(lanes: Any) -> str:
    if hasattr(lanes, "shape") and hasattr(lanes, "dtype"):
        return f"{lanes.dtype}{list(lanes.shape)}"
    return reprlib.repr(lanes)

"""Detects compiled programs that close over a pool, and so would never see a refill.

Such a program gets its own copy of one small array, which lives as long as the program does. The
copy passes through an identity primitive that records being lowered, which `eval_shape` never does.
"""

import gc
import weakref
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from stitcher._src.base.arrays import Array

_FIX = "Pass the pool as an argument: learn(pool, key)."


@dataclass(eq=False)
class _Use:
    """One use of a pool by one traced function."""

    copy: weakref.ref[jax.Array]
    takes: bool
    is_compiled: bool = False


def _on_compiling(_: object, x: Any, *, use: _Use) -> list[Any]:
    if use.takes:
        raise ValueError(
            "A jitted function closes over the pool that it takes from, so every call would give "
            f"the same rows. {_FIX}"
        )
    use.is_compiled = True
    return [x]


_uses = weakref.WeakKeyDictionary[object, list[_Use]]()
_step = Primitive("closed_over_pool")
_step.def_impl(lambda x, use: x)
_step.def_abstract_eval(lambda x, use: x)
mlir.register_lowering(_step, _on_compiling)  # type: ignore[arg-type, unused-ignore]


def noted(pool: object, x: Array, *, takes: bool) -> jax.Array:
    """Returns a tracked copy of a pool's array, for the program being traced to use instead."""
    with jax.ensure_compile_time_eval():
        copy = jnp.copy(x)
    _uses.setdefault(pool, []).append(use := _Use(weakref.ref(copy), takes))
    same: jax.Array = _step.bind(copy, use=use)
    return same


def check_not_closed_over(pool: object) -> None:
    """Raises a `ValueError` if a jitted function that still exists has this pool's rows in it."""
    if copies := [use.copy for use in _uses.get(pool, ()) if use.is_compiled]:
        gc.collect()
    if any(copy() is not None for copy in copies):
        raise ValueError(
            "A jitted function closes over this pool, so it has the pool's rows compiled in, and "
            f"would never see a refill. {_FIX}"
        )

"""Host callbacks under `vmap`: the function is called once for each run, or `vmap` raises.

JAX cannot batch an ordered callback. Here `vmap` only lengthens a leading axis of runs, and one
callback gets them all. Under `vmap`, JAX itself refuses a `cond` or `while_loop` that holds one.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from stitcher._src.base.arrays import HostArray, PyTree
from stitcher._src.device.callbacks import call_host, split_constants

_OWN_RUN = "Give each seed a run of its own, as in jax.vmap(train)(jnp.arange(len(runs)), keys)."
_SHARED_RUN = (
    "A call of in_jit that changes a buffer is under vmap, and its data differs from seed to seed, "
    "so all would share one buffer. Make runs = stitcher.Runs(buffers), and call runs.in_jit(run). "
    f"{_OWN_RUN} With nested vmaps, run must vary along each."
)


def _map(axis: Any, arguments: list[jax.Array], axes: list[int | None]) -> tuple[jax.Array, int]:
    return _mapped.bind(batching.bdim_at_front(arguments[0], axes[0], axis.size)), 0


# An identity whose result every enclosing `vmap` treats as mapped, even across `jit` and `scan`.
# Only a "fancy" batching rule is called when `vmap` maps no argument.
_mapped = Primitive("mapped")
_mapped.def_impl(jnp.asarray)
_mapped.def_abstract_eval(lambda x: x)
mlir.register_lowering(_mapped, lambda _, x: [x])
batching.fancy_primitive_batchers[_mapped] = _map


def check_run(run: Any, count: int) -> int | jax.Array:
    """Validates the index of one of `count` runs. Returns an `int`, unless it is traced."""
    traced = isinstance(run, jax.core.Tracer)
    x = run if isinstance(run, jax.Array) else np.asarray(run)
    if x.ndim or not jnp.issubdtype(x.dtype, jnp.integer):
        raise ValueError(
            f"run must be one integer, not {x.dtype} of shape {x.shape}. For several runs, map "
            "your function over jnp.arange(len(runs)), with jax.vmap or jax.lax.map."
        )
    if not traced:
        run = int(x)
        _check_runs([run], count)
    return run  # type: ignore[no-any-return]


def call_host_per_run(
    function: Callable[[int, PyTree], PyTree],
    run: int | jax.Array,
    count: int,
    tree: PyTree,
    like: PyTree,
    *,
    shares: bool = False,
) -> PyTree:
    """As `call_host`, but the function also gets the run. Under `vmap`, it is called for each.

    Args:
        run: From `check_run`.
        count: How many runs there are.
        shares: Whether one run may appear more than once in a `vmap`.
    """
    if isinstance(run, int) and not shares:
        _refuse_vmap(tree)
        return call_host(lambda tree: function(run, tree), tree, like)

    arrays, rebuild = split_constants(tree)

    def on_host(arguments: tuple[HostArray, list[HostArray]]) -> PyTree:
        runs, arrays = arguments[0].tolist(), arguments[1]
        _check_runs(list(set(runs)) if shares else runs, count)
        results = [function(r, rebuild([x[i, ...] for x in arrays])) for i, r in enumerate(runs)]
        return jax.tree.map(lambda x, *xs: np.stack([x, *xs]) if xs else x[None], *results)

    def call(runs: jax.Array, arrays: list[jax.Array]) -> PyTree:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((len(runs), *x.shape), x.dtype), like)
        return call_host(on_host, (runs, arrays), shapes)

    merging = _merging_vmaps(call, math.inf if shares else count)

    def for_run(run: jax.Array, arrays: list[jax.Array]) -> PyTree:
        return jax.tree.map(lambda x: x[0], merging(run[None], [x[None] for x in arrays]))

    if not isinstance(run, int):
        return for_run(_mapped.bind(run) if shares else run, arrays)

    @custom_vmap
    def plain(_: jax.Array, arrays: list[jax.Array]) -> PyTree:
        """Outside `vmap`, the run is not sent to the host, which saves a tenth of a call's time."""
        return call_host(lambda arrays: function(run, rebuild(arrays)), arrays, like)

    @plain.def_vmap
    def rule(size: int, mapped: list[Any], runs: jax.Array, arrays: list[jax.Array]) -> PyTree:
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
        results = jax.vmap(for_run, axes)(runs, arrays)
        return results, jax.tree.map(lambda _: True, results)

    return plain(_mapped.bind(np.int32(run)), arrays)


def _refuse_vmap(tree: PyTree) -> None:
    """Raises a `ValueError` if a `vmap` maps any array of the tree, now or once it is traced."""

    def refuse(*_: object) -> NoReturn:
        raise ValueError(_SHARED_RUN)

    if tracers := [x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer)]:
        guard = custom_vmap(lambda _: None)
        guard.def_vmap(refuse)
        guard(jax.lax.stop_gradient(tracers))


def _merging_vmaps(function: Callable[..., PyTree], count: float) -> Callable[..., PyTree]:
    """Has each `vmap` merge its axis into the leading one of `function(runs, arrays)`."""
    merging = custom_vmap(function)

    @merging.def_vmap
    def rule(size: int, mapped: list[Any], runs: jax.Array, arrays: list[jax.Array]) -> PyTree:
        if not mapped[0]:
            raise ValueError(_SHARED_RUN)
        if not 0 < runs.size <= count:
            raise ValueError(f"vmap maps {runs.size} seeds, and there are {count} runs. {_OWN_RUN}")

        def merge(x: jax.Array, is_mapped: bool) -> jax.Array:
            return jax.lax.collapse(x if is_mapped else jax.lax.broadcast(x, (size,)), 0, 2)

        merged = merging(runs.ravel(), jax.tree.map(merge, arrays, mapped[1]))
        results = jax.tree.map(lambda x: x.reshape(*runs.shape, *x.shape[1:]), merged)
        return results, jax.tree.map(lambda _: True, results)

    return merging


def _check_runs(runs: list[int], count: int) -> None:
    for run, times in Counter(runs).items():
        if not 0 <= run < count:
            raise ValueError(f"run is {run}, and there are {count} runs. Pass 0 to {count - 1}.")
        if times > 1:
            raise ValueError(f"Run {run} comes {times} times in one vmap. {_OWN_RUN}")

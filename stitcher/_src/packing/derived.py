"""A leaf that is computed from the stored ones, and the pytree node that stands for it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from stitcher._src.base import trees
from stitcher._src.base.arrays import Array, DType, Key, PyTree
from stitcher._src.base.selecting import or_zeros
from stitcher._src.packing.packed import Deferred, Value, row_by_row, unpack_tree

Function: TypeAlias = Callable[[PyTree], Array]
Derive: TypeAlias = Mapping[Key, Function | None]

# Relative to a row's largest value: four steps of TF32, to which a GPU rounds a matmul's factors.
TF32_ROUNDING = 2**-8

_TRACED_ROWS = 7  # Unlikely to be the size of any other axis.


@dataclass(frozen=True)
class Recipe:
    """A user's function of the stored observation, and what tracing it has shown.

    Attributes:
        inputs: The keys, and the shape and dtype of one row, of each stored leaf.
        used: The positions of those leaves that the function reads. They are its *sources*.
        shape, dtype: Of one row of the result.
        has_matmul: Whether it has a matmul or a convolution of floats that a device may round
            coarsely, as a GPU does by default.
        sets_precision: Whether it asks for coarse rounding itself, which `exact` cannot override.
        exact: Whether its other matmuls run in full precision, so that all devices agree.
    """

    function: Function = field(hash=False)
    structure: jax.tree_util.PyTreeDef = field(compare=False)
    inputs: tuple[tuple[tuple[Key, ...], tuple[int, ...], DType], ...]
    used: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: DType
    has_matmul: bool = False
    sets_precision: bool = False
    exact: bool = True

    @classmethod
    def trace(cls, key: Key, function: Function, stored: PyTree, leading: int) -> Self:
        """Traces `derive[key]`. The leaves of `stored` need only have shapes and dtypes."""
        values, structure = trees.flatten(stored)
        inputs: Any = tuple(
            (keys, x.shape[leading:], jax.dtypes.canonicalize_dtype(x.dtype, True))
            for (keys, _), x in zip(trees.paths(stored), values, strict=True)
        )
        batch = [jax.ShapeDtypeStruct((_TRACED_ROWS, *shape), dtype) for _, shape, dtype in inputs]
        try:
            trace = jax.make_jaxpr(lambda xs: function(structure.unflatten(xs)), return_shape=True)
            with jax.default_matmul_precision(None):
                program, result = trace(batch)
        except Exception as error:
            found = ", ".join(f"obs{path}" for _, path in trees.paths(stored))
            raise ValueError(
                f"derive[{key!r}] failed with {type(error).__name__}: {error}\nIt must be a JAX "
                f"function of a batch of what is stored, with one leading axis: {found}."
            ) from error
        is_array = isinstance(result, jax.ShapeDtypeStruct) and result.shape[:1] == (_TRACED_ROWS,)
        kinds = (np.bool_, np.integer, np.floating)
        if not (is_array and result.size and any(jnp.issubdtype(result.dtype, x) for x in kinds)):
            gave = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", result)
            raise ValueError(
                f"derive[{key!r}] gave {gave} for a batch of {_TRACED_ROWS} rows; expected one "
                f"array [{_TRACED_ROWS}, ...] of real numbers or bools. For a function of one "
                "observation, pass jax.vmap(function)."
            )
        jaxpr = program.jaxpr
        read = {id(x) for step in jaxpr.eqns for x in step.invars} | set(map(id, jaxpr.outvars))
        used = tuple(i for i, x in enumerate(jaxpr.invars) if id(x) in read)
        coarse = [x for x in _precisions(jaxpr) if x != (jax.lax.Precision.HIGHEST,) * 2]
        matmuls = bool(coarse), any(x is not None for x in coarse)
        return cls(function, structure, inputs, used, result.shape[1:], result.dtype, *matmuls)

    def __call__(self, sources: Sequence[Value], lead: tuple[int, ...]) -> jax.Array:
        """The leaf `[*lead, ...]`, from sources with those leading axes. It is pure."""
        rows, given = math.prod(lead), dict(zip(self.used, unpack_tree(sources), strict=True))
        batch = [
            given[i].reshape(rows, *shape) if i in given else jnp.zeros((rows, *shape), dtype)
            for i, (_, shape, dtype) in enumerate(self.inputs)
        ]
        exact = self.exact and self.has_matmul
        with jax.default_matmul_precision("highest") if exact else contextlib.nullcontext():
            result = jnp.asarray(self.function(self.structure.unflatten(batch)), self.dtype)
        return result.reshape(*lead, *self.shape)


def _precisions(jaxpr: Any) -> Iterator[object]:
    """Yields the precision of each float matmul and convolution, in nested jaxprs too."""
    for step in jaxpr.eqns:
        if "precision" in step.params and jnp.issubdtype(step.outvars[0].aval.dtype, jnp.inexact):
            yield step.params["precision"]
        for inner in jax.tree.leaves(list(step.params.values())):
            if hasattr(inner, "eqns"):
                yield from _precisions(inner)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Derived(Deferred):
    """Stands in a batch for an array that is not computed yet.

    Attributes:
        sources: The leaves that it is computed from, packed if they are stored so.
        present: `[...]`: a mask of the rows that are real. The others come out as zeros.
    """

    sources: list[Value]
    present: Array
    recipe: Recipe = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.present.shape, *self.recipe.shape)

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.recipe.dtype

    def unpack(self) -> Array:
        values: jax.Array = _compute(self)
        on_host = not any(isinstance(x, jax.Array) for x in jax.tree.leaves(self))
        return np.asarray(values) if on_host and not isinstance(values, jax.core.Tracer) else values


@jax.jit
def _compute(leaf: Derived) -> PyTree:
    return row_by_row(_compute_here, leaf, leaf.present.ndim)


def _compute_here(leaf: Derived) -> Array:
    return or_zeros(leaf.present, leaf.recipe(leaf.sources, leaf.present.shape))


def check_derive(derive: object, *, may_leave_out: bool) -> dict[Key, Function | None]:
    """Validates the argument `derive`, and returns a copy."""
    if derive is None:
        return {}
    if not isinstance(derive, Mapping) or not all(
        isinstance(key, str | int) and (callable(x) or (x is None and may_leave_out))
        for key, x in derive.items()
    ):
        raise TypeError(
            "derive must be a dict of functions by key of obs, such as {'pixels': env.render}, "
            f"not {derive!r}."
        )
    return dict(derive)


def name_of(function: object) -> str:
    """Returns `module:name`, which a store records for messages only, and never imports."""
    if isinstance(function, partial):
        return name_of(function.func)
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}"

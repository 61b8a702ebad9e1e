"""Checks a segment against the schema, or makes the schema from it. Nothing here reads values."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from stitcher import _trees
from stitcher._bits import fits_device
from stitcher._goal_sets import check_goal_set
from stitcher._packed import check_packing, is_packed, pack, pack_on_device
from stitcher._schema import FIELDS, Field, Leaf, Schema, array_name, dtype_name
from stitcher._settings import Settings
from stitcher.goal_set import GoalSet
from stitcher.packing import Packing
from stitcher.segment import PyTree, Segment
from stitcher_storage.layout import MAX_LANES, MAX_ROW_AXES, MAX_ROW_BYTES

_SKIPPED = "Nothing was added. If you skip this segment, call truncate() before the next."
_MISSING_AXIS = (
    "For the steps [T] of one environment, add a lane axis to every leaf: x[:, None]. For one step "
    "of the environments [B], add a time axis: x[None]."
)
_FURTHER_AXES = "Put further values in extras. For the output of pmap, pass device_axis=True."


class Admitted(NamedTuple):
    """A segment that fits `schema`, as flat lists of arrays that are still the caller's."""

    schema: Schema
    steps: int
    leaves: list[Any]
    state: list[Any]
    finals: list[Any]
    flags: list[Any]  # `terminated`, then `truncated` if there is one.


def admit(segment: Segment, schema: Schema | None, settings: Settings) -> Admitted:
    """Checks a segment, the first of a store if `schema` is `None`.

    Raises:
        ValueError: It has a wrong shape, dtype or tree.
    """
    _check_type(segment)
    flags = [_per_row("terminated", segment.terminated)]
    if segment.truncated is not None:
        flags.append(_per_row("truncated", segment.truncated))
    segment = replace(segment, reward=_per_row("reward", segment.reward))
    steps, lanes = flags[0].shape
    if schema is None:
        schema = _infer(segment, lanes, settings)
    try:
        if lanes != schema.lanes:
            raise ValueError(_lanes_changed(schema.lanes, steps, lanes))
        if flags[-1].shape != (steps, lanes):
            raise ValueError(f"truncated has shape {flags[-1].shape}; expected {(steps, lanes)}.")
        if schema.has_final_obs != (segment.final_obs is not None):
            was, now = ("it", "none") if schema.has_final_obs else ("none", "it")
            raise ValueError(f"final_obs: earlier segments had {was}, and this one has {now}.")
        leaves, finals, structures = list[Any](), list[Any](), {}
        for name, field in schema.fields.items():
            values, structures[name] = _match(name, segment, field, schema, (steps, lanes))
            leaves += values
        state, structures["state"] = _match("state", segment, schema.state, schema, (lanes,))
        if schema.has_final_obs:
            finals, _ = _match("final_obs", segment, schema.fields["obs"], schema, (steps, lanes))
    except ValueError as error:
        raise ValueError(f"{error} {_SKIPPED}") from None
    if schema.from_store:
        schema = schema.with_structures(structures)
    return Admitted(schema, steps, leaves, state, finals, flags)


def pack_segment(segment: Segment, settings: Settings) -> Segment:
    """Packs a segment with any number of leading axes. It is pure, and can be traced."""
    _check_type(segment)
    lead = np.shape(segment.terminated)
    shapes = [np.shape(x) for x in _trees.flatten(replace(segment, state=None))[0]]
    leading = len(lead)
    if lead[-1:] == (1,) and any(shape[:leading] != lead for shape in shapes):
        leading -= 1  # Flags shaped [..., 1].
    packed = {}
    for name, packings in _packings(segment, leading, settings).items():
        values, structure = _trees.flatten(getattr(segment, name))
        for i, (x, packing) in enumerate(zip(values, packings, strict=True)):
            if packing and not is_packed(x):
                values[i] = (pack_on_device if fits_device(x.dtype) else pack)(x, packing, leading)
        packed[name] = structure.unflatten(values)
    return replace(segment, **packed)


def check_goals(schema: Schema, settings: Settings) -> None:
    """Raises a `ValueError` if the keys that `relabel` names do not suit the schema."""
    if relabel := settings.relabel:
        obs = schema.fields["obs"]
        for name, key in (("achieved", relabel._achieved_key), ("desired", relabel.desired)):
            _check_key(name, key, obs.build(obs.leaves))
        if relabel.desired is not None and schema.fields["goal"].leaves:
            raise ValueError(
                f"Both Segment.goal and desired={relabel.desired!r} give the row's own goal. "
                "Use one of them."
            )
    if isinstance(relabel, GoalSet):
        check_goal_set(schema, relabel)


def _infer(segment: Segment, lanes: int, settings: Settings) -> Schema:
    if not 1 <= lanes <= MAX_LANES:
        raise ValueError(f"A segment needs 1 to {MAX_LANES:,} lanes on axis 1, not {lanes:,}.")
    if settings.autoreset == "next_step" and segment.final_obs is not None:
        raise ValueError(
            'With autoreset="next_step", the row after an ending holds the final observation. '
            'Leave final_obs out, or use autoreset="same_step".'
        )
    if not jax.tree.leaves(segment.obs):
        raise ValueError("obs holds no array.")
    leading = dict.fromkeys(FIELDS, 2) | {"state": 1}
    descriptions = {name: _describe(getattr(segment, name), name) for name in leading}
    for name in leading:
        tree = getattr(segment, name)
        for (_, path), x in zip(_trees.paths(tree), _trees.flatten(tree)[0], strict=True):
            _check_array(name + path, x)
            _check_storable(name + path, x, leading[name])
    packings = _packings(segment, 2, settings)
    fields, taken = {}, set[str]()
    for name in leading:
        tree = getattr(segment, name)
        values, structure = _trees.flatten(tree)
        leaves = []
        for i, ((keys, path), x) in enumerate(zip(_trees.paths(tree), values, strict=True)):
            packing = packings[name][i] if name in packings else None
            array, shape = array_name(name, keys, taken), x.shape[leading[name] :]
            leaves.append(Leaf(name + path, array, shape, dtype_name(x.dtype), packing))
        fields[name] = Field(descriptions[name], structure, tuple(leaves))
    state = fields.pop("state")
    schema = Schema(lanes, fields, state, segment.final_obs is not None)
    check_goals(schema, settings)
    return schema


def _packings(
    segment: Segment, leading: int, settings: Settings
) -> dict[str, list[Packing | None]]:
    """The packing of each leaf of `obs`, `final_obs`, and a `goal` that is an observation."""
    if not settings.packings:
        return {}
    paths, values = _trees.paths(segment.obs), _trees.flatten(segment.obs)[0]
    if unknown := settings.packings.keys() - {keys for keys, _ in paths}:
        raise ValueError(
            f"pack names obs{''.join(f'[{key!r}]' for key in unknown.pop())}, which is not one of "
            f"the arrays of obs: {', '.join('obs' + path for _, path in paths)}. Give one packing "
            "for an array, or a dict of packings by key for a tree."
        )
    packings = [settings.packings.get(keys) for keys, _ in paths]
    for (_, path), x, packing in zip(paths, values, packings, strict=True):
        if packing:
            check_packing(packing, "obs" + path, x.shape[leading:], x.dtype)
    found = {"obs": packings}
    if _alike(segment.final_obs, segment.obs):
        found["final_obs"] = packings
    relabel = settings.relabel
    key = relabel._achieved_key if relabel else None
    _check_key("achieved", key, segment.obs)
    source = segment.obs if key is None else _trees.child(segment.obs, key)
    if _alike(segment.goal, source) and not (relabel and callable(relabel.achieved)):
        pairs = zip(paths, packings, strict=True)
        found["goal"] = [packing for (keys, _), packing in pairs if key is None or keys[0] == key]
    return found


def _alike(a: PyTree, b: PyTree) -> bool:
    (xs, ours), (ys, theirs) = _trees.flatten(a), _trees.flatten(b)
    return ours == theirs and all(
        np.shape(x) == y.shape and getattr(x, "dtype", None) == y.dtype
        for x, y in zip(xs, ys, strict=True)
    )


def _match(
    name: str, segment: Segment, field: Field, schema: Schema, lead: tuple[int, ...]
) -> tuple[list[Any], Any]:
    """The leaves and the structure of one field of a segment, if they are as expected."""
    tree = getattr(segment, name)
    values, structure = _trees.flatten(tree)
    same = structure == field.structure
    if not same and not (schema.from_store and _describe(tree, name) == field.description):
        raise ValueError(_tree_changed(name, tree, structure, field))
    for i, (leaf, x) in enumerate(zip(field.leaves, values, strict=True)):
        label = "final_" + leaf.label if name == "final_obs" else leaf.label
        _check_array(label, x)
        expected = (*lead, *leaf.shape)
        if x.shape != expected:
            swapped = x.shape[: len(lead)] == lead[::-1] != lead
            hint = " It looks like [B, T]: swap the first two axes." if swapped else ""
            if lead[1:] == (1,) and x.shape[:1] == lead[:1] and x.shape[1:2] != (1,):
                hint = " For one environment, add a lane axis to every leaf: x[:, None]."
            axes = "[B, ...]" if name == "state" else "[T, B, ...]"
            raise ValueError(f"{label} has shape {x.shape}; expected {axes} {expected}.{hint}")
        if dtype_name(x.dtype) != leaf.dtype:
            raise ValueError(f"{label} has dtype {dtype_name(x.dtype)}; expected {leaf.dtype}.")
        if is_packed(x):
            if x.packing != leaf.packing or x.misfit_column is None:
                raise ValueError(f"{label} was not packed by this buffer's pack().")
            if x.row_shape != leaf.shape:  # `pack` took a row's axis of size 1 for a leading one.
                values[i] = replace(jax.tree.map(lambda a: a[:, :, 0], x), row_shape=leaf.shape)
    return values, structure


def _describe(tree: PyTree, name: str) -> Any:
    return json.loads(json.dumps(_trees.describe(tree, name)))


def _tree_changed(name: str, tree: PyTree, structure: Any, field: Field) -> str:
    ours = [path for _, path in _trees.paths(field.build(field.leaves))]
    theirs = [path for _, path in _trees.paths(tree)]
    notes = [f"{name}{path} is missing" for path in ours if path not in theirs]
    notes += [f"{name}{path} is new" for path in theirs if path not in ours]
    return "; ".join([f"{name} has the tree {structure}; expected {field.structure}", *notes]) + "."


def _lanes_changed(expected: int, steps: int, lanes: int) -> str:
    hint = "The number of environments cannot change: use a new buffer."
    if steps == expected:
        hint = "It looks like [B, T]: swap the first two axes, so that time comes first."
    return (
        f"terminated has shape {(steps, lanes)}, or {lanes} lanes; expected [T, B] with "
        f"{expected} lanes. {hint}"
    )


def _per_row(label: str, x: Any) -> Any:
    """A flag or the reward, as `[T, B]`."""
    _check_array(label, x)
    if x.ndim < 2 or x.shape[2:] not in ((), (1,)):
        hint = _MISSING_AXIS if x.ndim < 2 else _FURTHER_AXES
        raise ValueError(f"{label} has shape {x.shape}; expected [T, B] or [T, B, 1]. {hint}")
    if x.dtype.kind not in "biuf" and not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"{label} has dtype {x.dtype}; expected bool, an integer or a float.")
    return x if x.ndim == 2 else x.reshape(x.shape[:2])


def _check_type(segment: Any) -> None:
    if not isinstance(segment, Segment):
        raise ValueError(f"Expected a stitcher.Segment, not a {type(segment).__name__}.")


def _check_array(label: str, x: Any) -> None:
    data = x.data if is_packed(x) else x
    if not isinstance(data, np.ndarray | jax.Array):
        raise ValueError(f"{label} is a {type(x).__name__}; expected a JAX or NumPy array.")


def _check_storable(label: str, x: Any, leading: int) -> None:
    numeric = (np.bool_, np.number, jax.dtypes.prng_key)
    if getattr(x.dtype, "char", "") in tuple("gGm") or not any(
        jnp.issubdtype(x.dtype, kind) for kind in numeric
    ):
        raise ValueError(f"{label} has dtype {x.dtype}; expected numbers, bools or PRNG keys.")
    row_bytes = int(np.prod(x.shape[leading:])) * x.dtype.itemsize
    if not 0 < row_bytes <= MAX_ROW_BYTES or len(x.shape) > MAX_ROW_AXES:
        raise ValueError(
            f"{label} has shape {x.shape}. A leaf may have {MAX_ROW_AXES} axes and rows of 1 to "
            f"{MAX_ROW_BYTES:,} bytes. Use None in place of an empty one."
        )


def _check_key(name: str, key: _trees.Key | None, obs: PyTree) -> None:
    if key is not None and key not in _trees.keys(obs):
        found = f"its keys are {_trees.keys(obs)}" if _trees.keys(obs) else "it is a single array"
        raise ValueError(f"{name}={key!r} is not a key of obs: {found}.")

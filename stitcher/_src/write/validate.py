"""Checks a segment against the schema, or makes the schema from it. Nothing here reads values."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from stitcher._src.base import trees
from stitcher._src.base.arrays import Array, Ints, PyTree
from stitcher._src.base.checks import check_not_text
from stitcher._src.base.dtypes import dtype_name
from stitcher._src.base.segment import Segment, check_segment
from stitcher._src.device.deriving import with_functions
from stitcher._src.index.names import new_leaf_name
from stitcher._src.index.schema import FIELDS, Field, Leaf, Schema
from stitcher._src.packing.packed import Value, is_packed
from stitcher._src.packing.parts import Packing
from stitcher._src.packing.patched import Patched
from stitcher._src.relabel.relabeler import takes_whole_states
from stitcher._src.relabel.trial import check_relabeling
from stitcher._src.write.derive_checks import in_places, without_derived
from stitcher._src.write.pack import leaf_packings
from stitcher._src.write.settings import AUTO, Settings
from stitcher_storage.layout import MAX_LANES, MAX_ROW_AXES, MAX_ROW_BYTES

_SKIPPED = " If you skip this segment, call truncate() before the next."
_MISSING_AXIS = (
    "For the steps [T] of one environment, add a lane axis to every leaf: x[:, None]. For one step "
    "of the environments [B], add a time axis: x[None]."
)
_ONE_FLAG = (
    "An episode ends for all its agents at once: give that one flag, and put further values in "
    "extras."
)
_FURTHER_AXES = f"{_ONE_FLAG} For the output of pmap, pass device_axis=True."


class SegmentArrays(NamedTuple):
    """A segment's arrays, as lists in the order of the schema's leaves.

    Attributes:
        steps: `[T, B, ...]`: those of `obs`, `action`, `reward`, `goal` and `extras`.
        state: `[B, ...]`: those of the recurrent state.
        finals: `[T, B, ...]`: those of `final_obs`.
        flags: `[T, B]`: `terminated`, then `truncated` if there is one.
        derived: `[T, B, ...]`: for each of `derive_checks.places`, the segment's own leaf, or
            `None`. They become `Checked` before they are sent.
        probes: For each derived leaf, the digests of a few rows. `with_checks` fills it in.
    """

    steps: list[Value]
    state: list[Value]
    finals: list[Value]
    flags: list[Array]
    derived: Sequence[Any] = ()
    probes: Sequence[Array] = ()


class ValidSegment(NamedTuple):
    """A segment of `length` time steps that fits `schema`. Its arrays are still the caller's.

    Attributes:
        lanes: The lane id of each column, if the caller gave any.
    """

    schema: Schema
    length: int
    arrays: SegmentArrays
    lanes: Ints | None = None

    @property
    def width(self) -> int:
        """The number of columns. With uneven lanes, it may differ from the schema's lanes."""
        return self.arrays.flags[0].shape[1]


def validate(
    segment: Segment,
    schema: Schema | None,
    settings: Settings,
    plans: Schema | None = None,
    *,
    ids: Ints | None = None,
    is_uneven: bool = False,
) -> ValidSegment:
    """Checks a segment, the first of a store if `schema` is `None`.

    Args:
        plans: Another schema, from which the `"auto"` leaves of a new one take their packings.
        ids: The lane id of each column.
        is_uneven: Whether earlier segments had such ids, so that it may have any number of lanes.

    Raises:
        ValueError: It has a wrong shape, dtype or tree.
    """
    check_segment(segment)
    flags = [_flag("terminated", segment.terminated)]
    if segment.truncated is not None:
        flags.append(_flag("truncated", segment.truncated))
    segment = replace(segment, reward=_reward(segment.reward))
    segment, carried = without_derived(segment, settings.functions)
    steps, lanes = flags[0].shape
    if ids is not None:
        _check_ids(ids, steps, lanes, segment)
    if schema is None:
        width = lanes if ids is None else max(lanes, 1)  # A call may name no lane.
        schema = _infer(segment, width, settings, {name for name, _ in carried})
        if plans and schema.awaits_plans and not plans.awaits_plans:
            ours = {leaf.name for leaf in schema.leaves if leaf.auto}
            schema = schema.with_plans({x.name: x.packing for x in plans.leaves if x.name in ours})
    try:
        if lanes != schema.lanes and ids is None and not is_uneven:
            raise ValueError(_lanes_changed(schema.lanes, steps, lanes))
        if flags[-1].shape != (steps, lanes):
            raise ValueError(f"truncated has shape {flags[-1].shape}; expected {(steps, lanes)}.")
        if schema.has_final_obs != (segment.final_obs is not None):
            was, now = ("it", "none") if schema.has_final_obs else ("none", "it")
            raise ValueError(f"final_obs: earlier segments had {was}, and this one has {now}.")
        leaves, finals, structures = list[Value](), list[Value](), {}
        for name, field in schema.fields.items():
            values, structures[name] = _match(name, segment, field, schema, (steps, lanes))
            leaves += values
        state, structures["state"] = _match("state", segment, schema.state, schema, (lanes,))
        if schema.has_final_obs:
            finals, _ = _match("final_obs", segment, schema.obs, schema, (steps, lanes))
        derived = in_places(carried, schema, (steps, lanes))
    except ValueError as error:
        skipped = "" if schema.whole_episodes else _SKIPPED
        raise ValueError(f"{error} Nothing was added.{skipped}") from None
    if schema.from_store:
        schema = with_functions(schema.with_structures(structures), settings.functions)
        check_relabeling(settings.relabel, schema)
    arrays = SegmentArrays(leaves, state, finals, flags, derived)
    return ValidSegment(schema, steps if lanes else 0, arrays, ids)


def _check_ids(ids: Ints, steps: int, lanes: int, segment: Segment) -> None:
    if len(ids) != lanes:
        hint = "Give one id for each column of axis 1."
        if len(ids) == steps:
            hint = "Time comes first: for one step of each lane, use x[None]."
        raise ValueError(
            f"lanes has {len(ids)} ids, but terminated has shape {(steps, lanes)}, or {lanes} "
            f"lanes. {hint} Nothing was added."
        )
    if jax.tree.leaves(segment.state):
        raise ValueError(
            "A recurrent state is stored for all lanes at once, so Segment.state cannot go with "
            "lanes=. Put each step's state in extras, or give each worker a buffer of its own. "
            "Nothing was added."
        )


def _infer(segment: Segment, lanes: int, settings: Settings, with_derived: set[str]) -> Schema:
    """Infers the schema from a segment. `with_derived` names the fields that had derived keys."""
    if not 1 <= lanes <= MAX_LANES:
        raise ValueError(f"A segment needs 1 to {MAX_LANES:,} lanes on axis 1, not {lanes:,}.")
    if settings.autoreset == "next_step" and segment.final_obs is not None:
        raise ValueError(
            'With autoreset="next_step", the row after an ending holds the final observation. '
            'Leave final_obs out, or use autoreset="same_step".'
        )
    if not jax.tree.leaves(segment.obs):
        besides = " besides the derived ones" * bool(settings.functions)
        raise ValueError(f"obs holds no array{besides}.")
    leading = dict.fromkeys(FIELDS, 2) | {"state": 1}
    descriptions = {name: _describe(getattr(segment, name), name) for name in leading}
    for name in leading:
        for path, x in trees.by_path(getattr(segment, name)).items():
            _check_array(name + path, x)
            _check_storable(name + path, x, leading[name])
    packings = leaf_packings(segment, 2, settings)
    fields, taken = {}, set[str]()
    for name in leading:
        tree = getattr(segment, name)
        values, structure = trees.flatten(tree)
        leaves = []
        for i, ((keys, path), x) in enumerate(zip(trees.paths(tree), values, strict=True)):
            choice = packings[name][i] if name in packings else None
            packing, auto = choice if isinstance(choice, Packing) else None, choice == AUTO
            array, shape = new_leaf_name(name, keys, taken), x.shape[leading[name] :]
            leaves.append(Leaf(name + path, array, shape, dtype_name(x.dtype), packing, auto))
        fields[name] = Field(descriptions[name], tuple(leaves), structure)
    state = fields.pop("state")
    awaits_plans = any(leaf.auto for leaf in fields["obs"].leaves)
    schema = Schema(lanes, fields, state, segment.final_obs is not None, awaits_plans)
    in_goal = "goal" in with_derived or takes_whole_states(settings.relabel)
    schema = with_functions(schema, settings.functions, in_goal=in_goal)
    check_relabeling(settings.relabel, schema)
    return schema


def _match(
    name: str, segment: Segment, field: Field, schema: Schema, lead: tuple[int, ...]
) -> tuple[list[Value], PyTreeDef]:
    """The leaves and the structure of one field of a segment, if they are as expected."""
    tree = getattr(segment, name)
    values, structure = trees.flatten(tree)
    same = structure == field.structure
    if not same and not (schema.from_store and _describe(tree, name) == field.description):
        raise ValueError(_tree_changed(name, tree, structure, field))
    for i, (leaf, x) in enumerate(zip(field.leaves, values, strict=True)):
        label = "final_" + leaf.label if name == "final_obs" else leaf.label
        _check_array(label, x)
        expected = (*lead, *leaf.shape)
        if x.shape != expected and schema.whole_episodes:  # The user gave no lane axis.
            found = x.shape[len(lead) :]
            raise ValueError(f"{label} has rows of shape {found}; expected {leaf.shape}.")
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
            if _base(x.packing) != _base(leaf.packing) or x.misfit_column is None:
                raise ValueError(f"{label} was not packed by this buffer's pack().")
            if x.row_shape != leaf.shape:  # `pack` took a row's axis of size 1 for a leading one.
                values[i] = replace(jax.tree.map(lambda a: a[:, :, 0], x), row_shape=leaf.shape)
    return values, structure


def _base(packing: Packing | None) -> object:
    """Returns a value by which to compare packings, ignoring their number of slots."""
    return [packing.packing] if isinstance(packing, Patched) else packing


def _describe(tree: PyTree, name: str) -> Any:
    return json.loads(json.dumps(trees.describe(tree, name)))


def _tree_changed(name: str, tree: PyTree, structure: PyTreeDef, field: Field) -> str:
    ours = [path for _, path in trees.paths(field.build(field.leaves))]
    theirs = [path for _, path in trees.paths(tree)]
    notes = [f"{name}{path} is missing" for path in ours if path not in theirs]
    notes += [f"{name}{path} is new" for path in theirs if path not in ours]
    return "; ".join([f"{name} has the tree {structure}; expected {field.structure}", *notes]) + "."


def _lanes_changed(expected: int, steps: int, lanes: int) -> str:
    hint = "To add to some lanes alone, or to new ones, name them: add(segment, lanes=ids)."
    if steps == expected:
        hint = "It looks like [B, T]: swap the first two axes, so that time comes first."
    return (
        f"terminated has shape {(steps, lanes)}, or {lanes} lanes; expected [T, B] with "
        f"{expected} lanes. {hint}"
    )


def _flag(label: str, x: Array) -> Array:
    """Checks a flag, and gives it as `[T, B]`."""
    if isinstance(x, Mapping):
        raise ValueError(f"{label} is a {type(x).__name__}; expected one array. {_ONE_FLAG}")
    _check_array(label, x)
    if x.ndim < 2 or x.shape[2:] not in ((), (1,)):
        hint = _MISSING_AXIS if x.ndim < 2 else _FURTHER_AXES
        raise ValueError(f"{label} has shape {x.shape}; expected [T, B] or [T, B, 1]. {hint}")
    _check_real(label, x)
    return x if x.ndim == 2 else x.reshape(x.shape[:2])


def _reward(reward: PyTree) -> PyTree:
    """Checks the reward's leaves. A lone array `[T, B, 1]` becomes `[T, B]`."""
    values = trees.flatten(reward)[0]
    if not values:
        raise ValueError("reward holds no array. If there are no rewards, give zeros [T, B].")
    is_lone = values[0] is reward
    paths = [""] if is_lone else [path for _, path in trees.paths(reward)]
    for path, x in zip(paths, values, strict=True):
        label = "reward" + path
        _check_array(label, x)
        if x.ndim < 2:
            raise ValueError(f"{label} has shape {x.shape}; expected [T, B, ...]. {_MISSING_AXIS}")
        _check_real(label, x)
    return reward.reshape(reward.shape[:2]) if is_lone and reward.shape[2:] == (1,) else reward


def _check_real(label: str, x: Array) -> None:
    kind = getattr(x.dtype, "kind", "key")
    if kind not in tuple("biuf") and not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"{label} has dtype {x.dtype}; expected bool, an integer or a float.")


def _check_array(label: str, x: object) -> None:
    data = x.data if is_packed(x) else x
    check_not_text(label, data)
    if not isinstance(data, np.ndarray | jax.Array):
        raise ValueError(
            f"{label} is a {type(x).__name__}; expected a JAX, NumPy or PyTorch array."
        )


def _check_storable(label: str, x: Value, leading: int) -> None:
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

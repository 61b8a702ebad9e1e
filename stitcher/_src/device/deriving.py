"""Attaches the functions of derived leaves to a schema, and checks them against a store."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

import jax
import numpy as np

from stitcher._src.base import trees
from stitcher._src.base.arrays import Key
from stitcher._src.base.dtypes import dtype_name
from stitcher._src.device.placement import own_programs
from stitcher._src.device.values import read_any_leaf
from stitcher._src.index.locations import in_steps
from stitcher._src.index.schema import DerivedLeaf, Field, Leaf, Schema
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.packing.derived import Derive, Recipe, name_of
from stitcher._src.packing.digest import differ
from stitcher_storage import DamagedStore, Evicted


def with_functions(schema: Schema, derive: Derive, *, in_goal: bool = True) -> Schema:
    """Returns the schema with `derive`'s functions. Its other derived keys stay unreadable.

    Args:
        in_goal: Whether a goal that is stored like an observation gets the derived keys too. It is
            ignored if the schema already has derived keys.
    """
    if not derive:
        return schema
    obs, goal, leaves = schema.obs, schema.goal, {x.key: x for x in schema.obs.derived}
    like = obs.build([_row_like(leaf) for leaf in obs.leaves])
    for key, function in derive.items():
        _check_key(key, obs)
        recorded = leaves.pop(key, None)
        if function is None:
            continue
        with own_programs():
            recipe = Recipe.trace(key, function, like, 0)
        label, kind = f"obs[{key!r}]", (recipe.shape, dtype_name(recipe.dtype))
        if recorded and kind != (recorded.shape, recorded.dtype):
            gives = f"{kind[1]}{list(kind[0])}, not {recorded.dtype}{list(recorded.shape)}"
            raise _changed(recorded, f"its rows are {gives}")
        leaves[key] = DerivedLeaf(
            label, label, *kind, field="obs", key=key, function=name_of(function), recipe=recipe
        )
    derived = tuple(sorted(leaves.values(), key=lambda leaf: leaf.label))
    fields = {**schema.fields, "obs": replace(obs, derived=derived)}
    if goal.derived if obs.derived else in_goal and _kinds(goal) == _kinds(obs):
        fields["goal"] = replace(goal, derived=tuple(map(_in_goal, derived)))
    return replace(schema, fields=fields)


def check_all_given(schema: Schema) -> None:
    """Raises a `ValueError` that names the first function that is lacking."""
    for leaf in schema.derived:
        leaf.checked_recipe()


def check_unchanged(snapshot: Snapshot, stored: Schema) -> None:
    """Raises a `ValueError` if a function no longer gives what it gave for the store's probes.

    Args:
        stored: The schema as the store has it, which names the functions that it was written with.
    """
    recorded = {leaf.name: leaf for leaf in stored.derived}
    for leaf in snapshot.schema.derived:
        probes = snapshot.held_probes(leaf)
        if not (probes and leaf.recipe and leaf.name in recorded):
            continue
        time, lane, *words = np.array(probes).T
        theirs, wrong = np.stack(words, axis=-1).astype(np.uint32), np.ones(len(time), bool)
        with contextlib.suppress(DamagedStore, Evicted):  # Reading those rows will raise.
            # Older stores have digests in their device's default matmul precision.
            for recipe in (leaf.recipe, replace(leaf.recipe, exact=False)):
                if wrong.any():
                    rows = read_any_leaf(
                        snapshot, replace(leaf, recipe=recipe), in_steps(time, lane)
                    )
                    wrong &= differ(leaf.to_numpy(rows), theirs, recipe)
            if wrong.any():
                at = f"step {time[wrong][0]} of lane {lane[wrong][0]}"
                raise _changed(recorded[leaf.name], f"it gives other values for {at}")


def _changed(recorded: DerivedLeaf, how: str) -> ValueError:
    return ValueError(
        f"derive[{recorded.key!r}] has changed: {how}. The store was written with "
        f"{recorded.function}. Pass that function as it was. A reader can try another under a new "
        f"key, and leave this one out with derive={{{recorded.key!r}: None}}."
    )


def _check_key(key: Key, obs: Field) -> None:
    tree = obs.build(obs.leaves)
    if key in trees.keys(tree) and trees.child(tree, key) is not None:
        raise ValueError(
            f"obs[{key!r}] is stored, so it cannot be derived. Give the function a new key."
        )
    if not isinstance(tree, Mapping) and key not in trees.keys(tree):
        found = f"has the fields {trees.keys(tree)}" if trees.keys(tree) else "is a single array"
        raise ValueError(
            f"derive names the key {key!r}, but obs {found}. Make obs a dict, or give it such a "
            "field, which may be None."
        )
    if isinstance(tree, Mapping) and any(type(other) is not type(key) for other in tree):
        raise ValueError(f"derive names the key {key!r}, which is not of the type of obs's keys.")


def _row_like(leaf: Leaf) -> jax.ShapeDtypeStruct:
    if leaf.key_impl:
        keys = jax.eval_shape(lambda: jax.random.key(0, impl=leaf.key_impl))
        return jax.ShapeDtypeStruct(leaf.shape, keys.dtype)
    return jax.ShapeDtypeStruct(leaf.shape, leaf.host_dtype)


def _kinds(field: Field) -> object:
    return field.description, [(leaf.shape, leaf.dtype) for leaf in field.leaves]


def _in_goal(leaf: DerivedLeaf) -> DerivedLeaf:
    label = f"goal[{leaf.key!r}]"
    return replace(leaf, label=label, name=label, field="goal")

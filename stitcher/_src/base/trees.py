"""Pytrees by key, and their structure as JSON, which runs no code when it is read back."""

from collections import OrderedDict, namedtuple
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, PyTreeDef, SequenceKey

from stitcher._src.base.arrays import Key, PyTree

MAX_DEPTH = 32
LEAF = "array"


class ArrayNode:
    """A pytree node that stands for one array, as a packed leaf does. Here it counts as a leaf."""


def _is_array_node(x: object) -> bool:
    return isinstance(x, ArrayNode)


def flatten(tree: PyTree) -> tuple[list[Any], PyTreeDef]:
    """The leaves and the structure."""
    return jax.tree.flatten(tree, _is_array_node)


def paths(tree: PyTree) -> list[tuple[tuple[Key, ...], str]]:
    """Returns each leaf's path, both as a tuple of keys and as Python would write it."""
    leaves = jax.tree_util.tree_leaves_with_path(tree, is_leaf=_is_array_node)
    return [(tuple(map(_key, path)), jax.tree_util.keystr(path)) for path, _ in leaves]


def by_path(tree: PyTree) -> dict[str, Any]:
    """The leaves in their order, each by its path as Python would write it."""
    return {path: x for (_, path), x in zip(paths(tree), flatten(tree)[0], strict=True)}


def names(field: str, tree: PyTree) -> list[list[str]]:
    """Returns the names that select each leaf: first as errors write it, then the dotted names.

    Dotted names go from the field down to the leaf, as in `obs`, then `obs.position`.
    """
    return [
        [field + path, *(".".join(map(str, (field, *keys[:n]))) for n in range(len(keys) + 1))]
        for keys, path in paths(tree)
    ]


def keys(tree: PyTree) -> list[Key]:
    """The top-level keys, field names or positions of a tree. An array has none."""
    return [_key(path[0]) for path, _ in _children(tree)[0] if path]


def child(tree: PyTree, key: Key) -> PyTree:
    return _children(tree)[0][keys(tree).index(key)][1]


def with_child(tree: PyTree, key: Key, value: PyTree) -> PyTree:
    children, structure = _children(tree)
    return structure.unflatten(value if _key(path[0]) == key else old for path, old in children)


def with_children(tree: PyTree, values: Mapping[Key, PyTree]) -> PyTree:
    """The tree with these values at its top-level keys. A dict takes new keys too."""
    if isinstance(tree, Mapping) and values:
        return _dict_like(tree)({**tree, **values})
    for key, value in values.items():
        tree = with_child(tree, key, value)
    return tree


def without(tree: PyTree, unwanted: Collection[Key]) -> PyTree:
    """A dict without these keys, or any other tree with `None` at those that it has."""
    if isinstance(tree, Mapping):
        return _dict_like(tree)({key: x for key, x in tree.items() if key not in unwanted})
    return with_children(tree, {key: None for key in keys(tree) if key in unwanted})


def alike(a: PyTree, b: PyTree) -> bool:
    """Whether two trees have the same structure, shapes and dtypes."""
    (xs, ours), (ys, theirs) = flatten(a), flatten(b)
    return ours == theirs and all(
        np.shape(x) == np.shape(y) and getattr(x, "dtype", None) == getattr(y, "dtype", None)
        for x, y in zip(xs, ys, strict=True)
    )


def describe(tree: PyTree, label: str, depth: int = 0) -> Any:
    """A tree's structure as JSON. Of a class, only the names of its fields are kept."""
    if tree is None:
        return None
    if _is_array_node(tree) or jax.tree_util.all_leaves([tree]):
        return LEAF
    if depth == MAX_DEPTH:
        raise ValueError(f"{label} is nested more than {MAX_DEPTH} deep. Flatten it.")
    children = _children(tree)[0]
    if isinstance(tree, dict) or any(isinstance(path[0], DictKey) for path, _ in children):
        kind = "dict"
    elif any(isinstance(path[0], GetAttrKey) for path, _ in children):
        kind = "record"
    else:
        kind = "list" if isinstance(tree, list) else "tuple"
    if odd := [key for key in keys(tree) if not isinstance(key, str | int)]:
        raise ValueError(f"{label} has the key {odd[0]!r}. Keys must be strings or integers.")
    described = [describe(value, label, depth + 1) for _, value in children]
    return {"kind": kind, "keys": keys(tree), "children": described}


def stand_in(description: Any, depth: int = 0) -> PyTree:
    """A tree of that description, with a named tuple in place of each class."""
    if description is None or description == LEAF:
        return description
    if depth == MAX_DEPTH:
        raise ValueError(f"a tree is nested more than {MAX_DEPTH} deep")
    names = description["keys"]
    children = [stand_in(value, depth + 1) for value in description["children"]]
    match description["kind"]:
        case "dict":
            # JAX sorts a plain dict's keys, and the leaves must keep their order.
            plain = len(set(map(type, names))) <= 1 and names == sorted(names)
            return (dict if plain else OrderedDict)(zip(names, children, strict=True))
        case "record":
            return namedtuple("Record", names, rename=True)(*children)
        case "list":
            return children
        case _:
            return tuple(children)


def _dict_like(tree: PyTree) -> type[dict[Key, PyTree]]:
    return OrderedDict if isinstance(tree, OrderedDict) else dict


def _children(tree: PyTree) -> tuple[list[tuple[Any, PyTree]], PyTreeDef]:
    return jax.tree_util.tree_flatten_with_path(
        tree, is_leaf=lambda node: node is not tree or _is_array_node(node)
    )


def _key(entry: Any) -> Any:
    if isinstance(entry, GetAttrKey):
        return entry.name
    return entry.idx if isinstance(entry, SequenceKey) else getattr(entry, "key", entry)

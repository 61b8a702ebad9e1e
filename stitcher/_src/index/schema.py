"""What a segment looks like: taken from the first one, and demanded of all the others.

JAX is imported only when a tree is built or a PRNG key is measured. `stitcher info` does neither.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from stitcher._src.base.arrays import DType, HostArray, Key, PyTree
from stitcher._src.base.bits import from_words, word_dtype
from stitcher._src.packing import parts
from stitcher._src.packing.parts import Packing
from stitcher._src.packing.patched import Patched

if TYPE_CHECKING:
    from jax.tree_util import PyTreeDef

    from stitcher._src.packing.derived import Recipe

FIELDS = ("obs", "action", "reward", "goal", "extras")


@dataclass(frozen=True)
class Leaf:
    """One array of a segment.

    Attributes:
        label: How an error names it, as in `obs['map']`.
        name: Its name in the store, such as `obs.map`, with unsafe characters replaced.
        shape: Of one row.
        dtype: A dtype's name, or `key<impl>` for PRNG keys.
        auto: Whether its packing, or its lack of one, is planned from the store's first segment.
    """

    label: str
    name: str
    shape: tuple[int, ...]
    dtype: str
    packing: Packing | None = None
    auto: bool = False

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        packing = parts.from_json(entry["packing"]) if entry["packing"] else None
        shape, auto = tuple(entry["shape"]), bool(entry.get("auto"))
        return cls(entry["label"], entry["array"], shape, entry["dtype"], packing, auto)

    def to_json(self) -> dict[str, Any]:
        entry: dict[str, Any] = {"label": self.label, "array": self.name, "shape": list(self.shape)}
        entry |= {"dtype": self.dtype, "packing": self.packing and self.packing.to_json()}
        return entry | ({"auto": True} if self.auto else {})

    @property
    def patched(self) -> Patched | None:
        """Its packing, if that keeps exceptions."""
        return self.packing if isinstance(self.packing, Patched) else None

    @property
    def slots(self) -> int:
        """The exceptions that a row has room for."""
        return min(self.patched.slots, math.prod(self.shape)) if self.patched else 0

    @property
    def may_vary(self) -> bool:
        """Whether the form of its packed rows depends on the data."""
        return self.auto or self.patched is not None

    @cached_property
    def key_impl(self) -> str | None:
        """For PRNG keys, the name of their generator."""
        return self.dtype[4:-1] if self.dtype.startswith("key<") else None

    @cached_property
    def host_shape(self) -> tuple[int, ...]:
        """The shape of a row in NumPy, where a PRNG key is its key data."""
        if not self.key_impl:
            return self.shape
        from stitcher._src.base.dtypes import key_data_shape

        return (*self.shape, *key_data_shape(self.key_impl))

    @cached_property
    def host_dtype(self) -> DType:
        if self.key_impl:
            return np.dtype(np.uint32)
        if self.dtype not in np.sctypeDict:
            import ml_dtypes  # noqa: F401  # It teaches NumPy "bfloat16", and can take a second.
        return np.dtype(self.dtype)

    @cached_property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape of a row in Zarr."""
        if self.packing:
            return (self.packing.nbytes(math.prod(self.shape), self.host_dtype),)
        return self.host_shape

    @cached_property
    def stored_dtype(self) -> DType:
        """Zarr has no bfloat16 or float8, so those are stored as words."""
        dtype = np.dtype(np.uint8) if self.packing else self.host_dtype
        return dtype if issubclass(dtype.type, np.number | np.bool_) else word_dtype(dtype)

    @cached_property
    def raw_bytes(self) -> int:
        """Of one row as the user gave it."""
        return math.prod(self.host_shape) * self.host_dtype.itemsize

    @cached_property
    def stored_bytes(self) -> int:
        """Of one row once it is packed, before compression."""
        return math.prod(self.stored_shape) * self.stored_dtype.itemsize

    @cached_property
    def zero_bytes_are_zeros(self) -> bool:
        """Whether a stored row of zero bytes unpacks to zeros. With `Uint8(low=-1)` it does not."""
        return not self.to_numpy(self.stored_zeros()).any()

    def stored_zeros(self, *leading: int) -> HostArray:
        """Stored rows of zero bytes, with these leading axes."""
        return np.zeros((*leading, *self.stored_shape), self.stored_dtype)

    def to_numpy(self, rows: HostArray) -> HostArray:
        """Stored rows as the user gave them. PRNG keys come as their key data."""
        if not self.packing:
            return rows.view(self.host_dtype)
        words = self.packing.decode(rows, math.prod(self.shape), self.host_dtype)
        return np.reshape(from_words(words, self.host_dtype), (*rows.shape[:-1], *self.shape))


@dataclass(frozen=True, kw_only=True)
class DerivedLeaf(Leaf):
    """An array at a top-level `key` of the `field` `obs` or `goal`, which is never stored.

    Attributes:
        function: The name of the one that computes it, for people.
        recipe: That function, once the user has given it.
    """

    field: str
    key: Key
    function: str
    recipe: "Recipe | None" = None

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        field, key, function = str(entry["field"]), entry["key"], str(entry["function"])
        if field not in ("obs", "goal") or not isinstance(key, str | int):
            raise ValueError(f"{field}[{key!r}] cannot be derived")
        label, shape = f"{field}[{key!r}]", tuple(map(int, entry["shape"]))
        return cls(label, label, shape, entry["dtype"], field=field, key=key, function=function)

    def to_json(self) -> dict[str, Any]:
        entry = {"field": self.field, "key": self.key, "function": self.function}
        return entry | {"shape": list(self.shape), "dtype": self.dtype}

    def checked_recipe(self) -> "Recipe":
        """Raises a `ValueError` that says which function is lacking."""
        if self.recipe is None:
            raise ValueError(
                f"{self.label} is not stored: it is derived by {self.function}, and a store runs "
                f"no code. Pass derive={{{self.key!r}: that function}}, or --derive "
                f"{self.key}=MODULE:NAME to a command. A reader can also leave the key out, with "
                "None in place of the function."
            )
        return self.recipe


@dataclass(frozen=True)
class Field:
    """A field of a segment, such as `obs`.

    Attributes:
        description: Its tree as JSON, from `trees.describe`.
        leaves: In JAX's order.
        known_structure: Its tree with the user's own classes, once a segment has shown them.
        derived: The leaves that are computed from those, and have no place in that tree.
    """

    description: Any
    leaves: tuple[Leaf, ...]
    known_structure: "PyTreeDef | None" = None
    derived: tuple[DerivedLeaf, ...] = ()

    @classmethod
    def from_json(cls, field: Mapping[str, Any]) -> Self:
        derived = tuple(map(DerivedLeaf.from_json, field.get("derived", ())))
        return cls(field["tree"], tuple(map(Leaf.from_json, field["leaves"])), derived=derived)

    def to_json(self) -> dict[str, Any]:
        field = {"tree": self.description, "leaves": [leaf.to_json() for leaf in self.leaves]}
        return field | ({"derived": [x.to_json() for x in self.derived]} if self.derived else {})

    @cached_property
    def structure(self) -> "PyTreeDef":
        """Its tree, with named tuples in place of the user's classes while those are not known."""
        from stitcher._src.base import trees

        if self.known_structure is None:
            return trees.flatten(trees.stand_in(self.description))[1]
        return self.known_structure

    def build(self, values: Sequence[object]) -> PyTree:
        """The tree with these values as its leaves."""
        return self.structure.unflatten(values)

    def build_all(
        self, values: Sequence[Any], derive: Callable[[DerivedLeaf, list[Any]], object]
    ) -> PyTree:
        """`build`, with `derive(leaf, the values of its sources)` for each derived leaf."""
        if not self.derived:
            return self.build(values)
        from stitcher._src.base import trees

        derived = {x.key: derive(x, _sources(x, values)) for x in self.derived}
        return trees.with_children(self.build(values), derived)

    def outline(self) -> PyTree:
        """The tree as a batch has it, with a `Leaf` for each array."""
        return self.build_all(self.leaves, lambda leaf, _: leaf)

    def part(self, key: Key | None) -> "Field":
        """The subtree at a top-level key, or all of it for `None`."""
        return self if key is None else self._parts[key]

    @cached_property
    def _parts(self) -> dict[Key, "Field"]:
        from stitcher._src.base import trees

        tree, fields = self.build(self.leaves), {}
        for key in trees.keys(tree):
            leaves, structure = trees.flatten(trees.child(tree, key))
            fields[key] = Field(None, tuple(leaves), structure)
        for leaf in self.derived:
            fields[leaf.key] = _DerivedPart(None, tuple(_sources(leaf, self.leaves)), None, (leaf,))
        return fields


class _DerivedPart(Field):
    """One derived leaf alone. Its `leaves` are the sources of that."""

    def build_all(
        self, values: Sequence[Any], derive: Callable[[DerivedLeaf, list[Any]], object]
    ) -> PyTree:
        return derive(self.derived[0], list(values))


def _sources(leaf: DerivedLeaf, values: Sequence[Any]) -> list[Any]:
    return [values[i] for i in leaf.recipe.used] if leaf.recipe else []


@dataclass(frozen=True)
class Schema:
    """The lanes and the fields of a buffer's segments. A *lane* is one environment.

    Attributes:
        fields: Those of `FIELDS`, which have a row for each step.
        state: The recurrent state, which has a row for each segment.
        has_final_obs: Whether segments carry `final_obs`.
        awaits_plans: Whether its `"auto"` leaves have yet to see any values. No store's does.
    """

    lanes: int
    fields: Mapping[str, Field]
    state: Field
    has_final_obs: bool
    awaits_plans: bool = False

    @classmethod
    def from_json(cls, schema: Mapping[str, Any]) -> Self:
        fields = {name: Field.from_json(schema["fields"][name]) for name in FIELDS}
        state = Field.from_json(schema.get("state", {"tree": None, "leaves": []}))
        return cls(int(schema["lanes"]), fields, state, bool(schema["final_obs"]))

    def to_json(self) -> dict[str, Any]:
        fields = {name: field.to_json() for name, field in self.fields.items()}
        schema = {"lanes": self.lanes, "final_obs": self.has_final_obs, "fields": fields}
        return schema | ({"state": self.state.to_json()} if self.state.description else {})

    @property
    def obs(self) -> Field:
        return self.fields["obs"]

    @property
    def action(self) -> Field:
        return self.fields["action"]

    @property
    def reward(self) -> Field:
        return self.fields["reward"]

    @property
    def goal(self) -> Field:
        return self.fields["goal"]

    @property
    def extras(self) -> Field:
        return self.fields["extras"]

    @cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        """All that have a row for each step, those of `obs` first."""
        return tuple(leaf for field in self.fields.values() for leaf in field.leaves)

    @cached_property
    def derived(self) -> tuple[DerivedLeaf, ...]:
        return (*self.obs.derived, *self.goal.derived)

    @cached_property
    def varying(self) -> tuple[Leaf, ...]:
        """The leaves that are `"auto"` or `Patched`."""
        return tuple(leaf for leaf in self.leaves if leaf.may_vary)

    @property
    def final_leaves(self) -> tuple[Leaf, ...]:
        return self.obs.leaves if self.has_final_obs else ()

    @property
    def from_store(self) -> bool:
        """Whether it was read from a store, and no segment has shown the user's classes since."""
        return self.obs.known_structure is None

    def with_structures(self, structures: Mapping[str, "PyTreeDef"]) -> Self:
        """This schema with the user's classes, given for each field and for `"state"`."""
        fields = {n: replace(f, known_structure=structures[n]) for n, f in self.fields.items()}
        state = replace(self.state, known_structure=structures["state"])
        return replace(self, fields=fields, state=state)

    def with_plans(self, packings: Mapping[str, Packing | None]) -> Self:
        """This schema with other packings for the leaves of these names."""

        def planned(x: Leaf) -> Leaf:
            return replace(x, packing=packings[x.name]) if x.name in packings else x

        fields = {
            name: replace(field, leaves=tuple(map(planned, field.leaves)))
            for name, field in self.fields.items()
        }
        return replace(self, fields=fields, awaits_plans=False)

    def without_plans(self) -> Self:
        """What the schemas of stores have in common whose `"auto"` leaves saw other values."""
        return self.with_plans({leaf.name: None for leaf in self.leaves if leaf.auto})

"""What a segment looks like: taken from the first one, and demanded of all the others.

JAX is imported only when a tree is built or a PRNG key is measured. `stitcher info` does neither.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from stitcher._src.base.arrays import DType, HostArray, Key, PyTree
from stitcher._src.base.bits import from_words, word_dtype
from stitcher._src.packing import parts
from stitcher._src.packing.parts import Packing

if TYPE_CHECKING:
    from jax.tree_util import PyTreeDef

FIELDS = ("obs", "action", "reward", "goal", "extras")


@dataclass(frozen=True)
class Leaf:
    """One array of a segment.

    Attributes:
        label: How an error names it, as in `obs['map']`.
        name: Its name in the store, such as `obs.map`, with unsafe characters replaced.
        shape: Of one row.
        dtype: A dtype's name, or `key<impl>` for PRNG keys.
    """

    label: str
    name: str
    shape: tuple[int, ...]
    dtype: str
    packing: Packing | None = None

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        packing = parts.from_json(entry["packing"]) if entry["packing"] else None
        return cls(entry["label"], entry["array"], tuple(entry["shape"]), entry["dtype"], packing)

    def to_json(self) -> dict[str, Any]:
        entry = {"label": self.label, "array": self.name, "shape": list(self.shape)}
        return entry | {"dtype": self.dtype, "packing": self.packing and self.packing.to_json()}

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


@dataclass(frozen=True)
class Field:
    """A field of a segment, such as `obs`.

    Attributes:
        description: Its tree as JSON, from `trees.describe`.
        leaves: In JAX's order.
        known_structure: Its tree with the user's own classes, once a segment has shown them.
    """

    description: Any
    leaves: tuple[Leaf, ...]
    known_structure: "PyTreeDef | None" = None

    @classmethod
    def from_json(cls, field: Mapping[str, Any]) -> Self:
        return cls(field["tree"], tuple(map(Leaf.from_json, field["leaves"])))

    def to_json(self) -> dict[str, Any]:
        return {"tree": self.description, "leaves": [leaf.to_json() for leaf in self.leaves]}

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
        return fields


@dataclass(frozen=True)
class Schema:
    """The lanes and the fields of a buffer's segments. A *lane* is one environment.

    Attributes:
        fields: Those of `FIELDS`, which have a row for each step.
        state: The recurrent state, which has a row for each segment.
        has_final_obs: Whether segments carry `final_obs`.
    """

    lanes: int
    fields: Mapping[str, Field]
    state: Field
    has_final_obs: bool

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

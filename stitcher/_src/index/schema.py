"""The structure of a segment: taken from the first one, and required of all later ones.

JAX is imported only when a tree is built, which `stitcher info` never does.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from stitcher._src.base.arrays import Key, PyTree
from stitcher._src.index.leaf import DerivedLeaf as DerivedLeaf
from stitcher._src.index.leaf import Leaf as Leaf
from stitcher._src.packing.parts import Packing

if TYPE_CHECKING:
    from jax.tree_util import PyTreeDef


FIELDS = ("obs", "action", "reward", "goal", "extras")


@dataclass(frozen=True)
class Field:
    """A field of a segment, such as `obs`.

    Attributes:
        description: Its tree as JSON, from `trees.describe`.
        leaves: The stored leaves, in JAX's order.
        known_structure: Its tree with the user's own classes, once a segment has shown them.
        derived: The leaves that are computed from the stored ones. They are not in the tree.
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
    """A field of one derived leaf. Its `leaves` are that leaf's sources."""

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
        fields: The fields named in `FIELDS`, which have a row for each step.
        state: The recurrent state, which has a row for each segment.
        has_final_obs: Whether segments carry `final_obs`.
        awaits_plans: Whether its `"auto"` leaves still lack their packings. Never so in a store.
        whole_episodes: Whether it is fed by `add_episode`, which lays episodes end to end in one
            lane.
        stale_rewards: Whether a reader's goals differ from those that the stored rewards are for.
    """

    lanes: int
    fields: Mapping[str, Field]
    state: Field
    has_final_obs: bool
    awaits_plans: bool = False
    whole_episodes: bool = False
    stale_rewards: bool = False

    @classmethod
    def from_json(cls, schema: Mapping[str, Any]) -> Self:
        fields = {name: Field.from_json(schema["fields"][name]) for name in FIELDS}
        state = Field.from_json(schema.get("state", {"tree": None, "leaves": []}))
        whole = bool(schema.get("whole_episodes"))
        return cls(int(schema["lanes"]), fields, state, bool(schema["final_obs"]), False, whole)

    def to_json(self) -> dict[str, Any]:
        fields = {name: field.to_json() for name, field in self.fields.items()}
        schema = {"lanes": self.lanes, "final_obs": self.has_final_obs, "fields": fields}
        schema |= {"whole_episodes": True} if self.whole_episodes else {}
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
        """All stored leaves that have a row for each step, those of `obs` first."""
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
        """Returns the schema without the packings that `"auto"` chose, to compare stores."""
        return self.with_plans({leaf.name: None for leaf in self.leaves if leaf.auto})

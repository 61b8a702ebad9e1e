"""`Contents`: the goals to draw and the leaves to decode, for one form of batch.

They cover what `only` asks for, and whatever the rewards, the masks and the goals depend on.
"""

from collections.abc import Iterable
from typing import NamedTuple

import jax

from stitcher._src.base.arrays import PyTree
from stitcher._src.index.schema import DerivedLeaf, Field, Leaf, Schema
from stitcher._src.read import only
from stitcher._src.read.request import BatchSpec
from stitcher._src.relabel.relabeler import Relabeler
from stitcher._src.relabel.relabelers import Relabelers


class GoalPlan(NamedTuple):
    """One goal for each row.

    Attributes:
        name: Its name in `batch.goals`, or `None` for `batch.goal`.
        key: The key of its states in `Contents.fields`.
        salt: Makes its random numbers independent of the other goals'.
        is_read: Whether its value is needed. Its index is drawn in any case.
        is_rewarded: Whether rewards under it are needed.
        sees_own: Whether the rows' own goals are used.
        stack: The number of frames in a goal.
    """

    name: str | None
    relabel: Relabeler
    key: str
    salt: int
    is_read: bool
    is_rewarded: bool
    sees_own: bool
    stack: int

    @property
    def is_scored(self) -> bool:
        return self.is_rewarded or self.relabel.ends_at_goal


class Contents(NamedTuple):
    """What `Rows` hold.

    Attributes:
        goals: The goals to draw. The goal of `relabel` comes first.
        fields: A segment's fields, plus `"next_obs"` for single transitions, the goals' states, and
            the recurrent `"state"`.
        read: For each of those fields, the names of the leaves that are read or derived.
    """

    goals: tuple[GoalPlan, ...]
    fields: dict[str, Field]
    read: dict[str, frozenset[str]]

    def leaves(self, name: str) -> list[Leaf | None]:
        """A field's stored leaves, with `None` for those that are not read."""
        return [x if x.name in self.read[name] else None for x in self.fields[name].leaves]


def contents_of(schema: Schema, relabelers: Relabelers, spec: BatchSpec) -> Contents:
    """Returns the contents. Raises a `ValueError` if the schema lacks a named leaf or a goal."""
    for _, relabel in relabelers.named:
        relabel.check_schema(schema)
    outlines = _outlines(schema, relabelers)
    only.check_leaves(spec.only, outlines)
    asked = {name: only.part(spec.only, name, tree) for name, tree in outlines.items()}
    goals = tuple(_goal_plans(schema, relabelers, spec, asked))

    fields = dict(schema.fields, next_obs=schema.obs, state=schema.state)
    needed: dict[str, list[PyTree]] = {name: [asked[name]] for name in fields}
    needed["reward"] += [asked["own_reward"]] * bool(spec.window)
    # A return stops where the row's own goal changes.
    own = spec.n_step > 1 or only.has_field(spec.only, "own_goal" if spec.window else "goal")
    needed["goal"] = [schema.goal.outline()] * own
    for goal in (goal for goal in goals if goal.is_read):
        relabel = goal.relabel
        if field := relabel.goal_field(schema):
            fields[goal.key], needed[goal.key] = field, [field.outline()]
        if relabel.desired is not None:
            needed["obs"].append(schema.obs.part(relabel.desired).outline())
        elif goal.sees_own:
            needed["goal"].append(schema.goal.outline())
        if goal.is_scored:
            scored = "obs" if relabel.reward_at == "current" else "next_obs"
            needed[scored].append(schema.obs.part(relabel.achieved_key).outline())
            needed["extras"].append(schema.extras.outline())
            needed["reward"] += [schema.reward.outline()] * goal.is_rewarded
    if not spec.is_plain:
        needed["obs"] += needed["next_obs"]
        del fields["next_obs"]
    if spec.start != "segment":
        del fields["state"]
    return Contents(goals, fields, {name: _names(schema, needed[name]) for name in fields})


def _goal_plans(
    schema: Schema, relabelers: Relabelers, spec: BatchSpec, asked: dict[str, PyTree]
) -> Iterable[GoalPlan]:
    def stack(relabel: Relabeler) -> int:
        return spec.stack if relabelers.named and relabel.goal_field(schema) else 1

    if main := relabelers.main:
        rewarded = main.gives_reward and only.has_field(spec.only, "reward")
        shown = any(only.has_field(spec.only, name) for name in ("goal", "own_goal"))
        if main.desired is not None:  # It is written into the observations.
            places = jax.tree.leaves(schema.obs.part(main.desired).outline())
            shown |= any(x in places for x in jax.tree.leaves([asked["obs"], asked["next_obs"]]))
        # How far a sequence is valid depends on its goal.
        is_read = shown or rewarded or main.ends_at_goal or spec.length != 1
        yield GoalPlan(None, main, "goal 0", 0, is_read, rewarded, True, stack(main))
    for salt, (name, relabel) in enumerate(relabelers.named, 1):
        if (asked["goals"] or {}).get(name):
            # If every row is relabeled, the stored goal is unused and may be of another kind.
            uses_own = relabel.relabel_chance < 1 or relabel.reads_own_goal
            sees_own = relabel.desired is not None or (uses_own and bool(schema.goal.leaves))
            needs = True, relabel.gives_reward, sees_own
            yield GoalPlan(name, relabel, f"goal {salt}", salt, *needs, stack(relabel))


def _outlines(schema: Schema, relabelers: Relabelers) -> dict[str, PyTree]:
    """The tree of each field of a batch that `only` can leave out."""
    outlines = {name: field.outline() for name, field in schema.fields.items()}
    if (main := relabelers.main) and not schema.goal.leaves:
        key = main.achieved_key if main.desired is None else main.desired
        if key is not None or not callable(main.achieved):
            outlines["goal"] = schema.obs.part(key).outline()
    return outlines | {
        "next_obs": outlines["obs"],
        "own_goal": outlines["goal"],
        "own_reward": outlines["reward"],
        "state": schema.state.outline(),
        "goals": {name: True for name, _ in relabelers.named},
    }


def _names(schema: Schema, outlines: PyTree) -> frozenset[str]:
    """Returns the names of the leaves in these trees, and of the derived leaves' sources."""
    leaves = jax.tree.leaves(outlines)
    for leaf in [x for x in leaves if isinstance(x, DerivedLeaf) and x.recipe]:
        leaves += [schema.fields[leaf.field].leaves[i] for i in leaf.checked_recipe().used]
    return frozenset(leaf.name for leaf in leaves)

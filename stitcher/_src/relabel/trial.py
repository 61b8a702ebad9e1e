"""Traces a relabeler on a schema, to reject a reward of the wrong form before any `add`."""

import jax
import jax.numpy as jnp

from stitcher._src.base.arrays import PyTree
from stitcher._src.index.schema import Field, Leaf, Schema
from stitcher._src.relabel.relabeler import Relabeler, has_one_reward
from stitcher._src.relabel.transitions import Origin, RowFlags, Transitions, own_goal, to_batch


def check_relabeling(relabel: Relabeler | None, schema: Schema) -> None:
    """Raises a `ValueError` if segments like these cannot be relabeled so."""
    if relabel:
        relabel.check_schema(schema)
        _check_rewards(relabel, schema)


def _check_rewards(relabel: Relabeler, schema: Schema) -> None:
    """Raises a `ValueError` unless new rewards have the tree and the shapes of the stored ones.

    It only traces the user's functions. With `jit=False`, errors appear at the first batch instead.
    """
    if has_one_reward(schema) or not (relabel.jit and relabel.gives_reward):
        return
    # More than any axis of a reward has, so that `[agents, N]` cannot pass for `[N, agents]`.
    rows = 1 + max(max(leaf.shape, default=1) for leaf in schema.reward.leaves)

    def zeros(field: Field) -> PyTree:
        return jax.tree.map(lambda leaf: _zeros(leaf, rows), field.outline())

    def score() -> None:
        obs, action, reward, goal, extras = map(zeros, schema.fields.values())
        field = relabel.goal_field(schema)
        source = zeros(field) if field else own_goal(relabel, obs, goal)
        mask, index = jnp.zeros(rows, bool), jnp.zeros((rows, 3), jnp.int32)
        flags, origin = RowFlags(mask, mask, mask), Origin(mask, index, index)
        stored = Transitions(obs, action, reward, goal, extras, obs, source, flags, origin)
        to_batch(stored, jnp.ones(()), relabel)

    jax.eval_shape(score)


def _zeros(leaf: Leaf, rows: int) -> jax.Array:
    x = jnp.zeros((rows, *leaf.host_shape), jax.dtypes.canonicalize_dtype(leaf.host_dtype))
    return jax.random.wrap_key_data(x, impl=leaf.key_impl) if leaf.key_impl else x

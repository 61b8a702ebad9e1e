"""The pieces that were read ahead for a pool, as a record that a checkpoint saves, and back."""

import json
from collections.abc import Sequence

import jax
import numpy as np

from stitcher._src.base.arrays import Array, HostArray, NamedArrays
from stitcher._src.read.pool.layout import PoolLayout
from stitcher._src.read.pool.pieces import Piece, Send, stay


def describe(layout: PoolLayout, *, unfinished: bool) -> str:
    """All that decides which stretches a store gives, and their form. It outlasts the process."""
    relabel, goals = layout.relabel, None
    if relabel:
        field = relabel.goal_field(layout.schema)
        leaves = field and [leaf.name for leaf in field.leaves]
        goals = [relabel.strategy_name, relabel.k, relabel.fraction, relabel.desired, leaves]
    description = {
        "rows": layout.rows,
        "spec": layout.spec.describe(),
        "shards": [layout.shards, layout.local_shards],
        "piece": layout.piece,
        "unfinished": unfinished,
        "goals": goals,
        "arrays": [[x.dtype.name, *x.shape] for x in jax.tree.leaves(layout.shapes(1))],
    }
    return json.dumps(description, default=str)


def to_record(
    pieces: Sequence[Piece], layout: PoolLayout, send: Send, description: str
) -> NamedArrays:
    """The pieces as they were before they were sent. It fetches them from their devices."""
    record = {
        "description": np.array(description),
        "in_jit": np.array(send is stay),
        "sizes": np.array([piece.size for piece in pieces]),
    }
    for i, piece in enumerate(pieces):
        for j, x in enumerate(jax.tree.leaves(piece.stretches)):
            record[f"{i}/{j}"] = _unpadded(_local_rows(x), layout.local_shards, piece.size)
    return record


def is_for(record: NamedArrays, description: str) -> bool:
    return str(record["description"]) == description


def to_pieces(record: NamedArrays, layout: PoolLayout, send: Send) -> list[Piece]:
    """Sends the pieces of a record that `is_for` this layout.

    As with those that were never saved, `in_jit` and the host do not take each other's.
    """
    if record["in_jit"] != (send is stay):
        return []
    leaves, tree = jax.tree.flatten(layout.shapes(1))
    pieces = []
    for i, size in enumerate(record["sizes"].tolist()):
        stretches = jax.tree.unflatten(tree, [record[f"{i}/{j}"] for j in range(len(leaves))])
        pieces.append(send(Piece(stretches, size)))
    return pieces


def _local_rows(x: Array) -> HostArray:
    """This process's rows of an array that may be split along its first axis."""
    if not isinstance(x, jax.Array):
        return x
    parts = {shard.index[0].start or 0: shard.data for shard in x.addressable_shards}
    return np.concatenate([np.asarray(parts[start]) for start in sorted(parts)])


def _unpadded(x: HostArray, shards: int, size: int) -> HostArray:
    row = x.shape[1:]
    return x.reshape(shards, -1, *row)[:, :size].reshape(-1, *row)

"""Leaves by their names, and the table with a row for each step."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from tqdm import tqdm

from stitcher._src.base import trees
from stitcher._src.base.arrays import HostArray
from stitcher._src.index.schema import DerivedLeaf, Leaf, Schema
from stitcher._src.inspect.columns import Source, Table
from stitcher._src.inspect.episode import Episode, state_count
from stitcher._src.inspect.sweep import Sweep

Leaves: TypeAlias = bool | str | Iterable[str] | None

_SMALL = 128  # `True` selects the leaves with at most this many numbers.
_FRAME = 1024  # A leaf with this many numbers counts as a frame.
_OF_EPISODES = ("store", "id", "lane", "running")
_OWN = ("episode", "step", "terminated", "truncated", "running")


class Named(NamedTuple):
    """A leaf of a field, or of `next_obs`, and its name with dots."""

    name: str
    field: str
    leaf: Leaf

    @property
    def columns(self) -> list[str]:
        """A name for each of its numbers."""
        indices = np.ndindex(self.leaf.host_shape)
        return [self.name + (str(list(index)) if index else "") for index in indices]

    def read(self, episode: Episode, *, final: bool = False) -> HostArray:
        """`[length, numbers]`. With `final`, a leaf of `obs` ends with a known final state."""
        is_next = self.field == "next_obs"
        count = state_count(episode) if is_next or (final and self.field == "obs") else len(episode)
        rows = np.asarray(episode._leaf(self.leaf, count))  # noqa: SLF001
        rows = rows.reshape(count, math.prod(self.leaf.host_shape))
        if rows.dtype.kind not in "biufc":  # Such as bfloat16, which pandas lacks.
            rows = rows.astype(np.float32)
        if is_next and count == episode.length:
            rows = np.vstack([rows, np.full((1, rows.shape[1]), np.nan, np.float32)])
        return rows[is_next:]


def check_leaves(argument: str, names: Leaves) -> list[str] | bool:
    if names is None or isinstance(names, bool):
        return bool(names)
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(
            f'{argument} takes True, or names of leaves such as ["obs.position", "action"], not '
            f"{names!r}."
        )
    return list(map(str, listed))


def all_leaves(schema: Schema) -> dict[Named, list[str]]:
    """Maps each leaf to all the names that select it, which are the names that `only=` accepts."""
    leaves = {}
    for field in (*schema.fields, "next_obs"):
        outline = schema.fields[field.removeprefix("next_")].outline()
        for names, leaf in zip(trees.names(field, outline), trees.flatten(outline)[0], strict=True):
            leaves[Named(names[-1], field, leaf)] = names
    return leaves


def find_leaves(schema: Schema, argument: str, names: Sequence[str] | bool) -> list[Named]:
    """The leaves with these names, or for `True` all small ones. A frame is refused."""
    leaves = all_leaves(schema)
    sizes = {x: math.prod(x.leaf.host_shape) for x in leaves if x.field != "next_obs"}
    small = [x for x, n in sizes.items() if 0 < n <= _SMALL and not isinstance(x.leaf, DerivedLeaf)]
    if isinstance(names, bool):
        return small if names else []
    found = []
    for name in names:
        if not (own := [x for x, aliases in leaves.items() if name in aliases]):
            known = ", ".join(x.name for x in sizes)
            raise ValueError(f"{argument} has {name!r}, which is no leaf. The leaves are {known}.")
        found += own
    for x in found:
        if (size := math.prod(x.leaf.host_shape)) >= _FRAME:
            raise ValueError(
                f"{argument} asks for {x.name}, a frame of {size:,} numbers. Name smaller leaves, "
                f"such as {', '.join(x.name for x in small)}. plots.filmstrip shows frames."
            )
    return list(dict.fromkeys(found))


def step_table(
    sources: Sequence[Source],
    places: HostArray,
    episodes: Table,
    own: Sequence[str],
    found: Sequence[list[Named]],
    *,
    progress: bool,
) -> Table:
    """A row for each step of some episodes.

    Args:
        places: Each episode's position among the episodes of all the sources.
        episodes: The table of those episodes.
        own: The user's columns in that table, which are repeated at each step.
        found: The leaves to read in each source or, with no source, to make empty columns for.
    """
    lengths = episodes["length"]
    position = np.arange(len(lengths)).repeat(lengths)
    step = np.arange(len(position)) - (np.cumsum(lengths) - lengths)[position]
    table = {"episode": position}
    table |= {name: episodes[name][position] for name in _OF_EPISODES if name in episodes}
    table["step"] = step
    last = step == lengths[position] - 1
    last &= ~np.asarray(episodes.get("running", 0 * lengths), bool)[position]
    table |= {name: last & episodes[name][position] for name in ("terminated", "truncated")}
    columns = [[name for x in leaves for name in x.columns] for leaves in found]
    if any(x != columns[0] for x in columns):
        raise ValueError(
            "These stores differ in those leaves or their shapes. Name leaves that they share, or "
            "make a table of each store."
        )
    if clash := set(own) & {*_OWN, *(name for x in columns for name in x)}:
        raise ValueError(f"{min(clash)!r} is a column of the steps. Give yours another name.")
    values: list[list[HostArray]] = []
    total = sum(len(source.ids) for source in sources)
    with tqdm(None, "Reading steps", total, delay=1, leave=False, disable=not progress) as bar:
        for source, leaves in zip(sources, found, strict=False):
            sweep, read = Sweep(*source[:3]), {}
            for at, place in enumerate(sweep.order.tolist()):
                episode = sweep.episode(at, source.store)
                read[place] = [x.read(episode) for x in leaves]
                bar.update()
            values += [read[place] for place in range(len(read))]
    for i, x in enumerate(found[0] if found else ()):
        none = np.zeros((0, len(x.columns)), x.leaf.host_dtype)
        rows = np.concatenate([values[place][i] for place in places.tolist()] or [none])
        table |= dict(zip(x.columns, np.ascontiguousarray(rows.T), strict=True))
    return table | {name: episodes[name][position] for name in own}

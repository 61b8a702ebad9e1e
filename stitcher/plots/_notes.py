"""What is written beside a frame: the goal that the agent was given, and what it unlocked."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

import jax
import numpy as np

from stitcher._src.base import trees
from stitcher._src.base.arrays import PyTree
from stitcher._src.inspect.episode import Episode
from stitcher._src.inspect.goal_counts import check_names, goal_name, is_small
from stitcher._src.inspect.lazy import LazyArray
from stitcher._src.relabel.relabeler import check_key
from stitcher.plots._frames import Key

Names: TypeAlias = Sequence[str] | None

_READ_BYTES = 2**24
_LISTED_STEPS = 2


class Notes:
    """The goal and unlock labels of an episode's frames. The arguments are as for `filmstrip`.

    Attributes:
        goal: Each row's own goal, with lazy leaves, or `None`.
    """

    def __init__(self, episode: Episode, names: Names, achieved: Key, desired: Key) -> None:
        check_key("achieved", achieved, episode.obs)
        check_key("desired", desired, episode.obs)
        self._episode, self._names = episode, check_names(names)
        self.goal: PyTree = episode.goal if desired is None else trees.child(episode.obs, desired)
        # The text leaves out a goal's derived leaves, whose functions may be missing.
        derived = [] if desired is not None else episode._snapshot.schema.goal.derived  # noqa: SLF001
        self._plain = trees.without(self.goal, [x.key for x in derived]) if derived else self.goal
        self._mask = self._find_mask(achieved)

    @property
    def goal_is_large(self) -> bool:
        """Whether there is a goal with too many numbers to be written out."""
        return bool(jax.tree.leaves(self.goal)) and not is_small(self._plain, leading=1)

    def goals(self, steps: Sequence[int]) -> list[str]:
        """For each state, its row's goal in words, or "". The final state has the last row's."""
        if not is_small(self._plain, leading=1):
            return [""] * len(steps)
        leaves, structure = trees.flatten(self._plain)
        rows = zip(*(x[np.minimum(steps, len(x) - 1)] for x in leaves), strict=True)
        return [f"goal: {goal_name(structure.unflatten(x), self._names, digits=3)}" for x in rows]

    def unlocks(self, steps: Sequence[int], most: int) -> list[list[str]]:
        """Returns, for each state, at most `most` lines on the goals that became true in the mask.

        The lines cover the steps since the previous state in `steps`. For the earliest state, they
        cover only its own step.
        """
        shown = sorted(set(steps))
        gains: dict[int, dict[int, list[int]]] = {step: defaultdict(list) for step in shown}
        if (mask := self._mask) is not None:
            at_once = max(_READ_BYTES * len(mask) // mask.nbytes, 1)
            for first in range(max(shown[0], 1), shown[-1] + 1, at_once):
                held = mask[first - 1 : min(first + at_once, shown[-1] + 1)].astype(bool)
                for row, id in np.argwhere(held[1:] & ~held[:-1]).tolist():
                    gains[shown[bisect_left(shown, first + row)]][id].append(first + row)
        return [self._lines(gains[step], most) for step in steps]

    def _lines(self, gains: dict[int, list[int]], most: int) -> list[str]:
        lines = []
        for id, steps in gains.items():
            name = self._names[id] if self._names else f"goal {id}"
            more = f" and {len(steps) - _LISTED_STEPS:,} more" if len(steps) > _LISTED_STEPS else ""
            lines.append(f"+ {name} at {', '.join(map(str, steps[:_LISTED_STEPS]))}{more}")
        if len(lines) > most:
            lines[most - 1 :] = [f"+ {len(lines) - most + 1:,} more goals"]
        return lines

    def _find_mask(self, achieved: Key) -> LazyArray | None:
        states, names = self._episode.states, self._names
        if achieved is not None:
            mask = trees.child(states, achieved)
            if not isinstance(mask, LazyArray) or mask.ndim != 2:
                raise ValueError(f"achieved={achieved!r} must name a mask [G] over the goals.")
            if names is not None and len(names) != mask.shape[1]:
                raise ValueError(f"names has {len(names)} entries, for {mask.shape[1]} goals.")
            return mask
        if names is None:
            return None
        leaves = {key: trees.child(states, key) for key in trees.keys(states)}
        fit = {k: x for k, x in leaves.items() if getattr(x, "shape", ())[1:] == (len(names),)}
        masks = {key: x for key, x in fit.items() if x.dtype == bool}
        is_goal_set = self._episode.remap_ids is not None
        masks = masks or (fit if is_goal_set else {})
        if len(masks) > 1:
            raise ValueError(
                f"Any of {list(masks)} may be the mask of goals. Say which: achieved=..."
            )
        if not masks and (is_goal_set or not is_small(self.goal, leading=1)):
            raise ValueError(
                f"names has {len(names)} entries, and obs has no mask of as many bools. Give a "
                "name for each goal, and the key of a mask of another dtype as achieved=..."
            )
        return next(iter(masks.values()), None)

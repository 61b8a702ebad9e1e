"""Success rates and scores from a mask of achievements, as Craftax and Crafter define them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stitcher._src.base.arrays import Floats, HostArray, Key, Mask
from stitcher._src.device.values import read_any_leaf
from stitcher._src.index.locations import locate
from stitcher._src.inspect.columns import Source, Table
from stitcher._src.inspect.curves import Run, means
from stitcher._src.inspect.goal_counts import check_names
from stitcher._src.inspect.steps import all_leaves

# Craftax's names, by id. Classic has the first 22. Importing them would start a JAX backend.
NAMES = """
    collect_wood place_table eat_cow collect_sapling collect_drink make_wood_pickaxe make_wood_sword
    place_plant defeat_zombie collect_stone place_stone eat_plant defeat_skeleton make_stone_pickaxe
    make_stone_sword wake_up place_furnace collect_coal collect_iron collect_diamond
    make_iron_pickaxe make_iron_sword make_arrow make_torch place_torch make_diamond_sword
    make_iron_armour make_diamond_armour enter_gnomish_mines enter_dungeon enter_sewers enter_vault
    enter_troll_mines enter_fire_realm enter_ice_realm enter_graveyard defeat_gnome_warrior
    defeat_gnome_archer defeat_orc_solider defeat_orc_mage defeat_lizard defeat_kobold defeat_troll
    defeat_deep_thing defeat_pigman defeat_fire_elemental defeat_frost_troll defeat_ice_elemental
    damage_necromancer defeat_necromancer eat_bat eat_snail find_bow fire_bow collect_sapphire
    learn_fireball cast_fireball learn_iceball cast_iceball collect_ruby make_diamond_pickaxe
    open_chest drink_potion enchant_sword enchant_armour defeat_knight defeat_archer
""".split()  # noqa: SIM905
_CLASSIC = 22
MOST_REWARD = 226  # Of the full game.


class Achievements(NamedTuple):
    """The achievements at the end of each episode that was played to its end.

    Attributes:
        masks: `[episodes, achievements]`.
        is_full_game: Whether the game is the full Craftax, whose score is not a geometric mean.
    """

    run: Run
    masks: Mask
    names: list[str]
    is_full_game: bool

    def over(self, edges: Floats) -> Table:
        """Returns a row for each bin of the run. `stitcher.craftax.scores` explains the columns."""
        ended, percent = self.run.table["ended"], self.masks * np.float32(100)
        rates = 100 * means(ended, self.masks, edges)
        table: Table = {"steps": np.floor(edges[1:]).astype(np.int64)}
        table["episodes"] = np.diff(np.searchsorted(ended, edges, "right"))
        table["return"] = means(ended, self.run.table["return"], edges)
        if self.is_full_game:
            table["return_percent"] = 100 * table["return"] / MOST_REWARD
        else:
            table["score"] = _score(rates)
            table["episode_score"] = means(ended, _score(percent), edges)
        return table | {f"rate.{name}": x for name, x in zip(self.names, rates.T, strict=True)}


def read_achievements(run: Run, achieved: Key, names: Sequence[str] | None) -> Achievements:
    """Reads only each episode's last mask, since achievements accumulate within an episode."""
    parts = [_last_masks(source, achieved) for source in run.sources]
    widths = sorted({masks.shape[1] for masks, _ in parts})
    if len(widths) != 1:
        raise ValueError(
            f"These stores have {widths} achievements. Take those of one game at a time."
            if widths
            else "There are no episodes to score: none has finished, or none was selected."
        )
    names, (width,) = check_names(names), widths
    if names is None:
        names = known_names(str(achieved), width) or list(map(str, range(width)))
    if not len(set(names)) == len(names) == width:
        raise ValueError(f"names must have {width} distinct entries, one for each of {achieved!r}.")
    masks, cut = (np.concatenate(x)[run.places] for x in zip(*parts, strict=True))
    keep = ~cut & ~run.table["running"]
    return Achievements(
        run.take(keep), masks[keep], names, width == len(NAMES) and names[0] == NAMES[0]
    )


def known_names(leaf: str, width: int) -> list[str] | None:
    """Returns Craftax's names if the leaf's name and width match its mask, and otherwise `None`."""
    is_craftax = leaf.endswith("achievements") and width in (_CLASSIC, len(NAMES))
    return NAMES[:width] if is_craftax else None


def _last_masks(source: Source, achieved: Key) -> tuple[Mask, Mask]:
    """Each episode's last known mask, and whether `truncate()` cut it off in mid-game."""
    snapshot, ranges = source.snapshot, source.ranges
    leaves = all_leaves(snapshot.schema)
    masks = {x.name: x for x in leaves if len(x.leaf.shape) == 1 and x.field in ("obs", "extras")}
    if not (mask := masks.get(f"obs.{achieved}") or masks.get(str(achieved))):
        known = [name for name, x in masks.items() if x.leaf.dtype == "bool"]
        raise ValueError(
            f"There is no mask of achievements at {achieved!r}. "
            + (f"Give one of {known} as `achieved`." if known else "stitcher.craftax.Env adds one.")
        )
    last = ranges.last_state if mask.field == "obs" else ranges.stop - 1
    rows = np.zeros((0, *mask.leaf.shape), bool)
    if len(last):
        rows = mask.leaf.to_numpy(
            read_any_leaf(snapshot, mask.leaf, locate(snapshot, ranges, last))
        )
    # If the store has final observations, only episodes cut off by `truncate()` lack one.
    knows = ranges.has_final.any() or snapshot.finished.episodes.has_final.any()
    cut = (ranges.terminated == 0) & (ranges.has_final == 0) & knows
    return rows != 0, cut


def _score(percent: HostArray) -> Floats:
    """The geometric mean over the last axis, with an offset of 1%."""
    score: Floats = np.expm1(np.log1p(percent).mean(axis=-1, dtype=np.float64))
    return score

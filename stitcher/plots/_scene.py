"""Reads a symbolic observation of Craftax or Craftax-Classic. Things are named by their sprites."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stitcher._src.base.arrays import HostArray

CLASSIC_WIDTH, FULL_WIDTH = 1345, 8268

# In the order of Craftax's own enumerations. Classic has the first 17 blocks and actions.
BLOCKS = """
    debug_tile out_of_bounds grass water stone tree wood path coal iron diamond table furnace sand
    lava plant_on_grass ripe_plant_on_grass wall2 darkness wall_moss stalagmite sapphire ruby chest
    fountain fire_grass ice_grass gravel fire_tree ice_shrub enchantment_table_fire
    enchantment_table_ice necromancer grave grave2 grave3 necromancer_vulnerable
""".split()  # noqa: SIM905
ACTIONS = """
    noop left right up down do sleep place_stone place_table place_furnace place_plant
    make_wood_pickaxe make_stone_pickaxe make_iron_pickaxe make_wood_sword make_stone_sword
    make_iron_sword rest descend ascend make_diamond_pickaxe make_diamond_sword make_iron_armour
    make_diamond_armour shoot_arrow make_arrow cast_fireball cast_iceball place_torch
    drink_potion_red drink_potion_green drink_potion_blue drink_potion_pink drink_potion_cyan
    drink_potion_yellow read_book enchant_sword enchant_armour make_torch level_up_dexterity
    level_up_strength level_up_intelligence enchant_bow
""".split()  # noqa: SIM905

_ITEMS = ["", "torch_in_inventory", "ladder_down", "ladder_up", "ladder_down_blocked"]
_PROJECTILES = "arrow-up dagger fireball iceball arrow-up slimeball fireball iceball"
_MOBS = f"""
    zombie gnome_warrior orc_soldier lizard knight troll pigman frost_troll
    cow bat snail unknown unknown unknown unknown unknown
    skeleton gnome_archer orc_mage kobold knight_archer deep_thing fire_elemental ice_elemental
    {_PROJECTILES} {_PROJECTILES}
""".split()
_CLASSIC_MOBS = ["zombie", "cow", "skeleton", "arrow-up"]
_VITALS = ["health", "food", "drink", "energy"]
_ATTRIBUTES = ["mana", "xp", "dexterity", "strength", "intelligence"]
_MINERALS = ["wood", "stone", "coal", "iron", "diamond"]
_POTIONS = [f"potion_{x}" for x in ("red", "green", "blue", "pink", "cyan", "yellow")]
_ARMOUR = ["helmet", "chestplate", "pants", "boots"]
_TIERS = ["wood", "stone", "iron", "diamond"]


class Slot(NamedTuple):
    """A place in the inventory, with its sprites from the bottom up."""

    sprites: list[str]
    amount: float


class Scene(NamedTuple):
    """What an observation shows.

    Attributes:
        tiles: The sprites of each tile, from the bottom up, by row and column.
        daylight: From 0 to 1.
    """

    tiles: list[list[list[str]]]
    slots: list[Slot]
    daylight: float


def is_symbolic(obs: HostArray) -> bool:
    """Whether an array has the size of such an observation, and a binary map."""
    if obs.shape not in ((CLASSIC_WIDTH,), (FULL_WIDTH,)):
        return False
    tiles = obs[: -22 if len(obs) == CLASSIC_WIDTH else -51]
    return bool(obs.any() and np.all((tiles == 0) | (tiles == 1)))


def read(obs: HostArray) -> Scene:
    return (_classic if len(obs) == CLASSIC_WIDTH else _full)(obs.astype(np.float64))


def _classic(obs: NDArray[np.float64]) -> Scene:
    grid, items, vitals, direction, (daylight, asleep) = np.split(obs, [-22, -10, -6, -2])
    tiles = _tiles(grid.reshape(7, 9, -1), BLOCKS[:17] + _CLASSIC_MOBS, direction, asleep)
    tools = [f"{tier}_{tool}" for tool in ("pickaxe", "sword") for tier in _TIERS[:3]]
    slots = _slots(_VITALS, vitals * 10) + _slots([*_MINERALS, "sapling", *tools], items * 10)
    return Scene(tiles, slots, daylight)


def _full(obs: NDArray[np.float64]) -> Scene:
    grid, roots, gear, potions, vitals, direction, armour, charms, special = np.split(
        obs, [-51, -41, -35, -29, -20, -16, -12, -8]
    )
    books, pickaxe, sword, sword_charm, bow_charm, bow = gear
    daylight, asleep, _, fireball, iceball, floor, _, _ = special
    tiles = _tiles(grid.reshape(9, 11, -1), [*BLOCKS, *_ITEMS, *_MOBS, ""], direction, asleep)
    supplies = [*_MINERALS, "sapphire", "ruby", "sapling", "torch_in_inventory", "arrow-up"]
    slots = [
        *_slots([*_VITALS, *_ATTRIBUTES, "ladder_down"], np.append(vitals, floor) * 10),
        *_slots(["book"], np.array([books * 2])),
        *_slots([*supplies, *_POTIONS], (np.append(roots, potions) * 10) ** 2),
        *_slots(["fireball", "iceball"], np.array([fireball, iceball])),
        _gear([f"{tier}_pickaxe" for tier in _TIERS], pickaxe * 4),
        _gear([f"{tier}_sword" for tier in _TIERS], sword * 4, "sword", sword_charm),
        _gear(["bow"], bow, "arrow", bow_charm),
        *(
            _gear([f"iron_{piece}", f"diamond_{piece}"], level * 2, piece, charm)
            for piece, level, charm in zip(_ARMOUR, armour, charms, strict=True)
        ),
    ]
    return Scene(tiles, slots, daylight if floor == 0 else 1.0)  # There is no night underground.


def _tiles(
    grid: NDArray[np.float64], names: list[str], direction: NDArray[np.float64], asleep: float
) -> list[list[list[str]]]:
    tiles = [[[names[i] for i in np.flatnonzero(tile) if names[i]] for tile in row] for row in grid]
    pose = "sleep" if asleep else ("left", "right", "up", "down")[direction.argmax()]
    tiles[len(grid) // 2][grid.shape[1] // 2].append(f"player-{pose}")
    return tiles


def _slots(names: list[str], amounts: NDArray[np.float64]) -> list[Slot]:
    return [Slot([name], round(x, 1)) for name, x in zip(names, amounts.tolist(), strict=True)]


def _gear(tiers: list[str], level: float, enchanted: str = "", charm: float = 0) -> Slot:
    """Returns the slot of a piece of gear at its tier. Level 0 means that the player has none."""
    sprites = [tiers[int(np.clip(np.rint(level), 1, len(tiers))) - 1]]
    if charm:
        sprites.append(f"{enchanted}_{'fire' if charm == 1 else 'ice'}_enchantment")
    return Slot(sprites, float(level > 0))

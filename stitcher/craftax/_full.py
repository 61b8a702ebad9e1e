"""The scene of full Craftax: 593 bytes, of which 396 are the light on each tile."""

from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from stitcher._src.base.arrays import PyTree
from stitcher.craftax._game import SKY, Game, import_craftax, partly, sky_fields, sky_state
from stitcher.craftax._layout import Layout

_VIEW = (9, 11)
_BLOCK_KINDS = 40  # A tile is `block + _BLOCK_KINDS * item`. There are 37 blocks and 5 items.
# The shapes of the numbers that are kept as they are, in the inventory and in the state.
_INVENTORY: dict[str, tuple[int, ...]] = {
    "armour": (4,),
    "potions": (6,),
    **dict.fromkeys(("books", "bow", "arrows", "torches", "pickaxe", "sword", "ruby"), ()),
    **dict.fromkeys(("sapphire", "diamond", "iron", "coal", "stone", "wood", "sapling"), ()),
}
_PLAYER: dict[str, tuple[int, ...]] = {
    "armour_enchantments": (4,),
    **dict.fromkeys(("sword_enchantment", "bow_enchantment", "player_level", "player_xp"), ()),
    **dict.fromkeys(("player_dexterity", "player_strength", "player_intelligence"), ()),
    **dict.fromkeys(("player_mana", "player_food", "player_drink", "player_energy"), ()),
}
_SLOTS = {
    "player_projectiles": 3,
    "mob_projectiles": 3,
    "ranged_mobs": 2,
    "melee_mobs": 3,
    "passive_mobs": 3,
}
_DIRECTIONS = {
    "player_projectile_directions": "player_projectiles",
    "mob_projectile_directions": "mob_projectiles",
}


class Full(Game):
    env_name = "Craftax-Pixels-v1"
    constants_module = "craftax.constants"
    state_module = "craftax.craftax_state"
    layout: ClassVar[Layout] = {
        **{name: (np.int8, shape) for name, shape in (_INVENTORY | _PLAYER).items()},
        **dict.fromkeys(("player_health", "is_sleeping"), (np.int8, ())),
        **dict.fromkeys(("ladder_open", "boss_vulnerable"), (np.int8, ())),
        "learned_spells": (np.int8, (2,)),
        **{name: (np.int8, (_SLOTS[kind], 2)) for name, kind in _DIRECTIONS.items()},
        **{f"{kind}_types": (np.int8, (slots,)) for kind, slots in _SLOTS.items()},
        "light_map": (np.float32, _VIEW),
        "tiles": (np.uint8, _VIEW),
        **{kind: (np.uint8, (slots,)) for kind, slots in _SLOTS.items()},
        "player_direction": (np.int8, ()),
        **SKY,
    }

    def __init__(self) -> None:
        super().__init__()
        self._rules = import_craftax("craftax.util.game_logic_utils")
        self._kills_to_open: int = self.constants.MONSTERS_KILLED_TO_CLEAR_LEVEL

    def fields(self, state: PyTree) -> Mapping[str, ArrayLike]:
        level = state.player_level

        def here(floors: PyTree) -> PyTree:
            return jax.tree.map(lambda x: jnp.asarray(x)[level], floors)

        light = self.in_view(state.light_map, state, 0, level)  # It is dark beyond the edges.
        blocks = self.in_view(state.map, state, 0, level)
        items = self.in_view(state.item_map, state, 0, level)
        boss = (blocks == self.constants.BlockType.NECROMANCER.value).any()
        fields = {
            **{name: getattr(state.inventory, name) for name in _INVENTORY},
            **{name: getattr(state, name) for name in _PLAYER},
            "player_health": jnp.floor(state.player_health),
            "is_sleeping": state.is_sleeping,
            "ladder_open": here(state.monsters_killed) >= self._kills_to_open,
            "boss_vulnerable": boss & self._rules.is_boss_vulnerable(state),
            "learned_spells": state.learned_spells,
            "light_map": light,
            "tiles": jnp.where(light != 0, blocks + _BLOCK_KINDS * items, 0),
            "player_direction": state.player_direction,
            # There is no night below the surface.
            **sky_fields(jnp.where(level == 0, state.light_level, 1), state.state_rng),
        }
        for kind in _SLOTS:
            mobs = here(getattr(state, kind))
            cells = self.cells(mobs, state)
            fields[kind] = jnp.where(light.ravel()[cells - 1] != 0, cells, 0)
            fields[f"{kind}_types"] = jnp.where(fields[kind] > 0, mobs.type_id, 0)
        for name, kind in _DIRECTIONS.items():
            fields[name] = jnp.where(fields[kind][:, None] > 0, here(getattr(state, name)), 0)
        return fields

    def world(self, fields: Mapping[str, jax.Array]) -> PyTree:
        items, blocks = jnp.divmod(fields["tiles"], _BLOCK_KINDS)
        floor = {
            "map": blocks,
            "item_map": items,
            "light_map": fields["light_map"],
            "monsters_killed": fields["ladder_open"] * self._kills_to_open,
            **{name: fields[name] for name in _DIRECTIONS},
            **{kind: self.mobs(fields[kind], type_id=fields[f"{kind}_types"]) for kind in _SLOTS},
        }
        levels = self.env.static_env_params.num_levels
        return partly(
            self.types.EnvState,
            player_position=jnp.asarray(self.centre),
            player_direction=fields["player_direction"],
            player_health=fields["player_health"].astype(np.float32),
            is_sleeping=fields["is_sleeping"] > 0,
            learned_spells=fields["learned_spells"] > 0,
            # A wave that is still to come shields the boss, as mobs beyond the view did.
            boss_timesteps_to_spawn_this_round=1 - fields["boss_vulnerable"],
            inventory=partly(self.types.Inventory, **{name: fields[name] for name in _INVENTORY}),
            **{name: fields[name] for name in _PLAYER},
            **jax.tree.map(lambda x: jnp.broadcast_to(x, (levels, *x.shape)), floor),
            **sky_state(fields),
        )

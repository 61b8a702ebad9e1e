"""The scene of Craftax-Classic: 110 bytes."""

from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from stitcher._src.base.arrays import PyTree
from stitcher.craftax._game import SKY, Game, partly, sky_fields, sky_state
from stitcher.craftax._layout import Layout

_INVENTORY = (
    *("wood", "stone", "coal", "iron", "diamond", "sapling"),
    *("wood_pickaxe", "stone_pickaxe", "iron_pickaxe", "wood_sword", "stone_sword", "iron_sword"),
)
_VITALS = ("player_health", "player_food", "player_drink", "player_energy")
_SLOTS = {"arrows": 3, "skeletons": 2, "zombies": 3, "cows": 3}


class Classic(Game):
    env_name = "Craftax-Classic-Pixels-v1"
    constants_module = "craftax_classic.constants"
    state_module = "craftax_classic.envs.craftax_state"
    layout: ClassVar[Layout] = {
        **dict.fromkeys((*_INVENTORY, *_VITALS, "is_sleeping"), (np.int8, ())),
        "arrow_directions": (np.int8, (_SLOTS["arrows"], 2)),
        "map": (np.uint8, (7, 9)),
        **{kind: (np.uint8, (slots,)) for kind, slots in _SLOTS.items()},
        "player_direction": (np.int8, ()),
        **SKY,
    }

    def fields(self, state: PyTree) -> Mapping[str, ArrayLike]:
        cells = {kind: self.cells(getattr(state, kind), state) for kind in _SLOTS}
        return {
            **{name: getattr(state.inventory, name) for name in _INVENTORY},
            **{name: getattr(state, name) for name in _VITALS},
            "is_sleeping": state.is_sleeping,
            "arrow_directions": jnp.where(cells["arrows"][:, None] > 0, state.arrow_directions, 0),
            "map": self.in_view(state.map, state, self.constants.BlockType.OUT_OF_BOUNDS.value),
            **cells,
            "player_direction": state.player_direction,
            **sky_fields(state.light_level, state.state_rng),
        }

    def world(self, fields: Mapping[str, jax.Array]) -> PyTree:
        unchanged = (*_VITALS, "arrow_directions", "map", "player_direction")
        return partly(
            self.types.EnvState,
            player_position=jnp.asarray(self.centre),
            is_sleeping=fields["is_sleeping"] > 0,
            inventory=partly(self.types.Inventory, **{name: fields[name] for name in _INVENTORY}),
            **{name: fields[name] for name in unchanged},
            **{kind: self.mobs(fields[kind]) for kind in _SLOTS},
            **sky_state(fields),
        )

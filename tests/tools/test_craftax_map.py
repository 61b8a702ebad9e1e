"""The map shows what Craftax itself put into an observation."""

import inspect
import re
import sys

import jax
import numpy as np
import pytest
from PIL import Image

from stitcher import plots
from stitcher.plots import _craftax, _scene

pytestmark = pytest.mark.usefixtures("lenient_jax")
TILE = _craftax.TILE


def blank_state(env_name):
    """Zeros in the shape of a real state. Making a world would take half a minute to compile."""
    from craftax.craftax_env import make_craftax_env_from_name

    env = make_craftax_env_from_name(env_name, auto_reset=False)
    _, shapes = jax.eval_shape(lambda key: env.reset(key, env.default_params), jax.random.key(0))
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes.replace(state_rng=None))
    return state.replace(player_position=np.array([20, 30])), jax.jit(env.get_obs)


def place(mobs, at, offset, type_id=None):
    mobs.position[at], mobs.mask[at] = np.add([20, 30], offset), True
    if type_id is not None:
        mobs.type_id[at] = type_id


def owned(scene):
    return {"+".join(slot.sprites): slot.amount for slot in scene.slots if slot.amount}


@pytest.mark.slow
def test_a_classic_state_is_read_back():
    state, observe = blank_state("Craftax-Classic-Symbolic-v1")
    blocks = np.arange(63).reshape(7, 9) % 17
    state.map[17:24, 26:35] = blocks
    mobs = {"zombie": "zombies", "cow": "cows", "skeleton": "skeletons", "arrow-up": "arrows"}
    for i, name in enumerate(mobs.values()):
        place(getattr(state, name), -1, [-2, i])
    items = {name: i % 9 + 1 for i, name in enumerate(vars(state.inventory))}
    vitals = {"health": 9, "food": 7, "drink": 3, "energy": 1}
    state = state.replace(
        inventory=state.inventory.replace(**items),
        player_direction=3,
        light_level=0.25,
        **{f"player_{name}": value for name, value in vitals.items()},
    )
    scene = _scene.read(np.asarray(observe(state)))
    assert [[_scene.BLOCKS.index(t[0]) for t in row] for row in scene.tiles] == blocks.tolist()
    assert [tile[1:] for tile in scene.tiles[1][4:8]] == [[name] for name in mobs]
    assert (scene.tiles[3][4][1:], scene.daylight) == (["player-up"], 0.25)
    assert owned(scene) == items | vitals
    asleep = _scene.read(np.asarray(observe(state.replace(is_sleeping=True))))
    assert asleep.tiles[3][4][1:] == ["player-sleep"]


@pytest.mark.slow
def test_a_full_state_is_read_back():
    state, observe = blank_state("Craftax-Symbolic-v1")
    blocks = np.arange(99).reshape(9, 11) % 37
    state.map[2, 16:25, 25:36], state.item_map[2, 16, 25:30] = blocks, range(5)
    state.light_map[2, :24] = 1
    mobs = {
        "lizard": ("melee_mobs", 3),
        "snail": ("passive_mobs", 2),
        "ice_elemental": ("ranged_mobs", 7),
        "slimeball": ("mob_projectiles", 5),
        "iceball": ("player_projectiles", 3),
    }
    for i, (name, type_id) in enumerate(mobs.values()):
        place(getattr(state, name), (2, -1), [-2, i], type_id)
    counts = dict(wood=99, stone=2, coal=3, iron=4, diamond=5, sapphire=6, ruby=7, sapling=8)  # noqa: C408
    vitals = dict(health=7.5, food=2, drink=3, energy=4, mana=5, xp=6)  # noqa: C408
    vitals |= {"dexterity": 1, "strength": 2, "intelligence": 3}
    gear = {"torches": 9, "arrows": 10, "books": 3, "pickaxe": 4, "sword": 2, "bow": 1}
    gear |= {"potions": np.array([1, 0, 0, 2, 0, 3]), "armour": np.array([1, 0, 2, 0])}
    state = state.replace(
        inventory=state.inventory.replace(**counts, **gear),
        player_level=2,
        player_direction=1,
        sword_enchantment=1,
        bow_enchantment=2,
        armour_enchantments=np.array([0, 0, 2, 0]),
        learned_spells=np.array([True, False]),
        **{f"player_{name}": value for name, value in vitals.items()},
    )
    obs = np.asarray(observe(state))
    scene = _scene.read(obs)
    lit = [[_scene.BLOCKS.index(tile[0]) for tile in row] for row in scene.tiles[:8]]
    assert (lit, scene.tiles[8]) == (blocks[:8].tolist(), [[]] * 11)
    items = [[], ["torch_in_inventory"], ["ladder_down"], ["ladder_up"], ["ladder_down_blocked"]]
    assert [tile[1:] for tile in scene.tiles[0][:5]] == items
    assert [tile[1:] for tile in scene.tiles[2][5:10]] == [[name] for name in mobs]
    assert scene.tiles[4][5][1:] == ["player-left"]
    assert owned(scene) == counts | vitals | {
        "ladder_down": 2,
        "torch_in_inventory": 9,
        "arrow-up": 10,
        "book": 3,
        "potion_red": 1,
        "potion_pink": 2,
        "potion_yellow": 3,
        "fireball": 1,
        "diamond_pickaxe": 1,
        "stone_sword+sword_fire_enchantment": 1,
        "bow+arrow_ice_enchantment": 1,
        "iron_helmet": 1,
        "diamond_pants+pants_ice_enchantment": 1,
    }
    assert all(_craftax.sprite_file(name) for slot in scene.slots for name in slot.sprites)
    assert plots.craftax_map(obs).shape == (13 * TILE, 11 * TILE, 3)


@pytest.mark.slow
def test_names_are_in_craftax_s_order():
    from craftax.craftax import constants
    from craftax.craftax_classic import constants as classic

    def sprites(after):
        source = inspect.getsource(constants.load_all_textures_given_size)
        return re.findall(r'"([\w-]+)\.png"', source.partition(after)[2].partition("]")[0])

    blocks = sprites("block_texture_names = ")
    for block in (constants.BlockType.OUT_OF_BOUNDS, constants.BlockType.DARKNESS):
        blocks[block.value] = block.name.lower()
    assert blocks == _scene.BLOCKS
    kinds = ["melee_mob", "passive_mob", "ranged_mob", "projectile", "projectile"]
    for i, kind in enumerate(kinds):
        names = sprites(f" {kind}_texture_alphas = load_mob_texture_set")
        assert _scene._MOBS[8 * i : 8 * i + 8] == names + ["unknown"] * (8 - len(names))
    assert [action.name.lower() for action in constants.Action] == _scene.ACTIONS
    for name in ("Action", "BlockType"):
        ours, theirs = (list(getattr(module, name).__members__) for module in (classic, constants))
        assert ours == theirs[:17]


def meadow():
    """A Classic observation by day: grass, with water in row 1 and column 6."""
    tiles = np.zeros((7, 9, 21))
    tiles[..., 2] = 1
    tiles[1, 6, 2:4] = 0, 1
    return np.append(tiles, [0] * 20 + [1, 0])


def test_tiles_are_craftax_s_sprites_in_their_places():
    image = plots.craftax_map(meadow())
    for name, row, column in (("water", 1, 6), ("grass", 6, 1)):
        with Image.open(_craftax.sprite_file(name)) as sprite:
            tile = image[row * TILE :, column * TILE :][:TILE:2, :TILE:2]
            assert np.array_equal(tile, sprite.convert("RGB"))


@pytest.mark.parametrize(("column", "slot"), [(-22, (7, 4)), (-11, (8, 6)), (-10, (7, 0))])
def test_each_amount_has_its_own_slot(column, slot):
    few, many = meadow(), meadow()
    few[column], many[column] = 0.1, 0.9
    changed = np.argwhere((plots.craftax_map(few) != plots.craftax_map(many)).any(axis=-1))
    assert set(map(tuple, changed // TILE)) == {slot}


def test_the_map_is_drawn_without_craftax(monkeypatch):
    monkeypatch.setitem(sys.modules, "craftax", None)
    for name in ("_sprite", "_tile", "_slot"):
        monkeypatch.setattr(_craftax, name, getattr(_craftax, name).__wrapped__)
    image = plots.craftax_map(meadow())
    water, grass = (image[row * TILE : (row + 1) * TILE, 6 * TILE : 7 * TILE] for row in (1, 2))
    assert (water.argmax(axis=-1) == 2).all()
    assert (grass.argmax(axis=-1) == 1).all()

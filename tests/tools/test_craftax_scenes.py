"""Pixels drawn from scenes, against what the real Craftax draws from the whole state.

Full Craftax is in the slow tests alone, because it first takes minutes to make its textures.
"""

import dataclasses
import functools
import importlib
import itertools
import pickle
import pkgutil
import sys
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stitcher
from helpers import assert_same_bits, load_textures, run_python
from stitcher.craftax import Env, render, render_classic
from stitcher.rollouts import Collector

# Without its optimizations, XLA rounds a sleeper's picture in Classic differently in two programs.
pytestmark = [pytest.mark.optimized, pytest.mark.timeout(2400)]
CLASSIC, FULL = "Craftax-Classic-Pixels-v1", "Craftax-Pixels-v1"
BATCH = 16  # All batches are padded to this size, so that each program is compiled once.
THREEFRY = "threefry2x32"
HOME = (20, 23)
DIRECTIONS = [(0, -1), (0, 1), (-1, 0), (1, 0)]
VITALS = ["player_health", "player_food", "player_drink", "player_energy"]
GRASS, NECROMANCER, TORCH, LADDER_DOWN, LADDER_UP = 2, 32, 1, 2, 3


class Game:
    """Sets up states of NumPy arrays, and draws them in both ways."""

    def __init__(self, name):
        self.full = name == FULL
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            load_textures(name)
            self.env = Env(name, scene=True)
        package = "craftax.craftax" if self.full else "craftax.craftax_classic"
        constants = importlib.import_module(f"{package}.constants")
        self.types = sys.modules[f"{package}{'' if self.full else '.envs'}.craftax_state"]
        self.view, self.blocks = constants.OBS_DIM, len(constants.BlockType)
        static = self.types.StaticEnvParams()
        self.size, self.floors = static.map_size[0], (static.num_levels,) if self.full else ()
        # The number of types of each kind of mob, and the fields of the projectiles' directions.
        if self.full:
            self.kinds = {"melee_mobs": 8, "passive_mobs": 3, "ranged_mobs": 8}
            self.shots = {
                f"{x}_projectiles": f"{x}_projectile_directions" for x in ("mob", "player")
            }
        else:
            self.kinds = {"zombies": 1, "cows": 1, "skeletons": 1}
            self.shots = {"arrows": "arrow_directions"}
        self.kinds |= dict.fromkeys(self.shots, 6 if self.full else 1)
        self.slots = {kind: getattr(static, f"max_{kind}") for kind in self.kinds}
        self.items = [field.name for field in dataclasses.fields(self.types.Inventory)]
        self._blank = self._make_blank()
        self._observe = jax.jit(jax.vmap(self._observe_one))

    def _observe_one(self, state):
        return self.env._obs(None, state) | {"pixels": self.env._env.get_obs(state)}

    def _make_blank(self):
        def zeros(*shape, dtype=np.int32):
            return np.zeros((*self.floors, *shape), dtype)

        def make(kind, **values):
            fields = dataclasses.fields(kind)
            return kind(**{x.name: np.asarray(values.get(x.name, np.int32(0))) for x in fields})

        def mobs(n):
            numbers = dict.fromkeys(("health", "attack_cooldown", "type_id"), zeros(n))
            return make(self.types.Mobs, position=zeros(n, 2), mask=zeros(n, dtype=bool), **numbers)

        grid, four = zeros(self.size, self.size), np.zeros(4, np.int32)
        blank = make(
            self.types.EnvState,
            map=np.random.default_rng(0).integers(GRASS, 17, grid.shape, np.int32),
            item_map=grid,
            light_map=np.ones(grid.shape, np.float32),
            monsters_killed=zeros(),
            player_position=np.int32(HOME),
            player_direction=np.int32(3),
            player_health=np.float32(9) if self.full else np.int32(9),
            is_sleeping=False,
            learned_spells=[False, False],
            armour_enchantments=four,
            light_level=np.float32(1),
            state_rng=np.uint32([1, 2]),
            **{name: zeros(self.slots[kind], 2) for kind, name in self.shots.items()},
        )
        return blank.replace(
            inventory=make(self.types.Inventory, armour=four, potions=np.zeros(6, np.int32)),
            **{kind: mobs(n) for kind, n in self.slots.items()},
        )

    def state(self, *mobs, **values):
        """A state by day, with these values in it or in its inventory, and these `Mob`s."""
        state = jax.tree.map(np.copy, self._blank)
        for name, value in values.items():
            getattr(state.inventory if name in self.items else state, name)[...] = value
        for mob in mobs:
            group, at = getattr(state, mob.kind), (*self.floor(state), mob.slot)
            group.position[at], group.mask[at] = state.player_position + mob.offset, mob.alive
            if self.full:
                group.type_id[at] = mob.type
            if mob.kind in self.shots:
                getattr(state, self.shots[mob.kind])[at] = mob.direction
        return state

    def floor(self, state):
        return (int(state.player_level),) if self.full else ()

    def put(self, state, offset, **values):
        """Sets one tile of each of these maps."""
        for name, value in values.items():
            getattr(state, name)[*self.floor(state), *(state.player_position + offset)] = value
        return state

    def observe(self, states):
        """Craftax's pixels and our scenes, having checked that the scenes give those pixels."""
        parts = []
        for start in range(0, len(states), BATCH):
            some = itertools.islice(itertools.cycle(states[start : start + BATCH]), BATCH)
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                obs = self._observe(jax.tree.map(lambda *x: np.stack(x), *some))
            assert_same_bits(self.env.render({"scene": obs["scene"]}), obs["pixels"])
            parts.append(jax.device_get(obs))
        return jax.tree.map(lambda *x: np.concatenate(x)[: len(states)], *parts)

    def check_all_differ(self, states):
        """Each state has a picture of its own, which its scene gives back."""
        first = {}
        for i, picture in enumerate(self.observe(states)["pixels"]):
            assert first.setdefault(picture.tobytes(), i) == i
        assert len(first) > 1

    def check_all_alike(self, states):
        """What does not show in the picture is not in the scene either."""
        obs = self.observe(states)
        assert len({x.tobytes() for x in obs["pixels"]}) == 1 < len(states)
        assert len({x.tobytes() for x in obs["scene"]}) == 1


@dataclasses.dataclass
class Mob:
    kind: str
    offset: tuple[int, int] = (1, 2)  # From the player.
    slot: int = 0
    type: int = 0
    direction: tuple[int, int] = (0, 1)
    alive: bool = True


load = functools.cache(Game)
NAMES = [CLASSIC, pytest.param(FULL, marks=pytest.mark.slow)]


@pytest.fixture(params=NAMES)
def game(request):
    return load(request.param)


@pytest.fixture(params=NAMES[1:])
def full(request):
    return load(request.param)


@pytest.mark.long
def test_day_dusk_and_night(game):
    levels = [1, 0.8, 0.5, 0.4999, 0.3, 0.01, 0]
    game.check_all_differ([game.state(light_level=x) for x in levels])


def test_the_noise_is_kept_at_night_alone(game):
    keys = [(0, 0), (1, 2), (2, 1), (2**32 - 1, 2**31)]
    game.check_all_differ(
        [game.state(light_level=x, state_rng=key) for x in (0.1, 0.49) for key in keys]
    )
    for level in (0.5, 0.9):
        game.check_all_alike([game.state(light_level=level, state_rng=key) for key in keys])


def test_the_player_faces_each_way_and_sleeps(game):
    poses = [{"player_direction": x} for x in (1, 2, 3, 4)] + [{"is_sleeping": True}]
    game.check_all_differ([game.state(light_level=x, **pose) for x in (1, 0.2) for pose in poses])


def test_every_block(game):
    blocks = range(1, game.blocks)  # 0 is no block.
    game.check_all_differ(
        [game.put(game.state(), (-1, 1), map=x) for x in blocks if x != NECROMANCER]
    )


def test_the_edges_and_corners_of_the_map(game):
    places = [0, 2, 30, game.size - 3, game.size - 1]
    kind = next(iter(game.kinds))
    states = []
    for place in itertools.product(places, places):
        inward = tuple(1 if x <= 30 else -1 for x in place)
        states += [game.state(*x, player_position=place) for x in ([], [Mob(kind, inward)])]
    game.check_all_differ(states)


def test_every_kind_of_mob_in_every_slot(game):
    for kind, types in game.kinds.items():
        types = [x for x in range(types) if (kind in game.shots, x) != (True, 4)]  # 4 is as 0.
        mobs = [Mob(kind, (1, slot), slot, x) for slot in range(game.slots[kind]) for x in types]
        game.check_all_differ([game.state(), *map(game.state, mobs)])


def test_mobs_show_up_to_the_edge_of_the_view_and_no_further(game):
    rows, columns = (x // 2 for x in game.view)
    for kind in game.kinds:
        inside = itertools.product((-rows, 0, rows), (-columns, 1, columns))
        game.check_all_differ([game.state(), *(game.state(Mob(kind, x)) for x in inside)])
        beyond = [(y * (rows + 1), x * (columns + 1)) for y, x in DIRECTIONS] + [(15, -15)]
        hidden = [Mob(kind, x, type=1) for x in beyond] + [Mob(kind, type=1, alive=False)]
        game.check_all_alike([game.state(), *map(game.state, hidden)])


def test_projectiles_fly_in_each_direction(game):
    for kind in game.shots:
        shots = [Mob(kind, (1, slot), slot, direction=x) for slot in range(3) for x in DIRECTIONS]
        game.check_all_differ([game.state(), *map(game.state, shots)])


def test_mobs_overlap_each_other_and_the_player(game):
    first, second, third = list(game.kinds)[:3]
    shot = next(iter(game.shots))
    piles = [[Mob(first)], [Mob(second), Mob(first)], [Mob(third), Mob(second), Mob(first)]]
    piles += [[Mob(first), Mob(shot)], [Mob(shot), Mob(shot, slot=1, direction=(1, 0))]]
    piles += [[], [Mob(first, (0, 0))], [Mob(shot, (0, 0))]]
    game.check_all_differ([game.state(*pile) for pile in piles])


def test_a_later_slot_is_drawn_over_an_earlier_one(full):
    orders = itertools.permutations([0, 3, 5], 2)
    piles = [[Mob("melee_mobs", slot=i, type=x) for i, x in enumerate(xs)] for xs in orders]
    full.check_all_differ([full.state(*pile) for pile in piles])


def test_every_count_in_the_inventory(game):
    levels = {"armour", "potions", "pickaxe", "sword", "bow"}
    names = [x for x in game.items if x not in levels] + VITALS + ["player_mana"] * game.full
    counts = [2, 7, 10, 99] if game.full else [1, 7]
    states = [game.state(**{name: count}) for name in names for count in counts]
    game.check_all_differ([game.state(), *states])


@pytest.mark.parametrize("name", ["wood", "player_health", "player_food"])
def test_counts_beyond_what_the_game_reaches(game, name):
    counts = [*range(-12, 13), 99, 100, 119, 120, 127, 128, 255, 256, 261, 1003, 2**24 - 1]
    counts += [-x for x in counts[25:]]
    pixels = game.observe([game.state(**{name: x}) for x in counts])["pixels"]
    assert len({x.tobytes() for x in pixels}) >= 10
    assert not np.array_equal(pixels[counts.index(256)], pixels[counts.index(0)])


def test_health_is_shown_rounded_down_and_as_one_at_death(full):
    health = [-3.5, 0, 0.25, 1.99, 2, 2.5, 8.999999, 9, 13]
    pixels = full.observe([full.state(player_health=x) for x in health])["pixels"]
    same = [np.array_equal(a, b) for a, b in itertools.pairwise(pixels)]
    assert same == [True, True, True, False, True, False, False, False]


def test_tools_armour_enchantments_potions_spells_and_attributes(full):
    def each(name, size, values):
        return [{name: x * row} for row in np.eye(size, dtype=int) for x in values]

    changes = [{}, {"bow": 1}, *each("learned_spells", 2, [1]), *each("potions", 6, [1, 42])]
    changes += each("armour", 4, [1, 2]) + each("armour_enchantments", 4, [1, 2])
    changes += [{name: x} for name in ("pickaxe", "sword") for x in (1, 2, 3, 4)]
    changes += [{"sword": 2, "sword_enchantment": x} for x in (1, 2)]
    changes += [{"arrows": 5, "bow_enchantment": x} for x in (0, 1, 2)]
    attributes = ("xp", "dexterity", "strength", "intelligence")
    changes += [{f"player_{name}": x} for name in attributes for x in (1, 5)]
    full.check_all_differ([full.state(**x) for x in changes])


def test_every_floor_has_its_own_map_light_items_and_mobs(full):
    states = []
    for level in range(9):
        at = functools.partial(full.state, player_level=level)
        states += [at(), at(Mob("ranged_mobs", type=level % 8)), at(Mob("player_projectiles"))]
        states += [full.put(at(), (2, 2), **x) for x in ({"item_map": TORCH}, {"light_map": 0.3})]
    full.check_all_differ(states)


def test_other_floors_and_the_night_above_do_not_show(full):
    elsewhere = full.put(full.state(Mob("melee_mobs"), player_level=2), (1, 1), item_map=TORCH)
    elsewhere.player_level[...] = 3
    night = full.state(player_level=3, light_level=0.1, state_rng=(7, 7))
    full.check_all_alike([full.state(player_level=3), elsewhere, night])


def test_darkness_dims_a_tile_and_hides_all_that_is_on_it(full):
    def cave(light, *mobs, **tile):
        state = full.state(*mobs, player_level=2, light_map=0)
        return full.put(state, (1, 2), **{"light_map": light, "map": GRASS} | tile)

    def sights(light):
        tiles = [cave(light, **x) for x in ({}, {"map": 4}, {"item_map": LADDER_UP})]
        return tiles + [cave(light, Mob(x, type=1)) for x in full.kinds if x != "mob_projectiles"]

    lights = [1, 0.7171573, 0.04, 1e-6]
    full.check_all_differ([cave(0), *itertools.chain(*map(sights, lights))])
    full.check_all_alike(sights(0))


def test_a_ladder_down_opens_with_the_eighth_kill_on_its_floor(full):
    def ladder(item, kills):
        killed = np.where(np.arange(9) == 4, kills, 8 - kills)
        return full.put(full.state(player_level=4, monsters_killed=killed), (0, 1), item_map=item)

    closed, opened = ladder(LADDER_DOWN, 7), ladder(LADDER_DOWN, 8)
    full.check_all_differ([ladder(0, 0), ladder(LADDER_UP, 0), closed, opened])
    full.check_all_alike([ladder(LADDER_DOWN, 0), closed])
    full.check_all_alike([ladder(LADDER_DOWN, 300), opened])


def test_the_boss_is_shielded_by_mobs_that_are_out_of_sight(full):
    def boss(*mobs, **values):
        return full.put(full.state(*mobs, player_level=8, **values), (-2, 0), map=NECROMANCER)

    waiting = boss(boss_timesteps_to_spawn_this_round=3)
    full.check_all_differ([boss(), waiting, boss(Mob("melee_mobs"))])
    full.check_all_alike([waiting, *(boss(Mob(x, (9, 9))) for x in ("melee_mobs", "ranged_mobs"))])
    full.check_all_alike([boss(), boss(Mob("passive_mobs", (9, 9)))])


def random_state(game, rng):
    def scramble(x):
        x[...] = rng.integers(-3, 14 if rng.random() < 0.7 else 300, x.shape)

    state = game.state()
    jax.tree.map(scramble, state)
    state.player_position[:] = rng.integers(0, game.size, 2)
    state.map[:] = rng.integers(0, game.blocks, state.map.shape)
    state.player_direction[...], state.is_sleeping[...] = rng.integers(1, 5), rng.random() < 0.2
    state.light_level[...], state.state_rng[:] = rng.random(), rng.integers(0, 2**32, 2)
    for mobs in (getattr(state, kind) for kind in game.kinds):
        mobs.position[:] = state.player_position + rng.integers(-6, 7, mobs.position.shape)
        mobs.mask[:] = rng.random(mobs.mask.shape) < 0.7
    if game.full:
        state.player_level[...] = max(rng.integers(-6, 9), 0)
        state.player_health[...] = rng.uniform(-2, 15)
        state.item_map[:] = rng.integers(0, 5, state.map.shape)
        state.light_map[:] = rng.uniform(-0.5, 1.5, state.map.shape).clip(0, 1)
    return state


def test_random_states(game):
    rng = np.random.default_rng(1)
    game.check_all_differ([random_state(game, rng) for _ in range(16 * BATCH)])


def test_a_scene_of_zeros_can_be_drawn(game):
    obs = game.observe([game.state()] * BATCH)
    pixels = np.asarray(game.env.render({"scene": np.zeros_like(obs["scene"])}))
    assert pixels.shape == obs["pixels"].shape
    assert 0 <= pixels.min() < pixels.max() <= 1


def test_the_bytes_of_a_scene_stay_as_stores_have_them(game):
    """Every number differs from its neighbours, so that no two fields can change places."""
    state = game.state(*(Mob(x, (i - 2, i), type=i % 3) for i, x in enumerate(game.kinds)))
    state.map[:] = np.arange(state.map.size).reshape(state.map.shape) % game.blocks
    named = sorted(jax.tree.leaves_with_path(state), key=lambda x: str(x[0]))
    for i, (path, x) in enumerate(named):
        if x.size <= 6 and x.dtype == np.int32 and len(path) == 1 + ("inventory" in str(path)):
            x[...] = i + np.arange(x.size).reshape(x.shape)
    state.player_position[:], state.light_level[...] = HOME, 0.25
    if game.full:
        state.player_level[...] = 0
        game.put(state, (1, 1), light_map=0.5, item_map=TORCH)
    (scene,) = game.observe([state])["scene"]
    assert (len(scene), zlib.crc32(scene)) == (
        (593, 2238306032) if game.full else (110, 1281246365)
    )


def test_render_reads_the_scene_alone(game):
    obs = game.observe([game.state()] * BATCH)
    jaxpr = jax.make_jaxpr(game.env.render)(obs).jaxpr
    read = {id(x) for equation in jaxpr.eqns for x in equation.invars}
    assert [k for k, x in zip(sorted(obs), jaxpr.invars, strict=True) if id(x) in read] == ["scene"]


@pytest.mark.long
def test_the_noise_of_a_night_is_the_same_under_any_random_settings(game):
    night = game.state(light_level=0.1)
    obs = game.observe([night] * BATCH)  # By Craftax itself, under JAX's defaults.
    with (
        jax.threefry_partitionable(False),
        jax.default_prng_impl("rbg"),
        jax.default_matmul_precision("bfloat16"),
    ):
        assert_same_bits(jax.jit(game.env.render)({"scene": obs["scene"]}), obs["pixels"])
        night = night.replace(state_rng=jax.random.wrap_key_data(night.state_rng, impl=THREEFRY))
        seen = jax.jit(game.env._obs)(None, night)
    assert_same_bits(seen["pixels"], obs["pixels"][0])


def test_render_is_a_function_of_the_module(game):
    name = "render" if game.full else "render_classic"
    function = game.env.render
    assert f"{function.__module__}:{function.__qualname__}" == f"stitcher.craftax:{name}"
    assert function is pkgutil.resolve_name(f"stitcher.craftax:{name}")
    assert function is pickle.loads(pickle.dumps(function))


@pytest.mark.slow
def test_render_needs_no_env_prints_nothing_and_may_first_be_called_in_a_trace():
    code = """
import jax, numpy as np, stitcher
obs = {"scene": np.ones((2, 110), np.uint8)}
with jax.checking_leaks(), jax.numpy_dtype_promotion("strict"):
    traced = jax.jit(stitcher.craftax.render_classic)(obs)
print(traced.shape, np.array_equal(traced, stitcher.craftax.render_classic(obs)))
"""
    load(CLASSIC)
    assert run_python(code, timeout=600) == "(2, 63, 63, 3) True\n"


@pytest.mark.slow
def test_render_works_on_an_explicit_mesh_and_with_64_bits():
    code = """
import jax, numpy as np
from jax.sharding import AxisType, PartitionSpec
jax.config.update("jax_num_cpu_devices", 2)
from stitcher.craftax import render_classic
scenes = np.random.default_rng(0).integers(0, 17, (4, 110), np.uint8)
plain = np.asarray(render_classic({"scene": scenes}))
with jax.set_mesh(jax.make_mesh((2,), ("rows",), axis_types=(AxisType.Explicit,))):
    split = render_classic({"scene": jax.device_put(scenes, PartitionSpec("rows"))})
jax.config.update("jax_enable_x64", True)
wide = jax.jit(render_classic)({"scene": scenes})
print(split.sharding.spec[0], wide.dtype, *(np.array_equal(x, plain) for x in (split, wide)))
"""
    load(CLASSIC)
    assert run_python(code, timeout=600) == "rows float32 True True\n"


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        ({"pixels": np.zeros((1, 63, 63, 3))}, "key 'scene'.*scene=True"),
        (np.zeros((1, 110), np.uint8), "a dict of observations"),
        ({"scene": np.zeros(110, np.uint8)}, r"not uint8\[110\].*one leading axis"),
        ({"scene": np.zeros((1, 593), np.uint8)}, r"uint8\[N, 110\].*render for Craftax"),
        ({"scene": np.zeros((1, 110), np.float32)}, r"not float32\[1, 110\]"),
    ],
)
def test_render_refuses_what_is_not_a_batch_of_its_scenes(obs, message):
    load(CLASSIC)
    with pytest.raises(ValueError, match=message):
        render_classic(obs)


@pytest.mark.parametrize("name", ["Craftax-Symbolic-v1", "Craftax-Classic-Symbolic-v1"])
def test_a_symbolic_environment_has_no_scenes(name):
    with pytest.raises(ValueError, match=f"Use '{name.replace('Symbolic', 'Pixels')}'"):
        Env(name, scene=True)


@pytest.mark.usefixtures("lenient_jax")
def test_only_scene_true_adds_the_scene_and_render():
    state = load(CLASSIC).state()
    plain = Env(CLASSIC)
    assert set(plain._obs(None, state)) == {"pixels", "achievements"}
    with pytest.raises(AttributeError, match="scene=True"):
        plain.render  # noqa: B018
    env = Env(CLASSIC, scene=True, observe=lambda state: {"at": state.player_position})
    assert set(jax.eval_shape(env._obs, None, state)) == {"pixels", "scene", "achievements", "at"}


def test_keys_of_another_generator_are_refused():
    game = load(CLASSIC)
    state = game.state().replace(state_rng=jax.random.key(0, impl="rbg"))
    with pytest.raises(ValueError, match="needs 'threefry2x32' keys, not 'rbg'"):
        jax.eval_shape(game.env._obs, None, state)


def test_without_craftax_render_says_what_to_install():
    code = """
import sys
sys.modules["craftax"] = None
import stitcher.craftax
try:
    stitcher.craftax.render({})
except ModuleNotFoundError as error:
    print(error)
"""
    assert "pip install craftax" in run_python(code)


def wander(params, obs, state, key):
    return jax.random.choice(key, jnp.array([1, 2, 3, 4, 5, 5, 6]), obs["scene"].shape[:1])


@pytest.mark.slow
@pytest.mark.usefixtures("lenient_jax")
@pytest.mark.parametrize(("name", "function"), [(CLASSIC, render_classic), (FULL, render)])
def test_a_real_rollout_comes_back_from_a_buffer_that_stores_no_pixels(name, function, tmp_path):
    """The pixels are kept under other keys too, to compare with. A day has 24 steps."""

    class Twice(Env):
        def _obs(self, view, state):
            obs = super()._obs(view, state)
            obs |= {"light": state.light_level, "first": state.timestep == 0}
            return obs | {"seen": obs["pixels"], "stepped": view}

    def check(obs, pooled=False):
        obs = jax.device_get(obs)
        # XLA may round the last bit otherwise inside Craftax's own step, and for the full game
        # inside a reset or a pool's draw.
        exact = ~(obs["first"] | pooled) | (name == CLASSIC)
        assert_same_bits(obs["pixels"][exact], obs["seen"][exact])
        for key in ("seen", "stepped"):
            np.testing.assert_allclose(obs["pixels"], obs[key], atol=2e-7, rtol=0)
        assert obs["light"].min() < 0.5 < obs["light"].max()

    load_textures(name)
    env = Twice(name, scene=True, max_timesteps=30, day_length=24)
    derive = {"pixels": env.render}
    with stitcher.EpisodeBuffer(
        10_000, autoreset="same_step", derive=derive, path=tmp_path
    ) as buffer:
        collector = Collector(buffer, env, wander, lanes=4, key=jax.random.key(0), resets=2)
        for _ in range(12):
            collector.collect()
    sampled, drawn = buffer.sample(64), buffer.pool(256).sample(jax.random.key(1), 64)
    for field in ("obs", "next_obs"):
        check(getattr(sampled, field))
        check(getattr(drawn, field), pooled=True)

    episodes = stitcher.open(tmp_path, derive={"pixels": function})
    assert len(episodes) >= 12
    whole = [
        jax.tree.map(lambda x, last: np.r_[x[:], [last]], episode.obs, episode.final_obs)
        for episode in episodes
    ]
    check(jax.tree.map(lambda *x: np.concatenate(x), *whole))
    with pytest.raises(ValueError, match=f"stitcher.craftax:{function.__name__}"):
        stitcher.Sampler(tmp_path).sample(1)

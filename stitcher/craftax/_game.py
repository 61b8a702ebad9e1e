"""Scene code that both games share: the view, its mobs, the night, and rendering."""

import abc
import contextlib
import dataclasses
import functools
import importlib
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec, auto_axes
from jax.typing import ArrayLike

from stitcher._src.base.arrays import PyTree
from stitcher.craftax._layout import Layout, from_bytes, nbytes, to_bytes

_KEY_KIND = "threefry2x32"
# The fields that change at every step. They come last, so the rest compresses as one long match.
SKY: Layout = {"light_level": (np.float32, ()), "noise_key": (np.uint32, (2,))}


def import_craftax(module: str) -> ModuleType:
    try:
        return importlib.import_module(f"craftax.{module}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("stitcher.craftax needs Craftax: pip install craftax") from error


class Game(abc.ABC):
    """Turns a state into a scene, and a scene into pixels.

    A scene holds all that Craftax's renderer reads, and zeros for what it would not show. To render
    one, the renderer gets a world as large as the view, with the player at its centre.

    Attributes:
        layout: The fields of a scene. Stores hold these bytes, so it must never change.
        observe: The function from one state to its `"pixels"` and its `"scene"`.
    """

    env_name: ClassVar[str]
    constants_module: ClassVar[str]
    state_module: ClassVar[str]
    layout: ClassVar[Layout]

    def __init__(self) -> None:
        factory = import_craftax("craftax_env")
        self.env = factory.make_craftax_env_from_name(self.env_name, auto_reset=False)
        self.constants = import_craftax(self.constants_module)
        self.types = import_craftax(self.state_module)
        self.view: tuple[int, int] = self.constants.OBS_DIM
        self.centre = np.array(self.view, np.int32) // 2
        self.observe = jax.jit(self._observe)
        self._draw_all = jax.jit(self._draw_batch)

    @classmethod
    @functools.cache
    def load(cls) -> Self:
        """Returns the single, cached instance.

        The first call may come inside a trace, but Craftax caches the arrays that it makes, so they
        must not be tracers. Craftax also prints, which must not end up in a command's output.
        """
        with jax.ensure_compile_time_eval(), _defaults(), contextlib.redirect_stdout(sys.stderr):
            return cls()

    @abc.abstractmethod
    def fields(self, state: PyTree) -> Mapping[str, ArrayLike]:
        """The fields of the layout, from Craftax's state."""

    @abc.abstractmethod
    def world(self, fields: Mapping[str, jax.Array]) -> PyTree:
        """Returns a state that renders exactly like the one that these fields came from."""

    def _observe(self, state: PyTree) -> dict[str, jax.Array]:
        # The barriers keep XLA from fusing the renderer with a step. Fused, it rounds the last bit
        # differently in 14% of Classic's frames on JAX 0.12. The pixels come from the state, not
        # from the scene, so that a buffer's checks notice a scene that lacks something.
        with _defaults():
            state = jax.lax.optimization_barrier(state)
            pixels = jax.lax.optimization_barrier(self.env.get_obs(state))
            return {"pixels": pixels, "scene": to_bytes(self.layout, self.fields(state))}

    def render(self, obs: Mapping[str, PyTree]) -> jax.Array:
        """The pixels of `obs["scene"]`. No other key reaches JAX, so none counts as used."""
        fix = f"Record with stitcher.craftax.Env({self.env_name!r}, scene=True)."
        if not isinstance(obs, Mapping) or "scene" not in obs:
            raise ValueError(f"Rendering needs a dict of observations with the key 'scene'. {fix}")
        scenes, size = obs["scene"], nbytes(self.layout)
        if scenes.dtype != np.uint8 or scenes.shape[1:] != (size,):
            raise ValueError(
                f"A batch of {self.env_name}'s scenes is uint8[N, {size}], not "
                f"{scenes.dtype}{list(scenes.shape)}. Give them one leading axis, and use "
                "render_classic for Craftax-Classic and render for Craftax."
            )
        pixels: jax.Array = self._draw_all(scenes)
        return pixels

    def _draw_batch(self, scenes: jax.Array) -> PyTree:
        draw, sharding = jax.vmap(self._draw), jax.typeof(scenes).sharding
        if any(sharding.spec):  # Craftax's indexing does not work on explicitly sharded arrays.
            rows = sharding.update(spec=PartitionSpec(sharding.spec[0]))
            draw = auto_axes(draw, out_sharding=rows)
        with _defaults():
            return draw(scenes)

    def _draw(self, scene: jax.Array) -> PyTree:
        return self.env.get_obs(self.world(from_bytes(self.layout, scene)))

    def in_view(self, grid: ArrayLike, state: PyTree, outside: int, *level: ArrayLike) -> jax.Array:
        """The part of a map around the player, with `outside` beyond the map's edges."""
        grid = jnp.asarray(grid)
        offsets = np.moveaxis(np.indices(self.view, np.int32), 0, -1) - self.centre
        places = jnp.asarray(state.player_position) + offsets
        inside = ((places >= 0) & (places < np.array(grid.shape[-2:]))).all(-1)
        return jnp.where(inside, grid[*level, places[..., 0], places[..., 1]], outside)

    def cells(self, mobs: PyTree, state: PyTree) -> jax.Array:
        """Each mob's tile of the view, counted from 1, or 0 for one that is not in the view."""
        place = jnp.asarray(mobs.position) - state.player_position + self.centre
        seen = mobs.mask & ((place >= 0) & (place < np.array(self.view))).all(-1)
        return jnp.where(seen, 1 + place[:, 0] * self.view[1] + place[:, 1], 0)

    def mobs(self, cells: jax.Array, **more: jax.Array) -> PyTree:
        """Returns the mobs on these cells. They keep their slots, which set the rendering order."""
        position = jnp.stack(jnp.divmod(jnp.maximum(cells - 1, 0), self.view[1]), axis=-1)
        return partly(self.types.Mobs, position=position, mask=cells > 0, **more)


def sky_fields(light_level: ArrayLike, key: jax.Array) -> dict[str, ArrayLike]:
    """The fields of `SKY`. The noise shows only where the light is below one half."""
    kind = str(jax.random.key_impl(key))
    if kind != _KEY_KIND:
        raise ValueError(
            f"scene=True needs {_KEY_KIND!r} keys, not {kind!r}: the noise of a night is drawn "
            f"again from its key. Use jax.random.key(seed, impl={_KEY_KIND!r})."
        )
    night = jnp.asarray(light_level) < 0.5
    return {"light_level": light_level, "noise_key": jnp.where(night, jax.random.key_data(key), 0)}


def sky_state(fields: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Converts the fields of `SKY` back to those of Craftax's state."""
    key = jax.random.wrap_key_data(fields["noise_key"], impl=_KEY_KIND)
    return {"light_level": fields["light_level"], "state_rng": key}


def partly(kind: Any, **values: PyTree) -> PyTree:
    """One of Craftax's dataclasses, with `None` in the fields that its renderer does not read."""
    return kind(**{field.name: None for field in dataclasses.fields(kind)} | values)


@contextlib.contextmanager
def _defaults() -> Iterator[None]:
    """JAX's default promotion, 32-bit numbers and random bits. A scene's pixels depend on them."""
    with (
        jax.enable_x64(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.threefry_partitionable(True),
    ):
        yield

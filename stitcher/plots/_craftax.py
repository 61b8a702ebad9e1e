"""Renders a symbolic observation of Craftax, with the game's sprites if it is installed."""

import functools
import importlib.util
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from stitcher.plots import _scene
from stitcher.plots._style import Pixels, font

TILE = 32

_PANEL = (32, 34, 40, 255)
_FLAT = {"out_of_bounds": "#808080", "darkness": "#000000"}  # These have no sprite.
_TERRAIN = {"grass": "#4c9a3c", "water": "#3a76d0", "sand": "#dcc58c", "path": "#b0a48c"}
_COLOURS = {"tree": "#1f5c2a", "stone": "#6e6e6e", "lava": "#c8500f", "player": "#7a2fa0"}


def craftax_map(obs: ArrayLike) -> Pixels:
    """Renders one observation of Craftax-Symbolic or Classic-Symbolic as a `uint8` RGB image.

    It shows the map around the player, dimmed at night, and below it the vitals and the
    inventory. Without Craftax and its sprites, tiles are coloured squares with names.

    Args:
        obs: `[8268]` or `[1345]`, unpacked, such as `episode.obs["symbolic"][t]`.

    Raises:
        ValueError: It is not such an observation.
    """
    values = np.asarray(obs)
    if not _scene.is_symbolic(values):
        raise ValueError(
            f"An array of shape {values.shape} is not one symbolic observation of Craftax: "
            f"{_scene.FULL_WIDTH:,} values, or {_scene.CLASSIC_WIDTH:,} for Classic, that begin "
            "with a map of zeros and ones."
        )
    scene = _scene.read(np.nan_to_num(values.astype(np.float64)))
    view = _grid([[_tile(*sprites) for sprites in row] for row in scene.tiles])
    night = (1 - np.clip(scene.daylight, 0, 1)) * np.array([0.45, 0.4, 0.15])
    width = len(scene.tiles[0])
    slots = [_slot(slot.amount, *slot.sprites) for slot in scene.slots]
    slots += [_slot(0)] * (-len(slots) % width)
    panel = _grid([slots[i : i + width] for i in range(0, len(slots), width)])
    return np.vstack([(view * (1 - night)).astype(np.uint8), panel])


def _grid(tiles: list[list[Pixels]]) -> Pixels:
    return np.vstack([np.hstack(row) for row in tiles])


@functools.lru_cache(maxsize=1024)
def _tile(*sprites: str) -> Pixels:
    image = Image.new("RGBA", (TILE, TILE), "black")
    for name in sprites:
        image.alpha_composite(_sprite(name, TILE))
    return np.asarray(image.convert("RGB"))


@functools.lru_cache(maxsize=1024)
def _slot(amount: float, *sprites: str) -> Pixels:
    """An icon with its amount, or a faint one for none."""
    empty = Image.new("RGBA", (TILE, TILE), _PANEL)
    image = empty.copy()
    for name in sprites:
        image.alpha_composite(_sprite(name, 24), (2, 3))
    if amount:
        ImageDraw.Draw(image).text(
            (TILE - 1, TILE - 2),
            f"{amount:g}",
            font=font(16 if len(f"{amount:g}") < 3 else 13, bold=True),
            anchor="rs",
            stroke_width=2,
            stroke_fill="black",
        )
    else:
        image = Image.blend(empty, image, 0.18)
    return np.asarray(image.convert("RGB"))


@functools.cache
def _sprite(name: str, size: int) -> Image.Image:
    if name in _FLAT:
        return Image.new("RGBA", (size, size), _FLAT[name])
    file = sprite_file(name)
    if file is None:
        return _stand_in(name, size)
    with Image.open(file) as image:
        return image.convert("RGBA").resize((size, size), Image.Resampling.NEAREST)


def sprite_file(name: str) -> Path | None:
    """Finds a sprite's file without importing Craftax, which would start a JAX backend."""
    spec = importlib.util.find_spec("craftax")
    folders = (spec and spec.submodule_search_locations) or ()
    files = (Path(folder, "craftax", "assets", f"{name}.png") for folder in folders)
    return next(filter(Path.is_file, files), None)


def _stand_in(name: str, size: int) -> Image.Image:
    if name in _TERRAIN:
        return Image.new("RGBA", (size, size), _TERRAIN[name])
    words = name.replace("-", "_").split("_")
    image = Image.new("RGBA", (size, size), _COLOURS.get(words[0], "#4a4038"))
    text = "\n".join(word[:6] for word in words[:2])
    ImageDraw.Draw(image).text((1, 0), text, font=font(9 if size == TILE else 8), spacing=0)
    return image

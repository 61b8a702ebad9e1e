"""Turns the states of an episode into images and captions."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TypeAlias

import jax
import matplotlib
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from stitcher._src.base import trees
from stitcher._src.base.arrays import Floats, HostArray, PyTree
from stitcher._src.base.checks import check_int
from stitcher._src.index.schema import DerivedLeaf
from stitcher._src.inspect.episode import Episode, ending, state_count
from stitcher._src.inspect.lazy import LazyArray
from stitcher.plots import _scene
from stitcher.plots._craftax import craftax_map
from stitcher.plots._style import Pixels, font

Key: TypeAlias = str | int | None
Keys: TypeAlias = Key | Sequence[str | int]
Render: TypeAlias = Callable[[PyTree], ArrayLike] | None
Steps: TypeAlias = int | slice | Sequence[int] | HostArray

_SIDE = 256  # Smaller images are enlarged by a whole factor, to about this.
_READ_BYTES = 2**24
_LABELED_CELLS = 36
_LISTED = 3  # Beyond this many numbers, a caption omits an action and sums a reward.


class Frames:
    """The states s_0..s_L of an episode. s_L is there if its final observation is known.

    Args:
        key: The leaf of `obs` to render. By default a Craftax map, else an image, else the largest.
        render: From one observation, or its leaf `key`, to an image.
    """

    def __init__(self, episode: Episode, key: Key = None, render: Render = None) -> None:
        if not isinstance(episode, Episode):
            raise TypeError(f"Give one episode, as in episodes[0], not {type(episode).__name__}.")
        self.episode, self._render = episode, render
        self._part: Callable[[PyTree], PyTree] = lambda obs: obs
        if key is not None or render is None:
            position = _choose_leaf(episode.obs, key)
            self._part = lambda obs: jax.tree.leaves(obs)[position]
        self._rows = self._part(episode.obs)

    def __len__(self) -> int:
        return state_count(self.episode)

    def choose(self, steps: Steps) -> list[int]:
        """Returns `steps` evenly spaced states, or the states that a slice or list selects."""
        if isinstance(steps, int | np.integer):
            count = min(check_int("steps", steps, 1), len(self))
            return [round(x) for x in np.linspace(0, len(self) - 1, count)]
        every = range(len(self))
        try:
            chosen = list(every[steps]) if isinstance(steps, slice) else [every[s] for s in steps]
        except IndexError:
            chosen = []
        if not chosen:
            raise IndexError(f"steps must name some of the states 0 to {every[-1]}, not {steps}.")
        return chosen

    def images(self, steps: Sequence[int]) -> Iterator[Pixels]:
        return map(self._draw, self._states(steps))

    def goal_images(self, goal: PyTree, steps: Sequence[int]) -> Iterator[Pixels]:
        """Renders these rows' goals. A goal shaped like an observation is rendered as one."""
        leaves = jax.tree.leaves(goal)
        like_frames = [x for x in leaves if trees.alike(x, self._rows)]
        if trees.alike(goal, self.episode.obs):
            rows, draw = self._part(goal), self._draw
        elif like_frames:
            rows, draw = like_frames[0], self._draw
        else:
            rows, draw = max(leaves, key=lambda x: x.nbytes), _draw_alone
        for row in np.minimum(steps, self.episode.length - 1):
            yield draw(jax.tree.map(operator.itemgetter(row), rows))

    def _draw(self, state: PyTree) -> Pixels:
        if self._render:
            return _picture(np.asarray(self._render(state)))
        if self._is_craftax and _scene.is_symbolic(state):
            return craftax_map(state)
        return _draw_alone(state, self._range)

    def captions(self, steps: Sequence[int]) -> list[str]:
        """For each state: its step, and the action and the reward there, or the ending."""
        episode, length = self.episode, self.episode.length
        rows = episode[np.minimum(steps, length - 1)]
        actions = [np.asarray(x) for x in jax.tree.leaves(rows.action)]
        parts = [real(np.asarray(x)).reshape(len(steps), -1) for x in jax.tree.leaves(rows.reward)]
        captions = []
        for i, reward in enumerate(np.hstack(parts)):
            shown = reward if len(reward) <= _LISTED else [reward.sum()]
            words = [self._action(actions[0][i])] if len(actions) == 1 else []
            words += ["reward " + " ".join(f"{x:.3g}" for x in shown)] if reward.any() else []
            text = ending(episode) if steps[i] == length else ", ".join(filter(None, words))
            captions.append(f"step {steps[i]}: {text}".removesuffix(": "))
        return captions

    def _states(self, steps: Sequence[int]) -> Iterator[PyTree]:
        """Yields the states at these steps, reading a few at a time."""
        leaves, structure = trees.flatten(self._part(self.episode.states))
        at_once = max(_READ_BYTES * len(self) // max(sum(x.nbytes for x in leaves), 1), 1)
        for first in range(0, len(steps), at_once):
            rows = np.array(steps[first : first + at_once], np.int64)
            for values in zip(*(leaf[rows] for leaf in leaves), strict=True):
                yield structure.unflatten(map(np.asarray, values))

    def _action(self, action: HostArray) -> str:
        if action.size > _LISTED:
            return ""
        if action.shape == () and action.dtype.kind in "iu":
            return self.actions[action] if 0 <= action < len(self.actions) else f"action {action}"
        return "action " + " ".join(f"{x:.2g}" for x in real(action).ravel())

    @cached_property
    def actions(self) -> list[str]:
        """The name of each action, if the game is known."""
        return [name.replace("_", " ") for name in _scene.ACTIONS] if self._is_craftax else []

    @cached_property
    def _is_craftax(self) -> bool:
        return self._render is None and _is_craftax(self._rows)

    @cached_property
    def _range(self) -> tuple[float, float]:
        """The value range that all frames share, estimated from 16 of them."""
        shape = self._rows.shape[1:]
        if self._rows.dtype == np.uint8 and len(shape) == 3 and shape[1] >= 32:
            return 0, 255  # Pixels. A smaller array is likely a grid of small codes.
        ranges = np.array([_range_of(real(state)) for state in self._states(self.choose(16))])
        return ranges[:, 0].min(), ranges[:, 1].max()


def cameras(episode: Episode, key: Keys, render: Render) -> dict[str, Frames]:
    """Returns `Frames` for each key: by default every map and image, the main one first."""
    if isinstance(key, Sequence) and not isinstance(key, str):
        if not key:
            raise ValueError("key is an empty list. Name some leaves of obs, or leave it out.")
        return {str(x): Frames(episode, x, render) for x in key}
    main = Frames(episode, key, render)
    if key is not None or render is not None:
        return {"": main}
    names, leaves = _leaf_names(episode.obs), jax.tree.leaves(episode.obs)
    found = {names[_choose_leaf(episode.obs, None)]: main}
    outline = jax.tree.leaves(episode._snapshot.schema.obs.outline())  # noqa: SLF001
    for name, rows, leaf in zip(names, leaves, outline, strict=True):
        lacks_function = isinstance(leaf, DerivedLeaf) and leaf.recipe is None
        if not lacks_function and (_is_image(rows.shape[1:]) or _is_craftax(rows)):
            found.setdefault(name, Frames(episode, name))
    return found


def side_by_side(images: Sequence[Pixels]) -> Pixels:
    """One image, in which all have the height of the first."""
    height = len(images[0])
    sizes = [(max(round(x.shape[1] * height / len(x)), 1), height) for x in images]
    pairs = zip(map(Image.fromarray, images), sizes, strict=True)
    return np.hstack([np.asarray(x.resize(size, Image.Resampling.NEAREST)) for x, size in pairs])


def _leaf_names(obs: PyTree) -> list[str]:
    return [".".join(map(str, keys)) for keys, _ in trees.paths(obs)]


def _draw_alone(state: HostArray, scale: tuple[float, float] | None = None) -> Pixels:
    """Renders any array, on the given value range or else on its own."""
    return (_picture if _is_image(state.shape) else _cells)(state, scale or _range_of(real(state)))


def _choose_leaf(obs: PyTree, key: Key) -> int:
    leaves = jax.tree.leaves(obs)
    names = _leaf_names(obs)
    if key is None:
        ranks = [(_is_craftax(x), _is_image(x.shape[1:]), math.prod(x.shape)) for x in leaves]
        return ranks.index(max(ranks))
    if str(key) in (full := [f"obs.{x}".removesuffix(".") for x in names]) and key not in names:
        return full.index(str(key))
    if str(key) not in names:
        known = f"Its leaves are {names}" if any(names) else "It is one array: leave the key out"
        raise ValueError(f"obs has no leaf {key!r}. {known}.")
    return names.index(str(key))


def _is_craftax(rows: LazyArray) -> bool:
    sized = rows.shape[1:] in ((_scene.CLASSIC_WIDTH,), (_scene.FULL_WIDTH,))
    return sized and _scene.is_symbolic(rows[0])


def _is_image(shape: tuple[int, ...]) -> bool:
    if len(shape) == 3:
        return min(shape[0], shape[2]) <= 4 < min(shape[1], max(shape[0], shape[2]))
    return len(shape) == 2 and min(shape) >= 32


def real(values: HostArray) -> Floats:
    return np.asarray(np.abs(values) if values.dtype.kind == "c" else values, np.float64)


def _range_of(values: Floats) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    return (finite.min(), finite.max()) if finite.size else (0, 0)


def _scaled(values: Floats, low: float, high: float) -> Floats:
    return np.nan_to_num(np.clip((values - low) / (high - low or 1), 0, 1))


def _picture(image: HostArray, scale: tuple[float, float] | None = None) -> Pixels:
    """An image with its channels first or last. Two or four of them are a stack of grey frames."""
    if image.ndim not in (2, 3) or not image.size:
        raise ValueError(f"render must give an image [height, width, 3], not {image.shape}.")
    values = np.atleast_3d(real(image))
    if values.shape[2] > 4:
        values = np.moveaxis(values, 0, -1)
    if scale is None:  # From `render`, whose fourth channel is alpha.
        values, scale = values[..., :3], (0, 255) if image.dtype == np.uint8 else _range_of(values)
    if values.shape[2] != 3:
        values = values[..., -1:].repeat(3, axis=-1)
    low, high = scale
    if low >= 0 and high <= 255:
        low, high = 0, 1 if high <= 1 else 255 if high > 64 else high
    zoom = max(_SIDE // max(values.shape[:2]), 1)
    pixels: Pixels = np.rint(_scaled(values, low, high) * 255).astype(np.uint8)
    return pixels.repeat(zoom, axis=0).repeat(zoom, axis=1)


def _cells(state: HostArray, scale: tuple[float, float]) -> Pixels:
    """Any array as coloured cells, with their values if they are few."""
    values = real(state)
    shown: HostArray = np.ones(values.shape, bool)
    if values.ndim != 2:
        width = math.ceil(math.sqrt(values.size))
        values, shown = (np.pad(x.ravel(), (0, -x.size % width)) for x in (values, shown))
        values, shown = values.reshape(-1, width), shown.reshape(-1, width)
    shades = _scaled(values, *scale)
    colours = matplotlib.colormaps["viridis"](shades, bytes=True)[..., :3]
    colours[~shown | np.isnan(values)] = 255
    zoom = max(_SIDE // max(values.shape), 1)
    image = Image.fromarray(colours.repeat(zoom, axis=0).repeat(zoom, axis=1))
    for row, column in np.argwhere(shown) if state.size <= _LABELED_CELLS else ():
        value = values[row, column]
        text = f"{value:.0f}" if value.is_integer() and abs(value) < 1e7 else f"{value:.3g}"
        ImageDraw.Draw(image).text(
            ((column + 0.5) * zoom, (row + 0.5) * zoom),
            text,
            "black" if shades[row, column] > 0.6 or np.isnan(value) else "white",
            font(max(min(zoom * 3 // (2 * max(len(text), 4)), 32), 1)),
            anchor="mm",
        )
    return np.asarray(image)

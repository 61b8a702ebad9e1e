"""Pictures of one episode: a filmstrip, an animation, and the goals of a step."""

import base64
import io
import math
import operator
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from matplotlib.axes import Axes
from PIL import Image, ImageDraw, ImageOps
from tqdm import tqdm

from stitcher._src.inspect.episode import Episode, ending, return_text
from stitcher._src.inspect.goal_counts import check_names
from stitcher._src.inspect.steps import Leaves
from stitcher.plots._frames import Frames, Key, Keys, Render, Steps, cameras, side_by_side
from stitcher.plots._notes import Names, Notes
from stitcher.plots._series import Series
from stitcher.plots._style import (
    BLUE,
    DARK_ORANGE,
    GREY,
    INK,
    ORANGE,
    Figure,
    Pixels,
    font,
    new_figure,
)
from stitcher_storage import local_path

_WIDTH = 11  # Inches.
_GAP, _TITLE = 0.1, 0.25  # Inches between frames, and above one.
_COLUMNS = 4
_CAMERA_COLUMNS, _CAMERA_WIDTH, _CAMERA_NAME = 8, 14, 0.3  # With several: frames, inches, inches.
_GOAL_COLUMNS = 5
_UNLOCKS, _ANIMATED_UNLOCKS = 12, 3  # The most lines of unlocks for one frame.
_LINE, _LINE_PIXELS = 0.17, 18  # The height of a line of notes, in inches and in a GIF.


@dataclass(frozen=True)
class Animation:
    """A GIF, which plays in Jupyter.

    Attributes:
        gif: The bytes of its file.
    """

    gif: bytes = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the GIF.

        Args:
            path: A local file that ends in `.gif`.
        """
        file = local_path(path)
        if file.suffix.lower() != ".gif":
            raise ValueError(f"An animation is a GIF, so {file} must end in .gif.")
        file.write_bytes(self.gif)

    def _repr_html_(self) -> str:
        data = base64.b64encode(self.gif).decode()
        return f'<img alt="An episode" src="data:image/gif;base64,{data}">'


def filmstrip(
    episode: Episode,
    steps: Steps = 8,
    *,
    key: Keys = None,
    series: Leaves = None,
    render: Render = None,
    names: Names = None,
    achieved: Key = None,
    desired: Key = None,
) -> Figure:
    """Plots an episode's frames, each with its action, its reward and the agent's goal.

    A goal of more than 8 numbers is rendered in the frame's corner. With `names` or `achieved`, a
    frame also lists its *unlocks*: the goals in a goal set's mask that became true since the
    previous frame, each with the step at which it did.

    Args:
        episode: A finished or running episode, such as `buffer.episodes[0]`.
        steps: A number of evenly spaced frames, or a slice or list of steps. The step
            `episode.length` is the final observation.
        key: The leaf of `obs` to render, with dots between nested keys, or a list for one row of
            frames per leaf. By default every Craftax map and image gets a row. If there are none,
            the largest leaf is rendered as coloured cells.
        series: Leaves to plot against the steps, beneath the frames, named as for the table's
            `steps`: `["obs.position", "action", "reward"]`, or `True` for all small ones.
        render: Your own function from one observation, or its leaf `key`, to an image.
        names: The name of each goal's id, such as `env.achievements`.
        achieved: The key of `obs` that holds the mask of achieved goals. By default, the leaf with
            a bool for each of `names`.
        desired: The key of `obs` that holds the agent's goal, if `Segment.goal` does not.
    """
    views, notes = cameras(episode, key, render), Notes(episode, names, achieved, desired)
    frames, several = next(iter(views.values())), len(views) > 1
    chosen = frames.choose(steps)
    curves = Series(episode, series, check_names(names), frames.actions)
    images = {name: list(view.images(chosen)) for name, view in views.items()}
    columns = _CAMERA_COLUMNS if several else max(_COLUMNS, math.isqrt(len(chosen)) + 1)
    columns, margin = min(len(chosen), columns), _CAMERA_NAME * several
    width = min(((_CAMERA_WIDTH if several else _WIDTH) - margin) / columns, 3)
    captions = frames.captions(chosen)
    if width < 2:
        captions = [caption.replace(", reward", "\nreward") for caption in captions]
    given, unlocks = notes.goals(chosen), notes.unlocks(chosen, _UNLOCKS)
    lines = [bool(goal) + len(gains) for goal, gains in zip(given, unlocks, strict=True)]
    # Frames are placed in inches, since Matplotlib's layouts cut off notes of uneven length.
    above = _LINE * max(len(caption.splitlines()) for caption in captions) + 0.1
    heights = {name: _height(x[0], width - _GAP) - _TITLE for name, x in images.items()}
    frame = sum(heights.values()) + _GAP * (len(views) - 1)
    below = [_LINE * max(lines[i : i + columns]) + _GAP for i in range(0, len(lines), columns)]
    tops = np.cumsum([0.35, *(above + frame + inches for inches in below)])
    across = max(width * columns + margin, 8 if curves.inches else 5)
    down = tops[-1] + curves.inches
    figure = new_figure(across, down)
    figure.set_layout_engine("none")
    figure.suptitle(headline(episode), y=1 - 0.05 / down, fontsize=11, color=INK)
    for i, caption in enumerate(captions):
        left = (across + margin - width * columns + _GAP) / 2 + i % columns * width
        bottom = down - tops[i // columns] - above + _GAP
        for row, (name, height) in enumerate(heights.items()):
            bottom -= height + _GAP
            place = left / across, bottom / down, (width - _GAP) / across, height / down
            axes, border = figure.add_axes(place), ORANGE if unlocks[i] and not row else None
            _show(axes, images[name][i], "" if row else caption, width, border)
            if several and not i % columns:
                size = min(10, height * 125 / max(len(name), 1))
                axes.set_ylabel(name, fontsize=size, color=INK, parse_math=False)
        _write_below(axes, given[i], unlocks[i], width)
    if notes.goal_is_large:
        firsts = figure.axes[:: len(views)]
        for axes, image in zip(firsts, frames.goal_images(notes.goal, chosen), strict=True):
            corner = axes.inset_axes((0.66, 0.66, 0.33, 0.33), anchor="NE")
            corner.imshow(image)
            corner.set(xticks=[], yticks=[])
            corner.spines[:].set(color=BLUE, linewidth=2)
            box = {"facecolor": BLUE, "linewidth": 0, "pad": 1.5}
            corner.set_xlabel("goal", fontsize=8, color="white", bbox=box, labelpad=2)
    curves.draw(figure, chosen, episode.length)
    return figure


def animation(
    episode: Episode,
    steps: Steps = 500,
    *,
    key: Keys = None,
    render: Render = None,
    names: Names = None,
    achieved: Key = None,
    desired: Key = None,
    fps: float = 10,
    progress: bool = True,
) -> Animation:
    """Renders an episode as a GIF, with the agent's goal and latest unlocks above each frame.

    Args:
        episode: A finished or running episode.
        steps: The most frames to show, evenly spaced, or a slice or list of steps.
        key: As for `filmstrip`. Several cameras are side by side.
        render: As for `filmstrip`.
        names: As for `filmstrip`.
        achieved: As for `filmstrip`.
        desired: As for `filmstrip`.
        fps: Frames a second, at most 50.
        progress: Whether to show a bar, if it takes more than a second.
    """
    if not 0.01 <= fps <= 50:
        raise ValueError(f"A GIF plays 0.01 to 50 frames a second, not fps={fps}.")
    views, notes = cameras(episode, key, render), Notes(episode, names, achieved, desired)
    frames = next(iter(views.values()))
    chosen = frames.choose(steps)
    given, unlocks = notes.goals(chosen), notes.unlocks(chosen, _ANIMATED_UNLOCKS)
    top = 22 + _LINE_PIXELS * (any(given) + max(map(len, unlocks)))

    def pictures() -> Iterator[Image.Image]:
        images = map(side_by_side, zip(*(x.images(chosen) for x in views.values()), strict=True))
        shots = enumerate(zip(images, frames.captions(chosen), strict=True))
        bar = tqdm(shots, "Rendering", len(chosen), leave=False, delay=1, disable=not progress)
        corners = frames.goal_images(notes.goal, chosen) if notes.goal_is_large else None
        latest: list[str] = []
        for i, (pixels, caption) in bar:
            picture = Image.new("RGB", (max(pixels.shape[1], 256), len(pixels) + top), INK)
            picture.paste(Image.fromarray(pixels), (0, top))
            if corners:
                corner = Image.fromarray(next(corners))
                corner.thumbnail((max(pixels.shape[1] // 3, 1), max(len(pixels) // 3, 1)))
                corner = ImageOps.expand(corner, 2, BLUE)
                picture.paste(corner, (picture.width - corner.width, top))
            latest = unlocks[i] or latest
            lines = [(text, "white") for text in (caption, given[i]) if text]
            lines += [(text, ORANGE if unlocks[i] else GREY) for text in latest]
            for row, (text, colour) in enumerate(lines):
                size = int(min(13, max(13 * (picture.width - 12) / font(13).getlength(text), 7)))
                place = (6, 11 + row * _LINE_PIXELS)
                ImageDraw.Draw(picture).text(place, text, colour, font(size), anchor="lm")
            yield picture.quantize(method=Image.Quantize.FASTOCTREE)

    file, stream = io.BytesIO(), pictures()
    next(stream).save(file, "GIF", save_all=True, append_images=stream, duration=1000 / fps, loop=0)
    return Animation(file.getvalue())


def goals(
    episode: Episode, step: int, *, names: Names = None, key: Key = None, render: Render = None
) -> Figure:
    """Plots the goals that one step was relabeled to: their place in the episode, and frames.

    A goal of a `GoalSet` is shown with its id, at the first state that holds it.

    Args:
        episode: A finished episode.
        step: The row whose goals to show, counted within the episode.
        names: For a goal set, the name of each id.
        key: As for `filmstrip`.
        render: As for `filmstrip`.

    Raises:
        ValueError: The buffer stores no goals.
    """
    frames = Frames(episode, key, render)
    if episode.running:
        raise ValueError("A running episode has no stored goals yet. Take one that has finished.")
    if episode.remaps is None:
        raise ValueError(
            "This buffer stores no goals: it has no `relabel`, or it draws them when sampling, as "
            'strategy="random" does. Batch.goal_index says where such a goal came from.'
        )
    if not -episode.length <= operator.index(step) < episode.length:
        raise IndexError(f"The episode has the steps 0 to {episode.length - 1}, not {step}.")
    step %= episode.length
    targets = goal_titles(episode, step, names)
    states = [state for state, _ in targets if state >= 0]
    images = list(frames.images([step, *states]))
    images += [np.full_like(images[0], 240)] * (len(targets) - len(states))
    columns = min(len(images), _GOAL_COLUMNS)
    rows, width = -(-len(images) // columns), _WIDTH / max(columns, _COLUMNS)
    height = _height(images[0], width) + 0.15
    figure = new_figure(_WIDTH, rows * height + 1.5)
    figure.suptitle(headline(episode), fontsize=11, color=INK)
    grid = figure.add_gridspec(rows + 1, columns, height_ratios=[0.8] + [height - 0.4] * rows)
    _timeline(figure.add_subplot(grid[0, :]), episode, step, states)
    titles = [f"step {step}" + ("" if targets else " has no new goal"), *(t for _, t in targets)]
    for i, (image, title) in enumerate(zip(images, titles, strict=True)):
        axes = figure.add_subplot(grid[1 + i // columns, i % columns])
        _show(axes, image, title.replace(": ", "\n"), width, border=ORANGE if i else BLUE)
    return figure


def goal_titles(episode: Episode, step: int, names: Names) -> list[tuple[int, str]]:
    """The state and the title of each distinct goal of a step, in the order of time.

    Goals that are never reached come last, with the state -1.
    """
    if episode.remaps is None:
        return []
    states = episode.remaps[step].tolist()
    ids = [-1] * len(states) if episode.remap_ids is None else episode.remap_ids[step].tolist()
    if names is not None and max(ids) >= len(names):
        raise ValueError(f"names has {len(names)} entries, and none for the goal {max(ids)}.")
    counts = Counter(goal for goal in zip(states, ids, strict=True) if goal != (-1, -1))
    titles = []
    for state, id in sorted(counts, key=lambda goal: (goal[0] < 0, goal)):
        name = "goal" if id < 0 else f"goal {id}" + ("" if names is None else f", {names[id]}")
        where = "never reached" if state < 0 else f"step {state}"
        times = f" (drawn {counts[state, id]} times)" if counts[state, id] > 1 else ""
        titles.append((state, f"{name}: {where}{times}"))
    return titles


def headline(episode: Episode) -> str:
    return (
        f"Episode {episode.id}, lane {episode.lane}: {episode.length:,} steps"
        + (f" after {episode.evicted:,} evicted" if episode.evicted else "")
        + f", return {return_text(episode, 4)}, {ending(episode)}"
    )


def _timeline(axes: Axes, episode: Episode, step: int, targets: list[int]) -> None:
    axes.plot([0, episode.length], [0, 0], color=GREY, linewidth=5, solid_capstyle="round")
    angle = np.linspace(0, np.pi, 64)
    reach = max((abs(target - step) for target in targets), default=0) or 1
    for target in targets:
        x = step + (target - step) * (1 - np.cos(angle)) / 2
        axes.plot(x, np.sin(angle) * (abs(target - step) / reach) ** 0.5, color=ORANGE)
    axes.scatter(targets, np.zeros(len(targets)), 60, ORANGE, edgecolors="white", zorder=3)
    axes.scatter([step], [0], 90, BLUE, edgecolors="white", zorder=4)
    axes.set(ylim=(-0.2, 1.1), yticks=[])
    axes.margins(x=0.012)
    axes.locator_params(axis="x", integer=True)
    axes.spines[:].set_visible(False)
    axes.tick_params(labelsize=9, length=0)


def _height(image: Pixels, width: float) -> float:
    """The inches that an image of this width takes, with its title."""
    return float(width * min(image.shape[0] / image.shape[1], 2) + _TITLE)


def _write_below(axes: Axes, goal: str, unlocks: list[str], width: float) -> None:
    lines = [(goal, BLUE)] * bool(goal) + [(text, DARK_ORANGE) for text in unlocks]
    for row, (text, colour) in enumerate(lines):
        place, size = (0, -5 - row * _LINE * 72), min(9, width * 110 / len(text))
        note = axes.annotate(text, (0, 0), place, "axes fraction", "offset points", va="top")
        note.set(fontsize=size, color=colour, parse_math=False)


def _show(axes: Axes, image: Pixels, title: str, width: float, border: str | None = None) -> None:
    axes.imshow(image)
    axes.set(xticks=[], yticks=[])
    size = min(10, width * 125 / max(map(len, title.splitlines()), default=1))
    axes.set_title(title, fontsize=size, color=INK, pad=5, parse_math=False)
    axes.spines[:].set(visible=border is not None, color=border or GREY, linewidth=3)

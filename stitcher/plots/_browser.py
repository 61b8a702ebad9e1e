"""A widget with sliders for the episode and the step."""

import functools
import io
from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np
from PIL import Image

from stitcher._src.inspect.episode import Episode
from stitcher.plots._episode import goal_titles, headline
from stitcher.plots._frames import Frames, Key, Render
from stitcher.plots._notes import Names
from stitcher.plots._style import Pixels
from stitcher_storage import DamagedStore, Evicted

_GOALS = 4  # The most that are shown beside a frame.


def browser(
    episodes: Sequence[Episode], *, names: Names = None, key: Key = None, render: Render = None
) -> Any:
    """Returns an ipywidgets box that shows one step at a time, beside its relabeled goals.

    Args:
        episodes: Any sequence of episodes, such as a selection from the table.
        names: For a goal set, the name of each id.
        key: As for `filmstrip`.
        render: As for `filmstrip`.
    """
    try:
        import ipywidgets as widgets
    except ImportError as error:
        raise ImportError(
            'The browser needs ipywidgets: run `pip install ".[inspect]"` in the clone, or '
            "`pip install ipywidgets`."
        ) from error
    if not len(episodes):
        raise ValueError(
            "There is nothing to browse: no episode has finished, or none was selected."
        )

    wide = {"width": "36em"}
    position = widgets.IntSlider(max=len(episodes) - 1, description="episode", layout=wide)
    step, play = widgets.IntSlider(description="step", layout=wide), widgets.Play(interval=150)
    for name in ("value", "max"):
        widgets.jslink((step, name), (play, name))
    title = widgets.HTML()
    images = [widgets.Image(format="png") for _ in range(1 + _GOALS)]
    labels = [widgets.Label() for _ in images]
    cards = [widgets.VBox(pair) for pair in zip(labels, images, strict=True)]
    for image in images[1:]:
        image.layout.width = "11em"

    @functools.lru_cache(maxsize=1)
    def load(index: int) -> tuple[Frames, str]:
        episode = episodes[index]
        return Frames(episode, key, render), headline(episode)

    def update(change: object = None) -> None:
        shots = []
        try:
            frames, text = load(position.value)
            step.max = play.max = len(frames) - 1
            shots = _shots(frames, step.value, names)
        except (DamagedStore, Evicted) as error:  # An exception in a callback would be hidden.
            text = str(error)
        title.value = f"<b>{escape(text)}</b>"
        for i, card in enumerate(cards):
            card.layout.display = None if i < len(shots) else "none"
            labels[i].value, images[i].value = shots[i] if i < len(shots) else ("", b"")

    update()
    position.observe(update, "value")
    step.observe(update, "value")
    gallery = widgets.HBox(cards, layout={"flex_flow": "row wrap", "align_items": "flex-start"})
    return widgets.VBox([position, widgets.HBox([step, play]), title, gallery])


def _shots(frames: Frames, step: int, names: Names) -> list[tuple[str, bytes]]:
    """The caption and the PNG of a state, and of its goals."""
    shown = [(step, frames.captions([step])[0])]
    if step < frames.episode.length:
        shown += goal_titles(frames.episode, step, names)[:_GOALS]
    images = list(frames.images([state for state, _ in shown if state >= 0]))
    images += [np.full_like(images[0], 240)] * (len(shown) - len(images))
    return [(title, _png(image)) for (_, title), image in zip(shown, images, strict=True)]


def _png(pixels: Pixels) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()

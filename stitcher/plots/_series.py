"""Plots leaves of one episode against its steps, beneath a filmstrip."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from stitcher._src.base.arrays import HostArray
from stitcher._src.inspect.achievements import known_names
from stitcher._src.inspect.episode import Episode
from stitcher._src.inspect.steps import Leaves, check_leaves, find_leaves
from stitcher.plots._frames import real
from stitcher.plots._style import BLUE, GREY, INK, Figure, tidy

_LINES = 8  # A leaf with more numbers is plotted as a heat map.
_ACTIONS = 24  # With at most this many discrete actions, each gets a row.
_PANEL, _ROW, _GAP = 1.0, 0.135, 0.35  # Inches: a panel, a named row of one, and its title.
_LEFT, _RIGHT, _BOTTOM = 1.45, 0.8, 0.5


class Series:
    """A panel for each leaf that `series` names.

    Args:
        names: The names of a mask's entries.
        actions: The names of the discrete actions, if they are known.
    """

    def __init__(
        self, episode: Episode, series: Leaves, names: Sequence[str] | None, actions: Sequence[str]
    ) -> None:
        schema = episode._snapshot.schema  # noqa: SLF001
        self._panels = []
        for leaf in find_leaves(schema, "series", check_leaves("series", series)):
            values, labels = leaf.read(episode, final=True), []
            entries = names or known_names(leaf.name, values.shape[1])
            if leaf.name == "action" and values.shape[1] == 1 and values.dtype.kind in "iu":
                used, rank = np.unique(values, return_inverse=True)
                if used[0] >= 0 and used[-1] < len(actions):
                    values, labels = rank.reshape(-1, 1), [actions[i] for i in used]
                elif len(used) <= _ACTIONS:
                    values, labels = rank.reshape(-1, 1), list(map(str, used))
            elif values.dtype == bool and entries and len(entries) == values.shape[1] > 1:
                held = sorted(np.flatnonzero(values.any(axis=0)), key=values.argmax(axis=0).item)
                if held:  # Show only the entries that become true, in that order.
                    values, labels = values[:, held], [entries[int(i)] for i in held]
            if values.size:
                self._panels.append((leaf, values, labels))
        self._heights = [max(_PANEL, _ROW * len(labels)) for _, _, labels in self._panels]
        self.inches = sum(x + _GAP for x in self._heights) + _BOTTOM * bool(self._panels)

    def draw(self, figure: Figure, marks: Sequence[int], length: int) -> None:
        """Fills the figure's lowest `inches`, with a line at each of the steps `marks`."""
        (across, down), bottom = figure.get_size_inches(), self.inches
        for (leaf, values, labels), height in zip(self._panels, self._heights, strict=True):
            bottom -= height + _GAP
            width = 1 - (_LEFT + _RIGHT) / across
            axes = figure.add_axes((_LEFT / across, bottom / down, width, height / down))
            _plot(axes, values, [x.removeprefix(leaf.name) for x in leaf.columns], bool(labels))
            tidy(axes)
            if labels:
                axes.set_yticks(range(len(labels)), labels, fontsize=8, parse_math=False)
            for step in marks:
                axes.axvline(step, color=GREY, linewidth=0.8, zorder=0.5)
            axes.set_title(leaf.name, loc="left", fontsize=10, color=INK, pad=3, parse_math=False)
            axes.set_xlim(-0.5, length + 0.5)
            axes.locator_params(axis="x", integer=True)
            axes.tick_params(labelbottom=False)
        if self._panels:
            axes.tick_params(labelbottom=True)
            axes.set_xlabel("step (grey lines mark the frames)")


def _plot(axes: Axes, values: HostArray, parts: list[str], named: bool) -> None:
    is_mask, count = values.dtype == bool, values.shape[1]
    if count > _LINES or (is_mask and (named or count > 1)):
        style = {"cmap": "Blues", "vmin": 0, "vmax": 1.4} if is_mask else {}
        shown = np.ma.masked_equal(real(values).T, 0) if is_mask else real(values).T
        image = axes.imshow(shown, aspect="auto", interpolation="nearest", **style)  # type: ignore[arg-type]
        axes.locator_params(axis="y", integer=True)
        if not is_mask:
            bar = axes.figure.colorbar(image, axes.inset_axes((1.01, 0, 0.012, 1)))
            bar.ax.tick_params(labelsize=8)
    elif named:
        axes.plot(values, "|", color=BLUE, markersize=6, markeredgewidth=1.5)
        axes.set_ylim(-0.6, values.max() + 0.6)
    else:
        is_whole = values.dtype.kind in "biu"
        line = "steps-mid" if is_whole else "default"
        lines = axes.plot(
            real(values), drawstyle=line, linewidth=1.2, marker="." * (len(values) < 40)
        )
        axes.locator_params(axis="y", integer=is_whole, nbins=4)
        if count > 1:
            where: Any = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderpad": 0}
            axes.legend(
                lines, parts, ncols=count, frameon=False, fontsize=8, borderaxespad=0.2, **where
            )

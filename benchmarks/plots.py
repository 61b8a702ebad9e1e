"""Draws the peers' figures: a panel for each measure, and a bar for each library and input."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.peers.libraries import LIBRARIES

PANELS = {
    "resident": "Resident bytes a step (less is better)",
    "adding": "Steps added a second (more is better)",
    "sample 256": "Milliseconds for 256 pairs (less is better)",
}


def draw(figures: Sequence[dict[str, Any]], folder: Path) -> None:
    """Writes a picture for each environment."""
    found: dict[str, dict[str, dict[str, Any]]] = {}
    for figure in figures:
        if figure["benchmark"] == "peers" and len(parts := figure["name"].split(": ")) == 3:
            found.setdefault(parts[0], {}).setdefault(parts[2], {})[parts[1]] = figure
    for env, measures in found.items():
        picture = Figure((12, 4.6), layout="constrained")
        picture.suptitle(f"{env}, each library at its best round")
        for axes, (key, title) in zip(
            picture.subplots(1, 3, sharey=True), PANELS.items(), strict=True
        ):
            names = list(measures[key])[::-1]
            values = [measures[key][name]["value"] for name in names]
            # Raw and packed input are unlike, so a gap sets them apart.
            places = [i + 0.7 * (not LIBRARIES[name].packed_input) for i, name in enumerate(names)]
            bars = axes.barh(places, values, color=list(map(_colour, names)), log=True)
            axes.set_yticks(places, list(map(_label, names)))
            labels = [f"{float(f'{v:.3g}'):,.0f}" if v >= 10 else f"{v:#.2g}" for v in values]
            axes.bar_label(bars, labels, padding=3, fontsize=9)
            axes.set_title(title, fontsize=10)
            axes.set_xlim(min(values) / 3, max(values) * 12)
            axes.spines[["top", "right"]].set_visible(False)
        picture.savefig(folder / f"{env.replace('/', '-')}.png", dpi=100)


def _label(name: str) -> str:
    return f"{name} ({'packed' if LIBRARIES[name].packed_input else 'raw'} input)"


def _colour(name: str) -> str:
    if name in ("memory copy", "bare codec"):
        return "lightgray"
    return "tab:blue" if name.startswith("stitcher") else "tab:gray"

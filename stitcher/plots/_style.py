"""The look that the plots share."""

import functools
import io
from pathlib import Path
from typing import TypeAlias

import matplotlib
import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray
from PIL import ImageFont

Pixels: TypeAlias = NDArray[np.uint8]  # [height, width, 3]

BLUE, ORANGE, RED, GREY, INK = "#3274b5", "#e8862e", "#c23b3b", "#c4c8ce", "#2b2f36"
DARK_ORANGE = "#b35900"  # For text on white.


class Figure(matplotlib.figure.Figure):
    """A figure that Jupyter shows without pyplot, so that it opens no window and never leaks."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


def new_figure(width: float, height: float) -> Figure:
    return Figure((width, height), dpi=100, layout="constrained")


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)


@functools.cache
def font(size: int, *, bold: bool = False) -> ImageFont.FreeTypeFont:
    name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", name), size)

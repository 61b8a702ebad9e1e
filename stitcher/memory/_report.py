"""What `measure` found, as a table, as JSON and as a plot."""

import os
import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stitcher.memory._row import Row, number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RAW = "raw"
METHOD = {
    "steps": "Every contender gets the same raw steps: episodes in a random order, end to end. A "
    "peer that does not compress gets only their first 64 MiB, since values do not matter to it.",
    "raw": "All leaves and final observations, as plain arrays.",
    "stored": "For stitcher, the shard files of a store that holds each step once: all leaves, "
    "final observations, goals, episodes and indexes. For a peer, its arrays or compressed items. "
    "Peers store no goals and, but for SB3 HER, no final observations.",
    "resident": "In a new process, on the CPU: what a large buffer adds to resident memory, less "
    "what a small one adds, over the steps between them. So no fixed cost counts. These buffers "
    "replay the steps in laps. No chunk holds a step twice, so that does not help compression.",
    "noise": "Resident is the median of three rounds. This is its distance to the nearer of the "
    "others, and no less than 512 KiB over the steps between the two buffers, or than what "
    "resident falls short of stored. It leaves out the error of taking a sample.",
}


@dataclass(frozen=True, kw_only=True)
class Report:
    """Bytes per step, for each way of storing the same steps. `print` shows a table.

    Attributes:
        source: Where the steps came from.
        steps: The number of distinct steps used.
        lanes: How many lanes they were laid out in.
        rows: Each `Row`, by its name.
        notes: What was assumed or left out, as sentences.
        versions: The versions of Python and of the packages.
    """

    source: str
    steps: int
    lanes: int
    rows: dict[str, Row]
    notes: tuple[str, ...]
    versions: dict[str, str]

    def to_json(self) -> dict[str, Any]:
        """All attributes, with `rows` as a list, and the `method`."""
        rows = list(map(asdict, self.rows.values()))
        return asdict(self) | {"rows": rows, "unit": "bytes a step", "method": METHOD}

    def plot(self) -> "Figure":
        """Returns a Matplotlib figure, one column of a paper wide, of the rows that have a size."""
        from stitcher.memory._plot import draw

        return draw([row for row in self.rows.values() if row.stored], self.steps)

    def save_plot(self, file: str | os.PathLike[str]) -> None:
        """Writes `plot` with TrueType fonts, since publishers refuse Matplotlib's usual Type 3.

        Args:
            file: It ends in `.pdf`, `.svg` or `.png`.
        """
        figure = self.plot()
        import matplotlib

        with matplotlib.rc_context({"pdf.fonttype": 42}):
            figure.savefig(Path(file).expanduser(), dpi=300)

    def __str__(self) -> str:
        raw = self.rows[RAW].stored or 0
        cells = [["bytes a step", "stored", "raw / stored", "resident", "noise", ""]]
        for row in self.rows.values():
            ratio = f"{raw / row.stored:,.1f}x" if row.stored else ""
            sizes = map(number, (row.stored, row.resident, row.noise))
            text = "; ".join(filter(None, [row.settings * bool(row.stored), row.missing]))
            cells.append([row.label, next(sizes), ratio, *sizes, text])
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        table = (
            "  ".join([name.ljust(widths[0]), *map(str.rjust, sizes, widths[1:]), text]).rstrip()
            for name, *sizes, text in cells
        )
        head = f"{self.steps:,} steps of {self.source}"
        notes = (textwrap.fill(x, 100, break_long_words=False) for x in self.notes)
        return "\n".join([head, "", *table, "", *notes]).rstrip()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

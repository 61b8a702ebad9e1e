"""What was measured of one contender."""

from dataclasses import dataclass

OURS = "episode-stitcher"


@dataclass(frozen=True, kw_only=True)
class Row:
    """One way to keep the steps. Sizes are bytes a step, or `None` if they were not measured.

    Attributes:
        name: `"raw"`; a packing of ours: `"none"`, `"own"`, `"auto"` or `"advised"`; or a peer.
        library: The package, or `None` for raw.
        settings: How it was set up.
        stored: What its chunks or arrays take.
        resident: What each further step adds to a process's memory.
        noise: How far `resident` may be off.
        resident_steps: The sizes of the two buffers that `resident` is the slope between.
        missing: Why a size was not measured.
    """

    name: str
    library: str | None
    settings: str
    stored: float | None = None
    resident: float | None = None
    noise: float | None = None
    resident_steps: tuple[int, int] | None = None
    missing: str | None = None

    @property
    def label(self) -> str:
        return f"stitcher, {self.name}" if self.library == OURS else self.name


def number(size: float | None) -> str:
    return "" if size is None else f"{size:,.{int(abs(size) < 99.95)}f}"

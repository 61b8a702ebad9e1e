"""The measurements of one buffer."""

from dataclasses import dataclass

OURS = "episode-stitcher"


@dataclass(frozen=True, kw_only=True)
class Row:
    """One way to store the steps. Sizes are bytes per step, or `None` if not measured.

    Attributes:
        name: `"raw"`; a packing of ours: `"none"`, `"own"`, `"auto"` or `"advised"`; or a peer.
        library: The package, or `None` for raw.
        settings: How it was set up.
        stored: The size of its chunks or arrays.
        resident: What each further step adds to a process's memory.
        noise: The estimated error of `resident`.
        resident_steps: The steps in the two buffers whose difference gives `resident`.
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

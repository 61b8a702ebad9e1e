"""`Sampler`: batches from stores that are opened read-only."""

from stitcher._checks import check_int
from stitcher._dice import SAMPLES, Dice
from stitcher._read.folders import Folders
from stitcher._read.reading import Reader
from stitcher._settings import Relabel, Settings
from stitcher_storage import Location, locate


class Sampler(Reader):
    """Draws from a store, or uniformly from all the stores under a root, and never writes.

    It serves offline learning on an old run, and a learner whose actors are other processes. It
    has the reading methods of `EpisodeBuffer`. A batch's lanes are numbered through the stores, in
    the order in which they were found, and at first by name.

    It pickles, for a spawned worker, if its `relabel` does. The copy keeps the priorities and the
    random state, so several copies draw the same batches: give each worker a sampler with its own
    `seed`.

    Args:
        path: A store, or a folder of stores, to which more may be added.
        relabel: Any way to draw goals, whatever the stores were written with. Goals are drawn when
            sampling, so `k` only sets the default `fraction`.
        unfinished: Whether to draw from running episodes too.
        seed: For the batches.
        prioritize: Draws rows by their priority to this power. `None` is uniform.
        refresh_seconds: A batch first looks for new commits if the last look is this old. With
            `None`, it looks only when it must wait for data, or finds its rows evicted.

    Raises:
        FileNotFoundError: There is no such folder, or it holds other Zarr data.
        ValueError: The stores differ in more than their lanes.
    """

    def __init__(
        self,
        path: Location,
        *,
        relabel: Relabel | None = None,
        unfinished: bool = False,
        seed: int = 0,
        prioritize: float | None = None,
        refresh_seconds: float | None = 1.0,
    ) -> None:
        if refresh_seconds is not None and not refresh_seconds >= 0:
            raise ValueError(f"refresh_seconds must be 0 or more, or None, not {refresh_seconds}.")
        # The stores say what `autoreset` is, and their writers keep the capacity.
        settings = Settings(1, "same_step", relabel, unfinished=unfinished, prioritize=prioritize)
        dice = Dice(check_int("seed", seed, 0, 2**64), SAMPLES)
        self._root = locate(path)
        self._folders = Folders(self._root, settings, refresh_seconds)
        super().__init__(self._folders, settings, dice)

    def refresh(self) -> None:
        """Takes in all that the writers have committed, and any new store."""
        self._owner.check("refresh")
        self._folders.refresh()

    def __repr__(self) -> str:
        stores = len(self._folders.sources())
        return f"<Sampler of {self._root.path}: {len(self):,} transitions in {stores} stores>"

    def _catch_up(self) -> None:
        self.refresh()

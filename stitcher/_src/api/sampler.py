"""`Sampler`: batches from stores that are opened read-only."""

from stitcher._src.api.engine import Engine, make_selector
from stitcher._src.api.reader import Reader
from stitcher._src.base.checks import check_int
from stitcher._src.base.random_stream import Purpose, RandomStream
from stitcher._src.packing.derived import Derive, check_derive
from stitcher._src.read.follower import StoreFollower
from stitcher._src.read.host_sampler import HostSampler
from stitcher._src.relabel.relabeler import Relabeler, check_relabeler
from stitcher_storage import Location, locate


class Sampler(Reader):
    """Draws from a store, or uniformly from all the stores under a root, and never writes.

    It serves offline learning on an old run, and a learner whose actors are other processes. It
    has the reading methods of `EpisodeBuffer`. A batch's lanes are numbered through the stores, in
    the order in which they were found, and at first by name.

    It pickles, for a spawned worker, if its `relabel` and `derive` do. The copy keeps the
    priorities and the random state, so several copies draw the same batches: give each worker a
    sampler with its own `seed`.

    Args:
        path: A store, or a folder of stores, to which more may be added.
        relabel: Any way to draw goals, whatever the stores were written with. Goals are drawn when
            sampling, so `k` only sets the default `fraction`.
        unfinished: Whether to draw from running episodes too.
        seed: Decides which rows and goals are drawn.
        prioritize: Draws rows by their priority to this power. `None` is uniform.
        refresh_seconds: How often to look for new commits, before a batch is drawn. With `None`,
            it looks only when it must wait for data, or finds its rows evicted. A search
            for new stores lists every file of a bucket, so there it is rarer: it slows to once a
            minute while no store appears. `refresh` always searches.
        derive: The function of each derived key of the stores, or `None` to leave that key out.
            Further keys may be new, such as the mask of another `GoalSet`.
        patch_slots: As for `EpisodeBuffer`.

    Raises:
        FileNotFoundError: There is no such folder, or it holds other Zarr data.
        ValueError: The stores differ in more than their lanes and their plans, or a function in
            `derive` is lacking or has changed.
    """

    def __init__(
        self,
        path: Location,
        *,
        relabel: Relabeler | None = None,
        unfinished: bool = False,
        seed: int = 0,
        prioritize: float | None = None,
        refresh_seconds: float | None = 1.0,
        derive: Derive | None = None,
        patch_slots: int | None = None,
    ) -> None:
        if refresh_seconds is not None and not refresh_seconds >= 0:
            raise ValueError(f"refresh_seconds must be 0 or more, or None, not {refresh_seconds}.")
        check_relabeler(relabel)
        selector = make_selector(prioritize, unfinished=unfinished)
        random = RandomStream(check_int("seed", seed, 0, 2**64), Purpose.BATCHES)
        derive = check_derive(derive, may_leave_out=True)
        slots = None if patch_slots is None else check_int("patch_slots", patch_slots, 1)
        self._follower = StoreFollower(locate(path), relabel, refresh_seconds, derive)
        sampler = HostSampler(self._follower, selector, relabel, slots)
        super().__init__(Engine(sampler, random, derive))

    def refresh(self) -> None:
        """Takes in all that the writers have committed, and any new store.

        In a bucket, a folder of stores takes a request for every 1,000 files.
        """
        self._engine.owner.check("refresh")
        self._follower.refresh()

    def __repr__(self) -> str:
        path, stores = self._follower.root.path, len(self._follower.stores())
        return f"<Sampler of {path}: {len(self):,} transitions in {stores} stores>"

"""`Sampler`: batches from stores, chosen episodes or another's buffer. It never writes."""

from collections.abc import Iterable, Mapping

from stitcher._src.api.borrowing import LiveEngine
from stitcher._src.api.buffer import EpisodeBuffer, engine_of
from stitcher._src.api.engine import Engine, make_selector
from stitcher._src.api.reader import Reader
from stitcher._src.api.reader_in_jit import ReaderInJit
from stitcher._src.base.checks import check_int
from stitcher._src.base.random_stream import Purpose, RandomStream, check_seed
from stitcher._src.inspect.episode import Episode
from stitcher._src.packing.derived import Derive, check_derive
from stitcher._src.read.chosen import Choice, ChosenEpisodes
from stitcher._src.read.follower import StoreFollower
from stitcher._src.read.host_sampler import HostSampler
from stitcher._src.read.provider import SnapshotProvider
from stitcher._src.relabel.relabeler import Relabeler, check_relabeler
from stitcher_storage import Location, locate


class Sampler(Reader):
    """Draws from steps that something else has stored, with any goals. It never writes.

    It serves offline learning on an old run or on its best episodes, a learner whose actors are
    other processes, and a second loss with other goals. It has the reading methods of
    `EpisodeBuffer`. A batch's lanes are numbered through the stores, in the order in which they
    were found, and at first by name.

    Over stores on disk, it pickles, for a spawned worker, if its `relabel` and `derive` do. The
    copy keeps the priorities. It draws other batches than the original, unless there is a `seed`.

    Args:
        path: What to draw from, uniformly over all its rows:

            - A store, or a folder of stores, to which more may be added.
            - Episodes, such as `episodes[table["return"] > 3]`. Rows and goals come from them
              alone, and one that is listed twice counts once.
            - An `EpisodeBuffer`, as it grows and evicts. Nothing is copied. The buffer's own
              goals, priorities, random state and rate limit play no part.
        relabel: Any way to draw goals, whatever the stores were written with. Goals are drawn when
            sampling, so `k` only sets the default `fraction`.
        unfinished: As for `EpisodeBuffer`, by this sampler's own `relabel`.
        seed: Makes its draws repeat. Without one, no two samplers draw alike.
        prioritize: Draws rows by their priority to this power. `None` is uniform.
        refresh_seconds: For a path, how often to look for new commits before a draw. With `None`,
            it looks only when it must wait for data, or finds its rows evicted. A search
            for new stores lists every file of a bucket, so there it is rarer: it slows to once a
            minute while no store appears. `refresh` always searches.
        derive: The function of each derived key of the stores, or `None` to leave that key out.
            Further keys may be new, such as the mask of another `GoalSet`. With a new mask or
            new own goals, every row's reward comes from `relabel`.
        patch_slots: As for `EpisodeBuffer`.

    Raises:
        FileNotFoundError: There is no such folder, or it holds other Zarr data.
        ValueError: The stores differ in more than their lanes and their plans, or a function in
            `derive` is lacking or has changed.
    """

    def __init__(
        self,
        path: Location | Iterable[Episode] | EpisodeBuffer,
        *,
        relabel: Relabeler | None = None,
        unfinished: bool | None = None,
        seed: int | None = None,
        prioritize: float | None = None,
        refresh_seconds: float | None = 1.0,
        derive: Derive | None = None,
        patch_slots: int | None = None,
    ) -> None:
        if refresh_seconds is not None and not refresh_seconds >= 0:
            raise ValueError(f"refresh_seconds must be 0 or more, or None, not {refresh_seconds}.")
        check_relabeler(relabel)
        selector = make_selector(prioritize, relabel, unfinished=unfinished)
        seed, derive = check_seed(seed), check_derive(derive, may_leave_out=True)
        slots = None if patch_slots is None else check_int("patch_slots", patch_slots, 1)
        if isinstance(path, EpisodeBuffer):
            random = RandomStream(seed, Purpose.OTHER_GOALS)
            super().__init__(LiveEngine(engine_of(path), selector, relabel, random, derive, slots))
            return
        provider: SnapshotProvider
        if isinstance(path, Episode):
            raise TypeError("A Sampler takes a list of episodes, even for one: [episode].")
        if isinstance(path, Iterable) and not isinstance(path, str | bytes | Mapping):
            provider = ChosenEpisodes(map(_choice, path), relabel, derive)
            derived = provider.stores()[0].snapshot.schema.derived  # Episodes bring their own.
            derive = {leaf.key: leaf.checked_recipe().function for leaf in derived}
        else:
            provider = StoreFollower(locate(path), relabel, refresh_seconds, derive)
        sampler = HostSampler(provider, selector, relabel, slots)
        super().__init__(Engine(sampler, RandomStream(seed, Purpose.BATCHES), derive))

    @property
    def in_jit(self) -> ReaderInJit[Engine]:
        """`sample`, `pool`, `refill` and `update_priorities` for a jitted function.

        With `derive`, these do not look for new commits. Call `refresh` between your programs.
        """
        return ReaderInJit(self._engine)

    def refresh(self) -> None:
        """Takes in all that the writers have committed, and any new store. Chosen episodes stay.

        In a bucket, a folder of stores takes a request for every 1,000 files. Over a buffer, it is
        that buffer's `wait`.
        """
        self._engine.owner.check("refresh")
        self._engine.catch_up()

    def __repr__(self) -> str:
        provider = self._engine.sampler.provider
        stores, name = len(provider.stores()), provider.name
        return f"<Sampler of {name}: {len(self):,} transitions in {stores} stores>"


def _choice(episode: Episode) -> Choice:
    if not isinstance(episode, Episode):
        raise TypeError(
            f"A Sampler takes a list of stored episodes, and this has a {type(episode).__name__}. "
            "Segments go into a buffer by add_episode. Several stores go into one folder, or into "
            "a stitcher.Mixture."
        )
    return Choice(episode._snapshot, episode.id, episode._range)  # noqa: SLF001

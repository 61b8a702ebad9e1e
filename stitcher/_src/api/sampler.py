"""`Sampler`: read-only batches from stores, chosen episodes or a live buffer."""

from collections.abc import Iterable, Mapping
from typing import Any

from stitcher._src.api.buffer import EpisodeBuffer
from stitcher._src.api.reader import Reader, make_selector, source_of
from stitcher._src.base.checks import check_int
from stitcher._src.base.random_stream import Purpose
from stitcher._src.inspect.episode import Episode
from stitcher._src.packing.derived import Derive, check_derive
from stitcher._src.read.chosen import Chosen, ChosenEpisodes
from stitcher._src.read.follower import StoreFollower
from stitcher._src.read.live import LiveStore
from stitcher._src.read.population import Population
from stitcher._src.read.provider import SnapshotProvider
from stitcher._src.read.source import Source
from stitcher._src.read.state import ReaderState
from stitcher._src.relabel.relabeler import Relabeler
from stitcher._src.relabel.relabelers import Relabelers
from stitcher._src.relabel.trial import check_relabeling
from stitcher_storage import Location, locate


class Sampler(Reader):
    """Draws from steps that something else has stored, with any goals. It never writes.

    Use it for offline learning on an old run or its best episodes, for a learner whose actors are
    other processes, or for a second loss with other goals. It has the reading methods of
    `EpisodeBuffer`. A batch numbers lanes consecutively across the stores, in the order in which
    the stores were found. Those present at the start are ordered by name.

    A sampler of stores on disk can be pickled for a spawned worker, if its `relabel` and `derive`
    can. The copy keeps the priorities. Without a `seed`, it draws different batches.

    Args:
        path: What to draw from, uniformly over all its rows:

            - A store, or a folder of stores, to which more may be added.
            - Episodes, such as `episodes[table["return"] > 3]`. Rows and goals come from them
              alone, and one that is listed twice counts once.
            - An `EpisodeBuffer`, as it grows and evicts. Nothing is copied. The buffer's own
              goals, priorities, random state and rate limit play no part.
        relabel: Any way to draw goals, whatever the stores were written with. Goals are drawn when
            sampling, so `k` only sets the default `fraction`.
        goals: As for `EpisodeBuffer`.
        unfinished: As for `EpisodeBuffer`. The default depends on this sampler's own relabelers.
        seed: Makes its draws reproducible. Without one, no two samplers draw alike.
        prioritize: Draws rows by their priority to this power. `None` is uniform.
        refresh_seconds: For a path, how often to look for new commits before a draw. With `None`,
            it looks only when it must wait for data, or finds its rows evicted. In a bucket,
            searching for new stores lists every file, so that search slows to once a minute while
            no store appears. `refresh` always searches.
        derive: The function of each derived key of the stores, or `None` to leave that key out.
            Further keys may be new, such as the mask of another `GoalSet`. With a new mask or
            new own goals, every row's reward comes from `relabel`.
        patch_slots: As for `EpisodeBuffer`.
        resume: A token from its `checkpoint`, to go on from there.

    Raises:
        FileNotFoundError: There is no such folder, or it holds other Zarr data.
        ValueError: The stores differ in more than their lanes and their plans, or a function in
            `derive` is missing or has changed.
    """

    def __init__(
        self,
        path: Location | Iterable[Episode] | EpisodeBuffer,
        *,
        relabel: Relabeler | None = None,
        goals: Mapping[str, Relabeler] | None = None,
        unfinished: bool | None = None,
        seed: int | None = None,
        prioritize: float | None = None,
        refresh_seconds: float | None = 1.0,
        derive: Derive | None = None,
        patch_slots: int | None = None,
        resume: Mapping[str, Any] | None = None,
    ) -> None:
        if refresh_seconds is not None and not refresh_seconds >= 0:
            raise ValueError(f"refresh_seconds must be 0 or more, or None, not {refresh_seconds}.")
        relabelers = Relabelers.of(relabel, goals)
        selector = make_selector(prioritize, relabelers, unfinished=unfinished)
        derive = check_derive(derive, may_leave_out=True)
        slots = None if patch_slots is None else check_int("patch_slots", patch_slots, 1)
        purpose = Purpose.OTHER_GOALS if isinstance(path, EpisodeBuffer) else Purpose.BATCHES
        state = ReaderState.start(seed, purpose, resume)
        provider: SnapshotProvider
        if isinstance(path, EpisodeBuffer):
            own = source_of(path).members[0]
            strategy = own.relabel.strategy_name if own.relabel else None
            slots = slots or own.patch_slots
            provider = LiveStore(own.provider, strategy, relabel, derive)
        elif isinstance(path, Episode):
            raise TypeError("A Sampler takes a list of episodes, even for one: [episode].")
        elif isinstance(path, Iterable) and not isinstance(path, str | bytes | Mapping):
            provider = ChosenEpisodes(map(_chosen, path), relabel, derive)
        else:
            provider = StoreFollower(locate(path), relabel, refresh_seconds, derive)
        for _, further in relabelers.named:
            if schema := provider.known_schema():
                check_relabeling(further, schema)
        super().__init__(Source({0: Population(provider, selector, relabelers, slots)}, state))

    def refresh(self) -> None:
        """Loads the latest commits and finds new stores. Chosen episodes do not change.

        In a bucket, a folder of stores costs one request for every 1,000 files. For a sampler over
        a buffer, this is the buffer's `wait`.
        """
        self._source.check_caller("refresh")
        self._source.members[0].provider.refresh()

    def __repr__(self) -> str:
        provider = self._source.members[0].provider
        stores, name = len(provider.stores()), provider.name
        return f"<Sampler of {name}: {len(self):,} transitions in {stores} stores>"


def _chosen(episode: Episode) -> Chosen:
    if not isinstance(episode, Episode):
        raise TypeError(
            f"A Sampler takes a list of stored episodes, and this has a {type(episode).__name__}. "
            "Segments go into a buffer by add_episode. Several stores go into one folder, or into "
            "a stitcher.Mixture."
        )
    return Chosen(episode._snapshot, episode.id, episode._range)  # noqa: SLF001

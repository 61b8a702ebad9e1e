"""A new way to pick rows is one class, which is handed to a population."""

from typing import NamedTuple

import numpy as np

from helpers import FUTURE, check_counting_batch, counting, draw, filled
from stitcher._src.api.reader import Reader
from stitcher._src.base.random_stream import Purpose, RandomStream
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.read.follower import StoreFollower
from stitcher._src.read.population import Population
from stitcher._src.read.selectors.selector import Selection, Selector
from stitcher._src.read.source import Source
from stitcher._src.read.state import ReaderState
from stitcher._src.relabel.relabelers import Relabelers
from stitcher_storage import locate


class LastRows(NamedTuple):
    episodes: EpisodeRanges

    @property
    def total(self):
        return len(self.episodes.lane)

    def at(self, positions):
        chosen = self.episodes.take(positions.astype(np.int64))
        return Selection(chosen, chosen.stop - 1)


class EndingsSelector(Selector):
    def distributions(self, stores, start, first_times, full):
        return [LastRows(store.snapshot.finished.episodes) for store in stores]


def test_a_selector_that_is_handed_in_decides_the_rows_of_every_form(tmp_path):
    filled(counting(0, 23), path=tmp_path).close()
    stores = StoreFollower(locate(tmp_path), FUTURE, None, {})
    population = Population(stores, EndingsSelector(unfinished=False), Relabelers(FUTURE))
    reader = Reader(Source({0: population}, ReaderState(RandomStream(0, Purpose.BATCHES))))
    check_counting_batch(reader.sample(64))
    for form in ({}, {"n_step": 3}, {"window": 2}):
        rows = set(map(tuple, draw(reader, gamma=1, **form).index.tolist()))
        assert rows == {(time, lane, 4) for time in (4, 9, 14, 19) for lane in (0, 1)}

"""`Mixture`: batches that hold the rows of several buffers and samplers, in exact shares."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from stitcher._src.api.reader import Reader, source_of
from stitcher._src.base.checks import check_int, check_share
from stitcher._src.base.random_stream import Purpose
from stitcher._src.read.mixing import MAX_SOURCES
from stitcher._src.read.source import Source
from stitcher._src.read.state import ReaderState


class Mixture(Reader):
    """Draws from several sources at once, such as demonstrations and online data.

    It has the reading methods of `EpisodeBuffer`, except `passes`. Every batch holds each source's
    share to within one row, whatever the sources' sizes. So does each minibatch of a shape such as
    `(32, 256)`, and each device's part. `batch.source` is each row's position in `sources`, and
    `batch.index` numbers the lanes of source i from `i * 2**24`.

    Each source keeps its own goals, priorities and rate limit, and may differ from the others in
    its lanes, packing, autoreset and location. Their batches must have the same trees, shapes and
    dtypes. The mixture has nothing to draw while any source has nothing to draw.

    Args:
        sources: Pairs of an `EpisodeBuffer` or a `Sampler`, and its share. Shares add up to 1.
        seed: Makes its draws reproducible. The sources' own random states are not used.
        resume: A token from its `checkpoint`, to go on from there. Resume the sources first.

    Raises:
        ValueError: The sources differ in a leaf, which the message names. Sources that are still
            empty, and the goals and rewards of relabelers, are compared at the first batch.
    """

    def __init__(
        self,
        sources: Iterable[tuple[Reader, float]],
        *,
        seed: int | None = None,
        resume: Mapping[str, Any] | None = None,
    ) -> None:
        self._given, shares = _checked(sources)
        members = {i: source_of(x).members[0] for i, x in enumerate(self._given) if shares[i]}
        super().__init__(Source(members, ReaderState.start(seed, Purpose.MIXTURE, resume), shares))
        self._source.check_alike()

    @property
    def sources(self) -> tuple[Reader, ...]:
        """The buffers and samplers, in their order."""
        return self._given

    @property
    def shares(self) -> tuple[float, ...]:
        return self._source.shares

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Mixture cannot be pickled or copied. Make one in each process.")

    def __repr__(self) -> str:
        parts = (f"{100 * x:g}% {y!r}" for x, y in zip(self.shares, self.sources, strict=True))
        return f"<Mixture of {', '.join(parts)}>"


def _checked(pairs: Iterable[tuple[Reader, float]]) -> tuple[tuple[Reader, ...], tuple[float, ...]]:
    example = "such as [(demos, 0.5), (buffer, 0.5)]"
    if not isinstance(pairs, Iterable) or isinstance(pairs, str):
        raise TypeError(f"A Mixture takes a list of sources with their shares, {example}.")
    sources, shares = list[Reader](), list[float]()
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(f"A Mixture takes pairs of a source and a share, {example}.")
        if not isinstance(pair[0], Reader) or isinstance(pair[0], Mixture):
            raise TypeError(
                f"Source {len(sources)} is a {type(pair[0]).__name__}; expected a Sampler or an "
                "EpisodeBuffer. Wrap episodes or a path in a Sampler, and list a mixture's own "
                "sources."
            )
        shares.append(check_share(f"The share of source {len(sources)}", pair[1]))
        sources.append(pair[0])
    check_int("The number of sources", len(sources), 1, MAX_SOURCES)
    if abs(sum(shares) - 1) > 1e-6:
        raise ValueError(f"The shares of a Mixture must add up to 1, not {sum(shares):g}.")
    return tuple(sources), tuple(shares)

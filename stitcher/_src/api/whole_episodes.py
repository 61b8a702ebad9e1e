"""Turns a whole episode into segments of one lane, in the form in which they are stored.

It runs on the caller's thread, so an episode that fails leaves nothing in the store. It uses NumPy,
since JAX would recompile for each new length.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np

from stitcher._src.base import trees
from stitcher._src.base.arrays import Array, HostArray, PyTree
from stitcher._src.base.checks import check_not_text
from stitcher._src.base.dtypes import is_prng_key, without_keys
from stitcher._src.base.errors import PackingError
from stitcher._src.base.segment import Segment
from stitcher._src.device.deriving import with_functions
from stitcher._src.index.boundaries import RUNNING, TERMINATED, TRUNCATED
from stitcher._src.index.schema import FIELDS
from stitcher._src.inspect.episode import Episode
from stitcher._src.packing.derived import Derive
from stitcher._src.write.arrival import HostSegment, receive
from stitcher._src.write.settings import Settings
from stitcher._src.write.transfer import endings_of, send, with_checks
from stitcher._src.write.validate import ValidSegment

_PIECE_BYTES = 2**24  # The most bytes that are unpacked at a time.


@dataclass(frozen=True)
class _Rows:
    """A leaf `[L, ...]` that may be lazy. PRNG keys are held as their data."""

    values: Any
    key_impl: Any = None

    @classmethod
    def of(cls, label: str, x: Any) -> Self:
        if isinstance(x, jax.core.Tracer):
            raise ValueError("The episode is being traced. Call add_episode outside jit.")
        check_not_text(label, x)
        if isinstance(x, jax.Array) and is_prng_key(x):
            return cls(np.asarray(jax.random.key_data(x)), jax.random.key_impl(x))
        if not all(hasattr(x, name) for name in ("shape", "dtype", "__getitem__", "__array__")):
            raise ValueError(
                f"{label} is a {type(x).__name__}; expected a JAX, NumPy or PyTorch array."
            )
        return cls(np.asarray(x) if isinstance(x, jax.Array | np.generic) else x)

    def in_lane(self, rows: slice) -> Array:
        """Returns some rows with a lane axis, as `[T, 1, ...]`."""
        return self._typed(np.asarray(self.values[rows])[:, None])

    def repeated(self, *lead: int) -> Array:
        """Returns the whole value broadcast to `[*lead, ...]`."""
        return self._typed(np.broadcast_to(self.values, (*lead, *self.values.shape)))

    def _typed(self, x: HostArray) -> Array:
        return (
            jax.random.wrap_key_data(jax.device_put(x), impl=self.key_impl) if self.key_impl else x
        )


@dataclass(frozen=True)
class WholeEpisode:
    """An episode whose lengths and flags are checked. Its trees have `_Rows` for leaves.

    Attributes:
        fields: A tree for each name in `FIELDS`.
        ending: `TERMINATED` or `TRUNCATED`.
        is_stored: Whether it comes from a store.
        evicted: How many of its first rows that store had evicted.
    """

    fields: dict[str, PyTree]
    final_obs: PyTree
    state: PyTree
    length: int
    ending: int
    is_stored: bool = False
    evicted: int = 0

    @classmethod
    def of(cls, episode: Episode | Segment, derive: Derive) -> Self:
        """Checks an episode, reading only its final observation. `derive` is the buffer's."""
        if isinstance(episode, Episode):
            return cls._of_stored(episode, derive)
        if not isinstance(episode, Segment):
            raise TypeError(
                "add_episode takes one stitcher.Episode, or one stitcher.Segment with no lane "
                f"axis, not a {type(episode).__name__}. For several, call it once for each."
            )
        length, ending = _length_and_ending(episode)
        fields = {name: _tree_of_rows(name, getattr(episode, name), length) for name in FIELDS}
        final_obs, state = (_tree_of_rows(x, getattr(episode, x)) for x in ("final_obs", "state"))
        _check_no_lane(episode)
        _check_final(episode.final_obs, episode.obs)
        return cls(fields, final_obs, state, length, ending)

    @classmethod
    def _of_stored(cls, episode: Episode, derive: Derive) -> Self:
        snapshot = episode._snapshot  # noqa: SLF001
        unread = {leaf.key: None for leaf in snapshot.schema.derived if leaf.key in derive}
        schema = with_functions(snapshot.schema, unread)
        episode = replace(episode, _snapshot=replace(snapshot, schema=schema))

        def rows(name: str, tree: PyTree) -> PyTree:
            outline = schema.fields[name].outline()
            return jax.tree.map(lambda x, leaf: _Rows(x, leaf.key_impl), tree, outline)

        fields = {name: rows(name, getattr(episode, name)) for name in FIELDS}
        final_obs = None if episode.final_obs is None else rows("obs", episode.final_obs)
        ending = TERMINATED if episode.terminated else TRUNCATED
        return cls(
            fields, final_obs, None, episode.length, ending, is_stored=True, evicted=episode.evicted
        )

    @property
    def has_final(self) -> bool:
        return self.final_obs is not None

    def stored(
        self, settings: Settings, validate: Callable[[Segment], ValidSegment], number: int
    ) -> list[HostSegment]:
        """Returns the episode as packed segments, for `Stitcher.append`.

        Args:
            validate: Checks a segment against the buffer's schema, and applies its packing plans.
            number: How many episodes the buffer has had.

        Raises:
            PackingError: A value does not fit its packing, or is not what its function derives.
        """
        segments, done = list[HostSegment](), 0
        for segment in self._segments(next_step=settings.autoreset == "next_step"):
            valid = with_checks(validate(segment))
            valid = valid._replace(arrays=jax.tree.map(_in_numpy, valid.arrays))
            pending = send(valid, 0, copy=True, writer_is_idle=True, from_callback=True)
            try:
                segments.append(receive(pending, number))
            except PackingError as error:
                error.step, error.in_episode = done + error.step, True
                raise
            done += valid.length
            if done == self.length:
                segments[-1].endings[-1] = self.ending
        return segments

    def _segments(self, *, next_step: bool) -> Iterator[Segment]:
        """Yields the segments. An ending flag is set only to store a final observation."""
        nbytes = sum(x.values.nbytes for x in jax.tree.leaves(self.fields))
        size = max(_PIECE_BYTES * self.length // max(nbytes, 1), 1)
        if self.state is not None:  # Each segment would store it.
            size = self.length
        for start in range(0, self.length, size):
            stop = min(start + size, self.length)
            segment = self._segment(start, stop)
            if not next_step:
                is_last = np.arange(start, stop)[:, None] == self.length - 1
                final_obs = self._final(stop - start) if self.has_final else segment.obs
                segment = replace(segment, terminated=is_last & self.has_final, final_obs=final_obs)
            yield segment
        if next_step and self.has_final:
            yield replace(self._segment(self.length - 1, self.length), obs=self._final(1))

    def _segment(self, start: int, stop: int) -> Segment:
        fields = jax.tree.map(lambda x: x.in_lane(slice(start, stop)), self.fields)
        state = jax.tree.map(lambda x: x.repeated(1), self.state)
        return Segment(**fields, terminated=np.zeros((stop - start, 1), bool), state=state)

    def _final(self, steps: int) -> PyTree:
        return jax.tree.map(lambda x: x.repeated(steps, 1), self.final_obs)


def _length_and_ending(episode: Segment) -> tuple[int, int]:
    terminated = _flags("terminated", episode.terminated)
    truncated = _flags("truncated", terminated if episode.truncated is None else episode.truncated)
    if not (length := len(terminated)):
        raise ValueError("The episode has no rows. Leave it out.")
    _check_length("truncated", truncated, length)
    endings = endings_of([terminated, truncated])
    if len(early := np.flatnonzero(endings[:-1] != RUNNING)):
        raise ValueError(
            f"Row {early[0]} of {length} is terminated or truncated, and only an episode's last "
            "may be. Cut it there, and add each episode by itself. Nothing was added."
        )
    return length, int(endings[-1]) or TRUNCATED


def _flags(label: str, x: Any) -> HostArray:
    flags = np.asarray(_Rows.of(label, x).values)
    if flags.shape[1:] not in ((), (1,)) or not flags.ndim or flags.dtype.kind in "OSU":
        raise ValueError(
            f"{label} is {flags.dtype}{list(flags.shape)}; expected [L], a flag for each row of "
            "one episode, with no lane axis. A rollout's segments [T, B, ...] go to add."
        )
    return flags.ravel()


def _tree_of_rows(name: str, tree: PyTree, length: int | None = None) -> PyTree:
    leaves = []
    for path, x in trees.by_path(tree).items():
        leaves.append(_Rows.of(name + path, x))
        if length is not None:
            _check_length(name + path, x, length)
    return trees.flatten(tree)[1].unflatten(leaves)


def _check_length(label: str, x: Array, length: int) -> None:
    if x.shape[:1] != (length,):
        is_final = label.startswith("obs") and x.shape[:1] == (length + 1,)
        raise ValueError(
            f"{label} has shape {x.shape}; expected {length} rows, as terminated has. "
            + "Pass the last observation as final_obs, and the others as obs. " * is_final
            + "Nothing was added."
        )


def _check_no_lane(episode: Segment) -> None:
    """Raises for a rollout's segment of one lane. Leaves `[L, 1]` alone are accepted."""
    leaves = jax.tree.leaves(replace(episode, final_obs=None, state=None))
    if all(x.shape[1:2] == (1,) for x in leaves) and any(x.shape[2:] for x in leaves):
        raise ValueError(
            "Every leaf is [L, 1, ...], so this looks like a segment of one lane. Take that axis "
            "away, with x[:, 0]. If it belongs to the rows, give the flags as [L]."
        )


def _check_final(final_obs: PyTree, obs: PyTree) -> None:
    finals = trees.by_path(final_obs)
    for path, x in trees.by_path(obs).items():
        if path in finals and finals[path].shape != x.shape[1:]:
            raise ValueError(
                f"final_obs{path} has shape {finals[path].shape}; expected one observation, "
                f"{x.shape[1:]}, with no time axis. Nothing was added."
            )


def _in_numpy(x: Array) -> HostArray:
    return np.asarray(without_keys(x))

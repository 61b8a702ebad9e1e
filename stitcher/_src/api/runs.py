"""`Runs`: a reader for each seed of a program that trains several."""

import contextlib
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any, Self, TypeVar, overload

import jax

from stitcher._src.api.buffer import EpisodeBuffer
from stitcher._src.api.in_jit import InJit, shared_schema
from stitcher._src.api.own_store import OwnStore
from stitcher._src.api.reader import Reader, source_of
from stitcher._src.base.timing import TIMEOUT
from stitcher._src.device.callbacks import wait_for_callbacks
from stitcher._src.device.per_run import check_run
from stitcher._src.read.source import Source

R = TypeVar("R", bound=Reader)


class Runs(Sequence[R]):
    """A buffer for each seed, under `vmap`, `pmap`, `lax.map` or repeated calls of one program.

    It is a sequence of those buffers. Indexing it, as in `runs[2].episodes`, first waits until that
    buffer holds all that this thread's programs have added.

    Args:
        buffers: One for each run. They share one program, so they need the same `relabel`, `pack`,
            `derive` and `autoreset`, segments of one form, and priorities in all or none. The rest
            may differ. They may be `Sampler`s or `Mixture`s instead, which only draw.

    Raises:
        ValueError: There is no buffer, one comes twice, or they cannot share a program.
    """

    def __init__(self, buffers: Iterable[R]) -> None:
        wanted = "Runs takes a list of EpisodeBuffers, Samplers or Mixtures"
        if not isinstance(buffers, Iterable):
            raise TypeError(f"{wanted}, not {buffers!r}.")
        self._readers = tuple(buffers)
        for reader in self._readers:
            if not isinstance(reader, Reader):
                raise TypeError(f"{wanted}, and got {reader!r} in it.")
        self._sources = tuple(map(source_of, self._readers))
        _check_alike(self._sources)

    def in_jit(self, run: int | jax.Array) -> InJit:
        """Returns the `in_jit` of one run's buffer.

        Args:
            run: An integer from 0 to `len(runs) - 1`. It may be traced, and is then checked when
                the program runs. Under `vmap`, each seed needs a different one.
        """
        return InJit(self._sources, check_run(run, len(self)))

    def close(self, timeout: float | None = TIMEOUT) -> None:
        """Closes every buffer, even if one raises. They can still be sampled and read.

        Args:
            timeout: The seconds to wait for each writer, or `None` for no limit.
        """
        with contextlib.ExitStack() as stack:
            for reader in self._readers:
                if isinstance(reader, EpisodeBuffer):
                    stack.callback(reader.close, timeout)

    def __len__(self) -> int:
        return len(self._readers)

    @overload
    def __getitem__(self, run: int) -> R: ...

    @overload
    def __getitem__(self, run: slice) -> list[R]: ...

    def __getitem__(self, run: int | slice) -> R | list[R]:
        if isinstance(run, slice):
            return [self[i] for i in range(len(self))[run]]
        if isinstance(run, jax.core.Tracer):
            raise ValueError("runs[run] cannot take a traced run. Use runs.in_jit(run).")
        self._sources[run].check_caller("runs[...]", may_trace=True)
        # What was stored before a failure can still be read. `wait` and `close` raise the error.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            wait_for_callbacks()
        for member in self._sources[run].members.values():
            if isinstance(member.provider, OwnStore) and not member.provider.stopped:
                member.provider.writer.catch_up(TIMEOUT)
        return self._readers[run]

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Runs({list(self._readers)})"


def _check_alike(sources: Sequence[Source]) -> None:
    """Raises unless these are different readers that one program can serve."""
    if not sources:
        raise ValueError("Runs got no buffers. Pass a list with an EpisodeBuffer for each seed.")
    first = _traced_settings(sources[0])
    for run, source in enumerate(sources[1:], 1):
        if (earlier := sources.index(source)) != run:
            raise ValueError(
                f"Runs {earlier} and {run} are the same buffer, so their episodes would mix. Make "
                "one for each: [EpisodeBuffer(...) for _ in range(runs)]."
            )
        for (name, ours), (_, theirs) in zip(first, _traced_settings(source), strict=True):
            if ours != theirs:
                raise ValueError(
                    f"Runs 0 and {run} differ in {name}: {ours!r} and {theirs!r}. They share "
                    "one program, so pass the same to each buffer, or make a Runs for each kind."
                )
    for i in sources[0].members:
        shared_schema(sources, i)


def _traced_settings(source: Source) -> list[tuple[str, Any]]:
    """Lists the settings that affect tracing. Earlier entries decide which later ones exist."""
    settings: list[tuple[str, Any]] = [("their shares", source.shares)]
    for member in source.members.values():
        store = member.provider if isinstance(member.provider, OwnStore) else None
        settings += [
            ("whether they are buffers", store is not None),
            ("relabel", member.relabel),
            ("goals", dict(member.relabelers.named)),
            ("derive", member.provider.derive),
            ("whether they prioritize", member.selector.weighted),
        ]
        if store:
            own = store.stitcher.settings
            settings += [("pack", own.to_json()["pack"]), ("autoreset", own.autoreset)]
    return settings

"""`Runs`: a buffer for each seed of a program that trains several."""

import contextlib
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Self, overload

import jax

from stitcher._src.api.buffer import EpisodeBuffer, engine_of
from stitcher._src.api.buffer_engine import BufferEngine
from stitcher._src.api.in_jit import InJit
from stitcher._src.api.reader_in_jit import shared_schema
from stitcher._src.base.timing import TIMEOUT
from stitcher._src.device.per_run import check_run


class Runs(Sequence[EpisodeBuffer]):
    """A buffer for each seed, under `vmap`, `lax.map` or repeated calls of one jitted function.

    It is a sequence of those buffers. Taking one out, as in `runs[2].episodes`, first waits until
    it holds all that this thread's programs have added.

    Args:
        buffers: One for each run. They share one program, so they need the same `relabel`, `pack`,
            `derive` and `autoreset`, segments of one form, and priorities in all or none. The rest
            may differ.

    Raises:
        ValueError: There is no buffer, one comes twice, or they cannot share a program.
    """

    def __init__(self, buffers: Iterable[EpisodeBuffer]) -> None:
        if not isinstance(buffers, Iterable):
            raise TypeError(f"Runs takes a list of EpisodeBuffers, not {buffers!r}.")
        self._buffers = tuple(buffers)
        for buffer in self._buffers:
            if not isinstance(buffer, EpisodeBuffer):
                raise TypeError(f"Runs takes a list of EpisodeBuffers, and got {buffer!r} in it.")
        self._engines = tuple(map(engine_of, self._buffers))
        _check_alike(self._engines)

    def in_jit(self, run: int | jax.Array) -> InJit:
        """The `in_jit` of one run's buffer.

        Args:
            run: An integer from 0 to `len(runs) - 1`. It may be traced, and is then checked when
                the program runs. Under `vmap`, each seed needs another.
        """
        return InJit(*self._engines, run=check_run(run, len(self)))

    def close(self, timeout: float | None = TIMEOUT) -> None:
        """Closes every buffer, even if one raises. They can still be sampled and read.

        Args:
            timeout: The seconds to wait for each writer, or `None` for no limit.
        """
        with contextlib.ExitStack() as stack:
            for buffer in self._buffers:
                stack.callback(buffer.close, timeout)

    def __len__(self) -> int:
        return len(self._buffers)

    @overload
    def __getitem__(self, run: int) -> EpisodeBuffer: ...

    @overload
    def __getitem__(self, run: slice) -> list[EpisodeBuffer]: ...

    def __getitem__(self, run: int | slice) -> EpisodeBuffer | list[EpisodeBuffer]:
        if isinstance(run, slice):
            return [self[i] for i in range(len(self))[run]]
        if isinstance(run, jax.core.Tracer):
            raise ValueError("runs[run] cannot take a traced run. Use runs.in_jit(run).")
        engine = self._engines[run]
        engine.owner.refuse_fork("runs[...]")
        # What was stored before a failure can still be read. `wait` and `close` raise the error.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            engine.finish_callbacks()
        if not engine.writer.stopped:
            engine.writer.catch_up(TIMEOUT)
        return self._buffers[run]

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
        return f"Runs({list(self._buffers)})"


def _check_alike(engines: Sequence[BufferEngine]) -> None:
    """Raises unless these are different buffers that one program can serve."""
    if not engines:
        raise ValueError("Runs got no buffers. Pass a list with an EpisodeBuffer for each seed.")
    first = _traced_settings(engines[0])
    for run, engine in enumerate(engines[1:], 1):
        if (earlier := engines.index(engine)) != run:
            raise ValueError(
                f"Runs {earlier} and {run} are the same buffer, so their episodes would mix. Make "
                "one for each: [EpisodeBuffer(...) for _ in range(runs)]."
            )
        for name, value in _traced_settings(engine).items():
            if value != first[name]:
                raise ValueError(
                    f"Runs 0 and {run} differ in {name}: {first[name]!r} and {value!r}. They share "
                    "one program, so pass the same to each buffer, or make a Runs for each kind."
                )
    shared_schema(engines)


def _traced_settings(engine: BufferEngine) -> dict[str, object]:
    """The settings that a program is traced with."""
    settings = engine.stitcher.settings
    return {
        "relabel": settings.relabel,
        "pack": settings.to_json()["pack"],
        "derive": settings.functions,
        "autoreset": settings.autoreset,
        "whether they prioritize": engine.sampler.selector.weighted,
    }

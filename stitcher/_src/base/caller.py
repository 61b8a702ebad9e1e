"""Detects calls under a JAX trace or in a forked process, where host calls silently go wrong."""

import inspect
import os
import warnings
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.extend.core

from stitcher_storage.forking import USE_SPAWN

# Under only these traces, as in a bare `jax.grad`, the Python code runs on every call.
_EAGER_TRACES = frozenset({"EvalTrace", "JVPTrace", "LinearizeTrace"})
_core: Any = jax.extend.core if hasattr(jax.extend.core, "find_top_trace") else jax.core  # JAX 0.9


def is_tracing() -> bool:
    """Whether any of JAX's transformations is under way."""
    return type(_core.find_top_trace(())).__name__ != "EvalTrace"


def is_compiling() -> bool:
    """Whether `jit` or `pmap` is tracing. Unlike `scan`, they make closed-over arrays constants."""
    trace = _core.find_top_trace(())
    while trace is not None:
        if hasattr(trace, "frame") and trace.frame.debug_info.traced_for in ("jit", "pmap"):
            return True
        trace = getattr(trace, "parent_trace", None)
    return False


def warn(message: str) -> None:
    """Warns, attributing the warning to the first stack frame outside the library."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("stitcher."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def refuse_tracing(call: str) -> None:
    """Raises a `ValueError` under `jit`, `scan`, `vmap` and the like, whatever the arguments."""
    trace = _core.find_top_trace(())
    while type(trace).__name__ in _EAGER_TRACES:
        trace = getattr(trace, "parent_trace", None)
    if trace is not None:
        raise ValueError(
            f"{call} is being traced by jit, scan, vmap or the like. It runs on the host, so it "
            f"would run once, now, and never when the program does. Either call {call} outside, "
            "or use in_jit.add, in_jit.truncate, in_jit.can_sample, in_jit.read, in_jit.pool, "
            "in_jit.refill, in_jit.update_priorities and in_jit.sample, which also says whether a "
            "batch is ready. Under vmap, give each seed its own buffer with stitcher.Runs."
        )


@dataclass(frozen=True)
class Owner:
    """The process that made an object. A pickled copy belongs to the process that loads it."""

    pid: int = field(default_factory=os.getpid)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Owner, ()

    def check(self, call: str) -> None:
        """Raises unless this process may make a call that draws or has an effect."""
        self.refuse_fork(call)
        refuse_tracing(call)

    def refuse_fork(self, call: str) -> None:
        if os.getpid() != self.pid:
            raise RuntimeError(
                f"{call} was called in a process that was forked from the one that made this "
                f"buffer or sampler, and its threads did not come along. {USE_SPAWN} Give each "
                "actor its own EpisodeBuffer, and each reader a Sampler."
            )

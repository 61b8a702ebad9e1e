"""Closes the writers that nobody closed, so that what they have queued is not lost."""

import atexit
import contextlib
import os
import threading
import weakref

import jax

from stitcher._src.base.timing import TIMEOUT
from stitcher._src.write.writer import Writer

_writers: "weakref.WeakSet[Writer]" = weakref.WeakSet()


def close_if_forgotten(writer: Writer, owner: object) -> None:
    """Arranges to close the writer when `owner` is garbage collected, or when Python exits."""
    _writers.add(writer)
    weakref.finalize(owner, _close, writer).atexit = False  # At exit, `_close_all` does it.


def _close(writer: Writer) -> None:
    if writer not in _writers or not writer.needs_closing:
        return
    if threading.current_thread().name.startswith("stitcher-"):
        writer.queue.close()  # Don't block: GC ran on a thread that the writer may wait for.
    else:
        writer.close(TIMEOUT)


# At exit, `weakref` calls every live finalizer, also JAX's for a function that a writer is still
# tracing, which then fails. Exit handlers run in reverse order, and `weakref` registers its own
# with the first finalizer. So making one now has ours run before it.
weakref.finalize(_writers, lambda: None).detach()


@atexit.register
def _close_all() -> None:
    """Registered after JAX's own exit handler, so it runs while devices can still be read."""
    with contextlib.ExitStack() as stack:  # One error does not stop the others from closing.
        for writer in list(_writers):
            stack.callback(_close, writer)
        jax.effects_barrier()  # A jitted loop may still be adding.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_writers.clear)  # A forked worker has no writer thread.

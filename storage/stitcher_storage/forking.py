"""Raises in a forked process before TensorStore can abort it, which would hang its pool."""

import os
import sys

USE_SPAWN = (
    'Start workers with spawn: multiprocessing.get_context("spawn"), or '
    'DataLoader(multiprocessing_context="spawn") in PyTorch.'
)

_had_threads = _lost_threads = False  # At the last fork; and in this forked process, permanently.


def check_fork() -> None:
    """Raises a `RuntimeError` if this process was forked after TensorStore had started threads."""
    if _lost_threads:
        raise RuntimeError(
            "This process was forked from one that had used TensorStore, which does not survive a "
            f"fork, so it cannot read or write a store. {USE_SPAWN}"
        )


def _before_fork() -> None:
    """Asks TensorStore itself, since another library, such as Orbax, may have used it."""
    global _had_threads
    if not _had_threads and (tensorstore := sys.modules.get("tensorstore")):
        started = "/tensorstore/thread_pool/started"  # It is left out while it is 0.
        _had_threads = bool(tensorstore.experimental_collect_matching_metrics(started))


def _after_fork() -> None:
    global _lost_threads
    _lost_threads = _had_threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)

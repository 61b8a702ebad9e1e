import gc
import os
import threading
from types import SimpleNamespace

# Before any import: flax brings in cloud clients that would look for a metadata server.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # More would only spin, in every new process.

import random
import secrets

import jax
import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["compiling"]
pytest.register_assert_rewrite("helpers", "model_run")

gc.set_threshold(20_000)  # At the default of 700, collecting takes 6% of the run.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """The imports leave many objects that never die. The collector need not visit them again."""
    gc.freeze()


@pytest.fixture(params=["ram", "disk"])
def path(request, tmp_path):
    """Runs a test once in RAM and once on disk."""
    return None if request.param == "ram" else tmp_path / "store"


@pytest.fixture
def lenient_jax():
    """JAX's defaults, for other people's code."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def decoded(monkeypatch):
    """For each read of the kernel from now on: its layout, its rows, and its distinct chunks."""
    from stitcher_storage import kernel

    reads, gather = [], kernel.gather

    def spy(wanted):
        for layout, _, _, rows, lanes, where, _ in wanted:
            chunks = layout.chunk_of(rows, 0 if lanes is None else lanes)
            chunks = chunks if where is None else chunks[where]
            reads.append(SimpleNamespace(layout=layout, rows=len(chunks), chunks=len(set(chunks))))
        return gather(wanted)

    monkeypatch.setattr(kernel, "gather", spy)
    return reads


@pytest.fixture
def go(monkeypatch):
    """Stalls the writer until the event is set."""
    from stitcher._src.write.stitching import Stitcher

    event, append = threading.Event(), Stitcher.append
    monkeypatch.setattr(Stitcher, "append", lambda *args: event.wait(60) and append(*args))
    yield event
    event.set()


@pytest.fixture(autouse=True)
def same_fresh_seeds(monkeypatch):
    """Readers with no seed still get a new one each, but the same in every run of a test."""
    monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)

"""Quick compiles. The tests' programs are tiny, so XLA spends far longer on them than they run."""

import math
import os

import jax
import pytest

# In the key of JAX's caches, unlike the flags, so that no other test is handed a quick program.
QUICK = jax.make_user_context(False)
# The older emitters take half the time. JAX 0.12 no longer has them, and aborts on the flag.
HAS_OLDER_EMITTERS = jax.__version_info__[:2] == (0, 10)
FLAGS = os.environ.get("XLA_FLAGS", "")


def set_quick(quick):
    QUICK.set_global(quick)
    jax.config.update("jax_disable_most_optimizations", quick)
    jax.config.update("jax_optimization_level", "O0" if quick else "UNKNOWN")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0 if quick else math.inf)
    if HAS_OLDER_EMITTERS:  # With the first flag, XLA reads its flags again for each program.
        emitters = f"--xla_cpu_use_fusion_emitters={'false' if quick else 'true'}"
        os.environ["XLA_FLAGS"] = f"{FLAGS} --xla_flags_reset=true {emitters}"


def pytest_configure(config):
    """Different closures often give one program. All processes and runs share the quick ones."""
    folder = config.rootpath / ".cache" / f"test-programs-{jax.__version__}"
    jax.config.update("jax_compilation_cache_dir", str(folder))
    set_quick(False)


@pytest.fixture(autouse=True)
def _quick_compiles(request):
    """Slow tests, those marked `optimized` and accelerators get XLA as users have it."""
    marks = {mark.name for mark in request.node.iter_markers()}
    if marks & {"slow", "optimized"} or jax.default_backend() != "cpu":
        yield
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # For child processes.
        patch.setenv("JAX_COMPILATION_CACHE_DIR", jax.config.jax_compilation_cache_dir)
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        set_quick(True)
        yield
        set_quick(False)

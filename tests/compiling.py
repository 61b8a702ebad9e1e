"""Quick compiles. The tests' programs are tiny, so XLA spends far longer on them than they run."""

import os

import jax
import pytest

# These take half of the time that is left. Later releases have no other emitters, and abort on
# the flag.
EMITTERS = "xla_cpu_use_fusion_emitters" if jax.__version_info__[:2] == (0, 10) else None


def set_quick(quick):
    jax.config.update("jax_disable_most_optimizations", quick)
    # Unlike that flag, the level is in the key of `jit`'s cache: the two kinds share no program.
    jax.config.update("jax_optimization_level", "O0" if quick else "UNKNOWN")


@pytest.fixture(autouse=True)
def _quick_compiles(request):
    """Slow tests, those marked `optimized` and accelerators get XLA as users have it."""
    marks = {mark.name for mark in request.node.iter_markers()}
    if marks & {"slow", "optimized"} or jax.default_backend() != "cpu":
        yield
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # For child processes.
        if EMITTERS:
            patch.setenv("XLA_FLAGS", f"{os.environ.get('XLA_FLAGS', '')} --{EMITTERS}=false")
            patch.setattr(jax._src.compiler, "get_compile_options", without_emitters())
        set_quick(True)
        yield
        set_quick(False)


def without_emitters():
    """XLA reads its flags once in a process, so this one goes in with each program."""
    original = jax._src.compiler.get_compile_options

    def get_compile_options(*args, **kwargs):
        options = original(*args, **kwargs)
        options.env_option_overrides = [*options.env_option_overrides, (EMITTERS, False)]
        return options

    return get_compile_options

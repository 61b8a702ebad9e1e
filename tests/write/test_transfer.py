"""The way to the host: `add` does not wait, and the caller's arrays stay the caller's."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stitcher
from helpers import (
    check_counting,
    counting,
    filled,
)
from stitcher._src.api.buffer import store_of
from stitcher._src.write import arrival
from stitcher.packing import Raw


@pytest.mark.parametrize("pack", [None, Raw()])
@pytest.mark.parametrize("width", [40, 30_000])
@pytest.mark.optimized
def test_the_caller_may_overwrite_or_donate_at_once(go, pack, width):
    buffer = filled(pack=pack)
    spoil = jax.jit(lambda tree: jax.tree.map(jnp.flip, tree), donate_argnums=0)
    for start in range(0, 40, 10):
        on_host = counting(start, start + 5, width=width)
        buffer.add(on_host)
        for leaf in jax.tree.leaves(on_host):
            leaf[...] = 1
        on_device = jax.tree.map(jnp.array, counting(start + 5, start + 10, width=width))
        on_device = buffer.pack(on_device) if start % 20 else on_device
        buffer.add(on_device)
        jax.block_until_ready(spoil(on_device))
        assert on_device.action.is_deleted()
    go.set()
    buffer.wait()
    assert check_counting(buffer.episodes) == 80


@pytest.mark.parametrize("pack", [None, Raw()])
@pytest.mark.optimized
def test_add_does_not_wait_for_the_device(pack):
    size, effort = (512, 500) if jax.default_backend() == "cpu" else (8192, 100)

    # The host itself runs a GPU's loop if its length is not known beforehand.
    @functools.partial(jax.jit, static_argnums=1)
    def rollout(segment, effort):
        work = jax.lax.fori_loop(0, effort, lambda i, x: jnp.sin(x @ x), jnp.zeros((size, size)))
        zero = work.sum().astype(np.int32)
        return jax.tree.map(lambda x: x + zero.astype(x.dtype), segment)

    buffer = filled(rollout(counting(0, 5), 0), pack=pack)  # What `add` needs is compiled now.
    segment = rollout(counting(5, 10), effort)
    buffer.add(segment)
    assert not segment.obs.is_ready()
    buffer.wait()
    assert check_counting(buffer.episodes) == 20


def test_a_rollout_that_is_gone_fails_the_writer_but_keeps_earlier_steps(go, tmp_path):
    buffer = filled(path=tmp_path)
    buffer.add(counting(0, 5))
    while store_of(buffer).writer.queue._items:
        time.sleep(0.001)
    buffer.add(counting(5, 10))
    handed_over = jax.tree.map(jnp.array, counting(10, 15))
    buffer.add(handed_over, copy=False)
    handed_over.obs.delete()
    go.set()
    with pytest.raises(RuntimeError, match="deleted"):
        buffer.close()
    assert check_counting(stitcher.open(tmp_path)) == 20


def test_packing_on_the_writer_s_thread_follows_the_caller_s_default_device(monkeypatch):
    seen, pack = [], arrival.pack_on_device

    def spy(*arguments):
        seen.append(jax.default_device.value)
        return pack(*arguments)

    monkeypatch.setattr(arrival, "pack_on_device", spy)
    with jax.default_device(device := jax.devices("cpu")[-1]):
        filled(counting(0, 5), pack=Raw())
    assert seen == [device]

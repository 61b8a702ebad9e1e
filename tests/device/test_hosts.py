"""Real `jax.distributed` processes, in a network namespace that has nothing but loopback."""

import fcntl
import json
import os
import re
import shutil
import socket
import struct
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import stitcher
from helpers import ROOT, check_counting, python

UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--uts", "--pid", "--kill-child"]
ADDRESS = "127.0.0.1:7000"  # Nothing else lives in the namespace.


def isolated(function, *args):
    """Runs a function of this module in a namespace of its own, and gives its result."""
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"], check=False).returncode:
        pytest.skip("needs Linux namespaces, since JAX's collectives may bind any interface")
    code = "import sys, test_hosts; test_hosts.enter(*sys.argv[1:])"
    with python(
        code, function.__name__, *args, prefix=UNSHARE, cwd=Path(__file__).parent
    ) as process:
        try:
            output, _ = process.communicate(timeout=280)
        finally:
            process.kill()
    assert process.returncode == 0, output
    return json.loads(output.splitlines()[-1])


def enter(name, *args):
    with socket.socket() as control:
        fcntl.ioctl(control, 0x8914, struct.pack("16sH14x", b"lo", 0x41))  # Brings loopback up.
    socket.sethostname("localhost")
    os.environ.update(XLA_FLAGS="--xla_force_host_platform_device_count=2", JAX_PLATFORMS="cpu")
    print(json.dumps(globals()[name](*args)))


HOST = """
import json, sys
import jax
host = int(sys.argv[1])
options = {"coordinator_bind_address": sys.argv[3], "cluster_detection_method": "deactivate"}
jax.distributed.initialize(sys.argv[3], 2, host, **options)
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from helpers import *

mesh = Mesh(jax.devices(), "data")
lanes, rows = NamedSharding(mesh, P(None, "data")), NamedSharding(mesh, P("data"))

def add(start, stop):
    # Host 1 has the lanes 4 to 7, whose episodes are four times as long.
    parts = [counting(start, stop, lanes=8, length=length) for length in (5, 20)]
    segment = jax.tree.map(lambda a, b: np.concatenate([a[:, :4], b[:, 4:]], 1), *parts)
    spread = lambda x: jax.make_array_from_callback(x.shape, lanes, x.__getitem__)
    buffer.add(jax.tree.map(spread, segment))
    buffer.wait()

def mine(x):
    return np.concatenate([shard.data for shard in x.addressable_shards])

with filled(relabel=FUTURE, path=f"{sys.argv[2]}/host-{host}", seed=host, prioritize=1) as buffer:
    add(0, 10)
    assert buffer.can_sample(8) == (host == 0)
    assert not buffer.can_sample(8, sharding=rows)
    with pytest.raises(stitcher.NotReady, match="Another host" if host == 0 else "40 steps wait"):
        buffer.sample(8, sharding=rows)
    batches = buffer.batches(8, sharding=rows, timeout=0.2 if host else 1000)
    with pytest.raises(TimeoutError, match="every host"):
        next(batches)
    with pytest.raises(ValueError, match="same rows to several hosts"):
        buffer.sample(8, sharding=NamedSharding(mesh, P()))

    add(10, 30)
    assert buffer.can_sample(8, sharding=rows)
    for _ in range(20):
        assert set(mine(next(batches).obs)[:, 0] % 1000 // 4) == {host}
    batch = buffer.sample(4096, sharding=rows)
    assert batch.obs.shape == (4096, 40)
    time, lane, _ = mine(batch.index).T
    assert (mine(batch.obs) == (1000 * time + lane + 4 * host)[:, None]).all()
    share = jax.jit(lambda b: (b.weight * (b.obs[:, 0] % 1000 < 4)).sum() / b.weight.sum())(batch)
    buffer.update_priorities(batch.index, jax.jit(lambda b: 1e9 * (b.action == 7) + 1)(batch))
    assert (mine(buffer.sample(8, sharding=rows).action) == 7).all()
    figures = [len(buffer), np.unique(mine(batch.weight)).tolist(), float(share)]

with filled(relabel=FUTURE, seed=host) as buffer:
    add(0, 10)
    with pytest.raises(stitcher.NotReady):
        buffer.pool(512, sharding=rows)
    pool = buffer.refill(buffer.pool(512, like=counting(0, 1), sharding=rows), 128)
    assert not pool.ready
    add(10, 30)
    pool = buffer.refill(pool, 128)
    token, saved = buffer.checkpoint(), jax.tree.map(lambda x: x.copy(), pool)
    pool = buffer.refill(pool, 128)
    pooled = pool.sample(jax.random.key(0), 64)
    time, lane, _ = mine(pooled.index).T
    assert (mine(pooled.obs) == (1000 * time + lane + 4 * host)[:, None]).all()
    assert np.allclose(mine(pooled.weight), figures[1])
    demos = filled(counting(0, 10), relabel=FUTURE)
    mixed = stitcher.Mixture([(buffer, 0.25), (demos, 0.75)], seed=host)
    mixed_pool = mixed.refill(mixed.pool(512, sharding=rows), 128)
    for batch in (mixed.sample(64, sharding=rows), mixed_pool.sample(jax.random.key(0), 64)):
        online = mine(batch.source) == 0
        assert online.sum() == 8 and set(mine(batch.obs)[online, 0] % 1000 // 4) == {host}
        assert np.allclose(mine(batch.weight)[online], figures[1])
        assert np.allclose(mine(batch.weight)[~online], (1 + 80 / 120) / 2)
    buffer.save(folder := f"{sys.argv[2]}/pooled-{host}")
again = filled(relabel=FUTURE, load=folder, resume=token).refill(saved, 128)
assert_same_bits(*(jax.tree.map(mine, x) for x in (again, pool)))

from packing.test_outliers import DECLARED, Run
run = Run(odd=40 * host, seed=host)  # The hosts plan apart, and one alone has outliers.
for options in ({"pack": "auto"}, {"pack": DECLARED, "patch_slots": 40}):
    buffer = filled(*run.segments(), **options)
    pool = buffer.refill(buffer.pool(64, sharding=rows), 16)
    for batch in (buffer.sample(64, sharding=rows), pool.sample(jax.random.key(0), 64)):
        run.check_batch(jax.tree.map(mine, batch))
print(json.dumps(figures))
"""


def two_hosts(root):
    with ExitStack() as stack:
        hosts = [stack.enter_context(python(HOST, i, root, ADDRESS)) for i in range(2)]
        return [json.loads(host.communicate()[0].splitlines()[-1]) for host in hosts]


@pytest.mark.long
def test_hosts_agree_draw_their_own_rows_and_are_weighted_by_what_they_hold(tmp_path):
    (rows_0, weights_0, share), (rows_1, weights_1, _) = isolated(two_hosts, tmp_path)
    assert (rows_0, rows_1) == (120, 80)
    assert weights_0 + weights_1 == pytest.approx([1, 80 / 120])
    assert share == pytest.approx(120 / 200)
    assert [len(stitcher.open(tmp_path / f"host-{i}")) for i in range(2)] == [24, 4]
    assert check_counting(stitcher.open(tmp_path / "host-0")) == 120


MANUAL = """
import sys
import jax
options = {"coordinator_bind_address": sys.argv[2], "cluster_detection_method": "deactivate"}
jax.distributed.initialize(sys.argv[2], 2, int(sys.argv[1]), **options)
import manual
imports = manual.blocks("docs/scaling.md", "python")[0].split("with ")[0]
names = manual.run(manual.OVERVIEW, imports, manual.blocks("docs/scaling.md", "py")[0])
batch = names["batch"]
assert (batch.next_obs["position"] == batch.obs["position"] + batch.action).all()
print(len(batch.action), len(batch.action.sharding.device_set), names["buffer"].stats().steps)
"""


def the_manual_on_two_hosts(root):
    with ExitStack() as stack:
        hosts = [stack.enter_context(python(MANUAL, i, ADDRESS, cwd=root)) for i in range(2)]
        return [host.communicate()[0].splitlines()[-1] for host in hosts]


@pytest.mark.slow
def test_the_manual_s_code_gives_each_host_half_the_lanes(tmp_path):
    assert isolated(the_manual_on_two_hosts, tmp_path) == [f"256 4 {20 * 8 * 32}"] * 2
    assert list(stitcher.open(tmp_path / "runs/hosts").stores) == ["host-0", "host-1"]


def killed_and_restarted(root):
    code = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    options = [ROOT / "examples/data_parallel.py", "--root", root, "--hosts", 2]

    def start(stack, port, iterations):
        more = ["--coordinator", f"127.0.0.1:{port}", "--iterations", iterations]
        return [stack.enter_context(python(code, *options, *more, "--host", i)) for i in range(2)]

    with ExitStack() as stack:
        hosts = start(stack, 7000, 10**6)
        for host in hosts:
            next(line for line in host.stdout if line.startswith("Iteration 20"))
        hosts[1].kill()
        hosts[1].wait()
        hosts[0].kill()  # As a scheduler does, once one of a job's hosts is lost.
    with ExitStack() as stack:
        return [host.communicate()[0] for host in start(stack, 7001, 100)]


@pytest.mark.slow
def test_the_example_restarts_from_its_stores_after_a_kill_and_learns(tmp_path):
    for i, output in enumerate(isolated(killed_and_restarted, tmp_path)):
        kept = int(re.search(r"starts with (\d+) steps", output)[1])
        assert kept >= 20 * 8 * 64
        assert int(re.search(r"Iteration 100: (\d+) of", output)[1]) >= 80
        store = tmp_path / f"host-{i}"
        assert stitcher.verify(store, progress=False).ok
        for episode in stitcher.open(store)[::20]:
            states = np.vstack(
                [episode.obs[:], *[episode.final_obs] * (episode.final_obs is not None)]
            )
            assert ((states[1:] != states[:-1]).sum(axis=1) == 1).all()

"""The way to the host and back, with and without pinned host memory.

These run on JAX's default device. On a CPU, nothing is really transferred.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.common import Workload, filled, time_adding
from benchmarks.figures import Figure, interleaved, latencies, seconds
from benchmarks.recording import SEGMENT

BATCH, SCANNED, ROWS = 256, (32, 256), 2**18


def transfer(work: Workload) -> Iterator[Figure]:
    device = jax.local_devices()[0]
    ordinary = jax.device_put(0, device).sharding
    pin = partial(jax.device_put, device=ordinary.with_memory_kind("pinned_host"))
    routes = {"plain": lambda x: x, "pinned": pin}
    copy = jax.jit(partial(jax.tree.map, jnp.copy))  # An array remembers its copy on the host.

    def to_host(route: Callable[[Any], Any]) -> float:
        fresh = jax.block_until_ready(copy(work.packed[0]))
        return _gigabytes(fresh) / seconds(lambda: jax.device_get(route(fresh)))

    def into_buffer(route: Callable[[Any], Any]) -> float:
        fresh = jax.block_until_ready([copy(segment) for segment in work.packed])
        return len(fresh) * SEGMENT * work.lanes / time_adding(map(route, fresh), copy=False)

    def to_device(route: Callable[[Any], Any]) -> float:
        return _gigabytes(rows) / seconds(lambda: jax.device_put(route(rows), ordinary))

    with filled(work.packed) as buffer:
        rows = jax.device_get(buffer.sample(SCANNED, unpack=False).obs["symbolic"].data).copy()
        for title, case, unit, repeats in (
            (f"a packed segment from the {device.platform} to NumPy", to_host, "GB/s", 10),
            ("adding such segments", into_buffer, "steps/s", 1),
            (f"{SCANNED} packed frames from NumPy to the device", to_device, "GB/s", 10),
        ):
            cases = {name: partial(case, route) for name, route in routes.items()}
            for name, value in interleaved(cases, work.rounds, repeats).items():
                yield Figure(f"{title}, {name}", value, unit)

        raw = jax.tree.map(lambda x: x.copy(), jax.device_get(buffer.sample(BATCH)))
        cases = {
            f"sample {BATCH}, still packed": partial(buffer.sample, BATCH, unpack=False),
            f"sample {BATCH}, unpacked on the device": partial(buffer.sample, BATCH),
            "device_put alone of such a batch, if it is raw": partial(jax.device_put, raw),
        }
        for name, time in latencies(cases, work.rounds, 30).items():
            yield Figure(name, 1e3 * time, "ms")
        for shape in ((BATCH,), SCANNED):
            name = f"batches({shape}, unpack=False)"
            with buffer.batches(shape, unpack=False) as batches:
                case = partial(_take, batches, ROWS // math.prod(shape))
                yield Figure(name, ROWS / latencies({name: case}, work.rounds, 1)[name], "rows/s")


def _take(batches: Iterator[Any], count: int) -> list[Any]:
    return list(islice(batches, count))


def _gigabytes(tree: Any) -> float:
    return sum(x.nbytes for x in jax.tree.leaves(tree)) / 1e9

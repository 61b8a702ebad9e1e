"""Bit flipping: what hindsight gains as the task grows, and what a pool's size and reuse cost."""

import functools
from collections.abc import Iterator

from benchmarks.learning import runs
from examples import bit_flipping

SIZES = (10, 13, 16, 20, 50)
SOLVED = 0.95  # Here a run of any size but the largest stops.
POOLS = (32_768, 262_144)
ONCE = 0  # In place of a reuse: each row is given out once, by `take`.
REUSES = (ONCE, 1, 4)
DRAWN = bit_flipping.UPDATES * bit_flipping.BATCH  # Rows, between two refills.

Curves = list[list[tuple[int, float]]]  # For each seed, the cycle and the success at each test.


def run(
    n: int, relabel: bool, cycles: int, seed: int, **pooling: float
) -> Iterator[tuple[int, float]]:
    with bit_flipping.make_buffer(n, relabel, seed) as buffer:
        for cycle, success in bit_flipping.train(buffer, n, cycles, seed, every=25, **pooling):
            yield cycle, success
            if n != SIZES[-1] and success >= SOLVED:
                break


def make(cases: list[tuple[int, bool, int, float]], seeds: int, cycles: int) -> list[Curves]:
    """A case is the bits, whether to relabel, and the pool's rows and reuse."""
    curves = runs.make(
        {
            f"bits-{n}-{relabel}-{rows}-{reuse}-{cycles}-{seed}": functools.partial(
                run, n, relabel, cycles, seed, pool_rows=rows, reuse=reuse, once=reuse == ONCE
            )
            for n, relabel, rows, reuse in cases
            for seed in range(seeds)
        }
    )
    in_order = list(curves.values())
    return [in_order[first : first + seeds] for first in range(0, len(in_order), seeds)]


def by_size(seeds: int, cycles: int) -> dict[tuple[int, bool], Curves]:
    keys = [(n, relabel) for n in SIZES for relabel in (True, False)]
    return dict(zip(keys, make([(*key, 0, 1) for key in keys], seeds, cycles), strict=True))


def by_pool(seeds: int, cycles: int) -> dict[tuple[int, float], Curves]:
    """By rows and reuse, for each pool that can hold a refill. With no rows, it is `sample`."""
    keys = [(0, 1)] + [(rows, r) for rows in POOLS for r in REUSES if rows * (r or 1) >= DRAWN]
    cases = [(SIZES[-1], True, *key) for key in keys]
    return dict(zip(keys, make(cases, seeds, cycles), strict=True))

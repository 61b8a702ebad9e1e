"""The runs, tables and plots of docs/learning.md.

    tune       a few settings of the Craftax agent, for each way to feed it
    craftax    those ways, side by side
    bits       bit flipping of each size, with and without hindsight
    pools      50 bits, through pools of each size and reuse
    plot       craftax, bits and pools

Finished runs are kept in .cache/learning, and a Craftax run also saves itself after each test. So
the same command goes on where it was stopped. Delete that folder after you change an agent.
"""

import argparse
from pathlib import Path

from benchmarks.learning import bits, craftax, report


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.learning",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("tasks", nargs="+", choices=["tune", "craftax", "bits", "pools", "plot"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cycles", type=int, default=1000, help="of bit flipping")
    parser.add_argument("--images", type=Path, default="docs/images", help="where plots go")
    args = parser.parse_args()
    args.images.mkdir(parents=True, exist_ok=True)
    if "tune" in args.tasks:
        report.tuning(craftax.tune())
    if {"craftax", "plot"} & {*args.tasks}:
        report.craftax(craftax.compare(args.seeds), args.images)
    if {"bits", "plot"} & {*args.tasks}:
        report.sizes(bits.by_size(args.seeds, args.cycles))
    if {"pools", "plot"} & {*args.tasks}:
        report.pools(bits.by_pool(args.seeds, args.cycles), args.images)


if __name__ == "__main__":
    main()

"""The plots and tables of docs/learning.md. A line is the seeds' mean, and a band their range."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.learning import bits
from benchmarks.learning.craftax import CANDIDATES, mean_success

ARMS = {
    "none": ("No relabeling", "#d55e00"),
    "segment": ("Within 8 steps", "#e69f00"),
    "sample": ("Whole episodes, sample", "#0072b2"),
    "pool": ("Whole episodes, pool", "#009e73"),
}
REUSE_COLORS = dict(zip(bits.REUSES, ("#0072b2", "#009e73", "#d55e00"), strict=True))
LEARNED = 0.9


def panels(count: int, width: float) -> tuple[Figure, Any]:
    figure = Figure((width, 3.3), dpi=130, layout="constrained")
    axes = figure.subplots(1, count, sharey=True, squeeze=False)[0]
    axes[0].set_ylabel("Success (%)")
    for one in axes:
        one.spines[["top", "right"]].set_visible(False)
        one.grid(axis="y", alpha=0.3)
    return figure, axes


def band(axes: Any, x: Any, percent: Any, label: str, color: str) -> None:
    """`percent` is `[seed, x]`."""
    axes.fill_between(x, np.min(percent, 0), np.max(percent, 0), color=color, alpha=0.2, lw=0)
    axes.plot(x, np.mean(percent, 0), color=color, label=label)


def spread(values: Any, form: str) -> str:
    return f"{np.mean(values):{form}} ({np.min(values):{form}} to {np.max(values):{form}})"


def by_seed(percent: np.ndarray) -> tuple[str, str]:
    return ", ".join(f"{x:.1f}" for x in percent), f"{percent.mean():.1f}"


def row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def tuning(arms: dict[str, dict[str, float]]) -> None:
    row("Arm", *CANDIDATES)
    for arm, percent in arms.items():
        row(ARMS[arm][0], *(f"{percent[name]:.1f}" for name in CANDIDATES))


def craftax(arms: dict[str, list[Any]], images: Path) -> None:
    figure, (axes,) = panels(1, width=7)
    row("Arm", "Last test, by seed", "Mean", "All tests, by seed", "Mean")
    for arm, curves in arms.items():
        percent = np.array([mean_success(curve) for curve in curves])
        band(axes, [point[0] / 1e6 for point in curves[0]], percent, *ARMS[arm])
        row(ARMS[arm][0], *by_seed(percent[:, -1]), *by_seed(percent[:, 1:].mean(axis=1)))
    random = percent[:, 0]  # The same in every arm.
    row("A random policy", *by_seed(random))
    axes.axhline(random.mean(), color="gray", linestyle="--", lw=1, label="A random policy")
    axes.set(xlabel="Steps (millions)", xlim=0, ylim=0)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(images / "craftax-dqn.png")

    row("Goal", *(ARMS[arm][0] for arm in arms), "Random")
    columns = [[curve[-1][2] for curve in curves] for curves in arms.values()]
    columns.append([curve[0][2] for curve in curves])
    for goal in columns[0][0]:
        rates = [np.mean([success[goal] for success in seeds]) for seeds in columns]
        if any(rates):
            row(goal, *(f"{rate:.0%}" for rate in rates))


def sizes(cases: dict[tuple[int, bool], bits.Curves]) -> None:
    row("Bits", "Relabeled", "Last test, by seed", "Cycles")
    for (n, relabel), curves in cases.items():
        cycles, success = np.transpose([curve[-1] for curve in curves])
        row(n, relabel, ", ".join(f"{x:.1%}" for x in success), spread(cycles, ".0f"))


def cycles_to_learn(curve: Any) -> str:
    return next((f"{cycle}" for cycle, success in curve if success >= LEARNED), "never")


def _pool_label(reuse: float) -> str:
    return "pool.take" if reuse == bits.ONCE else f"pool.sample, reuse {reuse}"


def pools(cases: dict[tuple[int, float], bits.Curves], images: Path) -> None:
    figure, axes = panels(len(bits.POOLS), width=8)
    by_rows = dict(zip(bits.POOLS, axes, strict=True))
    row("Rows", "Reuse", f"Cycles to {LEARNED:.0%}, by seed", "Last test")
    for (rows, reuse), curves in cases.items():
        cycles, success = np.moveaxis(curves, -1, 0)
        style = (_pool_label(reuse), REUSE_COLORS[reuse]) if rows else ("sample", "black")
        for one in [by_rows[rows]] if rows else axes:
            band(one, cycles[0], 100 * success, *style)
        learned = ", ".join(map(cycles_to_learn, curves))
        row(rows or "sample", reuse or "once", learned, spread(100 * success[:, -1], ".1f"))
    for rows, one in by_rows.items():
        one.set(title=f"{rows:,} rows", xlabel="Cycles", xlim=0, ylim=(0, 100))
    legend = axes[-1].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(images / "bit-flipping.png")

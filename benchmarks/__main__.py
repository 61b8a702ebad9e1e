"""Runs the benchmarks on recorded frames. It prints a table, and writes JSON and plots."""

import argparse
import json
import platform
from pathlib import Path

import jax

from benchmarks import (
    checkpointing,
    contention,
    forms,
    in_jit,
    learners,
    memory,
    overlap,
    packing,
    plots,
    pool,
    sampling,
    sb3,
    scenes,
    training,
    transfer,
    writing,
)
from benchmarks.common import Workload
from benchmarks.peers import compare
from benchmarks.recording import CACHE
from stitcher_storage.parallel import cores

ON_A_CPU = {  # Those of docs/benchmarks.md, which run by default.
    "peers": compare.side_by_side,
    "size": writing.size,
    "packing": packing.sizes,
    "scenes": scenes.re_rendered,
    "adding": writing.throughput,
    "sampling": sampling.latency,
    "stacks": sampling.stacks,
    "pool": pool.rates,
    "disk": sampling.from_disk,
    "samplers": forms.samplers,
    "chunks": learners.chunks,
    "training": training.dqn,
    "jit_dqn": in_jit.training,
    "sb3": sb3.beside_sb3,
    "contention": contention.slowdown,
    "memory": memory.resident,
    "checkpoints": checkpointing.with_priorities,
}
ON_A_GPU = {"transfer": transfer.transfer, "rollout": overlap.rollout}  # For `make bench-gpu`.
BENCHMARKS = ON_A_CPU | ON_A_GPU
QUICK = ["peers", "size", "adding", "sampling", "samplers"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS)
    parser.add_argument(
        "--quick", action="store_true", help="fewer of them, on 32 lanes, in one round"
    )
    parser.add_argument(
        "--out", type=Path, default="runs/benchmarks", help="for the JSON and the plots"
    )
    args = parser.parse_args()

    jax.config.update(
        "jax_compilation_cache_dir", jax.config.jax_compilation_cache_dir or str(CACHE / "jax")
    )
    work, figures = Workload.of(quick=args.quick), []
    machine = {"cores": cores(), "device": jax.devices()[0].device_kind}
    machine |= {"python": platform.python_version(), "jax": jax.__version__}
    print(machine)
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.only or (QUICK if args.quick else ON_A_CPU):
        for figure in BENCHMARKS[name](work):
            print(figure, flush=True)
            figures.append({"benchmark": name, **figure.to_json()})
        (args.out / "figures.json").write_text(
            json.dumps({**machine, "figures": figures}, indent=1)
        )
    plots.draw(figures, args.out)
    print(f"The figures and the plots are in {args.out}.")


if __name__ == "__main__":
    main()

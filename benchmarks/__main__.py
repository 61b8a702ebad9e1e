"""Runs the benchmarks on recorded frames. It prints a table, and writes JSON and plots."""

import argparse
import json
import platform
from pathlib import Path

import jax

from benchmarks import (
    compiling,
    contention,
    extremes,
    forms,
    growth,
    in_jit,
    inspecting,
    learners,
    memory,
    mixing,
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

BENCHMARKS = {
    "peers": compare.side_by_side,
    "size": writing.size,
    "packing": packing.sizes,
    "packing_speed": packing.speed,
    "scenes": scenes.re_rendered,
    "adding": writing.throughput,
    "blocking": writing.blocking,
    "sampling": sampling.latency,
    "stacks": sampling.stacks,
    "disk": sampling.from_disk,
    "training": training.dqn,
    "sb3": sb3.beside_sb3,
    "pool": pool.rates,
    "callbacks": in_jit.calls,
    "jit_dqn": in_jit.training,
    "samplers": forms.samplers,
    "chunks": learners.chunks,
    "whole_episodes": mixing.whole_episodes,
    "mixing": mixing.sources,
    "relabel": forms.without_buffer,
    "prefetching": forms.prefetching,
    "priorities": forms.priorities,
    "growth": forms.growth,
    "after_add": growth.after_each_add,
    "stores": growth.many_stores,
    "contention": contention.slowdown,
    "extremes": extremes.episode_lengths,
    "memory": memory.resident,
    "overhead": memory.overhead,
    "compiling": compiling.first_batch,
    "opening": inspecting.opening,
    "rollout": overlap.rollout,
    "transfer": transfer.transfer,
}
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
    for name in args.only or (QUICK if args.quick else BENCHMARKS):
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

"""DQN with hindsight as a job that may be killed at any moment. Run it again, and it goes on.

    python examples/preemptible.py runs/bits           # Draws by priority.
    python examples/preemptible.py runs/pool --pool    # Draws from a pool on the device.

However often it is stopped, it ends with the same weights, bit for bit. The buffer keeps its steps
in its own folder, and Orbax saves everything else, with the token that names the buffer's state.
On SIGTERM the job finishes its iteration, checkpoints, and exits with status 143. Orbax takes no
lock, so start it again only once it has ended.
"""

import argparse
import hashlib
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from bit_flipping import GAMMA, HIDDEN, OPTIMIZER, BitFlipping, explore, q_values, reached, reward

import stitcher
from stitcher.rollouts import Collector

LANES, UPDATES, BATCH = 64, 16, 256  # An iteration is 8 steps of every lane, and these updates.
POOL, REFILL = 16_384, UPDATES * BATCH  # As many rows are refilled as drawn.
HINDSIGHT = stitcher.Hindsight(
    reward, achieved="bits", desired="goal", k=4, done_fn=reached, goal_ends_episode=True
)

Tree = Any


def new_learner(key: jax.Array, n: int) -> Tree:
    key1, key2 = jax.random.split(key)
    init = jax.nn.initializers.glorot_uniform()
    params = init(key1, (2 * n, HIDDEN)), jnp.zeros(HIDDEN), init(key2, (HIDDEN, n)), jnp.zeros(n)
    return {"params": params, "target": params, "moments": OPTIMIZER.init(params)}


@jax.jit
def learn(learner: Tree, batches: stitcher.Batch) -> tuple[Tree, jax.Array]:
    """One update for each of `batches`. Also gives the absolute TD error of each row."""

    def loss(params: Tree, batch: stitcher.Batch) -> tuple[jax.Array, jax.Array]:
        value = batch.reward + batch.discount * q_values(learner["target"], batch.next_obs).max(-1)
        q = jnp.take_along_axis(q_values(params, batch.obs), batch.action[:, None], axis=-1)
        errors = q[:, 0] - value.clip(-1 / (1 - GAMMA), 0)
        weight = 1.0 if batch.weight is None else batch.weight  # Corrects for the priorities.
        return (weight * errors**2).mean(), jnp.abs(errors)

    def update(carry: Tree, batch: stitcher.Batch) -> tuple[Tree, jax.Array]:
        params, moments = carry
        gradient, errors = jax.grad(loss, has_aux=True)(params, batch)
        change, moments = OPTIMIZER.update(gradient, moments)
        return (optax.apply_updates(params, change), moments), errors

    carry = learner["params"], learner["moments"]
    (params, moments), errors = jax.lax.scan(update, carry, batches)
    target = optax.incremental_update(params, learner["target"], 0.05)
    return {"params": params, "target": target, "moments": moments}, errors


def train(args: argparse.Namespace, manager: ocp.CheckpointManager, stop: threading.Event) -> Tree:
    done, token = manager.latest_step(), False
    if done is not None:
        token = manager.restore(done, args=ocp.args.Composite(token=ocp.args.JsonRestore())).token
    with stitcher.EpisodeBuffer(
        args.capacity,
        autoreset="same_step",
        relabel=HINDSIGHT,
        chunk_steps=64,
        path=args.folder / "buffer",
        resume=token,
        prioritize=None if args.pool else 0.6,
        seed=args.seed,
    ) as buffer:
        init_key, env_key, pool_key = jax.random.split(jax.random.key(args.seed), 3)
        collector = Collector(buffer, BitFlipping(args.bits), explore, lanes=LANES, key=env_key)
        learner = new_learner(init_key, args.bits)
        _, like = jax.eval_shape(collector.rollout, collector.carry, learner["params"])
        pool = buffer.pool(POOL, like=like, empty=True) if args.pool else None

        def state() -> Tree:
            return {"learner": learner, "carry": collector.carry, "pool": pool}

        def checkpoint(iteration: int) -> None:
            # The buffer keeps two checkpoints: this one, and the newest that Orbax has finished.
            manager.wait_until_finished()
            token = ocp.args.JsonSave(buffer.checkpoint())
            items = ocp.args.Composite(state=ocp.args.StandardSave(state()), token=token)
            manager.save(iteration, args=items)

        if done is None:  # No step is stored before there is a token that can roll it back.
            checkpoint(done := 0)
            manager.wait_until_finished()
        else:
            items = ocp.args.Composite(state=ocp.args.StandardRestore(state()))
            saved = manager.restore(done, args=items).state
            learner, collector.carry, pool = saved["learner"], saved["carry"], saved["pool"]
            print(f"resumed after iteration {done}", flush=True)

        for iteration in range(done + 1, args.iterations + 1):
            segment = collector.collect(learner["params"])
            buffer.wait()  # So that what is drawn does not depend on the writer's speed.
            if buffer.can_sample(BATCH) and pool is not None:
                pool, key = buffer.refill(pool, REFILL), jax.random.fold_in(pool_key, iteration)
                learner, _ = learn(learner, pool.sample(key, (UPDATES, BATCH), gamma=GAMMA))
            elif buffer.can_sample(BATCH):
                batches = buffer.sample((UPDATES, BATCH), gamma=GAMMA, beta=0.4)
                learner, errors = learn(learner, batches)
                buffer.update_priorities(batches.index, errors)

            if iteration % 10 == 0:
                won, ended = segment.terminated, segment.terminated | segment.truncated
                success = int(won.sum()) / max(int(ended.sum()), 1)  # While exploring.
                print(f"iteration {iteration:4}  success {success:6.1%}", flush=True)
            stopping = stop.is_set()  # Read once, since the signal may come at any time.
            if stopping or iteration % args.every == 0 or iteration == args.iterations:
                checkpoint(iteration)
            if stopping:
                manager.wait_until_finished()
                print(f"stopped after iteration {iteration}", flush=True)
                sys.exit(128 + signal.SIGTERM)
    return learner["params"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the buffer and the checkpoints")
    parser.add_argument("--pool", action="store_true", help="draw from a pool, not by priority")
    parser.add_argument("--bits", type=int, default=16)
    parser.add_argument("--capacity", type=int, default=40_000)
    parser.add_argument("--iterations", type=int, default=200)
    parser.add_argument("--every", type=int, default=50, help="iterations between checkpoints")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    options = ocp.CheckpointManagerOptions(preservation_policy=ocp.checkpoint_managers.LatestN(1))
    with ocp.CheckpointManager(args.folder.resolve() / "orbax", options=options) as manager:
        params = train(args, manager, stop)
    print("weights", hashlib.sha256(b"".join(x.tobytes() for x in params)).hexdigest())


if __name__ == "__main__":
    main()

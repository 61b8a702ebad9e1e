"""Goal-conditioned DQN on Craftax, where a goal is an achievement, with and without relabeling.

The agent is told to unlock one achievement. When it does, it gets a reward of 1 and another goal,
in the same world. Relabeling also teaches it the achievements that it unlocked by the way.
The defaults suit a CPU. For a GPU, raise --lanes, --resets, --batch, --hidden and --steps.
"""

import argparse
import dataclasses
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp

import stitcher
from stitcher.rollouts import Act, Collector, Step

SEGMENT = 8
WARM_UP = 32  # Segments before the first update.

Tree = Any


@dataclasses.dataclass(frozen=True)
class Config:
    env: str = "Craftax-Classic-Symbolic-v1"
    relabel: bool = True
    seed: int = 0
    steps: int = 2_048_000
    capacity: int = 1_000_000
    lanes: int = 64
    resets: int = 4  # New worlds for each segment.
    updates: int = 8  # For each segment.
    batch: int = 256
    hidden: int = 256
    learning_rate: float = 5e-4
    gamma: float = 0.9
    exploration: float = 0.1  # The share of random actions falls to this in the first tenth.
    tests: int = 8
    test_episodes: int = 32  # For each goal.
    test_steps: int = 96
    n_step: int = 3
    whole_episodes: bool = True  # Otherwise, goals come from a row's own segment alone.
    pool: int = 0  # Rows on the device. With 0, batches come from `sample`.
    reuse: float = 1  # Rows drawn from the pool for each one refilled.
    folder: str = ""  # Saves here after each test, and goes on from there when run again.


class Result(NamedTuple):
    steps: int
    seconds: float  # Of training so far, without the tests and the saving.
    success: dict[str, float]  # For each goal.


class Network(nn.Module):
    """The logit of each action's value, which lies in [0, 1]. Each goal has its own outputs."""

    hidden: int
    actions: int

    @nn.compact
    def __call__(self, obs: Tree, goal: jax.Array) -> jax.Array:
        rows, goals = obs["achievements"].shape
        x = jnp.concatenate([obs["symbolic"], obs["achievements"]], axis=-1)
        for _ in range(2):
            x = nn.relu(nn.LayerNorm()(nn.Dense(self.hidden)(x)))
        x = nn.Dense(goals * self.actions, kernel_init=nn.initializers.normal(0.01))(x) - 4
        return x.reshape(rows, goals, self.actions)[jnp.arange(rows), goal]


def holds(obs: Tree, goal: jax.Array) -> jax.Array:
    return obs["achievements"][jnp.arange(len(goal)), goal]


def reward(step: Step) -> jax.Array:
    return holds(step.next_obs, step.goal).astype(jnp.float32)


def make_buffer(config: Config, **resuming: Any) -> stitcher.EpisodeBuffer:
    # With fraction=0 nothing is relabeled, and reaching a goal still ends its return.
    fraction = 0.8 if config.relabel else 0
    return stitcher.EpisodeBuffer(
        config.capacity,
        autoreset="same_step",
        relabel=stitcher.GoalSet("achievements", fraction=fraction, rarity=1, unreached=0.25),
        pack={"symbolic": stitcher.craftax.packing(config.env)},
        keep_checkpoints=1,
        check_final_obs=config.whole_episodes,  # A cut ends where the next segment begins.
        seed=config.seed,
        **resuming,
    )


class Agent:
    """Acts, learns and is tested. All that changes, but for the buffer, is in `state`."""

    def __init__(self, config: Config, buffer: stitcher.EpisodeBuffer) -> None:
        self.config, self.buffer, self.env = config, buffer, stitcher.craftax.Env(config.env)
        self.network = Network(config.hidden, self.env.num_actions)
        self.optimizer = optax.adam(config.learning_rate)
        init_key, train_key, test_key, self.key = jax.random.split(jax.random.key(config.seed), 4)
        goals = jnp.arange(len(self.env.achievements))
        self.actor = self.make_collector(buffer, jnp.full(config.lanes, -1), train_key)
        self.tester = self.make_collector(None, goals.repeat(config.test_episodes), test_key)
        self.worlds = self.tester.carry
        self.rollout, self.learn = jax.jit(self.rollout), jax.jit(self.learn)

        weights = jax.jit(self.network.init)(init_key, self.worlds.obs, self.worlds.policy_state)
        self.state = {
            "learner": (weights, weights, self.optimizer.init(weights)),
            "actor": (self.actor.carry, jnp.zeros(len(goals), bool)),
            "pool": None,
        }
        if config.pool:
            _, like = jax.eval_shape(self.rollout, self.state["actor"], weights, 1.0)
            self.state["pool"] = buffer.pool(config.pool, like, empty=True, n_step=config.n_step)

    def make_collector(self, buffer: Any, first_goals: jax.Array, key: jax.Array) -> Collector:
        options = {"steps": SEGMENT, "reward_fn": reward, "resets": self.config.resets, "key": key}
        lanes = len(first_goals)
        return Collector(
            buffer, self.env, self.policy, lanes=lanes, policy_state=first_goals, **options
        )

    def policy(self, params: Tree, obs: Tree, goal: jax.Array, key: jax.Array) -> Act:
        """The state is the goal. It is -1 when an episode starts."""
        weights, exploration, seen = params
        goal_key, coin, die = jax.random.split(key, 3)
        # A goal that some lane has reached is commanded 20 times as often as one that none has.
        odds = jnp.where(obs["achievements"], 0, jnp.where(seen, 20, 1))
        locked = jax.random.categorical(goal_key, jnp.log(odds))
        goal = jnp.where((goal < 0) | holds(obs, goal), locked, goal)
        action = jnp.where(
            jax.random.uniform(coin, goal.shape) < exploration,
            jax.random.randint(die, goal.shape, 0, self.env.num_actions),
            self.network.apply(weights, obs, goal).argmax(axis=-1),
        )
        return Act(action, state=goal, goal=goal)

    def rollout(self, actor: Tree, weights: Tree, exploration: float) -> Tree:
        carry, seen = actor
        carry, segment = self.actor.rollout(carry, (weights, exploration, seen))
        if not self.config.whole_episodes:  # The buffer then takes each segment for an episode.
            segment = dataclasses.replace(segment, truncated=segment.truncated.at[-1].set(True))
        return (carry, seen | carry.obs["achievements"].any(axis=0)), segment

    def loss(self, weights: Tree, target: Tree, batch: stitcher.Batch) -> jax.Array:
        ahead = nn.sigmoid(self.network.apply(target, batch.next_obs, batch.goal).max(axis=-1))
        logits = self.network.apply(weights, batch.obs, batch.goal)
        taken = logits[jnp.arange(len(logits)), batch.action]
        value = batch.reward + batch.discount * ahead
        return optax.sigmoid_binary_cross_entropy(taken, value).mean()

    def learn(self, learner: Tree, pool: stitcher.Pool | None, draws: Tree) -> Tree:
        """One update for each of `draws`: batches that are still packed, or keys for the pool."""

        def update(carry: Tree, draw: Tree) -> tuple[Tree, None]:
            weights, moments = carry
            if pool is None:
                batch = self.buffer.unpack(draw)
            else:
                batch = pool.sample(draw, self.config.batch, gamma=self.config.gamma)
            gradient = jax.grad(self.loss)(weights, target, batch)
            change, moments = self.optimizer.update(gradient, moments)
            return (optax.apply_updates(weights, change), moments), None

        weights, target, moments = learner
        (weights, moments), _ = jax.lax.scan(update, (weights, moments), draws)
        return weights, optax.incremental_update(weights, target, 0.1), moments

    def iterate(self, i: int, exploration: float) -> None:
        """Adds segment `i`, and makes its updates."""
        config, state, shape = self.config, self.state, (self.config.updates, self.config.batch)
        state["actor"], segment = self.rollout(state["actor"], state["learner"][0], exploration)
        self.buffer.add(segment, copy=False)
        self.buffer.wait()  # So that a seed always gives the same run. Drop it for speed.
        if i < WARM_UP or not self.buffer.can_sample(shape):
            return
        if config.pool:
            rows = max(round(config.updates * config.batch / config.reuse), 1)
            state["pool"] = self.buffer.refill(state["pool"], rows)
            draws = jax.random.split(jax.random.fold_in(self.key, i), config.updates)
        else:
            draws = self.buffer.sample(
                shape, gamma=config.gamma, n_step=config.n_step, unpack=False
            )
        state["learner"] = self.learn(state["learner"], state["pool"], draws)

    def test(self, exploration: float) -> dict[str, float]:
        """Commands each goal in worlds that training never sees. Only the first life counts."""
        self.tester.carry, success, alive = self.worlds, False, True
        params = self.state["learner"][0], exploration, self.state["actor"][1]
        for _ in range(self.config.test_steps // SEGMENT):
            rows = self.tester.collect(params)
            for rewarded, ended in zip(rows.reward, rows.terminated | rows.truncated, strict=True):
                success, alive = success | (alive & (rewarded > 0)), alive & ~ended
        rates = jnp.reshape(success, (len(self.env.achievements), -1)).mean(axis=1)
        return dict(zip(self.env.achievements, rates.tolist(), strict=True))


class Saves:
    """A folder with the newest state of a run: the buffer, and the rest in Orbax's format."""

    def __init__(self, config: Config) -> None:
        self.folder, self.settings = Path(config.folder).resolve(), dataclasses.asdict(config)
        del self.settings["folder"]
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(1), enable_async_checkpointing=False
        )
        self.manager = ocp.CheckpointManager(self.folder / "agent", options=options)
        self.step = self.manager.latest_step()

    def save(self, agent: Agent, results: list[Result]) -> None:
        step, token = results[-1].steps, agent.buffer.checkpoint()
        store = self.folder / f"buffer-{step}"
        shutil.rmtree(store, ignore_errors=True)  # Left by a run that was killed here.
        agent.buffer.save(store)
        notes = {"token": token, "results": results, "settings": self.settings}
        state, notes = ocp.args.StandardSave(agent.state), ocp.args.JsonSave(notes)
        self.manager.save(step, args=ocp.args.Composite(state=state, notes=notes))
        for old in set(self.folder.glob("buffer-*")) - {store}:
            shutil.rmtree(old)

    def restore(self, config: Config) -> tuple[Agent, list[Result]]:
        def read(**items: Any) -> Any:
            return self.manager.restore(self.step, args=ocp.args.Composite(**items))

        notes = read(notes=ocp.args.JsonRestore()).notes
        if changed := {k: v for k, v in notes["settings"].items() if self.settings.get(k) != v}:
            raise SystemExit(f"{self.folder} holds a run with {changed}. Give another --folder.")
        store = self.folder / f"buffer-{self.step}"
        agent = Agent(config, make_buffer(config, load=store, resume=notes["token"]))
        agent.state = read(state=ocp.args.StandardRestore(agent.state)).state
        return agent, [Result(*result) for result in notes["results"]]


def train(config: Config) -> Iterator[Result]:
    """Yields each test's result. The first is that of a random policy."""
    saves = Saves(config) if config.folder else None
    if saves and saves.step:
        agent, results = saves.restore(config)
    else:
        agent = Agent(config, make_buffer(config))
        results = [Result(0, 0.0, agent.test(exploration=1.0))]
    yield from results
    size = SEGMENT * config.lanes
    segments, start = config.steps // size, time.perf_counter()
    with agent.buffer:
        for i in range(results[-1].steps // size + 1, segments + 1):
            agent.iterate(i, exploration=max(1 - 10 * i / segments, config.exploration))
            if i * config.tests % segments < config.tests:
                jax.block_until_ready(agent.state)
                seconds = results[-1].seconds + time.perf_counter() - start
                results.append(Result(i * size, seconds, agent.test(exploration=0.1)))
                if saves:
                    saves.save(agent, results)
                yield results[-1]
                start = time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for field in dataclasses.fields(Config):
        switch = field.type is bool
        how = {"action": argparse.BooleanOptionalAction} if switch else {"type": field.type}
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, default=field.default, help="default: %(default)s", **how)
    for steps, _, rates in train(Config(**vars(parser.parse_args()))):
        reached = ", ".join(f"{name} {rate:.0%}" for name, rate in rates.items() if rate)
        mean = sum(rates.values()) / len(rates)
        print(f"steps {steps:9,}  success {mean:5.1%}  {reached}", flush=True)


if __name__ == "__main__":
    main()

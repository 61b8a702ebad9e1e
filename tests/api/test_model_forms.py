"""Random runs beside the plain model: n-step returns, windows, stacks, passes and pools."""

import functools
import math
from collections import Counter
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stitcher
from model import discounted_sum
from model_run import (
    WARNINGS,
    Run,
    picture,
    programs,
    relabeler,
    reward_fn,
    run_beside_model,
    runs,
    uneven_programs,
    uneven_runs,
)
from stitcher import Window

pytestmark = pytest.mark.filterwarnings(*WARNINGS)

BATCH, GAMMA, ZEROS = 192, 0.5, (0, 0, 0)


def done_fn(achieved, goal, extras):
    return achieved[:, 1] == goal[:, 1]


@functools.lru_cache(1024)
def observation(frames):
    ids = np.array(frames, np.int32)
    return {"id": ids.tolist(), "picture": picture(ids).tolist()}


@dataclass(kw_only=True)
class FormRun(Run):
    form: dict
    stack: int
    pad: str
    jit: bool

    def start(self):
        super().start()
        self.model.segments = set()

    def relabel(self):
        return relabeler(self.strategy, self.rewards, done_fn=done_fn, jit=self.jit)

    def own_goal(self, ids):
        """It changes every fourth step, and is reached in the middle of them."""
        return np.stack([ids[..., 0], ids[..., 1] // 4 * 4 + 3, 0 * ids[..., 2]], -1)

    def state(self):
        if self.even_adds < math.inf:
            return None
        return {"memory": np.arange(self.lanes, dtype=np.int32) + 100 * self.model.time}

    def add(self, steps, rate, seed):
        self.model.segments |= {self.model.time} if steps else set()
        super().add(steps, rate, seed)

    def check_sampling(self, expected):
        self.expected, options = expected, {"gamma": GAMMA, "stack": self.stack, "pad": self.pad}
        self.first_time = [floor and floor + self.stack - 1 for floor in self.floor]
        if "newest" in self.form:
            return self.check_passes(options)
        start = self.form["window"].start if "window" in self.form else "any"
        allowed = {
            state
            for state, transition in expected.items()
            if state[1] >= self.first_time[state[0]]
            and (start != "episode" or transition.step == 0)
            and (start != "segment" or state[1] in self.model.segments)
            and self.may_start(transition)
        }
        if not allowed:
            with pytest.raises(stitcher.NotReady):
                self.draw(BATCH, **options, **self.form)
            return None
        batch, seen = self.draw(BATCH, **options, **self.form), set()
        for row in rows_of(batch):
            state = (row.index[1], row.index[0], 1)
            seen.add(state)
            self.check_origin(row, expected[state])
            (self.check_window if "window" in self.form else self.check_return)(row, state)
        assert seen <= allowed
        assert seen == allowed or len(allowed) > BATCH // 20 or 0 < self.pool_rows < BATCH
        return None

    def may_start(self, transition):
        window = self.form.get("window")
        if not (window and window.full):
            return True
        options = {"across": window.across, "unfinished": self.unfinished}
        return self.model.is_full(
            transition, window.length, self.expected, relabels=bool(self.strategy), **options
        )

    def check_origin(self, row, transition):
        assert row.index[2] == transition.step
        if row.relabeled:
            assert tuple(row.goal) in self.model.goals(transition, self.strategy, self.floor)
        elif self.own_goals and row.goal is not None:
            assert row.goal == self.goal_of(transition.episode.states[transition.step])

    def goal_of(self, state):
        return self.own_goal(np.array(state)).tolist() if self.own_goals else None

    def own_reward(self, state):
        return rows_of(self.stored_reward([state[1]]))[0]

    def outcome(self, state, transition, row):
        """The reward and the ending of one step, under the goal that its first row was given."""
        reward, ending = self.own_reward(state), transition.ending
        if self.strategy and transition.next:
            arguments = np.array([transition.next]), np.array([row.goal])
            if row.relabeled or row.goal != self.goal_of(state):
                new = reward_fn(*arguments, {"cost": state[0]}, self.rewards)
                (reward,) = rows_of(new)
            ending = "terminated" if done_fn(*arguments, None)[0] else ending
        return reward, ending

    def check_obs(self, obs, state):
        frames = [frame or ZEROS for frame in self.model.stack(state, self.stack, self.pad)]
        assert obs == observation(tuple(frames) if self.stack > 1 else frames[0])

    def strip(self, state, length, across=False):
        transition = self.expected[state]
        options = {"across": across, "unfinished": self.unfinished}
        return self.model.strip(transition, length, self.expected, **options)

    def check_return(self, row, first):
        rewards = []
        for state, transition in self.strip(first, self.form["n_step"])[:-1]:
            if transition is None or (row.relabeled and not transition.next):
                break
            if not row.relabeled and self.goal_of(state) != self.goal_of(first):
                break
            reward, ending = self.outcome(state, transition, row)
            rewards, after = [*rewards, reward], transition.next
            if ending:
                break
        found, total = (jax.tree.flatten(x) for x in (row.reward, discounted_sum(rewards, GAMMA)))
        assert found == (pytest.approx(total[0]), total[1])
        assert (row.terminated, row.truncated) == (ending == "terminated", ending == "truncated")
        assert row.discount == pytest.approx(0 if row.terminated else GAMMA ** len(rewards))
        assert (row.has_next, row.action) == (after is not None, first[1] * 100 + first[0])
        self.check_obs(row.obs, first)
        self.check_obs(row.next_obs, after)

    def check_window(self, row, first):
        window = self.form["window"]
        strip = self.strip(first, len(row.valid), window.across)
        if window.length is None:
            assert sum(row.valid) >= self.expected[first].episode.rows - 1
        else:
            assert len(row.valid) == window.length
        if window.full and not window.across:
            assert all(row.valid)
        segment_state = {"memory": first[0] + 100 * first[1]}
        assert row.state == (segment_state if window.start == "segment" else None)
        for i, (state, _) in enumerate(strip):
            self.check_obs({key: frames[i] for key, frames in row.obs.items()}, state)
        for i, (state, transition) in enumerate(strip[:-1]):
            scored = row.relabeled or (self.strategy and state and self.goal_of(state) != row.goal)
            names = "action reward own_reward terminated truncated discount first last valid"
            actual = [step_of(getattr(row, name), i) for name in names.split()]
            if transition is None or (scored and not transition.next):
                assert not any(jax.tree.leaves(actual))
                continue
            reward, ending = self.outcome(state, transition, row)
            is_last = transition.episode in self.model.finished and not any(
                s in self.expected for s in transition.episode.states[transition.step + 1 :]
            )
            assert actual == [
                *(state[1] * 100 + state[0], reward, self.own_reward(state)),
                *(ending == "terminated", ending == "truncated", GAMMA * (ending != "terminated")),
                *(transition.step == 0, is_last, True),
            ]
            assert not self.own_goals or row.own_goal[i] == self.goal_of(state)

    def check_passes(self, options):
        model, rows = self.model, {}
        first = np.maximum(model.times_before(self.form["newest"] * self.lanes), self.first_time)
        for episode in model.finished + model.unfinished():
            for step in range(max(first[episode.lane] - episode.start, 0), episode.rows):
                after = [*episode.states, None][step + 1]
                if after or self.own_goals or not self.strategy:
                    rows[episode.states[step]] = after, step == episode.rows - 1 and episode.ending
        options |= {"newest": self.form["newest"] * self.lanes, "count": 2}
        if not rows:
            with pytest.raises(stitcher.NotReady):
                self.buffer.passes(BATCH, **options)
            return
        drawn = [row for b in self.buffer.passes(16, **options) for row in rows_of(b)]
        states = [(row.index[1], row.index[0], 1) for row in drawn]
        assert Counter(states[: len(rows)]) == Counter(states[len(rows) :]) == Counter(rows.keys())
        for row, state in zip(drawn, states, strict=True):
            after, ending = rows[state]
            self.check_obs(row.obs, state)
            self.check_obs(row.next_obs, after)
            reached = self.strategy and after and after[1] == row.goal[1]
            assert row.terminated == bool(ending == "terminated" or reached)
            assert row.truncated == (ending == "truncated" and not reached)
            assert row.has_next == (after is not None)
            assert row.discount == GAMMA * (row.has_next and not row.terminated)


def rows_of(batch):
    """A batch for each row, whose leaves are Python's own values."""
    leaves, structure = jax.tree.flatten(jax.device_get(batch))
    return [structure.unflatten(row) for row in zip(*(x.tolist() for x in leaves), strict=True)]


def step_of(field, i):
    """Step `i` of a field of one window. Only a tree of rewards is a dict."""
    if not isinstance(field, dict):
        return field[i]
    return {"team": field["team"][i], "agents": [x[i] for x in field["agents"]]}


kinds = {"start": st.sampled_from(["any", "segment", "episode"]), "across": st.booleans()}
windows = st.builds(Window, st.just(5), **kinds)
full_windows = st.builds(Window, st.sampled_from([5, 2, 1]), **kinds, full=st.just(True))
FORMS = {
    "n_step": st.fixed_dictionaries({"n_step": st.sampled_from([1, 3, 6])}),
    "window": st.fixed_dictionaries({"window": windows}),
    "full": st.fixed_dictionaries({"window": full_windows}),
    "episode": st.just({"window": Window(None, start="episode")}),
    "passes": st.fixed_dictionaries({"newest": st.sampled_from([1, 8])}),
}


@pytest.mark.parametrize("scale", [1, pytest.param(12, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("form", "examples"),
    [("n_step", 12), ("window", 20), ("full", 10), ("episode", 4), ("passes", 6)],
)
@pytest.mark.timeout(1800)
def test_each_form_agrees_with_model(form, examples, scale):
    options = {"stack": st.sampled_from([1, 3]), "pad": st.sampled_from(["zeros", "first"])}

    @settings(max_examples=examples * scale)
    @given(runs(FormRun, form=FORMS[form], jit=st.booleans(), **options), st.booleans(), programs)
    def check(run, on_disk, operations):
        run_beside_model(run, on_disk, operations)

    check()


@pytest.mark.parametrize("scale", [1, pytest.param(40, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("form", "examples"), [("n_step", 2), ("window", 3), ("full", 3), ("episode", 2), ("passes", 2)]
)
@pytest.mark.timeout(1800)
def test_each_form_of_uneven_lanes_agrees_with_model(form, examples, scale):
    options = {"stack": st.sampled_from([3, 1]), "pad": st.just("zeros"), "jit": st.just(False)}
    forms = FORMS[form].filter(lambda x: "window" not in x or x["window"].start != "segment")

    @settings(max_examples=examples * scale)
    @given(uneven_runs(FormRun, form=forms, **options), st.booleans(), uneven_programs)
    def check(run, on_disk, operations):
        run_beside_model(run, on_disk, operations)

    check()


@pytest.mark.parametrize("scale", [1, pytest.param(12, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("form", "examples"), [("plain", 5), ("n_step", 4), ("window", 8), ("full", 4)]
)
@pytest.mark.timeout(1800)
@pytest.mark.long
def test_each_form_of_pool_agrees_with_model(form, examples, scale):
    kind, options = Run, {"prioritize": st.none(), "pool_rows": st.sampled_from([3, 8192, 8192])}
    if form != "plain":
        kind, options = FormRun, options | {"form": FORMS[form], "jit": st.just(True)}
        options |= {"stack": st.sampled_from([1, 3]), "pad": st.sampled_from(["zeros", "first"])}

    @settings(max_examples=examples * scale)
    @given(runs(kind, **options), st.booleans(), programs)
    def check(run, on_disk, operations):
        run_beside_model(run, on_disk, operations)

    check()

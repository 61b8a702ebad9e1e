"""The recipe of docs/world-models.md gives the rows of DreamerV3's driver, from the first steps."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import manual
import stitcher

LANES, LENGTH = 3, 4
WINDOW = stitcher.Window(LENGTH + 1, across=True, full=True)
KEYS = ("obs", "action", "reward", "is_first", "is_last", "is_terminal")
OBS, ACTION, REWARD, FIRST, LAST, TERMINAL = range(6)
BOTH_MODES = pytest.mark.parametrize("autoreset", ["same_step", "next_step"])


@pytest.fixture(scope="module")
def dreamer_rows():
    (code,) = manual.blocks("docs/world-models.md", "python")
    imports = "import jax, jax.numpy as jnp"
    return manual.run(imports, code.partition("\n\n\n")[0])["dreamer_rows"]


def stream(lane, lengths):
    """A lane's rows as DreamerV3's driver makes them, by `KEYS`. No two observations are equal."""
    rows, ids = [], itertools.count(1000 * (lane + 1))
    for episode, length in enumerate(lengths):
        for t, obs in zip(range(length + 1), ids, strict=False):
            first, last, dies = t == 0, t == length, (episode + lane) % 2 == 0
            rows.append(
                (obs, 0 if last else -obs, 0 if first else obs + 0.5, first, last, last and dies)
            )
    return rows


# Episodes that are longer than a window, and some so short that a window holds several.
STREAMS = [stream(lane, [8 + lane, 1, 1, 2, 9, 3, 20]) for lane in range(LANES)]


def step(autoreset, time):
    """All lanes' row at this time, as a segment, and how far each has come in its stream."""
    rows, reached = [], []
    for lane in STREAMS:
        # A next-step environment spends a step on each reset, and ignores its action.
        at = [i for i, row in enumerate(lane) if autoreset == "next_step" or not row[LAST]][time]
        now, after = lane[at : at + 2]
        action, reward = (77, 77) if now[LAST] else (now[ACTION], after[REWARD])
        flags = after[TERMINAL], after[LAST] and not after[TERMINAL]
        final = np.int32(after[OBS]) if autoreset == "same_step" else None
        row = np.int32(now[OBS]), np.int32(action), np.float32(reward), *map(np.bool_, flags)
        rows.append(stitcher.Segment(*row, final))
        reached.append(at)
    return jax.tree.map(lambda *x: np.stack(x)[None], *rows), reached


def drawn(buffer, dreamer_rows):
    """The distinct windows of a large batch, as tuples of rows."""
    buffer.wait()
    data = dreamer_rows(buffer.sample(2048, window=WINDOW))
    table = np.unique(np.stack([np.asarray(data[key], float) for key in KEYS], -1), axis=0)
    return {tuple(map(tuple, window)) for window in table.tolist()}


def replayed(rows):
    """DreamerV3's replay marks the first row of every window as first."""
    return ((*rows[0][:FIRST], True, *rows[0][LAST:]), *rows[1:])


def windows_of(rows):
    return {replayed(rows[i : i + LENGTH]) for i in range(len(rows) - LENGTH + 1)}


@BOTH_MODES
def test_windows_are_dreamer_s_from_the_first_steps_on(dreamer_rows, autoreset):
    with stitcher.EpisodeBuffer(1000, autoreset=autoreset) as buffer:
        for time in range(32):
            segment, reached = step(autoreset, time)
            buffer.add(segment)
            buffer.wait()
            assert buffer.can_sample(1, window=WINDOW) == (time > LENGTH)
            if time <= LENGTH:
                with pytest.raises(stitcher.NotReady):
                    buffer.sample(1, window=WINDOW)
                continue
            windows = drawn(buffer, dreamer_rows)
            assert time > LENGTH + 1 or not len(buffer.episodes)
            held = [lane[: at + 2] for lane, at in zip(STREAMS, reached, strict=True)]
            assert windows <= set().union(*map(windows_of, held))
            # All are drawn but the newest, and those that begin at an episode's second row.
            second = {x[OBS] + 1 for lane in STREAMS for x in lane if x[FIRST]}
            older = set().union(*(windows_of(lane[:-4]) for lane in held))
            assert windows >= {x for x in older if x[0][OBS] not in second}
            seen = {row[OBS] for window in windows for row in window}
            assert seen >= {row[OBS] for lane in held for row in lane[:-4]}
    assert any(x[0][LAST] for x in windows)
    assert {x[-1][TERMINAL] for x in windows if x[-1][LAST]} == {False, True}
    for lane in range(LANES):
        lengths = [x.length for x in buffer.episodes if x.lane == lane]
        assert lengths == [8 + lane, 1, 1, 2, 9, 3][: len(lengths)]
        assert len(lengths) >= 5


@BOTH_MODES
def test_windows_stay_dreamer_s_while_steps_are_evicted(dreamer_rows, autoreset):
    with stitcher.EpisodeBuffer(12 * LANES, autoreset=autoreset) as buffer:
        for time in range(32):
            buffer.add(step(autoreset, time)[0])
            if time > LENGTH:
                assert drawn(buffer, dreamer_rows) <= set().union(*map(windows_of, STREAMS))
    assert buffer.stats().steps <= 12 * LANES


@BOTH_MODES
def test_a_cut_episode_repeats_its_last_state_as_an_episode_of_one_row(dreamer_rows, autoreset):
    with stitcher.EpisodeBuffer(1000, autoreset=autoreset) as buffer:
        for _ in range(2):
            for time in range(7):
                buffer.add(step(autoreset, time)[0])
            buffer.truncate()
        windows = drawn(buffer, dreamer_rows)
    ends = [[(x[6][OBS], 0, x[6][REWARD], 0, 1, 0), (x[6][OBS], 0, 0, 1, 1, 0)] for x in STREAMS]
    cut = [[*x[:6], *end, *x[:6]] for x, end in zip(STREAMS, ends, strict=True)]
    assert windows <= set().union(*map(windows_of, cut))
    assert any(row[FIRST] and row[LAST] for window in windows for row in window[1:])


@pytest.mark.slow
def test_the_guide_s_loop_draws_batches(lenient_jax):
    names = manual.run(manual.OVERVIEW, *manual.blocks("docs/world-models.md", "python"))
    names["replay"].wait()
    data = names["dreamer_rows"](names["replay"].sample(16, window=names["window"]))
    assert {x.shape[:2] for x in jax.tree.leaves(data)} == {(16, 64)}
    at_the_edge = jnp.abs(data["obs"]["position"]).max(axis=-1) == 5
    assert at_the_edge.any()
    assert np.array_equal(data["is_terminal"], at_the_edge)
    assert np.array_equal(data["is_first"][:, 1:], at_the_edge[:, :-1])

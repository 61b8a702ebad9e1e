"""A replay buffer that is obviously right: Python lists, one step of one lane at a time.

A state is `(lane, time, kind)`, where kind is 1 for a row's observation and 2 for a `final_obs`.
A reward is a number, or a list or dict of rewards, each of which is summed alone.
A `floor` is a list of the first time that each lane still holds.
"""

import math
from collections import Counter
from dataclasses import dataclass, field


def discounted_sum(rewards, gamma):
    """The return of some steps, in the form of one step's reward."""
    if isinstance(rewards[0], dict):
        return {key: discounted_sum([x[key] for x in rewards], gamma) for key in rewards[0]}
    if isinstance(rewards[0], list):
        return [discounted_sum(own, gamma) for own in zip(*rewards, strict=True)]
    return sum(gamma**step * reward for step, reward in enumerate(rewards))


@dataclass
class Episode:
    lane: int
    start: int
    states: list = field(default_factory=list)
    rows: int = 0
    ending: str | None = None

    @property
    def has_final(self):
        return len(self.states) > self.rows


@dataclass
class Transition:
    episode: Episode
    step: int
    next: tuple | None
    ending: str | None


class Model:
    def __init__(self, lanes, *, next_step, final_obs):
        self.next_step, self.final_obs = next_step, final_obs
        self.time = 0
        self.times = [0] * lanes  # Uneven lanes differ in theirs.
        self.arrivals = []  # The lane of each row so far.
        self.even_rows = math.inf  # Those before the first call that named its lanes.
        self.finished = []
        self.running = [None] * lanes

    def step(self, endings):
        for lane, ending in enumerate(endings):
            self.step_lane(lane, ending)
        self.time += 1

    def step_lane(self, lane, ending):
        time = self.times[lane]
        self.times[lane] += 1
        self.arrivals.append(lane)
        episode = self.running[lane] = self.running[lane] or Episode(lane, time)
        episode.states.append((lane, time, 1))
        if episode.ending:  # This is the row after a next-step ending.
            self.finish(lane)
            return
        episode.rows += 1
        episode.ending = ending
        if ending and not self.next_step:
            if self.final_obs:
                episode.states.append((lane, time + 1, 2))
            self.finish(lane)

    def times_before(self, rows):
        """Each lane's time before the newest so many rows had arrived."""
        before = max(len(self.arrivals) - rows, 0)
        if before < self.even_rows:  # The rows of an even step arrive together.
            before -= before % len(self.times)
        counts = Counter(self.arrivals[:before])
        return [counts[lane] for lane in range(len(self.times))]

    def truncate(self, lanes=None):
        for lane, episode in enumerate(self.running):
            if episode and (lanes is None or lane in lanes):
                episode.ending = episode.ending or "truncated"
                self.finish(lane)

    def finish(self, lane):
        self.finished.append(self.running[lane])
        self.running[lane] = None

    def held(self, floor):
        return [e for e in self.finished if e.start + e.rows > floor[e.lane]]

    def unfinished(self):
        return [e for e in self.running if e]

    def transitions(self, floor, *, unfinished, needs_next):
        """What can be drawn, by the state that it starts from."""
        found = {}
        for episode in self.held(floor) + (self.unfinished() if unfinished else []):
            for step in range(max(floor[episode.lane] - episode.start, 0), episode.rows):
                ending = episode.ending if step == episode.rows - 1 else None
                if step + 1 < len(episode.states):
                    after = episode.states[step + 1]
                elif ending == "terminated" and not needs_next and episode in self.finished:
                    after = None
                else:
                    continue
                found[episode.states[step]] = Transition(episode, step, after, ending)
        return found

    def goals(self, transition, strategy, floor):
        """The states that may become this transition's goal."""
        episode = transition.episode
        if strategy == "random":
            everyone = self.held(floor) + self.unfinished()
            everyone = [e for e in everyone if e.start + e.rows > floor[e.lane]]
            mine = [e for e in everyone if e.lane == episode.lane and e.start > episode.start]
            reset = {mine[0].states[0]} if mine else set()
            states = {state for e in everyone for state in e.states} - reset
        elif strategy == "two ahead":
            states = episode.states[: transition.step + 3][-1:]
        else:
            first = {"final": -1, "episode": 1}.get(strategy, transition.step + 1)
            states = episode.states[first:]
        return {state for state in states if state[1] >= floor[state[0]]}

    def strip(self, transition, length, drawable, *, across, unfinished):
        """The `length + 1` places from a transition on: a state or `None`, and its transition."""
        places = []
        for episode in self.followed(transition, across=across, unfinished=unfinished):
            places += [*episode.states, None][: episode.rows + 1]
        places = (places[transition.step :] + [None] * (length + 1))[: length + 1]
        return [(state, drawable.get(state)) for state in places]

    def is_full(self, transition, length, drawable, *, across, unfinished, relabels):
        """Whether a window from this transition has no padding, whichever goal it is given."""
        *earlier, last = self.followed(transition, across=across, unfinished=unfinished)
        rows = [drawable[state] for state in last.states if state in drawable]
        # Without a next state, a row is valid only under its own goal, which a first row keeps.
        valid = [row.step for row in rows if row.next or not relabels or length == 1]
        resets = len(earlier)
        room = sum(episode.rows for episode in earlier) + resets + max(valid, default=-1) + 1
        return transition.step + length <= room

    def followed(self, transition, *, across, unfinished):
        """The episodes that a window from this transition may pass through."""
        first, others = transition.episode, self.finished + self.unfinished() * unfinished
        later = [e for e in others if e.lane == first.lane and e.start > first.start]
        return [first, *later] if across else [first]

    def stack(self, state, size, pad):
        """The frames that end in a state, with `None` for zeros."""
        if state is None:
            return [None] * size
        states = next(e.states for e in self.finished + self.unfinished() if state in e.states)
        padding = [states[0] if pad == "first" else None] * size
        return (padding + states[: states.index(state) + 1])[-size:]

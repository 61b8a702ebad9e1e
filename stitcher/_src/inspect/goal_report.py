"""`GoalSummary`, and how it is printed."""

from dataclasses import dataclass

import numpy as np

from stitcher._src.inspect import html

LISTED = 20  # The most goals that are printed, and that the summary keeps unless they are ids.


@dataclass(frozen=True, repr=False)
class GoalSummary:
    """What relabeling did to some drawn rows. Every share is from 0 to 1.

    Attributes:
        rows: The number of rows drawn.
        relabeled: The share of all rows that got a new goal.
        no_goal_ahead: The share of all rows that could not get one, whatever the `fraction`, and
            so keep their own. With a `GoalSet`, no goal is false at s_t and true later. With
            `Hindsight`, s_{t+1} is not known.
        rewarded: The share of all rows that got the reward for reaching their goal:
            `reward_fn(goal, goal, extras)`, or a `GoalSet`'s `rewards[1]`. So with rewards of -1
            and 0 it counts the zeros. A reward with several parts must match in all of them.
        rewarded_relabeled: The same share, among the relabeled rows.
        mean_reward: The mean reward of all rows, with its parts summed. Use it for dense rewards.
        goals: Each new goal's share of the relabeled rows, largest first. With a goal set, all
            goals are listed. Otherwise the 20 most drawn are, each named by its values or, if it
            has more than 8 numbers, by a state that achieves it.
        places: The share of the relabeled rows whose goal's state is `"ahead"` of s_t in its
            episode, `"behind"` (s_t or earlier), `"in another episode"`, or `"never reached"`.
        steps_ahead: For the first two of those, the number of rows at each distance from s_t to
            the goal's state: 1 is s_{t+1}, and 0 or less is behind.
    """

    rows: int
    relabeled: float
    no_goal_ahead: float
    rewarded: float
    rewarded_relabeled: float
    mean_reward: float
    goals: dict[str, float]
    places: dict[str, float]
    steps_ahead: dict[int, int]

    @property
    def median_steps_ahead(self) -> int | None:
        """The lower median of the distances to goals that are ahead, or `None` if none is."""
        ahead = {steps: rows for steps, rows in self.steps_ahead.items() if steps > 0}
        totals = np.cumsum(list(ahead.values()))
        return list(ahead)[np.searchsorted(totals, totals[-1] / 2)] if ahead else None

    def __repr__(self) -> str:
        title, facts, goals = self._parts()
        width = max(len(name) for name in [*facts, *(name for name, _ in goals)])
        lines = [title, *(f"  {name:<{width}}  {text}" for name, text in facts.items())]
        lines += ["New goals, as shares of the relabeled rows"] if goals else []
        return "\n".join([*lines, *(f"  {name:<{width}}  {text:>6}" for name, text in goals)])

    def _repr_html_(self) -> str:
        title, facts, goals = self._parts()
        return html.card(title, facts, ("new goal", "of relabeled rows"), goals, 1)

    def _parts(self) -> tuple[str, dict[str, str], list[tuple[str, str]]]:
        facts = {
            "relabeled": percent(self.relabeled),
            "no goal ahead": percent(self.no_goal_ahead),
            "rewarded": f"{percent(self.rewarded)}, and {percent(self.rewarded_relabeled)} of the "
            "relabeled rows",
            "mean reward": f"{self.mean_reward:.4g}",
        }
        if places := [f"{percent(share)} {name}" for name, share in self.places.items() if share]:
            facts["new goals"] = ", ".join(places)
        if median := self.median_steps_ahead:
            facts["steps ahead"] = f"{median:,} in the median, {max(self.steps_ahead):,} at most"
        shown, rest = most_drawn(self)
        goals = [(name, percent(share)) for name, share in shown]
        goals += [("all others", percent(rest))] if rest else []
        if never := sum(not share for share in self.goals.values()):
            facts["never drawn"] = f"{never:,} of {len(self.goals):,} goals"
        return f"Goals of {self.rows:,} drawn rows", facts, goals


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def most_drawn(summary: GoalSummary) -> tuple[list[tuple[str, float]], float]:
    """The goals to show with their shares, and the share of all others."""
    goals = [(name, share) for name, share in summary.goals.items() if share][:LISTED]
    rest = 1 - sum(share for _, share in goals)
    return goals, rest if goals and rest > 1e-9 else 0

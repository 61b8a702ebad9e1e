"""Guesses an array's role from its name, in any case and spelling."""

import re

_EPISODE = "(episode|ep|traj|trajectory|path|rollout)"
# Each matches a name with no separators, no plural, and none of `_AFFIXES`.
_MEANINGS = {
    "reward": "reward|rew|rwd",
    "terminated": "terminal|terminat(e|ed|ion)|absorbing",
    "truncated": "timed?out|trunc(ate|ated|ation)?|timelimit(truncated|reached)?",
    "done": f"{_EPISODE}?done",
    "not_done": "(not|non)done",
    "mask": "mask|discount|cont(inue|inuation)?|(not|non)termina(l|ted)",
    "last": f"{_EPISODE}(terminal|end|ended|last)|islast",
    "first": f"{_EPISODE}(start|begin|first)|is(first|init)",
    "id": f"{_EPISODE}(id|idx|index|indice|num|number)?",
    "length": f"{_EPISODE}len(gth)?",
    "clock": f"{_EPISODE}?(t|step|timestep)(id|idx|index|count)?|elapsedstep",
}
_AFFIXES = re.compile(r"^(is|was|has|next)_(?!last|first|init)|_(flags?|float|bool|buf|buffer|t)$")
_LIKE_REWARD = re.compile(
    r"reward|(^|_)(r|rs|rews?|rwds?|rtgs?|rets?|returns?|scores?|payoffs?|gains?)\d*(_|$)"
)
_LIKE_ENDING = re.compile(
    r"termin|trunc|time_?(d_)?out|time_?limit|bad_mask|game_?over|"
    r"(^|_)(dones?|terms?|resets?|dead|deaths?|died|alive|finished|boundary|boundaries)(_|$)|"
    rf"^((is|new|{_EPISODE})_)*(d|end|ended|last|final|over|stop|first|start|new_episode)s?"
    rf"(_(of|step|flags?|{_EPISODE}))*$"
)


def meaning(name: str) -> str | None:
    """Returns the key of `_MEANINGS` that the last part of a name matches, if any."""
    core = _AFFIXES.sub("", _words(name.rpartition("/")[2])).replace("_", "").removesuffix("s")
    return next((key for key, pattern in _MEANINGS.items() if re.fullmatch(pattern, core)), None)


def may_be_reward(name: str) -> bool:
    return bool(_LIKE_REWARD.search(_words(name)))


def may_be_ending(name: str) -> bool:
    return any(_LIKE_ENDING.search(_words(part)) for part in name.split("/"))


def in_numeric_order(name: str) -> str:
    """A key for sorting, by which 9 comes before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(40), name)


def _words(name: str) -> str:
    """`TimeLimit.truncated` as `time_limit_truncated`."""
    return "_".join(re.findall("[a-z0-9]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))

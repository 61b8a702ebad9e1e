"""What lies under an environment's wrappers, and whether any of it resets itself."""

import re
from collections.abc import Mapping
from typing import Any

from stitcher._src.base.arrays import PyTree

FINAL_KEYS = ("final_observation", "final_obs", "terminal_observation")
_FIX = (
    "Pass an environment that does not: for Craftax, make_craftax_env_from_name(name, "
    "auto_reset=False), and for Brax, its own environment, under no other wrapper that resets."
)


def layers(env: Any) -> list[Any]:
    """`env` and the environments that it wraps, outermost first."""
    found = [env]
    for layer in found:
        for x in getattr(layer, "__dict__", {}).values():
            if hasattr(x, "reset") and hasattr(x, "step") and all(x is not y for y in found):
                found.append(x)
    return found


def refuse_resetting_class(env: Any, *, gymnax: bool = True) -> None:
    """Raises if `env`, or one that it wraps, is of a class that is known to reset itself."""
    for layer in layers(env):
        kinds = type(layer).__mro__
        names = " ".join(kind.__name__ for kind in kinds)
        if re.search("NoAutoReset", names, re.IGNORECASE):
            return  # Such a wrapper bypasses the resets of what it wraps.
        stepper = next((kind for kind in kinds if "step" in vars(kind)), object)
        of_gymnax = gymnax and stepper.__module__ == "gymnax.environments.environment"
        if of_gymnax or re.search("AutoReset|OptimisticReset", names, re.IGNORECASE):
            raise ValueError(
                f"{type(layer).__name__} resets itself, so its step gives the next episode's first "
                f"observation in place of the final one. {_FIX} A Collector takes gymnax 1.0 or "
                'newer as it is, and any step of six values with info["final_observation"].'
            )


def refuse_resetting_info(info: Mapping[str, PyTree]) -> None:
    """Raises if `info` holds a final observation, as only that of a resetting environment does."""
    for name in FINAL_KEYS:
        if name in info:
            raise ValueError(f'The environment resets itself: its info has "{name}". {_FIX}')

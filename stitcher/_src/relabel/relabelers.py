"""`Relabelers`: a reader's `relabel` and its named `goals`, together."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from stitcher._src.base.arrays import PyTree
from stitcher._src.relabel.relabeler import Relabeler, check_relabeler


@dataclass(frozen=True)
class Relabelers:
    """A reader's relabelers. It is falsy if there are none.

    Attributes:
        main: The relabeler of `batch.goal`.
        named: The relabelers of `batch.goals`, sorted by name.
    """

    main: Relabeler | None = None
    named: tuple[tuple[str, Relabeler], ...] = ()

    @classmethod
    def of(cls, relabel: Relabeler | None, goals: Mapping[str, Relabeler] | None) -> Self:
        """The arguments `relabel` and `goals`, checked."""
        check_relabeler(relabel)
        goals = {} if goals is None else goals
        if not isinstance(goals, Mapping) or not all(
            isinstance(name, str) and isinstance(x, Relabeler) for name, x in goals.items()
        ):
            raise TypeError(
                'goals must be a dict of relabelers by name, such as {"actor": '
                f"stitcher.Hindsight(fraction=1)}}, not {goals!r}."
            )
        for name, x in goals.items():
            if x.counts_goals:
                raise ValueError(
                    f"goals[{name!r}] has a rarity, and only the goals of `relabel` are counted. "
                    "Pass it as relabel, or leave its rarity out."
                )
        return cls(relabel, tuple(sorted(goals.items())))

    def __iter__(self) -> Iterator[Relabeler]:
        yield from [self.main] if self.main else []
        yield from (x for _, x in self.named)

    def __bool__(self) -> bool:
        return bool(self.main or self.named)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Relabelers, (self.main, self.named)

    def comparison_key(self) -> Hashable:
        named = tuple((name, x.comparison_key()) for name, x in self.named)
        return self.main and self.main.comparison_key(), named

    @cached_property
    def programs(self) -> dict[Hashable, Callable[..., PyTree]]:
        """As `Relabeler.programs`. A lone `main` owns the cache, so its next reader reuses it."""
        return self.main.programs if self.main and not self.named else {}

    @cached_property
    def jit(self) -> bool:
        """Whether all of them can score on the device."""
        return all(x.jit for x in self)
